"""Score settings of the method auto on tasks of the suite, with seeds that no figure uses."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import typer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from csrl_jax.base import files
from csrl_jax.loop.methods import defaults, override
from csrl_jax.tasks.task import Preset
from scripts import flags
from scripts.reproduction import search, suite

FIRST_SEED = 1000
TASKS = ("education", "hiv", "lander", "cartpole", "acrobot", "offers", "nudges")


def _regrets(name: str, rules: str, candidates: list[str], seeds: range, path: Path) -> list[float]:
    """Each candidate's mean regret, or infinity if a seed failed. Earlier scores are read from `path`."""
    entry, known = suite.ENTRIES[name], json.loads(path.read_text()) if path.exists() else {}
    methods: Any = [override(defaults(True, entry.gamma), json.loads(each)) for each in candidates]
    labels = [repr((name, rules, seeds, method.learner, method.selector)) for method in methods]
    if new := {label: method for label, method in zip(labels, methods, strict=True) if label not in known}:
        task = suite.sweeps(name, Preset.QUICK)[rules]
        given = {key: value for key, value in task.arguments.items() if key != "gamma"}
        result = replace(task, arguments=given).run(None, methods=new, seeds=seeds, progress=False)
        known |= dict(zip(new, search.seed_scores(result), strict=True))
        with files.replacing(path) as scratch:
            scratch.write_text(json.dumps(known, indent=1))
    return [entry.reference - float(np.mean(known[label])) for label in labels]


def main(
    candidates: Annotated[
        list[str], typer.Argument(help="Changes as JSON, such as '{\"learner.n_step\": 5}'.")
    ],
    rules: Annotated[
        list[str] | None, typer.Option(help="none, good, mixed or bad. May be repeated.")
    ] = None,
    only: flags.OnlyFlag = None,
    seeds: Annotated[int, typer.Option(min=1, help="Tuning seeds per candidate.")] = 3,
    out: flags.OutFlag = None,
) -> None:
    """Print each candidate's regret, and its geometric mean over that of the defaults. It resumes."""
    numbers, candidates = range(FIRST_SEED, FIRST_SEED + seeds), ["{}", *candidates]
    path = flags.directory(out, Preset.QUICK) / "tuning" / "auto.json"
    columns = {
        (name, kind): _regrets(name, kind, candidates, numbers, path)
        for kind in flags.parts(rules, ("none", "good", "mixed", "bad"))
        for name in flags.parts(only, TASKS)
    }
    table = pd.DataFrame(columns, index=candidates)
    table["overall", ""] = np.exp(np.log(table / table.iloc[0]).mean(axis=1, skipna=False))
    print(table.to_string(float_format="{:.3g}".format))


if __name__ == "__main__":
    flags.run_script(main)
