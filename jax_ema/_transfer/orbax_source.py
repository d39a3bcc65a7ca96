"""An Orbax checkpoint as a source of weights."""

from collections.abc import Mapping
from typing import Any

from jax_ema._core import paths, placement, readers
from jax_ema._core import state as states
from jax_ema._core.paths import Path
from jax_ema._errors import CheckpointError, listing, warn
from jax_ema._orbax import averages, lazy, trained
from jax_ema._orbax.reading import Stored
from jax_ema._transfer.taken import Taken, summary


class OrbaxSource:
    def __init__(self, stored: Stored, at: Path) -> None:
        self._stored, self._at = stored, at
        self._states = {(*at, *p): fields for p, fields in states.find(stored.subtree(at)).items()}
        everything = paths.named(stored.tree)
        self._held = {path: leaf for path, leaf in everything.items() if placement.is_array(leaf)}
        self._outside = trained.outside_optimizers(stored)

    def take(self, role: str | None, name: str | None) -> Taken:
        record = self._stored.record
        if not self._states:
            place, held = self._only_weights()
            if role not in (None, held) or name not in (None, "ema"):
                raise CheckpointError(
                    f"{self._stored.path} holds one set of weights, not known to be the one "
                    "that you asked for. Omit --weights and --name."
                )
            taken = self._taken(held, self._stored.subtree(place), {}, place)
            taken.count, taken.framework = record.get("count"), record.get("framework", "Flax")
            return taken
        parts = averages.locate(self._stored, name, self._at)
        at = trained.locate(self._stored, parts)
        if role == "online":
            if at is None:
                raise CheckpointError(
                    f"Cannot tell where the trained weights are in {self._stored.path}. "
                    "Pass their path with --at, and omit --weights."
                )
            return self._taken("online", self._stored.subtree(at), {}, at)
        homes = averages.homes(parts)
        tree = readers.merged(parts.values()) if at is None else self._stored.subtree(at)
        if at is None and paths.holes(tree):
            warn("The average leaves out some weights, and no trained ones were found.")
        taken = self._taken("ema", tree, homes, at or ())
        taken.count = self._scalars(next(iter(parts))).get("count")
        return taken

    def has_trained(self, name: str | None) -> bool:
        return (
            bool(self._states)
            and trained.locate(self._stored, averages.locate(self._stored, name, self._at))
            is not None
        )

    def report(self) -> dict[str, Any]:
        copies = []
        for state, fields in self._states.items():
            for name, part in fields[states.AVERAGES].items():
                at = (*state, states.AVERAGES, name)
                settings = self._scalars(at)
                count = settings.pop("count", None)
                copies.append(self._summary("ema", name, at, count=count, settings=settings))
                if (found := trained.locate(self._stored, {at: part})) is not None:
                    copies.append(self._summary("online", None, found))
        if not copies:
            at, role = self._only_weights()
            copies.append(self._summary(role, None, at, count=self._stored.record.get("count")))
        copies = list({(copy["role"], copy["at"]): copy for copy in copies}.values())
        return {
            "path": str(self._stored.path),
            "container": "Orbax",
            "layout": "training state" if self._states else "weights",
            "names": states.names_in(self._states),
            "copies": sorted(copies, key=lambda copy: copy["role"]),
            "preset": None,
            "warnings": [],
        }

    def _summary(self, role: str, name: str | None, at: Path, **more: Any) -> dict[str, Any]:
        return summary(role, name, paths.show(at), paths.below(self._held, at).values(), **more)

    def _scalars(self, part: Path) -> dict[str, Any]:
        state, name = part[:-2], part[-1]
        wanted = {field: (*state, field) for field in ("count", *states.SETTINGS)}
        wanted["last_decay"] = (*state, "last_decay", name)
        values = self._stored.read({path: None for path in wanted.values() if path in self._held})
        found = {
            field: states.scalar(values[path]) for field, path in wanted.items() if path in values
        }
        if "snapshot" in self._stored.record:
            found["count"] = self._stored.record["snapshot"].get("count")
        return found

    def _only_weights(self) -> tuple[Path, str]:
        if self._at or len(self._outside) == len(self._held):
            return self._at, self._stored.record.get("weights", "unlabelled")
        tops = {path[:depth] for path in self._outside for depth in (1, 2)}
        usual = {at for at in tops if at[-1] in trained.USUAL_KEYS}
        outermost = [at for at in usual if at[:-1] not in usual]
        if len(outermost) != 1:
            raise CheckpointError(
                f"{self._stored.path} holds no average. Pass the path of its weights with --at."
                + listing("it holds", sorted({paths.show(path[:2]) for path in self._outside})[:40])
            )
        return outermost[0], "online"

    def _taken(self, role: str, tree: Any, homes: Mapping[Path, Path], at: Path) -> Taken:
        """`tree` gives the structure. A leaf is read from its home, or else from under `at`."""
        leaves = [path for path, leaf in paths.named(tree).items() if placement.is_array(leaf)]
        names = {path: ".".join(path) or "value" for path in leaves}
        found = lazy.tensors(
            self._stored, {name: homes.get(path, (*at, *path)) for path, name in names.items()}
        )

        def nest(values: Mapping[str, Any]) -> Any:
            absent = dict.fromkeys(paths.named(tree))
            return paths.replaced(
                tree, absent | {path: values[name] for path, name in names.items()}
            )

        own = {(*at, *path) for path in leaves}
        rest = lazy.tensors(
            self._stored, {".".join(path): path for path in self._outside if path not in own}
        )
        return Taken(role, found, "Flax", nest=nest, rest=rest)
