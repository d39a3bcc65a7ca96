"""One real run: its trained weights P, their average E, an earlier copy and its optimizer."""

import copy

import safetensors.torch
import torch
from torch import nn


def network(seed):
    torch.manual_seed(seed)
    blocks = nn.Sequential(*(nn.Sequential(nn.Linear(12, 12), nn.LayerNorm(12)) for _ in range(2)))
    layers = {"stem_in": nn.Linear(5, 12), "blocks": blocks, "head": nn.Linear(12, 3)}
    return nn.ModuleDict(layers)


def train():
    model = network(0)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    average, history = copy.deepcopy(model.state_dict()), []
    for _ in range(30):
        history.append(copy.deepcopy(model.state_dict()))
        x = torch.randn(16, 5)
        optimizer.zero_grad()
        (model.head(model.blocks(model.stem_in(x))) - x[:, :3].sin()).square().mean().backward()
        optimizer.step()
        for name, tensor in model.state_dict().items():
            average[name].lerp_(tensor, 0.1)
    return dict(model.state_dict()), dict(average), history[15], optimizer.state_dict()


P, E, EARLIER, OPT = train()


STRANGER = network(1).state_dict()


def renamed(weights, form):
    """`{n}` is the name, `{i}` its position, and `{u}`, `{s}`, `{f}` the name without its dots."""
    spellings = {"u": "_", "s": "/", "f": ""}
    return {
        form.format(n=name, i=i, **{k: name.replace(".", v) for k, v in spellings.items()}): tensor
        for i, (name, tensor) in enumerate(weights.items())
    }


def count_tensors(node):
    if isinstance(node, dict | list):
        return sum(map(count_tensors, node.values() if isinstance(node, dict) else node))
    return isinstance(node, torch.Tensor)


def with_slot(field, tensors):
    state = {i: OPT["state"][i] | {field: tensor} for i, tensor in enumerate(tensors.values())}
    return OPT | {"state": state}


def module(*parts):
    return {"state_dict": {name: tensor for part in parts for name, tensor in part.items()}}


def save_folder(folder, files):
    for name, tree in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        (safetensors.torch.save_file if name.endswith("safetensors") else torch.save)(tree, path)
    return folder
