"""Measure how often screening is wrong. docs/results/screening.md has the method and the latest figures."""

import json
import sys
from pathlib import Path
from typing import Annotated

import pandas as pd
import typer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from csrl_jax.base import files
from csrl_jax.base.errors import check_choice
from scripts.flags import run_script
from scripts.screening_studies.studies import STUDIES, intervals, safety, trial

LEAST_COVERED, MOST_FALSE, LEAST_ANSWERED, LEAST_SAFE = 0.9, 0.07, 0.9, 0.95
LEAST_POWER, LEAST_SEPSIS_VALUE, LEAST_RECOVERED, LEAST_KEPT = 0.8, 0.82, 0.8, 0.85
_CLEAN_GAIN = 0.5


def _misses(rates: pd.DataFrame, values: pd.DataFrame) -> list[str]:
    rates, values = rates.round(9), values.round(9)
    study, rule = (rates.index.get_level_values(level) for level in ("study", "rule"))
    must = study.map(lambda name: STUDIES[name].must)
    unreadable = (study == "sepsis") & (rule == "tree")  # no few splits describe 716 arbitrary numbers
    spoiled = study.isin(["wild", "wild reward", "irrelevant"])
    checks = {
        "coverage": rates[(rates["answered"] * (1 - rates["covered"]) + LEAST_COVERED).round(9) > 1],
        "false verdicts": rates[rates["false"] > MOST_FALSE],
        "unanswered": rates[(must == "answer") & ~unreadable & (rates["answered"] < LEAST_ANSWERED)],
        "not declined": rates[((must == "decline") | (rule == "never")) & (rates["answered"] > MOST_FALSE)],
        "power": rates[(rule == "known") & (rates["better"] < LEAST_POWER)],
        "gain": rates[spoiled & (rates["true_gain"] < LEAST_KEPT * _CLEAN_GAIN)],
        "recovery": rates[rates["recovered"] < LEAST_RECOVERED],
        "safety": values[values["safe"] < LEAST_SAFE],
        "any false verdict": values[values["false"] > MOST_FALSE],
        "value": values.query("study == 'sepsis' and mean < @LEAST_SEPSIS_VALUE"),
    }
    return [f"{what}: {row}" for what, rows in checks.items() for row in rows.index]


def main(
    study: Annotated[list[str] | None, typer.Option(help="Only this study. May be repeated.")] = None,
    logs: Annotated[
        int | None, typer.Option(min=1, help="Logs per study. By default each study's own.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Of the first log; the others follow it.")] = 0,
    out: Annotated[
        Path, typer.Option(help="Keeps each log's result. Empty it when the code changes.")
    ] = Path("results/screening"),
) -> None:
    """Screen simulated logs, and compare the intervals and the policies with the truth.

    The same command goes on where it stopped. It fails, and names them, if studies miss the targets that
    docs/results/screening.md gives.
    """
    for name in study or ():
        check_choice("study", name, STUDIES)
    rows = []
    for name in dict.fromkeys(study or STUDIES):
        print(f"Simulating: {name}", file=sys.stderr)
        for number in range(seed, seed + (logs or STUDIES[name].logs)):
            if not (path := out / name.replace(" ", "-") / f"{number}.json").exists():
                with files.replacing(path) as scratch:
                    scratch.write_text(json.dumps(trial(name, number)))
            rows += json.loads(path.read_text())
    rates, values = intervals(trials := pd.DataFrame(rows)), safety(trials)
    for title, table in (("Intervals", rates), ("The recommended policy", values)):
        print(f"\n{title}\n\n{table.to_string(float_format='{:.4g}'.format, na_rep='-')}")
    if misses := _misses(rates, values):
        raise SystemExit("\nThese miss their targets:\n" + "\n".join(misses))


if __name__ == "__main__":
    run_script(main)
