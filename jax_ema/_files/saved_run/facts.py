"""What `checkpoint.save` saw in the live tree, and notes because storage loses it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import join, relative, with_dots


class LinkFacts(NamedTuple):
    """Both are locations in the whole tree.

    Attributes:
        culprit: The chain or wrapper that changes the updates after the link, if one does.
        networks: The network that it averages, or all that it may. Empty if that is unknown.
    """

    culprit: str | None
    networks: tuple[str, ...] = ()


def encode(links: Mapping[str, LinkFacts]) -> dict[str, Any]:
    """The metadata for these links, which are given by their locations."""
    found = {
        "misplaced": {at: own.culprit for at, own in links.items() if own.culprit is not None},
        "networks": {at: list(own.networks) for at, own in links.items()},
    }
    return {key: entries for key, entries in found.items() if entries}


def read(whole: Index, location: str) -> LinkFacts | None:
    """None if the link was saved in another way, or by a release that noted only a wrong one."""
    file, home = whole.contents, ""
    while (key := relative(location, home).partition(".")[0]) in file.members:
        file, home = file.members[key], join(home, key)
    own = relative(location, home)
    culprit, networks = (_look_up(file.metadata.get(k), own) for k in ("misplaced", "networks"))
    if not isinstance(culprit, str) and not isinstance(networks, list):
        return None
    return LinkFacts(
        join(home, with_dots(culprit)) if isinstance(culprit, str) else None,
        tuple(join(home, with_dots(str(at))) for at in networks)
        if isinstance(networks, list)
        else (),
    )


def _look_up(entries: Any, location: str) -> Any:
    stored = entries.items() if isinstance(entries, dict) else ()
    return next((value for at, value in stored if with_dots(at) == location), None)
