"""One of two ranks that train with FSDP, and save in each of torch.distributed's forms.

Usage: python dcp_run.py FOLDER RANK
"""

import sys

import ranks
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

folder, rank = sys.argv[1:]
torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=int(rank), world_size=2)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 1))
fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
optimizer = torch.optim.AdamW(model.parameters())
average = {name: tensor.clone() for name, tensor in model.state_dict().items()}
model(torch.randn(4, 3)).sum().backward()
optimizer.step()


def run(flat=False):
    options = states.StateDictOptions(flatten_optimizer_state_dict=flat)
    moments = states.get_optimizer_state_dict(model, optimizer, options=options)
    return {"model": model.state_dict(), "ema": average, "optimizer": moments}


dcp.save(run(flat=True), checkpoint_id=f"{folder}/flat")
dcp.save(run(), checkpoint_id=f"{folder}/no_collectives", use_collectives=False)
form = SerializationFormat.SAFETENSORS
dcp.save(
    run(), storage_writer=dcp.FileSystemWriter(f"{folder}/safetensors", serialization_format=form)
)
writer = dcp.HuggingFaceStorageWriter(f"{folder}/hugging_face", save_distributed=True)
dcp.save(model.state_dict(), storage_writer=writer)
whole = {key: {k: t.full_tensor() for k, t in run()[key].items()} for key in ("model", "ema")}
whole["exp_avg"] = {
    k: optimizer.state[p]["exp_avg"].full_tensor() for k, p in model.named_parameters()
}
if rank == "0":
    torch.save(whole, f"{folder}/expected.pt")
ranks.leave()
