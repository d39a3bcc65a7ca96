"""Small PyTorch models, really trained in the ways that have misled the reader."""

import copy
import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import nn

State = dict[str, torch.Tensor]
DECAYS = (0.9, 0.99, 0.995, 0.9999)
STEPS, GAP = 600, 30


def backbone(norm: Callable[[int], nn.Module] = nn.LayerNorm) -> nn.Module:
    return nn.Sequential(nn.Linear(16, 48), norm(48), nn.ReLU(), nn.Linear(48, 32), nn.ReLU())


class Classifier(nn.Module):
    def __init__(self, body: nn.Module, head_std: float | None = None) -> None:
        super().__init__()
        self.body, self.head = body, nn.Linear(32, 10)
        if head_std is not None:
            nn.init.normal_(self.head.weight, std=head_std)
            nn.init.zeros_(self.head.bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(x))


class LowRank(nn.Module):
    """A frozen layer with an adapter, whose second factor starts at zero."""

    def __init__(self) -> None:
        super().__init__()
        self.base = nn.Linear(16, 32).requires_grad_(False)
        self.down, self.up = nn.Linear(16, 4, bias=False), nn.Linear(4, 32, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + self.up(self.down(x))


class Codebook(nn.Module):
    """Each code is the running sum of its inputs over their running number."""

    def __init__(self, word: str) -> None:
        super().__init__()
        self.sum_name = f"embed_{word}"
        self.register_buffer("cluster_size", torch.ones(128))
        self.register_buffer("embed", 0.2 * torch.randn(128, 32))
        self.register_buffer(self.sum_name, self.embed.clone())

    @torch.no_grad()
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        chosen = nn.functional.one_hot(torch.cdist(x, self.embed).argmin(1), 128).float()
        sums = self.get_buffer(self.sum_name).lerp_(chosen.T @ x, 0.001)
        self.embed.copy_(sums / self.cluster_size.lerp_(chosen.sum(0), 0.001)[:, None])
        return chosen @ self.embed


class Quantised(nn.Module):
    def __init__(self, word: str) -> None:
        super().__init__()
        self.encoder, self.layers = backbone(), nn.ModuleList(Codebook(word) for _ in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rest = hidden = self.encoder(x)
        for codebook in self.layers:
            rest = rest - codebook(rest.detach())
        return hidden - rest.detach()


class Towers(nn.Module):
    """Two towers from one start."""

    def __init__(self, names: tuple[str, str], trains_both: bool = True) -> None:
        super().__init__()
        first = backbone()
        self.add_module(names[0], first)
        self.add_module(names[1], copy.deepcopy(first).requires_grad_(trains_both))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        first, second = self.children()
        return first(x) + second(x.flip(1))


def _probe(head_std: float | None) -> nn.Module:
    return Classifier(backbone().requires_grad_(False), head_std)


MODELS: dict[str, Callable[[], nn.Module]] = {
    "whole model": lambda: Classifier(backbone()),
    "batch norm": lambda: Classifier(backbone(nn.BatchNorm1d)),
    "new head": lambda: _probe(None),
    "small new head": lambda: _probe(0.01),
    "zero new head": lambda: _probe(0),
    "adapter": lambda: Classifier(LowRank()),
    "quantiser with embed_avg": lambda: Classifier(Quantised("avg")),
    "quantiser with embed_ema": lambda: Classifier(Quantised("ema")),
    "two towers": lambda: Classifier(Towers(("query", "passage"))),
    "a frozen tower": lambda: Classifier(Towers(("control", "base"), trains_both=False)),
    "a tower called avg": lambda: Classifier(Towers(("branch", "branch_avg"))),
}
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "AdamW": functools.partial(torch.optim.AdamW, lr=2e-3),
    "SGD": functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9),
    "RMSprop": functools.partial(torch.optim.RMSprop, lr=3e-4, momentum=0.9),
}
_SCHEDULERS = torch.optim.lr_scheduler
RATES: dict[str, Callable[[torch.optim.Optimizer], _SCHEDULERS.LRScheduler]] = {
    "constant": lambda optimizer: _SCHEDULERS.ConstantLR(optimizer, 1.0),
    "cosine": lambda optimizer: _SCHEDULERS.CosineAnnealingLR(optimizer, STEPS),
    "warm restarts": lambda optimizer: _SCHEDULERS.CosineAnnealingWarmRestarts(optimizer, 180),
}


@dataclasses.dataclass(frozen=True)
class Moment:
    """A run at one step. `averages` are by decay, and `trainable` the names of what it trains."""

    step: int
    trained: State
    averages: dict[float, State]
    optimizer: dict
    trainable: list[str]


@functools.lru_cache(4)
def train(model_name: str, optimizer_name: str, rate_name: str, seed: int = 0) -> list[Moment]:
    """The run after every `GAP` steps. Each average starts as a copy, and covers all floats."""
    torch.manual_seed(0)
    inputs = torch.randn(2048, 16)
    labels = (inputs @ torch.randn(16, 10) + 2 * torch.randn(2048, 10)).argmax(1)
    torch.manual_seed(seed + 1)
    model = MODELS[model_name]()
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizer = OPTIMIZERS[optimizer_name](trainable.values())
    scheduler, live = RATES[rate_name](optimizer), model.state_dict()
    floats = [name for name, tensor in live.items() if tensor.is_floating_point()]
    averages, moments = {decay: copy.deepcopy(live) for decay in DECAYS}, []
    for step in range(1, STEPS + 1):
        rows = torch.randint(len(inputs), (32,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
        optimizer.step()
        scheduler.step()
        for decay, average in averages.items():
            torch._foreach_lerp_([average[k] for k in floats], [live[k] for k in floats], 1 - decay)
        if step % GAP == 0:
            saved = copy.deepcopy((live, averages, optimizer.state_dict()))
            moments.append(Moment(step, *saved, list(trainable)))
    return moments
