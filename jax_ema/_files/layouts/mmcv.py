"""MMCV 1's EMA hooks, which keep the average as buffers of the model, named `ema_*`.

After each epoch, such a hook exchanges the two copies for evaluation. A checkpoint that is saved
then has the average under the model's names. Only the configuration's text shows when it was saved.
"""

import re

from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.index import Index
from jax_ema._files.layouts.claims import Claim, Copies

_CHECKPOINT_PRIORITY = 50  # Hooks run from the lowest number up, and in a tie the saver is first.
_EARLY_PRIORITIES = ("HIGHEST", "VERY_HIGH", "HIGH", "ABOVE_NORMAL")
_LONGEST_CALL = 2000  # Characters of one `dict(...)` that are searched.
_CALL = re.compile(rf"dict\(([^()]{{0,{_LONGEST_CALL}}})\)")
_SAVER = re.compile(rf"checkpoint_config\s*=\s*{_CALL.pattern}")
_PRIORITY = re.compile(r"""priority\s*=\s*['"]?(\w{1,20})""")


def find(index: Index) -> list[Claim]:
    if not index.has("", "meta.mmcv_version", "state_dict"):
        return []
    names = [name for name in index.under("state_dict") if name.startswith("ema_")]
    if len(names) < 2 or any("." in name for name in names):
        return []
    is_exchanged = _was_saved_after_exchange(str(index.value("meta.config")), index.path.name)
    buffers = Candidate.of_names(index, "state_dict", names)
    copies = Copies(buffers, naming="dot-free", is_exchanged=is_exchanged)
    return [Claim(copies, "state_dict", search="required")]


def _was_saved_after_exchange(config: str, file_name: str) -> bool:
    saver = _SAVER.search(config)
    saves_by_step = bool(saver and re.search(r"by_epoch\s*=\s*False", saver[1]))
    if "IterBasedRunner" in config or saves_by_step or "iter_" in file_name:
        return False
    hook = next((call for call in _CALL.findall(config) if "EMAHook" in call), None)
    # The hook's documentation has it run before the saver. The best model's saver always runs last.
    return hook is None or _runs_before_saver(hook) or file_name.startswith("best_")


def _runs_before_saver(hook: str) -> bool:
    found = _PRIORITY.search(hook)
    priority = found[1].upper() if found else "NORMAL"
    if priority.isdecimal():
        return int(priority) < _CHECKPOINT_PRIORITY
    return priority in _EARLY_PRIORITIES
