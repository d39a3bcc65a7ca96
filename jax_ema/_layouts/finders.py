"""How each project stores its average. Every function gives nothing for another family's file."""

import re
from collections.abc import Callable

from jax_ema._formats import opening
from jax_ema._layouts import matching, optimizers, search, words
from jax_ema._layouts.copies import Copies, Found, Place, place
from jax_ema._layouts.tree import Tree, join, last, parent
from jax_ema._weights.tensors import Tensor

Finder = Callable[[Tree], Found]
DIFFUSERS_SETTINGS = (
    "decay",
    "min_decay",
    "update_after_step",
    "use_ema_warmup",
    "inv_gamma",
    "power",
)


def fixed(
    ema: str, online: str | None = None, *, marks: tuple[str, ...] = (), count: str | None = None
) -> Finder:
    """A family that always has the two copies at the same locations."""

    def find(tree: Tree) -> Found:
        if not tree.has("", ema, *marks) or ema not in tree.groups:
            return {}
        trained = place(tree, online) if online else None
        copies = Copies(Place(tree, ema), trained, count=tree.count(count) if count else None)
        if not (online and words.says_ema(ema)):
            return {"": copies}
        if trained and not trained.skeletons & Place(tree, ema).skeletons:
            return {}  # The keys are the family's, and what is under them is not.
        return {"": matching.add_trained(ema, copies)}

    return find


def marked(finder: Finder, *marks: str) -> Finder:
    """A project that is known by some keys, and stores its average in a way that others share."""
    return lambda tree: finder(tree) if tree.has("", *marks) else {}


def with_settings(finder: Finder, location: str, *names: str) -> Finder:
    def find(tree: Tree) -> Found:
        found = finder(tree)
        more = tree.settings(location, *names) if found else {}
        return {name: copies.but(settings=copies.settings | more) for name, copies in found.items()}

    return find


def _ema_pytorch(tree: Tree, at: str) -> Copies | None:
    if not tree.has(at, "step", "ema_model"):
        return None
    copies = Copies(
        place(tree, join(at, "ema_model")),
        place(tree, join(at, "online_model")),
        count=tree.count(at, "step"),
    )
    # PostHocEMA casts its counter to float16 with the weights, so only the file's name has it.
    step = tree.entries.get(join(at, "step"))
    if isinstance(step, Tensor) and step.dtype.itemsize < 4:
        match = re.fullmatch(r"\d+\.(\d+)\.pt", tree.path.name)
        copies = copies.but(count=int(match[1]) if match else None)
    return copies if copies.ema else None


def _averaged_model(tree: Tree, at: str) -> Copies | None:
    average = place(tree, join(at, "module"))
    return Copies(average, count=tree.count(at, "n_averaged")) if average else None


def _diffusers(tree: Tree, at: str) -> Copies | None:
    if not tree.has(at, "optimization_step"):
        return None
    return Copies(
        Place(tree, join(at, "shadow_params")),
        naming="position",
        count=tree.count(at, "optimization_step"),
        settings=tree.settings(at, *DIFFUSERS_SETTINGS),
    )


def _torch_ema(tree: Tree, at: str) -> Copies | None:
    if join(at, "shadow_params", "0") not in tree.entries:
        return None
    count = tree.count(at, "num_updates")
    settings = tree.settings(at, "decay") | {"use_num_updates": count is not None}
    return Copies(
        Place(tree, join(at, "shadow_params")),
        naming="position",
        count=count,
        settings=settings,
        collected=place(tree, join(at, "collected_params")),
    )


def _lit_ema(tree: Tree, at: str) -> Copies | None:
    own = ("decay", "num_updates")
    if not all(isinstance(tree.entries.get(join(at, name)), Tensor) for name in own):
        return None
    if len(tree.groups[at]) == len(own) or tree.subgroups(at):
        return None
    count = tree.count(at, "num_updates")
    settings = tree.settings(at, "decay") | {"use_num_updates": count is not None}
    copies = Copies(Place(tree, at, own), naming="dot-free", count=count, settings=settings)
    if at not in tree.containers and len(tree.groups[parent(at)]) > 1:
        return copies.but(online=Place(tree, parent(at), (last(at),)))  # The rest of the module.
    return copies


ema_pytorch = search.holders("initted", _ema_pytorch)
averaged_model = search.holders("n_averaged", _averaged_model)
diffusers = search.holders("shadow_params", _diffusers)
torch_ema = search.holders("shadow_params", _torch_ema)
lit_ema = search.holders("num_updates", _lit_ema)


def mmengine(tree: Tree) -> Found:
    """Its hook exchanges the two copies for a save. Only the configuration's text has the rule."""
    marks = ("ema_state_dict.steps", "ema_state_dict.module")
    found = fixed("state_dict", marks[1], marks=marks, count=marks[0])(tree)
    preset = "mmdetection" if "ExpMomentumEMA" in str(tree.value("meta.cfg")) else None
    return {name: copies.but(preset=preset) for name, copies in found.items()}


def torchvision(tree: Tree) -> Found:
    """Its script scales `1 - model_ema_decay` by the images in an update, over the epochs."""
    found = averaged_model(tree) if tree.has("", "model_ema.n_averaged", "args") else {}
    names = ("model_ema_decay", "model_ema_steps", "batch_size", "epochs", "world_size")
    nominal, every, batch, epochs, ranks = (tree.value("args", name) for name in names)
    settings = tree.settings("args", *names[:2])
    if all(isinstance(n, int | float) and n > 0 for n in (nominal, every, batch, epochs, ranks)):
        settings["decay"] = 1 - min(1, (1 - nominal) * ranks * batch * every / epochs)
    return {name: copies.but(settings=settings) for name, copies in found.items()}


def dalle2_decoder(tree: Tree) -> Found:
    found = {}
    for at in tree.subgroups("ema") if tree.has("", "steps", "model.unets") else ():
        if tree.has(at, "initted") and (copies := _ema_pytorch(tree, at)):
            trained = copies.online or place(tree, join("model.unets", last(at)))
            found[last(at)] = copies.but(online=trained, optimizer=f"optim{last(at)}")
    return found


def diffusers_folder(tree: Tree) -> Found:
    """`save_pretrained` leaves the EMA's settings in the model's configuration."""
    found = {}
    for at in ("", *tree.subgroups("")):
        config = join(at, "config.json")
        if tree.has(config, "optimization_step", "decay"):
            copies = Copies(
                Place(tree, at),
                count=tree.count(config, "optimization_step"),
                settings=tree.settings(config, *DIFFUSERS_SETTINGS),
            )
            found[at] = matching.add_trained(at, copies) if at else copies
    return found


def accelerate(tree: Tree) -> Found:
    """A registered object has no name, only a number. The average is the one with the weights."""
    found = {}
    for at in tree.subgroups(""):
        if re.fullmatch(r"custom_checkpoint_\d+", at):
            copies = matching.add_trained(at, search.average_at(tree, at))
            if copies.online and copies.naming == "model":
                found[at] = copies
    return found


def ultralytics(tree: Tree) -> Found:
    """Finalising a run moves the average to `model`, and leaves None at `ema`."""
    if not tree.has("", "ema", "updates", "train_args") and not tree.has(
        "", "ema", "updates", "best_fitness"
    ):
        return {}
    if "ema" not in tree.groups:
        return fixed("model")(tree)
    return fixed("ema", "model", count="updates")(tree)


def edm2_state(tree: Tree) -> Found:
    found = {}
    for at in tree.subgroups("ema.emas") if tree.has("ema", "stds") else ():
        settings = {"sigma_rel": tree.value("ema.stds", last(at))}
        found[last(at)] = Copies(Place(tree, at), place(tree, "net"), settings=settings)
    return found


def edm2_snapshot(tree: Tree) -> Found:
    match = re.fullmatch(r".*-\d+-(\d\.\d+)\.pkl", tree.path.name)
    if not match or "ema" not in tree.groups:
        return {}
    return {"": Copies(Place(tree, "ema"), settings={"sigma_rel": float(match[1])})}


def guided_diffusion(tree: Tree) -> Found:
    match = re.fullmatch(r"ema_([01]\.\d+)_(\d+)\.pt", tree.path.name)
    if not match or len(tree.containers) > 1:
        return {}
    trained = _sibling(tree, f"model{match[2]}.pt", "")
    settings = {"decay": float(match[1])}
    return {"": Copies(Place(tree, ""), trained, count=int(match[2]), settings=settings)}


def nemo(tree: Tree) -> Found:
    """Two Lightning files. The one named `-EMA` has the average under the ordinary key."""
    state, named = "optimizer_states.0", tree.path.stem.endswith("-EMA")
    twin = tree.path.with_stem(tree.path.stem + "-EMA") if tree.path.stem else tree.path
    by_content = tree.has(state, "opt", "ema", "current_step") and not twin.exists()
    if "state_dict" not in tree.groups:
        return {}
    if not (named or by_content):
        return nemo(Tree.of(opening.open_path(twin))) if not tree.outer and twin.is_file() else {}
    if not named:
        raise search.undecided(
            tree, "NeMo tells its two files apart only by a name that ends in -EMA"
        )
    copies = Copies(
        Place(tree, "state_dict"),
        _sibling(tree, tree.path.stem.removesuffix("-EMA") + tree.path.suffix, "state_dict"),
        count=tree.count(state, "current_step"),
        settings=tree.settings(state, "decay", "every_n_steps"),
    )
    return {"": copies}


def _sibling(tree: Tree, name: str, location: str) -> Place | None:
    path = tree.path.with_name(name)
    opened = [member for member in tree.whole.members.values() if member.path == path]
    if not opened and not path.is_file():
        return None
    return place(opened[0] if opened else Tree.of(opening.open_path(path)), location)


def fairseq(tree: Tree) -> Found:
    """Under `ema_fp32`, the float32 copy is the accumulator and `ema` only a cast of it."""
    average = place(tree, "extra_state.ema_fp32_params", "extra_state.ema")
    if not average:
        return {}
    history = [at for at in tree.containers if parent(at) == "optimizer_history"]
    count = tree.count(history[-1], "num_updates") if history else None
    settings = tree.settings("cfg.ema", "ema_decay", "ema_start_update", "ema_update_freq")
    return {"": Copies(average, place(tree, "model"), count=count, settings=settings)}


def composer(tree: Tree) -> Found:
    """The two copies change places before a save, and a flag says which is where."""
    at = next(iter(tree.holders("ema_weights_active")), None)
    model = place(tree, "state.model", "model")
    if at is None or model is None:
        return {}
    kept = place(tree, join(at, "ema_model.named_parameters_dict"))
    if kept is None or tree.value(at, "ema_started") is False:
        return {"": Copies(online=model)}
    spare = place(tree, join(at, "ema_model.named_buffers_dict"))
    count = optimizers.run_step(tree)
    copies = Copies(kept, model, count=count, settings=tree.settings(at, "smoothing"), spare=spare)
    if tree.value(at, "ema_weights_active"):
        return {"": copies.but(ema=model, online=kept, exchanged=True)}
    return {"": copies}


def dit(tree: Tree) -> Found:
    found = search.by_word(tree) if "ema" in tree.groups else {}
    is_plain = len(found) == 1 and all(copies.naming != "dot-free" for copies in found.values())
    return found if is_plain and ("model" in tree.groups or len(tree.groups[""]) == 1) else {}
