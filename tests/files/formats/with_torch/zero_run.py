"""One of two ranks that train with DeepSpeed, and save at each ZeRO stage.

zero.tar.xz is its output. To make that anew, install deepspeed, run `python zero_run.py FOLDER 0`
and `python zero_run.py FOLDER 1` together with `tests` on `PYTHONPATH`, and pack the folder without
its `.py` files.
"""

import copy
import os
import sys

folder, rank = sys.argv[1:]
os.environ |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "DS_ACCELERATOR": "cpu"}
os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "TORCHDYNAMO_DISABLE": "1"}

import deepspeed  # noqa: E402
import torch  # noqa: E402
from deepspeed.utils import safe_get_full_fp32_param  # noqa: E402
from torch_support import Model  # noqa: E402

torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=int(rank), world_size=2)
for stage, narrow in ((1, False), (2, False), (2, True), (3, False)):
    model = Model(width=5).to(torch.bfloat16 if narrow else torch.float32)
    model.twin = model.head
    average = copy.deepcopy(model.state_dict())
    twin = copy.deepcopy(model).float()  # Takes the same steps without DeepSpeed.
    plain = torch.optim.AdamW(twin.parameters(), 0.01)
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": [p for p in trained if p.ndim == rank]} for rank in (2, 1)]
    config = {
        "train_batch_size": 8,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": stage, "sub_group_size": 10, "reduce_bucket_size": 500},
        "bf16": {"enabled": narrow},
    }
    config["zero_optimization"] |= {"allgather_bucket_size": 500}
    optimizer = torch.optim.AdamW(groups, 0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for _ in range(3):
        x = torch.randn(4, 5).to(torch.bfloat16 if narrow else torch.float32)
        engine.backward(engine(x).square().mean())
        engine.step()
        plain.zero_grad()
        twin(x.float()).square().mean().backward()
        plain.step()
    name = f"{folder}/{stage}{'b' * narrow}"
    engine.save_checkpoint(name, client_state={"ema": average})
    named = {k: p for k, p in model.named_parameters() if p.requires_grad}
    expected = {
        "ema": average,
        "master": {k: safe_get_full_fp32_param(p).clone() for k, p in named.items()},
        "exp_avg": {k: plain.state[p]["exp_avg"] for k, p in twin.named_parameters() if k in named},
    }
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        expected["online"] = {k: t.clone() for k, t in model.state_dict().items()}
    if rank == "0":
        torch.save(expected, f"{name}.pt")
