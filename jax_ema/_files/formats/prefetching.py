"""Fetches the remote tensors of one copy in a few large requests, ahead of their use."""

import bisect
import collections
import dataclasses
import functools
from collections.abc import Iterable

import numpy as np

from jax_ema._base.weights.tensors import Tensor, Tensors
from jax_ema._files.formats.views import View
from jax_ema._files.storage import addresses, hub
from jax_ema._files.storage.remote import AT_ONCE, PART_BYTES, Range, RemoteFile

_GAP_BYTES = 256  # Fetched along, so that neighbours share a request.


def plan(tensors: Tensors) -> Tensors:
    """The same tensors. Reading one starts the requests for those that follow it."""
    wanted: dict[RemoteFile, dict[str, Range]] = collections.defaultdict(dict)
    for name, tensor in tensors.items():
        view = getattr(tensor.load, "__self__", None)
        if isinstance(view, View) and tensor.size and (span := view.find_bytes()).remote:
            wanted[span.remote][name] = span.start, span.start + span.size
    planned = dict(tensors)
    for file, ranges in wanted.items():
        schedule = _FetchSchedule(file, ranges)
        for name in ranges:
            load = functools.partial(schedule.load, name, tensors[name])
            planned[name] = dataclasses.replace(tensors[name], load=load, parts=None)
    return planned


def _merge_nearby(ranges: Iterable[Range]) -> list[Range]:
    """Joins the ranges that have only a small gap between them."""
    runs: list[Range] = []
    for start, end in sorted(ranges):
        if runs and start <= runs[-1][1] + _GAP_BYTES:
            last_start, last_end = runs.pop()
            start, end = last_start, max(end, last_end)
        runs.append((start, end))
    return runs


class _FetchSchedule:
    """`parts` are in the order of their first use, and `needs` has each name's positions there."""

    def __init__(self, file: RemoteFile, ranges: dict[str, Range]) -> None:
        runs = _merge_nearby(ranges.values())
        self.size = sum(end - start for start, end in runs)
        step = min(PART_BYTES, max(self.size // AT_ONCE + 1, 2**20))
        parts = [
            (low, min(low + step, end)) for start, end in runs for low in range(start, end, step)
        ]
        starts, positions = [low for low, _ in parts], dict[Range, int]()
        self.needs = {}
        for name, (start, end) in ranges.items():
            own = parts[bisect.bisect(starts, start) - 1 : bisect.bisect_left(starts, end)]
            self.needs[name] = [positions.setdefault(part, len(positions)) for part in own]
        self.file, self.parts, self.unread = file, list(positions), set(ranges)

    def load(self, name: str, tensor: Tensor) -> np.ndarray:
        file = self.file
        if addresses.scheme(file.path) == "hf" and 1.1 * self.size > file.size and not file.local:
            file.local = hub.download(file.path)  # Nearly all of it is wanted, so keep it.
        needs = self.needs[name][:AT_ONCE]
        # Beyond a tensor of many parts, the file asks for the rest as it reads them.
        ahead = range(max(needs) + 1, len(self.parts)) if needs == self.needs[name] else range(0)
        file.request(self.parts[at] for at in (*needs, *ahead[: AT_ONCE - 1]))
        array = tensor.load()
        self.unread.discard(name)
        if not self.unread:
            file.release()
            self.unread = set(self.needs)
        return array
