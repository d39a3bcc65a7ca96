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


def with_reading_flags(command: Command) -> Command:
    """Shows Typer the fields of `Reading` in place of the command's argument `reading`."""
    flags = inspect.signature(Reading).parameters
    own = inspect.signature(command).parameters
    shown = [p for name, p in own.items() if name != "reading"]
    shown += [p.replace(kind=p.KEYWORD_ONLY) for p in flags.values()]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        reading = Reading(**{name: given.pop(name) for name in flags})
        command(reading=reading, **given)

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
