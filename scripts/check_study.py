"""Measure the effects per decision and the rehearsals. docs/results/study.md has the method and figures."""

import sys
from pathlib import Path
from typing import Annotated

import pandas as pd
import typer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from scripts import flags
from scripts.study_checks import checks, worlds


def main(
    only: flags.OnlyFlag = None,
    studies: Annotated[int, typer.Option(min=2, help="Behind each rate.")] = 200,
    pilots: Annotated[int, typer.Option(min=1, help="For each simulator, in the part coverage.")] = 12,
) -> None:
    """Run the parts pilots, journals, coverage and power."""
    effects = list(checks.EFFECTS.items())
    parts = {
        "pilots": lambda: pd.DataFrame({name: checks.on_pilots(x, studies) for name, x in effects}).T,
        "journals": lambda: pd.DataFrame({name: checks.on_journals(x, studies) for name, x in effects[:2]}).T,
        "coverage": lambda: pd.DataFrame({name: checks.coverage(name, pilots) for name in worlds.WORLDS}).T,
        "power": lambda: pd.concat({name: checks.power(*x, studies) for name, x in checks.POWER.items()}),
    }
    for name in flags.parts(only, parts):
        print(name, parts[name]().to_string(float_format="{:.3f}".format), sep="\n", flush=True)


if __name__ == "__main__":
    flags.run_script(main)
