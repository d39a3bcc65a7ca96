"""What a caller can say about a conversion. One list of rules serves both directions.

A pattern is a dotted name, and matches whole segments. `{i}` stands for one segment or part of
one, and `*` for anything.
"""

import dataclasses
import functools
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeVar

from jax_ema._layers import kinds
from jax_ema._layers.kinds import Kind, Link


class Rule:
    """One statement about a conversion, made by `rename`, `ignore`, `tie`, `kind` or their kin."""


@dataclasses.dataclass(frozen=True)
class Rename(Rule):
    torch: str
    flax: str
    part: int | None = None  # Its place in a packed tensor.
    axis: int | None = None  # Of the leaves, where they are stacked.


@dataclasses.dataclass(frozen=True)
class Ignore(Rule):
    pattern: str


@dataclasses.dataclass(frozen=True)
class Within(Rule):
    prefix: str


@dataclasses.dataclass(frozen=True)
class Tie(Rule):
    a: str
    b: str


@dataclasses.dataclass(frozen=True)
class KindOf(Rule):
    pattern: str | type
    kind: Kind


@dataclasses.dataclass(frozen=True)
class Traced(Rule):
    """A Linen module that was seen at a path. It stands in for the class that variables lack."""

    path: tuple[str, ...]
    module: Any = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class Several(Rule):
    rules: tuple[Rule, ...]


def rename(torch: str, flax: str) -> Rule:
    """Says that the part of a name spelled `torch` in PyTorch is spelled `flax` in Flax.

    It applies anywhere in a name, or only at the start if `flax` begins with `^`. Where several
    apply at one place, the longest wins.

    >>> from jax_ema import pytorch
    >>> rule = pytorch.rename("transformer.h.{i}", "blocks.{i}")
    """
    if _placeholders(torch) != _placeholders(flax) or "*" in torch + flax:
        raise ValueError(
            f"{torch!r} and {flax!r} must have the same placeholders, and no `*`. "
            "For blocks that are stacked for scan, use stack()."
        )
    return Rename(_dotted(torch), _dotted(flax))


def split(torch: str, flax: Sequence[str]) -> Rule:
    """Says that one PyTorch layer's outputs are those of several Flax layers, one after another.

    >>> from jax_ema import pytorch
    >>> rule = pytorch.split("attn.qkv", ["attn.q", "attn.k", "attn.v"])
    """
    if isinstance(flax, str) or len(flax) < 2:
        raise ValueError(f"split needs a list of two or more Flax names, not {flax!r}.")
    return Several(tuple(Rename(_dotted(torch), _dotted(n), part) for part, n in enumerate(flax)))


def stack(torch: str, flax: str, *, axis: int = 0) -> Rule:
    """Says that numbered PyTorch blocks are one Flax block, stacked for `scan` on an axis.

    >>> from jax_ema import pytorch
    >>> rule = pytorch.stack("blocks.{i}", "blocks")
    """
    if len(_placeholders(torch) - _placeholders(flax)) != 1:
        raise ValueError(
            f'stack needs one placeholder for the index, as in "blocks.{{i}}", not {torch!r}.'
        )
    return Rename(_dotted(torch), _dotted(flax), axis=axis)


def ignore(pattern: str) -> Rule:
    """Leaves out whatever is under a name, on both sides. Flax leaves keep their values.

    The pattern matches from the start of a name, or anywhere if it matches no name's start.
    """
    return Ignore(_dotted(pattern))


def within(prefix: str) -> Rule:
    """Says that the Flax model is the sub-model at a PyTorch prefix. The rest is left out."""
    return Within(_dotted(prefix))


def tie(a: str, b: str) -> Rule:
    """Says that two PyTorch names are one weight, so that either side may have only one of them."""
    return Tie(_dotted(a), _dotted(b))


def kind(pattern: str | type, kind: str | Sequence[Link]) -> Rule:
    """Sets the kind of the layers with a name (on either side), or of a class.

    Args:
        pattern: A layer's whole name or, if no layer has that name, its end.
        kind: linear, gpt2_conv1d, conv, conv_transpose, embedding, norm, attention,
            gpt2_attention, lstm, gru or bare; or a list of `Link`s, for a kind of your own.
    """
    pattern = pattern if isinstance(pattern, type) else _layer_name(pattern)
    if isinstance(kind, str) and kind in kinds.KINDS:
        return KindOf(pattern, kinds.KINDS[kind])
    if not isinstance(kind, Sequence) or not all(isinstance(link, Link) for link in kind):
        raise ValueError(f"A kind is one of {list(kinds.KINDS)} or a list of Links, not {kind!r}.")
    links: list[Any] = list(kind)
    return KindOf(pattern, lambda shapes: iter(links))


def flatten(pattern: str, features: Sequence[int]) -> Rule:
    """Says that a linear layer reads a flattened feature map of `(channels, *space)`.

    PyTorch flattens with the channels first and Flax with them last, so the rows are reordered.
    """
    return KindOf(
        _layer_name(pattern), functools.partial(kinds.flattened, features=tuple(features))
    )


def _dotted(pattern: str) -> str:
    if not isinstance(pattern, str):
        raise TypeError(f"A pattern is a string, not {pattern!r}.")
    return pattern.replace("/", ".").strip(".")


def _layer_name(pattern: str) -> str:
    return re.sub(r"(^|\.)(weight|kernel)$", "", _dotted(pattern))


def _placeholders(pattern: str) -> set[str]:
    return set(re.findall(r"\{(\w+)\}", pattern))


Some = TypeVar("Some", bound=Rule)


def of_type(rules: Iterable[Any], cls: type[Some]) -> list[Some]:
    found: list[Some] = []
    for rule in [rules] if isinstance(rules, Rule) else rules:
        if not isinstance(rule, Rule):
            raise TypeError(
                f"rules must be a list of rules such as rename(...), but holds {rule!r}."
            )
        found += of_type(rule.rules, cls) if isinstance(rule, Several) else []
        found += [rule] if isinstance(rule, cls) else []
    return found


@functools.cache
def regex(pattern: str) -> re.Pattern[str]:
    """Matches up to the end of a segment. An index may also be spelled `_0` or `.layers.0`."""
    text, seen = "", set()
    for token in re.findall(r"\{\w+\}|.", pattern.lstrip("^")):
        if token[0] == "{" and len(token) > 1:
            text += f"(?P={token[1:-1]})" if token in seen else f"(?P<{token[1:-1]}>[^.]+?)"
            seen.add(token)
        elif token == ".":
            text += r"(?:\.layers[._](?=\d)|\.|_(?=\d))"
        else:
            text += ".*" if token == "*" else re.escape(token)
    return re.compile(text + r"(?=\.|$)")


def select(pattern: str, names: Collection[str], whole: bool = False) -> set[str]:
    """The names that match from their start or, if none does, from any segment."""
    for compiled in (regex(pattern), regex("*." + pattern))[: 1 if pattern[:1] == "^" else 2]:
        if found := set(filter(compiled.fullmatch if whole else compiled.match, names)):
            return found
    return set()
