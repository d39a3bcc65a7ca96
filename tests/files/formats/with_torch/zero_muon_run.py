"""One of two ranks that train with DeepSpeed's Muon under ZeRO 1 and 2, and save at two steps.

zero_muon.tar.xz is its output, made as zero.tar.xz is; see zero_run.py.
"""

import os
import sys

folder, rank = sys.argv[1:]
os.environ |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "DS_ACCELERATOR": "cpu"}
os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "TORCHDYNAMO_DISABLE": "1"}

import deepspeed  # noqa: E402
import torch  # noqa: E402
from torch import nn  # noqa: E402

MOMENTUM = 0.9
torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=int(rank), world_size=2)
for stage in (1, 2):
    torch.manual_seed(0)

    def make():
        return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 6), nn.Linear(6, 3))

    model, twin = make(), make()
    config = {
        "train_batch_size": 8,
        "gradient_clipping": 0,
        "optimizer": {
            "type": "muon",
            "params": {"lr": 0.02, "momentum": MOMENTUM, "torch_adam": True},
        },
        "zero_optimization": {"stage": stage, "reduce_scatter": False, "reduce_bucket_size": 500},
    }
    config["zero_optimization"] |= {"allgather_bucket_size": 500}
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )
    momentum = {k: torch.zeros_like(p) for k, p in twin.named_parameters() if p.ndim == 2}
    for _ in range(2):
        x = torch.randn(4, 5)  # Both ranks draw the same, so the twin has their mean gradient.
        twin.load_state_dict(model.state_dict())
        twin.zero_grad()
        twin(x).square().mean().backward()
        for name, buffer in momentum.items():
            buffer.lerp_(twin.get_parameter(name).grad, 1 - MOMENTUM)
        engine.backward(engine(x).square().mean())
        engine.step()
        engine.save_checkpoint(f"{folder}/{stage}")
    if rank == "0":
        torch.save({"online": model.state_dict(), "momentum": momentum}, f"{folder}/{stage}.pt")
