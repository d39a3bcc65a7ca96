"""Each project's way of storing an average. Real libraries write the file where they install."""

import argparse
import copy
import pickle

import accelerate
import ema_pytorch
import pytest
import safetensors.torch
import torch
from diffusers import UNet2DModel
from diffusers.training_utils import EMAModel
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch_ema import ExponentialMovingAverage
from torch_support import Model, assert_equal, prefixed, scramble

from jax_ema import CheckpointError, pytorch

ONLINE, EMA = Model(0), Model(1)
P, E = ONLINE.state_dict(), EMA.state_dict()
PARAMETERS = [name for name, _ in ONLINE.named_parameters()]
E_PARAMETERS = {name: E[name] for name in PARAMETERS}
SEVEN = torch.tensor(7)


def lucidrains(**options):
    average = ema_pytorch.EMA(ONLINE, ema_model=copy.deepcopy(EMA), **options)
    average.step.fill_(7)
    return average.state_dict()


def averaged():
    average = AveragedModel(EMA)
    average.n_averaged.fill_(7)
    return average.state_dict()


class Persistent:
    """Pickles as NVlabs' networks do: a call that would execute the class's source."""

    def __init__(self, module):
        self.module = module

    def __reduce__(self):
        return _reconstruct_persistent_obj, (
            {"module_src": "raise SystemExit", "state": vars(self.module)},
        )


def _reconstruct_persistent_obj(meta):
    raise AssertionError("Code from the file ran.")


def composer(active):
    model, kept = (EMA, ONLINE) if active else (ONLINE, EMA)
    stored = {
        "named_parameters_dict": dict(kept.named_parameters()),
        "named_buffers_dict": dict(kept.named_buffers()) | {"not_persistent": torch.ones(2)},
    }
    state = {"ema_model": stored, "ema_weights_active": active, "ema_started": True}
    return {"state": {"model": model.state_dict(), "algorithms": [("Other", {}), ("EMA", state)]}}


ARGS = argparse.Namespace(model_ema_decay=0.9, ema="yes")
NEMO = [{"opt": {}, "ema": list(P.values()), "current_step": 7, "decay": 0.9}]
HALVED = {name: tensor.half() for name, tensor in E.items()}
# The layout, the files (the first is read), whether there are trained weights, and the count.
FILES = [
    ("dit", {"f": {"model": P, "ema": E, "args": ARGS}}, True, None),
    ("dit", {"f": {"ema": E}}, False, None),
    ("generic", {"f": {"ema": E, "swa_model": Model(2).state_dict()}}, False, None),
    ("timm", {"f": {"model": P, "state_dict_ema": E}}, True, None),
    ("generic", {"f": prefixed("denoiser.", ONLINE) | prefixed("ema.", EMA)}, True, None),
    ("basicsr", {"f": {"params": P, "params_ema": E}}, True, None),
    ("timm", {"f": {"state_dict": P, "state_dict_ema": E, "args": ARGS}}, True, None),
    ("ema-pytorch", {"f": lucidrains()}, True, 7),
    ("ema-pytorch", {"f": lucidrains(include_online_model=False)}, False, 7),
    ("ema-pytorch", {"f": {"model": P, "ema": lucidrains(include_online_model=False)}}, True, 7),
    ("dalle2-prior", {"f": {"model": P, "ema": lucidrains(), "ema_model": E}}, True, 7),
    ("averaged-model", {"f": averaged()}, False, 7),
    ("averaged-model", {"f": {"model": P, "swa": averaged()}}, True, 7),
    ("torchvision", {"f": {"model": P, "model_ema": averaged(), "args": ARGS}}, True, 7),
    (
        "lightning",
        {
            "f": {
                "state_dict": E,
                "current_model_state": P,
                "averaging_state": {"n_averaged": SEVEN},
            }
        },
        True,
        7,
    ),
    (
        "mmengine",
        {"f": {"state_dict": E, "ema_state_dict": {"steps": SEVEN} | prefixed("module.", ONLINE)}},
        True,
        7,
    ),
    ("guided-diffusion", {"ema_0.9999_000007.pt": E, "model000007.pt": P}, True, 7),
    (
        "edm",
        {"f.pkl": {"ema": Persistent(EMA), "loss_fn": None, "dataset_kwargs": {}}},
        False,
        None,
    ),
    ("edm2", {"network-snapshot-0000007-0.050.pkl": {"ema": Persistent(EMA)}}, False, None),
    ("edm2-state", {"f": {"net": P, "ema": {"stds": [0.05], "emas": [E]}}}, True, None),
    (
        "stylegan3",
        {
            "f.pkl": {
                "G": Persistent(ONLINE),
                "D": Model(2),
                "G_ema": Persistent(EMA),
                "training_set_kwargs": {},
            }
        },
        True,
        None,
    ),
    ("ultralytics", {"f": {"model": None, "ema": EMA, "updates": 7, "train_args": {}}}, False, 7),
    (
        "ultralytics",
        {"f": {"model": EMA, "ema": None, "updates": None, "train_args": {}}},
        False,
        None,
    ),
    (
        "nemo",
        {
            "last-EMA.ckpt": {"state_dict": E, "optimizer_states": NEMO},
            "last.ckpt": {"state_dict": P},
        },
        True,
        7,
    ),
    (
        "fairseq",
        {"f": {"model": P, "extra_state": {"ema": E}, "optimizer_history": [{"num_updates": 7}]}},
        True,
        7,
    ),
    (
        "fairseq",
        {"f": {"model": P, "extra_state": {"ema": HALVED, "ema_fp32_params": E}}},
        True,
        None,
    ),
    ("composer", {"f": composer(active=True)}, True, None),
    ("composer", {"f": composer(active=False)}, True, None),
    *[
        ("generic", {"f": {trained: P, name: E, "D": Model(2, 6).state_dict()}}, True, None)
        for trained, name in [
            ("model", "EMA"),
            ("model", "model_ema"),
            ("model_state_dict", "ema_state_dict"),
            ("net", "net_ema"),
            ("G", "G_ema"),
            ("netG", "netGEma"),
        ]
    ],
    ("generic", {"f": {"student": P, "ema_teacher": E}}, True, None),
    ("generic", {"f": {"net": P, "ema": {"decay": 0.9, "step": 7, "shadow": E}}}, True, 7),
    (
        "generic",
        {"f": {"state_dict": prefixed("model.", ONLINE) | prefixed("ema.", EMA)}},
        True,
        None,
    ),
]


@pytest.mark.parametrize(
    ("layout", "files", "has_online", "count"), FILES, ids=[f[0] for f in FILES]
)
def test_layout(tmp_path, layout, files, has_online, count):
    for name, tree in files.items():
        path = tmp_path / name
        path.write_bytes(pickle.dumps(tree)) if name.endswith(".pkl") else torch.save(tree, path)
    ckpt = pytorch.read(tmp_path / next(iter(files)))
    assert (ckpt.layout, ckpt.names, ckpt.count()) == (layout, ("ema",), count)
    assert_equal(ckpt.ema(), E)
    assert_equal(ckpt.weights(), E)
    if has_online:
        assert_equal(ckpt.online(), P)
    else:
        with pytest.raises(CheckpointError, match="no trained weights"):
            ckpt.online()


@pytest.fixture
def read(tmp_path):
    def save_and_read(tree, **options):
        torch.save(tree, tmp_path / "file.pt")
        return pytorch.read(tmp_path / "file.pt", **options)

    return save_and_read


def test_several_averages_need_a_name(read):
    second = {f"1.{k}": v for k, v in ema_pytorch.EMA(Model(2)).state_dict().items()}
    both = {f"0.{k}": v for k, v in lucidrains(include_online_model=False).items()} | second
    ckpt = read({"model": prefixed("unets.0.", ONLINE), "steps": SEVEN, "ema": both})
    assert (ckpt.layout, ckpt.names, ckpt.count("0"), ckpt.count("1")) == (
        "dalle2-decoder",
        ("0", "1"),
        7,
        0,
    )
    assert_equal(ckpt.online("0"), P)
    assert_equal(ckpt.ema("1"), Model(2))
    with pytest.raises(CheckpointError, match=r"name=.*\['0', '1'\]"):
        ckpt.weights()
    ckpt = read({"G": P, "G_ema": E, "D": E, "D_ema": P})
    assert_equal(ckpt.ema("D_ema"), P)
    assert_equal(ckpt.online("D_ema"), E)


def test_a_plain_state_dict_is_neither_and_a_vq_layer_is_no_average(read):
    vq = P | {
        "ema_count": torch.ones(3),
        "quantize.ema.weight": torch.ones(2),
        "ema.w": torch.ones(2),
    }
    for tree in (
        vq,
        {"state_dict": vq},
        {"generator": vq, "step": SEVEN},
        {"model": vq, "ema": None},
    ):
        ckpt = read(tree)
        assert (ckpt.layout, ckpt.names) == ("plain", ())
        assert_equal(ckpt.weights(), vq)
        for copy_of in (ckpt.ema, ckpt.online):
            with pytest.raises(CheckpointError, match="does not say"):
                copy_of()


def test_the_caller_can_name_the_two_locations(read):
    tree = {"teacher": E, "student": P}
    with pytest.raises(CheckpointError, match=r"(?s)layout=.*teacher/\*.*student/\*"):
        read(tree)
    ckpt = read(tree, layout={"ema": "teacher/*", "online": "student"})
    assert_equal(ckpt.ema(), E)
    assert_equal(ckpt.online(), P)
    assert_equal(read(tree, at="student").weights(), P)


def test_what_the_average_lacks_comes_from_the_trained_weights_and_ties_follow(read):
    ckpt = read({"model": P | {"twin": P["head.weight"]}, "ema": E_PARAMETERS})
    assert_equal(ckpt.ema(), P | E_PARAMETERS | {"twin": E["head.weight"]})


def test_an_average_of_another_model_is_refused(read):
    renamed = {name.replace("head", "heads"): tensor for name, tensor in E.items()}
    with pytest.raises(
        CheckpointError, match=r"file\.pt(.|\n)*heads.weight .*nearest: head.weight"
    ):
        read({"model": P, "ema": renamed}).ema()


def test_stale_batch_norm_statistics_come_from_the_trained_weights(read):
    stale = E | {"norm.running_mean": torch.zeros(4), "norm.running_var": torch.ones(4)}
    ckpt = read({"model": P, "ema": stale})
    assert_equal(ckpt.ema(), P | E_PARAMETERS)
    assert_equal(ckpt.ema(buffers="stored"), stale)
    assert_equal(ckpt.ema(buffers="online"), P | E_PARAMETERS)


def lit_ema(names, wrapper=""):
    buffers = {wrapper + name.replace(".", ""): tensor for name, tensor in names.items()}
    return {"decay": torch.tensor(0.9), "num_updates": SEVEN.int()} | buffers


@pytest.mark.parametrize(
    ("scope", "stored_scope", "fused"),
    [
        ("model.unet.", "model.unet.", "unet"),
        ("model.unet.", "model.unet._orig_mod.", "unet_orig_mod"),
        ("model.", "model.", "module_checkpoint_wrapped_module"),
        ("", "", ""),
    ],
)
def test_lit_ema_in_a_lightning_module(read, scope, stored_scope, fused):
    rest = {"betas": torch.ones(2), "first_stage_model.w": torch.ones(3)}
    average = {f"model_ema.{k}": v for k, v in lit_ema(E_PARAMETERS, fused).items()}
    ckpt = read({"state_dict": rest | prefixed(stored_scope, ONLINE) | average})
    assert (ckpt.layout, ckpt.count(), ckpt.settings["decay"]) == ("lit-ema", 7, pytest.approx(0.9))
    assert_equal(ckpt.online(), rest | prefixed(scope, ONLINE))
    assert_equal(ckpt.ema(), rest | {scope + k: v for k, v in (P | E_PARAMETERS).items()})


def test_lit_ema_alone_needs_names_and_a_shared_buffer_is_refused(read):
    with pytest.raises(CheckpointError, match="like="):
        read(lit_ema(E_PARAMETERS)).ema()
    assert_equal(read(lit_ema(E_PARAMETERS), like=P).ema(), E_PARAMETERS)
    with pytest.raises(CheckpointError, match=r"a\.1\.11 and a\.11\.1"):
        read(lit_ema({"a111": torch.ones(2)}), like=["a.1.11", "a.11.1"]).ema()


def test_a_pruned_stable_diffusion_file_has_no_average(read):
    ckpt = read(
        {
            "state_dict": prefixed("model.", ONLINE)
            | {f"model_ema.{k}": v for k, v in lit_ema({}).items()}
        }
    )
    assert ckpt.names == ()


@pytest.mark.parametrize("library", [EMAModel, ExponentialMovingAverage])
def test_a_nameless_list(read, library):
    state = library(EMA.parameters(), decay=0.9).state_dict()
    with pytest.raises(CheckpointError, match="like="):
        read(state).ema()
    assert_equal(read(state, like=PARAMETERS).ema(), E_PARAMETERS)
    with pytest.raises(CheckpointError, match="like has 3"):
        read(state, like=PARAMETERS[:3]).ema()
    with pytest.raises(CheckpointError, match="different shapes"):
        read({"model": P, "ema": state}, like=PARAMETERS[::-1]).ema()

    near = [p.detach() + 0.01 for p in ONLINE.parameters()]
    found = read({"model": P, "ema": library(near, decay=0.9).state_dict()}).ema()
    assert_equal(found, P | dict(zip(PARAMETERS, near, strict=True)))
    near[1], near[3] = near[3], near[1]
    for doubtful in (near, near[1:3]):
        with pytest.raises(CheckpointError, match="like="):
            read({"model": P, "ema": library(doubtful, decay=0.9).state_dict()}).ema()


def test_a_diffusers_training_folder(tmp_path):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = UNet2DModel(8, block_out_channels=[4], norm_num_groups=2, attention_head_dim=4, **blocks)
    average = EMAModel(unet.parameters(), 0.9, model_cls=UNet2DModel, model_config=unet.config)
    average.optimization_step, expected = 7, copy.deepcopy(unet)
    average.save_pretrained(tmp_path / "unet_ema")
    scramble(unet).save_pretrained(tmp_path / "unet", max_shard_size="4KB")
    assert_equal(pytorch.read(tmp_path).online(), unet)
    for path in ("", "unet_ema", "unet_ema/diffusion_pytorch_model.safetensors"):
        ckpt = pytorch.read(tmp_path / path)
        assert (ckpt.layout, ckpt.count(), ckpt.settings["decay"]) == ("diffusers-folder", 7, 0.9)
        assert_equal(ckpt.ema(), expected)


def test_an_accelerate_folder(tmp_path):
    accelerator, model = accelerate.Accelerator(cpu=True), Model(0)
    optimizer = torch.optim.SGD(model.parameters())
    accelerator.prepare(model, optimizer)
    accelerator.register_for_checkpointing(torch.optim.lr_scheduler.StepLR(optimizer, 1), EMA)
    accelerator.save_state(tmp_path)
    ckpt = pytorch.read(tmp_path)
    assert ckpt.layout == "accelerate"
    assert_equal(ckpt.ema(), E)
    assert_equal(ckpt.online(), P)


def test_safetensors_restores_a_dropped_tied_name(tmp_path):
    model = nn.Sequential(layer := nn.Linear(2, 2), layer)
    safetensors.torch.save_model(model, tmp_path / "f")
    assert_equal(pytorch.read(tmp_path / "f").weights(), model)


def test_deepspeed_shards_get_advice(tmp_path):
    (tmp_path / "global_step7").mkdir()
    shard = tmp_path / "global_step7/zero_pp_rank_0_mp_rank_00_optim_states.pt"
    torch.save({"optimizer_state_dict": {"zero_stage": 2, "flat": [torch.ones(3)]}}, shard)
    for path in (tmp_path, shard.parent, shard):
        with pytest.raises(CheckpointError, match="zero_to_fp32"):
            pytorch.read(path)


def test_torch_emas_last_swap_is_not_the_trained_weights(read):
    average = ExponentialMovingAverage(EMA.parameters(), 0.9)
    average.store(ONLINE.parameters())
    ckpt = read(average.state_dict(), like=PARAMETERS)
    assert_equal(ckpt.ema(), E_PARAMETERS)
    with pytest.raises(CheckpointError, match=r"(?s)no trained weights.*collected_params"):
        ckpt.online()
