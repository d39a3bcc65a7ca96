"""The claims that the names of files and folders make."""

import re
from collections.abc import Iterator

from jax_ema._base import keywords
from jax_ema._base.errors import CheckpointError
from jax_ema._files.index import siblings, values
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import last
from jax_ema._files.layouts.claims import Claim, Copies, Ground
from jax_ema._files.optimizers import optimizer_states
from jax_ema._files.reading.pairing import mirrors
from jax_ema._files.reading.proposals import usual_weights
from jax_ema._files.storage import addresses

# A name's words and numbers. A rate beside the word "ema" is one of them.
_TOKEN = re.compile(r"(?i:ema)(?![a-z])[-_=]?0\.9\d*|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_METRIC = "loss|acc|accuracy|score|metric|reward|fid|psnr"
_SETTING_OR_METRIC = re.compile(
    rf"""(?ix) ema[a-z_]*= | ema[-_]?(?!0\.9)\d+\.\d  # It has a value, which is no decay.
    | ({_METRIC}|with|use)[-_]?ema | ema[-_]({_METRIC}|true|false)"""
)
# These say what a file holds, and when and how it was saved. They are no run's own.
_COMMON_WORDS = keywords.PLAIN_WORDS.union(
    {"best", "last", "latest", "final", "epoch", "step", "iter", "checkpoint", "ckpt", "pt", "pth"},
    {"tar", "bin", "pkl", "safetensors", "msgpack", "npz"},
)
_MOST_SIBLINGS = 8
_FOLDER_WORDS = 2  # As in `unet_ema`. A longer name is an experiment's, which says nothing.


def list_claims(usual: Candidate) -> list[Claim]:
    """`usual` are the file's only weights. They may be an average, or have one beside them."""
    index = usual.index
    name = last(index.base) or index.path.name
    if not keywords.says_ema(name):
        return _claim_siblings(usual, name) or _claim_by_folder(usual)
    trained = next((model for _, model in _list_namesakes(usual, name, says_ema=False)), None)
    if trained is None and not _marks_average(name, bool(optimizer_states.locate(index))):
        return []
    return [_make_claim(Copies(usual, trained), name)]


def _marks_average(name: str, has_optimizer: bool) -> bool:
    """`loss_ema=0.10.ckpt` names a metric. Beside an optimizer, the word must also stand out.

    It does if no word of the run's own follows it: in `vit_ema_best.pth`, not in `ema_run.pth`.
    """
    if _SETTING_OR_METRIC.search(name):
        return False
    words = [word for word in keywords.split_words(name) if word not in _COMMON_WORDS]
    return not has_optimizer or words[-1:] == ["ema"]


def _make_claim(copies: Copies, name: str) -> Claim:
    reason = f"Its name, {name}, has the word ema in it."
    warnings = () if copies.trained else (keywords.only_the_name(name),)
    return Claim(copies, ground=Ground.FILE_NAME, name=name, reason=reason, warnings=warnings)


def _claim_siblings(usual: Candidate, name: str) -> list[Claim]:
    found = _list_namesakes(usual, name, says_ema=True)
    return [_make_claim(Copies(average, usual), other) for other, average in found]


def _claim_by_folder(usual: Candidate) -> list[Claim]:
    index = usual.index
    if index.base or addresses.is_folder(index.path) or optimizer_states.locate(index):
        return []
    folder = index.path.parent.name
    if not keywords.says_ema(folder) or len(keywords.split_words(folder)) > _FOLDER_WORDS:
        return []
    others = siblings.list_weight_files(index)
    is_alone = not others or index.contents.format.startswith("sharded")
    return [_make_claim(Copies(usual), folder)] if is_alone else []


def _list_namesakes(usual: Candidate, name: str, says_ema: bool) -> Iterator[tuple[str, Candidate]]:
    """The near copies in files whose names differ from this one only by the word "ema"."""
    index, wanted = usual.index, _drop_ema(name)
    files = [] if index.base else siblings.list_weight_files(index)
    files = [f for f in files if keywords.says_ema(f) == says_ema and _drop_ema(f) == wanted]
    for file in files[:_MOST_SIBLINGS]:
        other = _open_only_model(index, file)
        if other and _are_copies(usual, other):
            yield file, other


def _are_copies(a: Candidate, b: Candidate) -> bool:
    return mirrors.covers(a, b) and mirrors.covers(b, a) and values.are_near(a.bare, b.bare)


def _drop_ema(name: str) -> list[str]:
    """What the files of one step share, as `model_7.pt` and `ema_0.999_7.pt` do."""
    tokens = (token.lower() for token in _TOKEN.findall(name))
    return [token for token in tokens if not re.fullmatch(r"ema([-_=]?0\..*)?|model", token)]


def _open_only_model(index: Index, name: str) -> Candidate | None:
    """The weights in a sibling file, unless its contents speak of an average themselves."""
    other = siblings.open_sibling(index, name, must_open=False)
    if other is None or any(keywords.says_ema(last(location)) for location in other.groups):
        return None
    try:
        return usual_weights.find(other)
    except CheckpointError:
        return None
