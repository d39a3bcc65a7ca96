"""Runs the code in the README and the manual."""

import re
import shlex
from pathlib import Path

from jax_ema import _cli

ROOT = Path(__file__).parents[1]


def list_blocks(text):
    return re.findall(r"^```(python|sh)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def run_blocks(text, names=None):
    """Its Python and its `jax-ema` commands, in order. Returns the names that they define."""
    names = {"__name__": "page"} if names is None else names
    for language, code in list_blocks(text):
        if language == "python":
            exec(compile(code, "<the page>", "exec"), names)
        for line in re.findall(r"^jax-ema (.*)", code, re.MULTILINE):
            assert not _cli.app(shlex.split(line), standalone_mode=False)
    return names


def run_section(page, heading, names=None):
    text = (ROOT / "docs" / page).read_text().split(f"\n## {heading}\n")[1]
    return run_blocks(text.split("\n## ")[0], names)
