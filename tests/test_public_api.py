"""The public names, their signatures and their docstrings.

`python tests/test_public_api.py` rewrites tests/public_api.txt, so that a change shows in review.
"""

import doctest
import importlib
import importlib.metadata
import inspect
import pkgutil
from pathlib import Path

import pytest
import typer.main

import jax_ema
from jax_ema import _cli


def public(owner, prefix):
    names = getattr(owner, "__all__", None) or [n for n in vars(owner) if not n.startswith("_")]
    for name in names:
        member = getattr(owner, name)
        if inspect.ismodule(owner) or inspect.isfunction(member) or isinstance(member, property):
            yield f"{prefix}.{name}", member
            if inspect.ismodule(member) or inspect.isclass(member):
                yield from public(member, f"{prefix}.{name}")


PUBLIC = dict(public(jax_ema, "jax_ema"))
MADE_BY_US = (
    "Checkpoint",
    "Comparison",
    "CheckpointError",
    "EmaWarning",
    "Rule",
    "Run",
    "Schedule",
    "Sweep",
    "Weights",
)


def surface():
    for name, member in PUBLIC.items():
        if callable(member) and not name.endswith(MADE_BY_US):
            parameters = inspect.signature(member).parameters.values()
            bare = [
                p.replace(
                    annotation=p.empty,
                    default=... if callable(p.default) and p.default is not p.empty else p.default,
                )
                for p in parameters
            ]
            name += str(inspect.Signature(bare))
        yield name
    app = typer.main.get_command(_cli.app)
    yield " ".join(["jax-ema", *(flag for p in app.params for flag in p.opts)])
    for name, command in app.commands.items():
        yield " ".join(["jax-ema", name, *(flag for p in command.params for flag in p.opts)])


PINNED = Path(__file__).with_name("public_api.txt")


def test_the_surface_is_the_pinned_one():
    assert list(surface()) == PINNED.read_text().splitlines()


def test_everything_public_has_a_docstring():
    assert [name for name, member in PUBLIC.items() if not member.__doc__] == []


def test_every_argument_and_result_is_documented():
    lacking = []
    for name, member in PUBLIC.items():
        if inspect.isfunction(member) and not member.__name__.startswith("_"):
            signature, text = inspect.signature(member), inspect.getdoc(member)
            arguments = [argument for argument in signature.parameters if argument != "self"]
            wanted = [f"\n    {argument}: " for argument in arguments]
            wanted += ["\nReturns:"] * bool(arguments and signature.return_annotation)
            lacking += [(name, entry.strip()) for entry in wanted if entry not in text]
    assert lacking == []


def test_the_version_is_the_installed_one(cli):
    assert cli("--version") == f"jax-ema {importlib.metadata.version('jax-ema')}\n"


MODULES = [module.name for module in pkgutil.walk_packages(jax_ema.__path__, "jax_ema.")]


def test_everything_else_is_private():
    visible = [name for name in MODULES if "._" not in name]
    assert [name for name in visible if name not in PUBLIC] == []


def test_the_code_in_docstrings_runs():
    results = [doctest.testmod(importlib.import_module(name)) for name in MODULES]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 20


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="emma"):
        _ = jax_ema.emma


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
