"""Whether the average was copied over the trained weights before the save, as for a validation."""

from jax_ema._base import keywords, network_keys
from jax_ema._files.index import values
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.reading.pairing import mirrors
from jax_ema._files.reading.result import Average


def are_equal(average: Average) -> bool:
    """Whether a sample of the "trained" weights is the average, bit for bit."""
    checked = average.checked
    return not checked.differing and values.samples_agree(checked.average, checked.trained)


def list_third_copies(average: Average) -> list[Candidate]:
    """If the two copies are equal, those like them that differ and may be the trained weights.

    An average also equals its weights while it warms up. So a copy that is called another average,
    a reference or the best one does not count.
    """
    copies = average.copies
    if copies.trained is None or not are_equal(average):
        return []
    found = {
        other.full_location: other
        for copy in (copies.average, copies.trained)
        for other in mirrors.find(copy)
        if not other.overlaps(copies.average) and not other.overlaps(copies.trained)
        if not _is_called_otherwise(other, copy) and _has_drifted(other, copy)
    }
    return list(found.values())


def _is_called_otherwise(other: Candidate, copy: Candidate) -> bool:
    _, _, own_keys = network_keys.split_shared(copy.location, other.location)
    return any(keywords.meaning(key) and not keywords.says_backup(key) for key in own_keys)


def _has_drifted(other: Candidate, copy: Candidate) -> bool:
    differing = values.list_differing(copy.bare, other.bare)
    likeness = values.judge_likeness(copy.bare, other.bare, differing)
    return bool(differing) and likeness not in values.STRANGERS
