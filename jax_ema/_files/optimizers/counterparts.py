"""The table of optimizers that cross between PyTorch and Optax, in both directions."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

Settings = Mapping[str, Any]
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # Muon's usual coefficients.
_MOST_ITERATIONS = 99  # PyTorch's own limit for them.
_SMALL_EPS = 1e-7  # Where it is added moves a step by under 0.1%, for gradients from 1e-4 up.


@dataclasses.dataclass(frozen=True)
class Moment:
    """One tensor that an optimizer keeps for each parameter.

    Attributes:
        torch: Its key in PyTorch's state.
        optax: The classes of Optax's state that may hold it, and its field there.
        degree: The power of the gradient that it grows with.
        rate: The setting by which it decays, and its place if that is a pair.
        is_divisor: The update is divided by it, or by its root.
    """

    torch: str
    optax: tuple[str, ...]
    degree: int
    rate: tuple[str, int | None] | None = None
    is_divisor: bool = False

    @property
    def fields(self) -> list[tuple[str, str]]:
        """Each class that may hold it, paired with its field."""
        return [(state, self.optax[-1]) for state in self.optax[:-1]]


@dataclasses.dataclass(frozen=True)
class Counterpart:
    """How Optax does what a PyTorch optimizer does.

    Attributes:
        moments: A file may lack some, as SGD's does without momentum.
        source: Optax's links for a group's settings, as Python source.
        direction: PyTorch's update at rate 1, from the settings, the step, a gradient and the
            divisors' value, with all other moments at zero.
        decouples: Whether weight decay bypasses the moments.
        gradient: One for which `direction` holds. By default it is too small for any clipping.
        other_rule: Why no Optax chain has PyTorch's rule under these settings, if none has.
        difference: What Optax does otherwise without changing the course of a run, if anything.
    """

    moments: tuple[Moment, ...]
    source: Callable[[Settings], list[str]]
    direction: Callable[[Settings, int, float, float], float]
    decouples: bool = False
    difference: str | None = None
    gradient: float = 1e-6
    other_rule: Callable[[Settings], str | None] = lambda settings: None


def _call(function: str, *args: Any, **keywords: Any) -> str:
    texts = [*map(repr, args), *(f"{name}={value!r}" for name, value in keywords.items())]
    return f"optax.{function}({', '.join(texts)})"


def _penalty(s: Settings) -> list[str]:
    return [_call("add_decayed_weights", s["weight_decay"])] if s.get("weight_decay") else []


def _like_adam(function: str, s: Settings, **more: Any) -> str:
    return _call(function, s["lr"], b1=s["betas"][0], b2=s["betas"][1], eps=s["eps"], **more)


def _write_amsgrad(s: Settings) -> list[str]:
    if not s.get("decoupled_weight_decay"):
        return [*_penalty(s), _like_adam("amsgrad", s)]
    scale = _call("scale_by_amsgrad", *s["betas"], s["eps"])
    return [scale, *_penalty(s), _call("scale_by_learning_rate", s["lr"])]


def _write_rmsprop(s: Settings) -> list[str]:
    function = "scale_by_stddev" if s.get("centered") else "scale_by_rms"
    links = [*_penalty(s), _call(function, s["alpha"], s["eps"], eps_in_sqrt=False)]
    if s.get("momentum"):
        links.append(_call("trace", s["momentum"]))
    return [*links, _call("scale_by_learning_rate", s["lr"])]


def _write_adagrad(s: Settings) -> list[str]:
    rate = repr(s["lr"])
    if s.get("lr_decay"):
        rate = f"lambda step: {rate} / (1 + step * {s['lr_decay']!r})"
    return [*_penalty(s), f"optax.adagrad({rate}, 0.0, eps={s['eps'] ** 2:.6g})"]


def _compare_adagrads_eps(s: Settings) -> str | None:
    if not isinstance(s.get("eps"), int | float) or s["eps"] <= _SMALL_EPS:
        return None
    return f"Optax's Adagrad adds eps under the square root, which matters at eps={s['eps']!r}"


def _write_sgd(s: Settings) -> list[str]:
    options = {key: s[key] for key in ("momentum", "nesterov") if s.get(key)}
    damper = [_call("scale", float(f"{find_gain(s):.12g}"))] if find_gain(s) != 1 else []
    return [*_penalty(s), *damper, _call("sgd", s["lr"], **options)]


def find_gain(s: Settings) -> float:
    """The share of a gradient that enters SGD's momentum. Without momentum, nothing is dampened."""
    return 1 - float(s.get("dampening", 0)) if s.get("momentum") else 1.0


def _follow_sgd(s: Settings, step: int, gradient: float, divisor: float) -> float:
    return float(gradient * (1 + s["momentum"] if s.get("nesterov") else find_gain(s)))


def _follow_muon(s: Settings, step: int, gradient: float, divisor: float) -> float:
    """For a 2 by 2 matrix of equal values, whose one singular value the iteration works on."""
    (a, b, c), value = s.get("ns_coefficients", _NEWTON_SCHULZ), 1.0
    for _ in range(min(s.get("ns_steps", 5), _MOST_ITERATIONS)):
        value = a * value + b * value**3 + c * value**5
    return value / 2 * (0.2 * math.sqrt(2) if s.get("adjust_lr_fn") == "match_rms_adamw" else 1)


def _write_muon(s: Settings) -> list[str]:
    options = {"beta": s["momentum"], "weight_decay": s.get("weight_decay", 0.0)}
    options |= {key: s[key] for key in ("nesterov", "ns_steps") if key in s}
    if s.get("ns_coefficients", _NEWTON_SCHULZ) != _NEWTON_SCHULZ:
        options["ns_coeffs"] = s["ns_coefficients"]
    if s.get("adjust_lr_fn") == "match_rms_adamw":
        options["consistent_rms"] = 0.2
    return [_call("contrib.muon", s["lr"], **options)]


def _follow_adam(s: Settings, step: int, gradient: float, divisor: float) -> float:
    b1, b2 = s["betas"]
    variance = (b2 * divisor + (1 - b2) * gradient**2) / (1 - b2**step)
    return float((1 - b1) * gradient / (1 - b1**step) / (math.sqrt(variance) + s["eps"]))


def _follow_adamax(s: Settings, step: int, gradient: float, divisor: float) -> float:
    b1, b2 = s["betas"]
    return float((1 - b1) * gradient / (1 - b1**step) / max(b2 * divisor, gradient + s["eps"]))


def _follow_rmsprop(s: Settings, step: int, gradient: float, divisor: float) -> float:
    mean = (1 - s["alpha"]) * gradient if s.get("centered") else 0
    variance = s["alpha"] * divisor + (1 - s["alpha"]) * gradient**2 - mean**2
    return float(gradient / (math.sqrt(variance) + s["eps"]))


def _adam_moments(state: str) -> tuple[Moment, ...]:
    return (
        Moment("exp_avg", (state, "mu"), 1, ("betas", 0)),
        Moment("exp_avg_sq", (state, "nu"), 2, ("betas", 1), True),
    )


_ADAM = _adam_moments("ScaleByAdamState")
_RMS = ("ScaleByRmsState", "ScaleByRStdDevState")
COUNTERPARTS = {
    "Adam": Counterpart(_ADAM, lambda s: [*_penalty(s), _like_adam("adam", s)], _follow_adam),
    "AdamW": Counterpart(
        _ADAM,
        lambda s: [_like_adam("adamw", s, weight_decay=s["weight_decay"])],
        _follow_adam,
        True,
    ),
    "AMSGrad": Counterpart(
        (
            *_adam_moments("ScaleByAmsgradState"),
            Moment("max_exp_avg_sq", ("ScaleByAmsgradState", "nu_max"), 2, None, True),
        ),
        _write_amsgrad,
        _follow_adam,
        other_rule=lambda s: (
            "Optax's AMSGrad keeps the largest second moment after its bias correction, and "
            "PyTorch's the largest before it"
        ),
    ),
    "Adamax": Counterpart(
        (_ADAM[0], Moment("exp_inf", ("ScaleByAdamState", "nu"), 1, ("betas", 1), True)),
        lambda s: [*_penalty(s), _like_adam("adamax", s)],
        _follow_adamax,
    ),
    "SGD": Counterpart(
        (Moment("momentum_buffer", ("TraceState", "trace"), 1, ("momentum", None)),),
        _write_sgd,
        _follow_sgd,
    ),
    "RMSprop": Counterpart(
        (
            Moment("square_avg", (*_RMS, "nu"), 2, ("alpha", None), True),
            Moment("grad_avg", (_RMS[1], "mu"), 1, ("alpha", None)),
            Moment("momentum_buffer", ("TraceState", "trace"), 0, ("momentum", None)),
        ),
        _write_rmsprop,
        _follow_rmsprop,
    ),
    "Adagrad": Counterpart(
        (Moment("sum", ("ScaleByRssState", "sum_of_squares"), 2, None, True),),
        _write_adagrad,
        lambda s, step, gradient, divisor: (
            gradient
            / (math.sqrt(divisor + gradient**2) + s["eps"])
            / (1 + (step - 1) * s.get("lr_decay", 0))
        ),
        other_rule=_compare_adagrads_eps,
    ),
    "Lion": Counterpart(
        (Moment("exp_avg", ("ScaleByLionState", "mu"), 1, ("betas", 1)),),
        lambda s: [_call("lion", s["lr"], *s["betas"], weight_decay=s["weight_decay"])],
        lambda *_: 1.0,
        True,
    ),
    "Muon": Counterpart(
        (Moment("momentum_buffer", ("MuonState", "mu"), 1, ("momentum", None)),),
        _write_muon,
        _follow_muon,
        True,
        "Optax corrects the momentum's bias, and orthogonalises in the parameters' type where "
        "PyTorch uses bfloat16. The AdamW inside optax.contrib.muon uses Nesterov momentum.",
        gradient=1.0,
    ),
}


def decouples(kind: str, settings: Settings) -> bool | None:
    """Before PyTorch 2.6, nothing in a file tells Adam from AdamW."""
    if "amsgrad" in settings or kind == "Adam":
        return settings.get("decoupled_weight_decay")
    return COUNTERPARTS[kind].decouples
