"""Where each PyTorch project stores its average. A finder gives nothing for any other file."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from jax_ema._base import keywords
from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights.tensors import Tensor
from jax_ema._files.index import siblings
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import join, last, parent
from jax_ema._files.layouts import holders
from jax_ema._files.layouts.claims import Aside, Bookkeeping, Claim, Copies, Finding, Ground, Sole
from jax_ema._files.optimizers import optimizer_states
from jax_ema._files.saved_run import run_step

ClaimFinder = Callable[[Index], list[Claim]]
DIFFUSERS_SETTINGS = (
    *("decay", "min_decay", "update_after_step", "use_ema_warmup", "inv_gamma", "power"),
)
_NEMO_STATE = "optimizer_states.0"
_NEMO_MARK = "-EMA"


def fixed(
    average: str,
    trained: str | None = None,
    *,
    marks: tuple[str, ...] = (),
    count: str | None = None,
) -> ClaimFinder:
    """A finder for a layout that always has its copies at the same locations.

    `marks` are further keys that the file must have, and `count` is its counter's location.
    """

    def find(index: Index) -> list[Claim]:
        if average not in index.groups or not index.has("", average, *marks):
            return []
        partner = Candidate.first_of(index, trained) if trained else None
        copies = Copies(Candidate(index, average), partner)
        claim = Claim(copies, average, Bookkeeping(index.count(count) if count else None))
        if not (trained and keywords.says_ema(average)):
            return [claim]
        if partner and partner.skeletons.isdisjoint(copies.average.skeletons):
            return []  # The keys are the layout's, and what is under them is not.
        return [dataclasses.replace(claim, search="optional")]

    return find


def marked(finder: ClaimFinder, *marks: str) -> ClaimFinder:
    """A finder for a project that is known by some keys, and stores its average as others do."""
    return lambda index: finder(index) if index.has("", *marks) else []


def with_settings(finder: ClaimFinder, location: str, *names: str) -> ClaimFinder:
    """A finder that also reads some settings from a location."""
    return lambda index: [
        _add_bookkeeping(claim, settings=index.settings(location, *names))
        for claim in finder(index)
    ]


def _add_bookkeeping(claim: Claim, **facts: Any) -> Claim:
    return dataclasses.replace(claim, bookkeeping=dataclasses.replace(claim.bookkeeping, **facts))


def _anywhere(marker: str, read_class: Callable[[Index, str], Claim | None]) -> ClaimFinder:
    """A finder for the state dict of an EMA class, which is known by a key of its own."""

    def find(index: Index) -> list[Claim]:
        claims = (read_class(index, key) for key in index.holders(marker))
        return [dataclasses.replace(claim, search="optional") for claim in claims if claim]

    return find


def _read_ema_pytorch(index: Index, key: str) -> Claim | None:
    average = Candidate.first_of(index, join(key, "ema_model"))
    if average is None or not index.has(key, "step"):
        return None
    count, step = index.count(key, "step"), index.entries.get(join(key, "step"))
    # PostHocEMA casts its counter to float16 with the weights, so only the file's name has it.
    if isinstance(step, Tensor) and step.dtype.itemsize < 4:
        match = re.fullmatch(r"\d+\.(\d+)\.pt", index.path.name)
        count = int(match[1]) if match else None
    trained = Candidate.first_of(index, join(key, "online_model"))
    return Claim(Copies(average, trained), key, Bookkeeping(count))


_EXACT_BELOW = {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24}  # For whole numbers.


def _read_posthoc_ema(index: Index, key: str) -> Claim | None:
    """pytorch-posthoc-ema ends a flat state dict with two scalars, and may cast them with the rest.

    A module that has buffers of those names lists them before its children.
    """
    scalars, own = ("initted", "step"), index.under(key)
    is_flat = key in index.containers and not any(
        map(index.containers.__contains__, index.children(key))
    )
    if (
        not is_flat
        or tuple(own)[-2:] != scalars
        or index.has(key, "ema_model")
        or index.has(key, "online_model")
    ):
        return None
    average, step = Candidate(index, key, scalars), own["step"]
    if not isinstance(step, Tensor) or not average.has_weights():
        return None
    count = index.count(key, "step")
    if count and count >= _EXACT_BELOW.get(step.dtype.name, 2**63):
        count = None
    return Claim(Copies(average), key, Bookkeeping(count))


def _read_averaged_model(index: Index, key: str) -> Claim | None:
    average = Candidate.first_of(index, join(key, "module"))
    if average is None:
        return None
    return Claim(Copies(average), key, Bookkeeping(index.count(key, "n_averaged")))


def _read_diffusers(index: Index, key: str) -> Claim | None:
    if not index.has(key, "optimization_step"):
        return None
    copies = Copies(Candidate(index, join(key, "shadow_params")), naming="position")
    return Claim(copies, key, _read_diffusers_bookkeeping(index, key))


def _read_diffusers_bookkeeping(index: Index, location: str) -> Bookkeeping:
    settings = index.settings(location, *DIFFUSERS_SETTINGS)
    return Bookkeeping(index.count(location, "optimization_step"), settings)


def _read_torch_ema(index: Index, key: str) -> Claim | None:
    if join(key, "shadow_params", "0") not in index.entries:
        return None
    copies = Copies(Candidate(index, join(key, "shadow_params")), naming="position")
    asides = []
    if collected := Candidate.first_of(index, join(key, "collected_params")):
        reason = (
            "It is the trained weights as of the last evaluation, and training may have gone on."
        )
        asides.append(Aside(collected, "other", reason))
    return Claim(copies, key, _read_ramp(index, key), asides=tuple(asides))


def _read_ramp(index: Index, key: str) -> Bookkeeping:
    """torch-ema and LitEma keep a count only if their decay ramps up."""
    count = index.count(key, "num_updates")
    return Bookkeeping(count, index.settings(key, "decay") | {"use_num_updates": count is not None})


def _read_lit_ema(index: Index, key: str) -> Claim | None:
    scalars = ("decay", "num_updates")
    if not all(isinstance(index.entries.get(join(key, name)), Tensor) for name in scalars):
        return None
    if len(index.groups[key]) == len(scalars) or index.subgroups(key):
        return None
    is_in_module = key not in index.containers and len(index.groups[parent(key)]) > 1
    rest_of_module = Candidate(index, parent(key), (last(key),)) if is_in_module else None
    copies = Copies(Candidate(index, key, scalars), rest_of_module, "dot-free")
    return Claim(copies, key, _read_ramp(index, key))


ema_pytorch = _anywhere("initted", _read_ema_pytorch)
posthoc_ema = _anywhere("initted", _read_posthoc_ema)
averaged_model = _anywhere("n_averaged", _read_averaged_model)
diffusers = _anywhere("shadow_params", _read_diffusers)
torch_ema = _anywhere("shadow_params", _read_torch_ema)
lit_ema = _anywhere("num_updates", _read_lit_ema)


def whole_file(index: Index) -> list[Claim]:
    return [Claim(Copies(Candidate(index, "")))]


def mmengine(index: Index) -> list[Claim]:
    """Its hook exchanges the two copies for a save. Only the configuration's text has the rule."""
    count, trained = "ema_state_dict.steps", "ema_state_dict.module"
    claims = fixed("state_dict", trained, marks=(count, trained), count=count)(index)
    preset = "mmdetection" if "ExpMomentumEMA" in str(index.value("meta.cfg")) else None
    return [_add_bookkeeping(claim, preset=preset) for claim in claims]


def torchvision(index: Index) -> list[Claim]:
    """Its script scales `1 - model_ema_decay` by the images in an update, over the epochs."""
    if not index.has("", "model_ema.n_averaged", "args"):
        return []
    names = ("model_ema_decay", "model_ema_steps", "batch_size", "epochs", "world_size")
    numbers = [index.value("args", name) for name in names]
    settings = index.settings("args", "model_ema_decay", "model_ema_steps")
    if all(isinstance(number, int | float) and number > 0 for number in numbers):
        nominal, every, batch, epochs, ranks = numbers
        settings["decay"] = 1 - min(1, (1 - nominal) * ranks * batch * every / epochs)
    return [_add_bookkeeping(claim, settings=settings) for claim in averaged_model(index)]


def dalle2_decoder(index: Index) -> list[Claim]:
    if not index.has("", "steps", "model.unets"):
        return []
    claims = []
    for key in index.subgroups("ema"):
        if index.has(key, "initted") and (claim := _read_ema_pytorch(index, key)):
            unet = last(key)
            trained = claim.copies.trained or Candidate.first_of(index, join("model.unets", unet))
            bookkeeping = Bookkeeping(claim.bookkeeping.count, optimizer=f"optim{unet}")
            claims.append(Claim(Copies(claim.copies.average, trained), key, bookkeeping, name=unet))
    return claims


def diffusers_folder(index: Index) -> list[Claim]:
    """`save_pretrained` leaves the EMA's settings in the model's configuration."""
    claims = []
    for key in ("", *index.subgroups("")):
        config = join(key, "config.json")
        if index.has(config, "optimization_step", "decay"):
            copies = Copies(Candidate(index, key))
            bookkeeping = _read_diffusers_bookkeeping(index, config)
            claims.append(Claim(copies, key, bookkeeping, search="optional" if key else "no"))
    return claims


def accelerate(index: Index) -> list[Claim]:
    """A registered object has no name, only a number. The average is the one with the weights."""
    keys = [key for key in index.subgroups("") if re.fullmatch(r"custom_checkpoint_\d+", key)]
    claims = [holders.choose_level(holders.list_levels(index, key)) for key in keys]
    named = [claim for claim in claims if claim.copies.naming == "model"]
    return [dataclasses.replace(claim, search="required") for claim in named]


def ultralytics(index: Index) -> list[Claim]:
    """Finalising a run moves the average to `model`, and leaves None at `ema`."""
    if not any(index.has("", "ema", "updates", mark) for mark in ("train_args", "best_fitness")):
        return []
    if "ema" not in index.groups:
        return fixed("model")(index)
    return fixed("ema", "model", count="updates")(index)


def edm2_state(index: Index) -> list[Claim]:
    if not index.has("ema", "stds"):
        return []
    claims = []
    for key in index.subgroups("ema.emas"):
        copies = Copies(Candidate(index, key), Candidate.first_of(index, "net"))
        settings = {"sigma_rel": index.value("ema.stds", last(key))}
        claims.append(Claim(copies, key, Bookkeeping(settings=settings), name=last(key)))
    return claims


def edm2_snapshot(index: Index) -> list[Claim]:
    match = re.fullmatch(r".*-\d+-(\d\.\d+)\.pkl", index.path.name)
    if not match:
        return []
    settings = {"sigma_rel": float(match[1])}
    return [_add_bookkeeping(claim, settings=settings) for claim in fixed("ema")(index)]


def guided_diffusion(index: Index) -> list[Claim]:
    match = re.fullmatch(r"ema_([01]\.\d+)_(\d+)\.pt", index.path.name)
    if not match or len(index.containers) > 1:
        return []
    main = siblings.open_sibling(index, f"model{match[2]}.pt")
    copies = Copies(Candidate(index, ""), Candidate.first_of(main, "") if main else None)
    bookkeeping = Bookkeeping(int(match[2]), {"decay": float(match[1])})
    return [Claim(copies, "", bookkeeping, Ground.LAYOUT_FILE_NAME)]


def nemo(index: Index) -> list[Claim]:
    """Two Lightning files. The one named `-EMA` has the average under the ordinary key."""
    if "state_dict" not in index.groups:
        return []
    stem, suffix = index.path.stem, index.path.suffix
    if stem.endswith(_NEMO_MARK):
        main = siblings.open_sibling(index, stem.removesuffix(_NEMO_MARK) + suffix)
        return [_pair_nemo_files(index, main)]
    twin = siblings.open_sibling(index, stem + _NEMO_MARK + suffix, must_open=False)
    if twin is None:
        return [_read_nemo_wrapper(index)] if _has_nemo_wrapper(index) else []
    is_apart = twin.whole is not index.whole  # In a folder, the twin speaks for itself.
    return [_pair_nemo_files(twin, index)] if is_apart and _may_be_nemo_twin(twin) else []


def list_damaged_twin(index: Index) -> list[str]:
    """Why the file with a NeMo checkpoint's average cannot be opened, if it is there and cannot."""
    if "state_dict" in index.groups:
        try:
            siblings.open_sibling(index, index.path.stem + _NEMO_MARK + index.path.suffix)
        except CheckpointError as error:
            return [str(error)]
    return []


def _may_be_nemo_twin(index: Index) -> bool:
    """A file that has its average under a key of its own is not NeMo's, whatever its name."""
    keys = (last(at) for at in index.groups if not at.startswith(_NEMO_STATE))
    return "state_dict" in index.groups and not any(map(keywords.says_ema, keys))


def _has_nemo_wrapper(index: Index) -> bool:
    return index.has(_NEMO_STATE, "opt", "ema", "current_step")


def _read_nemo_bookkeeping(index: Index) -> Bookkeeping:
    settings = index.settings(_NEMO_STATE, "decay", "every_n_steps")
    return Bookkeeping(index.count(_NEMO_STATE, "current_step"), settings)


def _pair_nemo_files(twin: Index, main: Index | None) -> Claim:
    copies = Copies(
        Candidate(twin, "state_dict"), Candidate.first_of(main, "state_dict") if main else None
    )
    asides = []
    for file in filter(None, (twin, main)):
        if listed := Candidate.first_of(file, join(_NEMO_STATE, "ema")):
            asides.append(Aside(listed, "other", "It repeats one of the copies, as a list."))
    claim = Claim(copies, "state_dict", _read_nemo_bookkeeping(twin), asides=tuple(asides))
    steps = {file.count("global_step") for file in (twin, main) if file} - {None}
    if len(steps) > 1:
        fault = (
            "NeMo's two files are from different steps, as when a save is cut off. Move one of "
            "them away, and read the other alone."
        )
        claim = dataclasses.replace(claim, fault=fault)
    if _has_nemo_wrapper(twin):
        return claim
    warnings = () if copies.trained else (keywords.only_the_name(twin.path.name),)
    return dataclasses.replace(claim, ground=Ground.LAYOUT_FILE_NAME, warnings=warnings)


def _read_nemo_wrapper(index: Index) -> Claim:
    """Its optimizer lists the average, group by group. A renamed `-EMA` file has that twice."""
    key, inner = join(_NEMO_STATE, "ema"), join(_NEMO_STATE, "opt")
    found = (one for one in optimizer_states.read_all(index) if one.location == inner)
    sizes = tuple(len(group.positions) for one in found for group in one.groups)
    copies = Copies(
        Candidate(index, key), Candidate(index, "state_dict"), "position", group_sizes=sizes
    )
    return Claim(copies, key, _read_nemo_bookkeeping(index))


def fairseq(index: Index) -> list[Claim]:
    """Under `ema_fp32`, the float32 copy is the accumulator and `ema` only a cast of it."""
    average = Candidate.first_of(index, "extra_state.ema_fp32_params", "extra_state.ema")
    if average is None:
        return []
    history = [at for at in index.containers if parent(at) == "optimizer_history"]
    count = index.count(history[-1], "num_updates") if history else None
    settings = index.settings("cfg.ema", "ema_decay", "ema_start_update", "ema_update_freq")
    cast, asides = Candidate.first_of(index, "extra_state.ema"), []
    if cast and not cast.is_same(average):
        asides.append(Aside(cast, "ema", "It is the same average, in the model's own type."))
    copies = Copies(average, Candidate.first_of(index, "model"))
    return [Claim(copies, average.location, Bookkeeping(count, settings), asides=tuple(asides))]


def composer(index: Index) -> list[Finding]:
    """The two copies change places before a save, and a flag says which is where."""
    key = next(iter(index.holders("ema_weights_active")), None)
    model = Candidate.first_of(index, "state.model", "model")
    if key is None or model is None:
        return []
    kept = Candidate.first_of(index, join(key, "ema_model.named_parameters_dict"))
    if kept is None or index.value(key, "ema_started") is False:
        return [Sole(model, "online", reason="Composer had not started its average.")]
    buffers = Candidate.first_of(index, join(key, "ema_model.named_buffers_dict"))
    if index.value(key, "ema_weights_active"):
        copies = Copies(model, kept, buffers=buffers, is_exchanged=True)
    else:
        copies = Copies(kept, model, buffers=buffers)
    count = next(iter(run_step.list_script_steps(index).values()), None)
    return [Claim(copies, key, Bookkeeping(count, index.settings(key, "smoothing")))]


def lightning_swa(index: Index) -> list[Claim]:
    """Its callback saves a copy of the whole module from the start, long before it averages."""
    claims = []
    for key in index.holders("average_model_state"):
        average, count = join(key, "average_model_state"), join(key, "n_averaged")
        claims += fixed(average, "state_dict", marks=(count,), count=count)(index)
    return claims
