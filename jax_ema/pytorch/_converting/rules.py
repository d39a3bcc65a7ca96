"""What a caller can say about a conversion. One list of rules serves both directions."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

from jax_ema.pytorch._converting import kinds
from jax_ema.pytorch._converting.axes import Formula
from jax_ema.pytorch._converting.kinds import Kind, Link
from jax_ema.pytorch._converting.patterns import dotted, layer_name, placeholders


class Rule:
    """One statement about a conversion, made by `rename`, `ignore`, `tie`, `kind` or their kin."""

    _source: str | None = None  # The call that made it, unless that was given code.


_Maker = TypeVar("_Maker", bound=Callable[..., Rule])


def _keep_source(make: _Maker) -> _Maker:
    """Lets `find_rules` print a rule as the call that made it, less the default arguments."""

    @functools.wraps(make)
    def wrapped(*args: Any, **keywords: Any) -> Rule:
        rule, defaults = make(*args, **keywords), make.__kwdefaults__ or {}
        given = {k: v for k, v in keywords.items() if k not in defaults or defaults[k] != v}
        with contextlib.suppress(TypeError):  # A class or a Link has no spelling.
            texts = [*map(_spell, args), *(f"{k}={_spell(v)}" for k, v in given.items())]
            object.__setattr__(rule, "_source", f"pytorch.{make.__name__}({', '.join(texts)})")
        return rule

    return cast(_Maker, wrapped)


def _spell(value: Any) -> str:
    return repr(value) if value is None or isinstance(value, bool) else json.dumps(value)


@dataclasses.dataclass(frozen=True)
class Packing:
    """How several layers' outputs lie in one tensor."""

    part: int | None = None  # Where PyTorch has the one tensor: this Flax layer's place in it.
    pieces: tuple[str, ...] = ()  # Where Flax has it: PyTorch's layers.
    sizes: tuple[int, ...] | None = None
    heads: int = 1
    axis: int | None = None


@dataclasses.dataclass(frozen=True)
class Rename(Rule):
    torch: str
    flax: str
    packing: Packing | None = None
    axis: int | None = None  # Of the leaves, where they are stacked.
    under: str = ""


@dataclasses.dataclass(frozen=True)
class Rearrange(Rule):
    pattern: str
    formula: Formula


@dataclasses.dataclass(frozen=True)
class Reorder(Rule):
    pattern: str
    formula: Formula
    axis: int


@dataclasses.dataclass(frozen=True)
class Zeros(Rule):
    pattern: str
    drop: bool


@dataclasses.dataclass(frozen=True)
class Lora(Rule):
    scale: float
    pattern: str | None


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


@_keep_source
def rename(torch: str, flax: str, *, under: str = "") -> Rule:
    """Says that the part of a name spelled `torch` in PyTorch is spelled `flax` in Flax.

    It applies anywhere in a name, or only at the start if `flax` begins with `^`. Where several
    apply at one place, the longest wins. `under` confines it to one part of the Flax model.

    >>> from jax_ema import pytorch
    >>> rule = pytorch.rename("transformer.h.{i}", "blocks.{i}")

    Args:
        torch: PyTorch's spelling. `{i}` stands for a segment or part of one.
        flax: Flax's spelling, with the same placeholders.
        under: The start of the Flax names to which it applies.

    Returns:
        The rule, for a `rules=` list.

    Raises:
        ValueError: The placeholders differ.
    """
    if placeholders(torch) != placeholders(flax) or "*" in torch + flax:
        raise ValueError(
            f"{torch!r} and {flax!r} must have the same placeholders, and no `*`. "
            "For blocks that are stacked for scan, use stack()."
        )
    return Rename(dotted(torch), dotted(flax), under=dotted(under))


@_keep_source
def split(
    torch: str, flax: Sequence[str], *, heads: int = 1, axis: int | None = None, under: str = ""
) -> Rule:
    """Says that one PyTorch layer's outputs are those of several Flax layers, one after another.

    >>> from jax_ema import pytorch
    >>> rule = pytorch.split("attn.qkv", ["attn.q", "attn.k", "attn.v"])

    Args:
        torch: PyTorch's layer.
        flax: The Flax layers, in the order of its outputs.
        heads: Where the layers take turns head by head, as in GPT-NeoX: the number of turns.
        axis: The PyTorch tensors' axis of outputs, where the layers' kind does not tell it.
        under: As in `rename`.

    Returns:
        The rule, for a `rules=` list.

    Raises:
        ValueError: There are fewer than two Flax layers.
    """
    _check_packing("split", flax, heads)
    parts = ((dotted(n), Packing(part, heads=heads, axis=axis)) for part, n in enumerate(flax))
    return Several(tuple(Rename(dotted(torch), *part, under=dotted(under)) for part in parts))


@_keep_source
def fuse(
    torch: Sequence[str],
    flax: str,
    *,
    sizes: Sequence[int] | None = None,
    heads: int = 1,
    axis: int | None = None,
    under: str = "",
) -> Rule:
    """Says that one Flax layer's outputs are those of several PyTorch layers, one after another.

    >>> from jax_ema import pytorch
    >>> rule = pytorch.fuse(["gate_proj", "up_proj"], "gate_up")

    Args:
        torch: PyTorch's layers, in the order of their outputs.
        flax: The Flax layer.
        sizes: Each layer's number of outputs. An export without `like` needs it if they differ.
        heads: As in `split`.
        axis: As in `split`.
        under: As in `rename`.

    Returns:
        The rule, for a `rules=` list.

    Raises:
        ValueError: There are fewer than two layers, or not a size for each.
    """
    _check_packing("fuse", torch, heads)
    if sizes is not None and len(sizes) != len(torch):
        raise ValueError(f"sizes must have a number for each of {list(torch)}, not {sizes!r}.")
    pieces = tuple(map(dotted, torch))
    packing = Packing(None, pieces, None if sizes is None else tuple(sizes), heads, axis)
    return Rename(pieces[0], dotted(flax), packing, under=dotted(under))


def _check_packing(rule: str, names: Sequence[str], heads: int) -> None:
    if isinstance(names, str) or len(names) < 2:
        raise ValueError(f"{rule} needs a list of two or more names, not {names!r}.")
    if not isinstance(heads, int) or heads < 1:
        raise ValueError(f"heads must be a positive whole number, not {heads!r}.")


@_keep_source
def rearrange(flax: str, formula: str, **sizes: int) -> Rule:
    """Says how a Flax leaf's axes come from its PyTorch tensor's, in the notation of einops.

    >>> from jax_ema import pytorch
    >>> rule = pytorch.rearrange("attn.wq", "(heads size) width -> width heads size")

    Args:
        flax: The leaf's whole name or, if no leaf has that name, its end.
        formula: PyTorch's axes, an arrow, and Flax's.
        sizes: Of the axes that the leaf's shape does not settle.

    Returns:
        The rule, for a `rules=` list.

    Raises:
        ValueError: The formula does not name each axis once on either side.
    """
    return Rearrange(dotted(flax), Formula.parse(formula, sizes))


@_keep_source
def reorder(torch: str, formula: str, *, axis: int = 0, **sizes: int | Sequence[int]) -> Rule:
    """Says that Flax has a PyTorch layer's outputs in another order.

    >>> from jax_ema import pytorch
    >>> rule = pytorch.reorder("qkv", "part head i -> head part i", part=3, head=12)
    >>> rule = pytorch.reorder("modulation", "part i -> part i", part=[1, 0])

    Args:
        torch: A layer, or one tensor.
        formula: The axis as factors, in PyTorch's order and then in Flax's.
        axis: Of PyTorch's tensors; 1 for a linear layer's inputs.
        sizes: Of all the factors but one. A list in place of a size gives the order in which Flax
            takes that factor's entries, as `[1, 0]` does for scale and shift.

    Returns:
        The rule, for a `rules=` list.

    Raises:
        ValueError: The formula does not name each factor once on either side.
    """
    return Reorder(dotted(torch), Formula.parse(formula, sizes), axis)


@_keep_source
def zeros(torch: str, *, drop: bool = False) -> Rule:
    """Says that PyTorch's layer has no such tensor, such as a bias, so Flax's is zero.

    An export raises if Flax's is no longer zero, unless `drop` is set.

    Args:
        torch: The name that the tensor would have.
        drop: Whether an export may lose a value there.

    Returns:
        The rule, for a `rules=` list.
    """
    return Zeros(dotted(torch), drop)


@_keep_source
def lora(scale: float, pattern: str | None = None) -> Rule:
    """Says that `nnx.LoRA` and `nnx.LoRALinear` layers are PEFT's adapters.

    Args:
        scale: PEFT's `lora_alpha / r`. NNX has no scale, so it goes into `lora_b`. Pass 1 if your
            own code applies it.
        pattern: The layers that have this scale, on either side; by default all the rest.

    Returns:
        The rule, for a `rules=` list.

    Raises:
        ValueError: The scale is 0 or not finite.
    """
    if not isinstance(scale, int | float) or not 0 < abs(scale) < float("inf"):
        raise ValueError(f"scale is lora_alpha / r, a finite number other than 0, not {scale!r}.")
    return Lora(scale, None if pattern is None else dotted(pattern))


@_keep_source
def stack(torch: str, flax: str, *, axis: int = 0) -> Rule:
    """Says that numbered PyTorch blocks are one Flax block, stacked for `scan` on an axis.

    >>> from jax_ema import pytorch
    >>> rule = pytorch.stack("blocks.{i}", "blocks")

    Args:
        torch: The blocks' name, with a placeholder for the index.
        flax: The stacked block.
        axis: The leaves' axis of blocks.

    Returns:
        The rule, for a `rules=` list.

    Raises:
        ValueError: There is not exactly one placeholder for the index.
    """
    if len(placeholders(torch) - placeholders(flax)) != 1:
        raise ValueError(
            f'stack needs one placeholder for the index, as in "blocks.{{i}}", not {torch!r}.'
        )
    return Rename(dotted(torch), dotted(flax), axis=axis)


@_keep_source
def ignore(pattern: str) -> Rule:
    """Leaves out whatever is under a name, on both sides. Flax leaves keep their values.

    The pattern matches from the start of a name, or anywhere if it matches no name's start.

    Args:
        pattern: A name on either side, which may have `{i}` and `*`.

    Returns:
        The rule, for a `rules=` list.
    """
    return Ignore(dotted(pattern))


@_keep_source
def within(prefix: str) -> Rule:
    """Says that the Flax model is the sub-model at a PyTorch prefix. The rest is left out.

    Args:
        prefix: The sub-model's dotted name.

    Returns:
        The rule, for a `rules=` list.
    """
    return Within(dotted(prefix))


@_keep_source
def tie(a: str, b: str) -> Rule:
    """Says that two PyTorch names are one weight, so that either side may have only one of them.

    Args:
        a: A tensor's or a layer's name.
        b: The other's.

    Returns:
        The rule, for a `rules=` list.
    """
    return Tie(dotted(a), dotted(b))


@_keep_source
def kind(pattern: str | type, kind: str | Sequence[Link]) -> Rule:
    """Sets the kind of the layers with a name (on either side), or of a class.

    Args:
        pattern: A layer's whole name or, if no layer has that name, its end.
        kind: linear, gpt2_conv1d, conv, conv_transpose, embedding, norm, offset_norm, attention,
            gpt2_attention, lstm, gru or bare; or your own, as a list of `Link`s.

    Returns:
        The rule, for a `rules=` list.

    Raises:
        ValueError: There is no kind of that name.
    """
    pattern = pattern if isinstance(pattern, type) else layer_name(pattern)
    if isinstance(kind, str) and kind in kinds.KINDS:
        return KindOf(pattern, kinds.KINDS[kind])
    if not isinstance(kind, Sequence) or not all(isinstance(link, Link) for link in kind):
        raise ValueError(f"A kind is one of {list(kinds.KINDS)} or a list of Links, not {kind!r}.")
    links: list[Any] = list(kind)
    return KindOf(pattern, lambda shapes: iter(links))


@_keep_source
def flatten(pattern: str, features: Sequence[int]) -> Rule:
    """Says that a linear layer reads a flattened feature map of `(channels, *space)`.

    PyTorch flattens with the channels first and Flax with them last, so the rows are reordered.

    Args:
        pattern: The layer's name, on either side.
        features: The map's shape in PyTorch, less the batch.

    Returns:
        The rule, for a `rules=` list.
    """
    return KindOf(layer_name(pattern), functools.partial(kinds.flattened, features=tuple(features)))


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
