"""Gathers all that could show which tensors are an average. It decides nothing."""

import dataclasses
import functools
from collections.abc import Mapping

from jax_ema._base.errors import CheckpointError
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.index import Index
from jax_ema._files.layouts import holders, table
from jax_ema._files.layouts.claims import Claim, Finding, Ground, Sole
from jax_ema._files.optimizers import optimizer_states
from jax_ema._files.reading.pairing import partners
from jax_ema._files.reading.proposals import (
    file_name_claims,
    keyword_claims,
    layout_claims,
    metadata,
    near_copies,
    usual_weights,
)

Wanted = str | Mapping[str, str] | None


@dataclasses.dataclass(frozen=True)
class Evidence:
    """`wanted` is the caller's `layout=`, which narrows what is gathered."""

    index: Index
    wanted: Wanted

    def list_findings(self) -> list[Finding]:
        """What the caller, the metadata, every layout and the words in the keys say."""
        if isinstance(self.wanted, Mapping):
            return [_read_callers_word(self.index, self.wanted)]
        if self.wanted is not None:
            return self._ask_wanted_layout(self.wanted)
        findings = metadata.list_findings(self.index)
        if findings and metadata.speaks_for_all(self.index):
            return findings
        for name, layout in table.list_readable(self.index).items():
            if not layout.describes:
                findings += layout_claims.list_findings(self.index, name)
        return [*findings, *keyword_claims.list_claims(self.index)]

    def list_last_resorts(self) -> list[Claim]:
        """What values alone and file names say. They are slower to ask."""
        if self._wants_no_average():
            return self._list_file_name_claims()
        has_optimizer = optimizer_states.locate(self.index)
        claims = list(near_copies.list_claims(self._near_copies)) if has_optimizer else []
        return claims + self._list_file_name_claims()

    def _list_file_name_claims(self) -> list[Claim]:
        if isinstance(self.usual, str) or self.usual.rivals:
            return []
        return file_name_claims.list_claims(self.usual.weights)

    @functools.cached_property
    def usual(self) -> Sole | str:
        """The weights that the keys alone point to, or else why there are none."""
        try:
            weights = usual_weights.find(self.index)
        except CheckpointError as error:
            return self._list_undecided_models(str(error))
        if self._is_everything(weights):
            return Sole(weights)
        for group in self._near_copies:
            rivals = tuple(copy for copy in group if copy.location != weights.location)
            if len(rivals) < len(group):
                return Sole(weights, rivals=rivals)
        return Sole(weights)

    def _list_undecided_models(self, refusal: str) -> Sole | str:
        """A folder still has its parts to show, and near copies their warning."""
        states = optimizer_states.locate(self.index)
        members = (Candidate(self.index, key) for key in self.index.members if key not in states)
        models = next(iter(self._near_copies), None) or list(filter(Candidate.has_weights, members))
        if len(models) < 2:
            return refusal
        return Sole(models[0], rivals=tuple(models[1:]), refusal=refusal)

    def _is_everything(self, weights: Candidate) -> bool:
        count = sum(map(len, self.index.by_leaf.values()))
        return len(weights.tensors) == count and not self.index.is_jax

    @functools.cached_property
    def _near_copies(self) -> list[list[Candidate]]:
        return near_copies.list_groups(self.index)

    def _wants_no_average(self) -> bool:
        describes = table.get(self.wanted).describes if isinstance(self.wanted, str) else None
        return describes is not None and describes(self.index, [])

    def _ask_wanted_layout(self, name: str) -> list[Finding]:
        readable = table.list_readable(self.index)
        if name not in readable:
            raise ValueError(f"layout must be one of {list(readable)} or a dict, not {name!r}.")
        if not readable[name].describes:
            return layout_claims.list_findings(self.index, name)
        return [] if self._wants_no_average() else [*keyword_claims.list_claims(self.index)]


def _read_callers_word(index: Index, wanted: Mapping[str, str]) -> Finding:
    if not wanted or not set(wanted) <= {"ema", "online"}:
        raise ValueError(f'A layout of your own has the keys "ema" and "online", not {wanted}.')
    at = {role: index.resolve(location) for role, location in wanted.items()}
    reason = "The caller said so."
    if "ema" not in at:
        return Sole(Candidate(index, at["online"]), "online", table.CUSTOM, reason)
    levels = holders.list_levels(index, at["ema"])
    if "online" in at:
        claim = partners.pair_with(levels, Candidate(index, at["online"]))
    else:
        claim = holders.choose_level(levels)
    return dataclasses.replace(claim, ground=Ground.CALLER, layout=table.CUSTOM, reason=reason)
