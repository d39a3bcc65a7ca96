"""One of two ranks that train with FSDP2, and load and save with torch.distributed.checkpoint.

Usage: python fsdp_run.py STEPS TARGET [SOURCE] RANK, in a folder that has x.pt and start.pt.
"""

import os
import sys

import ranks
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

steps, target, *source, rank = sys.argv[1:]
group = f"file://{os.path.abspath(target)}.group"
torch.distributed.init_process_group("gloo", group, rank=int(rank), world_size=2)
model = nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Linear(4, 4), "c": nn.Linear(4, 2)})
model.register_buffer("pos", torch.zeros(4))
model.load_state_dict(torch.load("start.pt"))
mesh = init_device_mesh("cpu", (2,))
for layer in model.values():
    fully_shard(layer, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
average = {name: tensor.clone() for name, tensor in model.state_dict().items()}


def gather(step):
    weights, moments = states.get_state_dict(model, optimizer)
    return {"model": weights, "ema": average, "optimizer": moments, "step": step}


run = gather(250)  # The counter then outgrows one byte of its pickle.
if source:
    dcp.load(run, checkpoint_id=source[0])
    parts = {"model_state_dict": run["model"], "optim_state_dict": run["optimizer"]}
    states.set_state_dict(model, optimizer, **parts)
else:
    for state in optimizer.state.values():
        state["step"].fill_(250)
for _ in range(int(steps)):
    optimizer.zero_grad()
    hidden = torch.tanh(model.b(torch.tanh(model.a(torch.load("x.pt") + model.pos))))
    ((model.c(hidden) - 1) ** 2).mean().backward()
    optimizer.step()
    for name, tensor in model.state_dict().items():
        average[name].lerp_(tensor, 0.1)
dcp.save(gather(run["step"] + int(steps)), checkpoint_id=target)
ranks.leave()
