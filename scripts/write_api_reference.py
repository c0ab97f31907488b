"""Write docs/reference/api.md from the docstrings of the public names."""

import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import csrl_jax
from csrl_jax import exact, learners, testing
from csrl_jax.logs.log import Log
from csrl_jax.policy.greedy import Policy
from csrl_jax.results.across import Aggregate
from csrl_jax.runner.monitor import Update
from csrl_jax.runner.result import SweepResult
from csrl_jax.screening.screening import Screening
from csrl_jax.screening.tree import Tree
from csrl_jax.selection import Draw, Offer, Selector, Situation, Tally
from csrl_jax.serving.core import Core
from csrl_jax.study.rehearsal import Rehearsal
from scripts.flags import run_script

PATH = Path(__file__).parents[1] / "docs" / "reference" / "api.md"
_INTRODUCTION = """# API reference

These names are public, and a program that uses them keeps working in later releases. So are
`envs_jax.make`, each paper task's `task(preset)`, and what the environments' pages describe. Everything else
is internal. Pass settings by keyword.

`SweepResult`, `Aggregate`, `Policy`, `Update`, `Log`, `Screening`, `Tree` and `Rehearsal` are handed to
you, and are not meant to be constructed. The parts of the learner's protocol are in `csrl_jax.learners`, and
those of the selector's in `csrl_jax.selection`.

`python scripts/write_api_reference.py` writes this page from the docstrings.
"""


_NOT_MADE = (
    SweepResult,
    Aggregate,
    Policy,
    Update,
    Log,
    Screening,
    Tree,
    Rehearsal,
    csrl_jax.Result,
    learners.Learner,
    learners.SharedLearner,
    learners.Memory,
    Selector,
)


def _signature(thing: Any) -> str:
    parameters = inspect.signature(thing).parameters.values()
    bare = [
        p.replace(annotation=p.empty)
        for p in parameters
        if p.name not in ("self", "cls") and p.name[0] != "_"
    ]
    return str(inspect.Signature(bare))


def _text(thing: Any) -> str:
    """A docstring as Markdown, with its `Args` or `Attributes` as a list."""
    text = re.sub(r"\n {8,}", " ", inspect.cleandoc(thing.__doc__ or ""))
    text = re.sub(r"^ {4}([\w*, ]+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^(Args|Attributes):\n", "", text, flags=re.MULTILINE)


def _members(kind: type) -> Iterator[tuple[str, Any]]:
    """The public methods and properties of a class, with those that `Agent` and `Cohort` share."""
    shared = vars(Core) if issubclass(kind, Core) else {}
    for name, value in {**vars(kind), **shared}.items():
        value = getattr(value, "__func__", value)
        if (name == "__call__" or name[0] != "_") and (
            inspect.isfunction(value) or isinstance(value, property)
        ):
            yield name, value


def _entry(name: str, thing: Any) -> Iterator[str]:
    yield f"## {name}"
    if thing not in _NOT_MADE and not (inspect.isclass(thing) and issubclass(thing, Exception)):
        yield f"```text\n{name}{_signature(thing)}\n```"
    yield _text(thing)
    for member, value in _members(thing) if thing in (*_NOT_MADE, csrl_jax.Agent, csrl_jax.Cohort) else ():
        yield f"### `{name}.{member}{_signature(value) if callable(value) else ''}`"
        yield _text(value)


def reference() -> str:
    names = {name: getattr(csrl_jax, name) for name in csrl_jax.__all__}
    names |= {kind.__name__: kind for kind in (*_NOT_MADE, Tally, Draw, Offer, Situation)}
    names |= {name: getattr(learners, name) for name in learners.__all__}
    names |= {f"exact.{name}": getattr(exact, name) for name in exact.__all__}
    names |= {f"testing.{name}": getattr(testing, name) for name in testing.__all__}
    parts = [part for name in sorted(names, key=str.lower) for part in _entry(name, names[name]) if part]
    return "\n\n".join([_INTRODUCTION.rstrip(), *parts]) + "\n"


def main() -> None:
    """Write docs/reference/api.md."""
    PATH.write_text(reference(), encoding="utf-8")


if __name__ == "__main__":
    run_script(main)
