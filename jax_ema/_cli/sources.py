"""The flags that say how to read a source. Every command that reads one takes them all."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable
from typing import Annotated, Any

import typer

import jax_ema
from jax_ema import Checkpoint, Weights
from jax_ema._cli.options import Buffers, Name
from jax_ema._files.storage import addresses, limits, spans

Command = Callable[..., None]


def _flag(text: str, **options: Any) -> Any:
    return typer.Option(help=text, show_default=False, **options)


@dataclasses.dataclass(frozen=True)
class Reading:
    """Each field is a flag, and stands for an argument of `read`."""

    step: Annotated[int | None, _flag("In a run's folder, this step in place of the last.")] = None
    at: Annotated[str | None, _flag("Read only this subtree, such as state/params.")] = None
    like: Annotated[
        str | None, _flag("The model's own names: a checkpoint of it, or a .txt that lists them.")
    ] = None
    ema_at: Annotated[str | None, _flag("The average's location, in an unknown layout.")] = None
    online_at: Annotated[str | None, _flag("The trained weights' location, likewise.")] = None
    stored_decay: Annotated[
        float | None, _flag("The decay of the source's average, if it omits it.", min=0, max=1)
    ] = None
    exchanged: Annotated[
        bool | None, _flag("Whether the script swapped the two copies for the save.")
    ] = None
    unreplicate: Annotated[bool, _flag("Whether to drop pmap's device axis, as by default.")] = True

    @functools.cached_property
    def _names(self) -> Weights | list[str] | None:
        return read_names(self.like) if self.like else None

    def list_arguments(self) -> dict[str, Any]:
        """For `read` and `posthoc.read`."""
        locations = {"ema": self.ema_at, "online": self.online_at}
        return {
            "step": self.step,
            "at": self.at,
            "like": self._names,
            "layout": {role: at for role, at in locations.items() if at} or None,
            "decay": self.stored_decay,
            "exchanged": self.exchanged,
            "unreplicate": self.unreplicate,
        }

    def read(self, path: str) -> Checkpoint:
        return jax_ema.read(path, **self.list_arguments())

    def spell(self) -> list[str]:
        """The flags that were given, as words for another command."""
        words = []
        for field in dataclasses.fields(self):
            flag, value = field.name.replace("_", "-"), getattr(self, field.name)
            if value is field.default:
                continue
            if isinstance(value, bool):
                words.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                words += [f"--{flag}", str(value)]
        return words


@dataclasses.dataclass(frozen=True)
class RunReading:
    """The further flags for a whole run. Each stands for an argument of `posthoc.read`."""

    name: Name = None
    stored_step: Annotated[
        list[str] | None, _flag("NAME=STEP, once for each checkpoint, if they omit it.")
    ] = None
    check_values: Annotated[
        bool, typer.Option(help="Refuse a stored decay or a jump that the values speak against.")
    ] = True
    buffers: Buffers = None
    debias: Annotated[
        bool | None, _flag("Whether the stored average is optax.ema's, not yet debiased.")
    ] = None
    stored_sigma_rel: Annotated[
        list[float] | None, _flag("For PostHocEMA: once for each stored average.")
    ] = None
    update_every: Annotated[int | None, _flag("For PostHocEMA.", min=1)] = None
    update_after_step: Annotated[int | None, _flag("For pytorch-posthoc-ema.", min=0)] = None
    batch_size: Annotated[int | None, _flag("For EDM2, to make constant decays.", min=1)] = None

    def read(self, folder: str, reading: Reading) -> "jax_ema.posthoc.Run":
        arguments = reading.list_arguments()
        if self.name is not None:
            arguments["decay"] = {self.name: reading.stored_decay}
        return jax_ema.posthoc.read(
            folder,
            sigma_rels=self.stored_sigma_rel or None,
            update_every=self.update_every,
            update_after_step=self.update_after_step,
            batch_size=self.batch_size,
            steps=_parse_steps(self.stored_step) if self.stored_step else None,
            check_values=self.check_values,
            buffers=self.buffers,
            debias=self.debias,
            **arguments,
        )


def _parse_steps(texts: list[str]) -> dict[str, int]:
    pairs = [text.rpartition("=") for text in texts]
    if not all(name and step.isdecimal() for name, _, step in pairs):
        raise typer.BadParameter("--stored-step takes NAME=STEP, such as epoch_3.pt=1500.")
    return {name: int(step) for name, _, step in pairs}


def with_flag_groups(command: Command) -> Command:
    """Shows Typer the fields of `Reading` and `RunReading`, in place of those arguments."""
    own = inspect.signature(command).parameters
    kinds = {k: p.annotation for k, p in own.items() if p.annotation in (Reading, RunReading)}
    flags = {name: inspect.signature(kind).parameters for name, kind in kinds.items()}
    shown = [p for name, p in own.items() if name not in kinds]
    shown += [p.replace(kind=p.KEYWORD_ONLY) for group in flags.values() for p in group.values()]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        groups = {k: kinds[k](**{name: given.pop(name) for name in flags[k]}) for k in kinds}
        command(**groups, **given)

    vars(run)["__signature__"] = inspect.Signature(shown)
    run.__annotations__ = {p.name: p.annotation for p in shown}
    return run


def read_names(path: str) -> Weights | list[str]:
    file = addresses.resolve(path)
    if file.suffix.lower() != ".txt":
        return jax_ema.read(path).weights()
    with spans.reading(file):
        data = spans.read_whole(file, limits.NAME_BYTES, "bytes of names")
    return data.decode(json.detect_encoding(data), "replace").split()
