"""Says why no rules were found: the port differs, the search gave up, or no rule has the words."""

import math

from jax_ema._base.errors import CheckpointError, listing
from jax_ema.pytorch._compare.comparison import Comparison
from jax_ema.pytorch._converting import mismatches
from jax_ema.pytorch._find_rules.printed_rules import Rules

_SMALL = 0.02  # An error that may be only rounding, or an approximation made on purpose.
_DIFFERS = "The port differs from PyTorch, under any rules. Correct it where this shows:"
_GAVE_UP = (
    "The search gave up, and the port may still be right. Either it differs where this shows, or "
    "it needs a rule there that the search cannot find. Write that one, and pass it as rules=."
)
_OTHER_WEIGHTS = (
    "The port matches with the model's own weights, but not with other weights, of which no two "
    "are alike. So it lacks a weight that is still at its initial value, or the search gave up on "
    "telling some apart. In that case, write their rule and pass it as rules=."
)


def explain_mismatch(result: Comparison, found: Rules, has_other_weights: bool) -> CheckpointError:
    if result._is_open:
        return CheckpointError(f"{result}\n{_show(found)}")
    verdict = _DIFFERS if result._is_proved else _OTHER_WEIGHTS if has_other_weights else _GAVE_UP
    lines = [verdict, str(result)]
    if result.error < _SMALL:
        enough = 10 ** math.ceil(math.log10(3 * max(result.error, result.tolerance)))
        lines.append(f"The difference is small. If it is intended, pass tolerance={enough:g}.")
    return CheckpointError("\n".join([*lines, _show(found)]))


def explain_lack_of_words(found: Rules, error: CheckpointError | None) -> CheckpointError:
    return CheckpointError(
        "The port is right, but the search gave up on writing all of its rules. Write the others, "
        "with a Link if need be, and pass them as rules=."
        + (listing("no rule was found for", found.unwritten) or f"\n{error}")
        + f"\n{_show(found)}"
    )


def explain_unreached(found: Rules) -> CheckpointError:
    return CheckpointError(
        "The inputs never reach some of the port's weights, which would keep their random start. "
        "Pass inputs or a forward= that do, or rules= with a rename or an ignore for each."
        + listing("leaves", mismatches.shorten(found.unreached))
        + f"\n{_show(found)}"
    )


def explain_unpaired(found: Rules) -> CheckpointError:
    return CheckpointError(
        "The inputs reach weights that only one model has. The outputs that both give agree, but a "
        "conversion would lose those weights. Give both models the same layers. If the difference "
        "is intended, name the weights in an ignore rule of your own, in rules=."
        + listing("weights", mismatches.shorten(found.unpaired))
        + f"\n{_show(found)}"
    )


def _show(found: Rules) -> str:
    return f"The closest rules, to paste and repair:\n{found.show_draft()}"
