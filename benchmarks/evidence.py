"""How often the values say which of two copies is ahead, on runs that this script trains.

Usage: python benchmarks/evidence.py

Each trial is a real file with two copies under keys that say nothing, beside the optimizer. Each
average is also saved under its right name, where the values must not doubt that.
"""

import collections
import copy
import math
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import transformers
from measure import machine, table
from torch import nn

import jax_ema

Task = tuple[Callable[[], nn.Module], Callable[[nn.Module], torch.Tensor]]
State = dict[str, torch.Tensor]
DECAYS = (0.9, 0.99, 0.999, 0.9999)
# The learning rate's share of its peak, by the share of the run that is done.
COURSES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1,
    "cosine": lambda done: (1 + math.cos(math.pi * done / 1.05)) / 2,
    "cosine to zero": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "sudden falls": lambda done: 0.1 ** ((done > 0.24) + (done > 0.45) + (done > 0.9)),
}
TEXT = "".join(file.read_text() for file in sorted(Path(torch.nn.__file__).parent.glob("*.py")))


def windows(tokens: torch.Tensor, count: int, length: int) -> torch.Tensor:
    return tokens[torch.randint(len(tokens) - length, (count, 1)) + torch.arange(length)]


def transformer() -> Task:
    """Predicts the next byte of PyTorch's own source."""
    tokens = torch.tensor(list(TEXT.encode("ascii", "ignore")))
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=128, num_hidden_layers=3, **sizes)

    def loss(model: nn.Module) -> torch.Tensor:
        return model(batch := windows(tokens, 8, 32), labels=batch).loss

    return lambda: transformers.LlamaForCausalLM(config), loss


def convolutional() -> Task:
    """Takes the noise out of smooth random images."""

    def make() -> nn.Module:
        blocks = [
            (nn.Conv2d(n, 24, 3, padding=1), nn.BatchNorm2d(24), nn.SiLU()) for n in (3, 24, 24)
        ]
        return nn.Sequential(*(layer for block in blocks for layer in block), nn.Conv2d(24, 3, 1))

    def loss(model: nn.Module) -> torch.Tensor:
        images = nn.functional.interpolate(torch.randn(8, 3, 4, 4), 12, mode="bicubic")
        noise = torch.randn_like(images)
        return (model(images + noise * torch.rand(8, 1, 1, 1)) - noise).square().mean()

    return make, loss


def published() -> Task:
    """Fine-tunes all-MiniLM-L6-v2 to match the two halves of a passage."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokens = torch.tensor(
        transformers.AutoTokenizer.from_pretrained(name)(TEXT[:200_000]).input_ids
    )

    def loss(model: nn.Module) -> torch.Tensor:
        halves = windows(tokens, 8, 24).reshape(16, 12)
        left, right = model(halves).last_hidden_state.mean(1).reshape(8, 2, -1).unbind(1)
        return nn.functional.cross_entropy(left @ right.T, torch.arange(8))

    return lambda: transformers.AutoModel.from_pretrained(name).train(), loss


def trials(
    task: Task, kind: str, rate: float, steps: int, course: str
) -> Iterator[tuple[str, dict]]:
    """Files' contents. In each, `trained` is the trained copy until the keys are hidden."""
    make, loss = task
    model = make()
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == m]} for m in (True, False)
    ]
    optimizer = (
        torch.optim.AdamW(groups, rate) if kind == "AdamW" else torch.optim.SGD(groups, rate, 0.9)
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: COURSES[course](n / steps))
    first = best = copy.deepcopy(model.state_dict())
    averages = {decay: copy.deepcopy(first) for decay in DECAYS}
    stranger = type(model)(model.config) if hasattr(model, "config") else make()
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        now = model.state_dict()
        floats = [name for name in now if now[name].is_floating_point()]
        for decay, average in averages.items():
            torch._foreach_lerp_([average[k] for k in floats], [now[k] for k in floats], 1 - decay)
        if step % (steps // 4) == 0:
            rest = {"trained": now, "optimizer": optimizer.state_dict()}
            yield from ((f"Average, decay {d}", rest | {"b": averages[d]}) for d in DECAYS)
            yield "Decoy: an earlier snapshot named best_state", rest | {"best_state": best}
            yield "Decoy: the frozen start, named ref_model", rest | {"ref_model": first}
            yield "Decoy: an unrelated model", rest | {"b": stranger.state_dict()}
            best = copy.deepcopy(now)


def verdict(contents: dict, path: Path, swap: bool) -> str:
    trained, other = ("b", "a") if swap else ("a", "b")
    keys = {"trained": trained, "b": other} if "b" in contents else {"trained": "model"}
    torch.save(dict(sorted((keys.get(k, k), v) for k, v in contents.items())), path)
    try:
        roles = {part.location: part.role for part in jax_ema.read(path).parts}
    except jax_ema.CheckpointError:
        return "unsure"
    if "ema" not in roles.values():
        return "unsure"
    return "right" if "b" in contents and roles[f"{other}/*"] == "ema" else "wrong"


def judge_named(contents: dict, path: Path) -> str:
    torch.save(
        {"model": contents["trained"], "ema": contents["b"], "opt": contents["optimizer"]}, path
    )
    try:
        jax_ema.read(path).ema(buffers="stored")
    except jax_ema.CheckpointError:
        return "refused"
    return "right"


def main() -> None:
    small = [("AdamW", 3e-4), ("AdamW", 2e-3), ("SGD", 0.03)]
    runs = [(t, *o, 1600, c) for t in (transformer, convolutional) for o in small for c in COURSES]
    runs += [(published, "AdamW", 2e-5, 120, "constant"), (published, "SGD", 1e-3, 120, "cosine")]
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    named: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        for seed, (task, *options) in enumerate(runs):
            torch.manual_seed(seed)
            for number, (case, contents) in enumerate(trials(task(), *options)):
                found = verdict(contents, Path(scratch, "run.pt"), bool(number % 2))
                counts[case][found] += 1
                if case.startswith("Average"):
                    counts[f"Average, rate: {options[-1]}"][found] += 1
                    counts["Average, all"][found] += 1
                    named[options[-1]][judge_named(contents, Path(scratch, "run.pt"))] += 1
            print(task.__name__, *options, dict(counts["Average, all"]), file=sys.stderr)
    rows = [(k, c.total(), c["right"], c["unsure"], c["wrong"]) for k, c in sorted(counts.items())]
    table(["The other copy", "Files", "Found to trail", "No average claimed", "Wrong"], rows)
    rows = [(k, c.total(), c["right"], c["refused"]) for k, c in named.items()]
    table(["Rightly named, by rate", "Files", "Taken", "Refused"], rows)


if __name__ == "__main__":
    machine()
    main()
