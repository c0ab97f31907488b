"""Measure how often verdicts are wrong. docs/results/verdicts.md has the method and the latest figures."""

import sys
import zlib
from pathlib import Path
from typing import Annotated

import pandas as pd
import typer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from csrl_jax.base.errors import check_choice
from scripts.flags import run_script
from scripts.verdict_studies.cases import CASES, HARMFUL, NO_EFFECT
from scripts.verdict_studies.simulation import SELECTORS
from scripts.verdict_studies.studies import measure

MOST_FALSE, LEAST_FOUND = 0.07, 0.9


def _show(title: str, rates: pd.DataFrame, column: str) -> None:
    """A Markdown table of percentages, with a row per case and a column per selector."""
    if rates.empty:
        return
    print(f"\n{title}\n\n| Case | Episodes | Seeds | {' | '.join(rates['selector'].unique())} |")
    print("|---|--:|--:|" + "--:|" * rates["selector"].nunique())
    for name, rows in rates.groupby("case", sort=False):
        case = CASES[str(name)]
        cells = [
            " / ".join(f"{100 * share:.1f}" for share in each[column])
            for _, each in rows.groupby("selector", sort=False)
        ]
        sizes = f"{rows['episodes'].iloc[0]:,} | {' / '.join(map(str, case.seeds))}"
        print(f"| {name} | {sizes} | {' | '.join(cells)} |")


def main(
    studies: Annotated[int, typer.Option(min=1, help="Studies per case, selector and size.")] = 1000,
    runs: Annotated[int, typer.Option(min=1, help="Runs per case and selector to deal them from.")] = 2500,
    seed: Annotated[int, typer.Option(min=0, help="Of the simulation.")] = 0,
    parallel: Annotated[int, typer.Option(min=1, help="Episodes that start together.")] = 1,
    case: Annotated[list[str] | None, typer.Option(help="Only this case. May be repeated.")] = None,
    selector: Annotated[list[str] | None, typer.Option(help="Only this selector. May be repeated.")] = None,
) -> None:
    """Run the real selectors on simulated learners, and print how their studies were judged.

    It fails if a rule that changes nothing is judged in over 7% of the studies of any kind, or a harmful
    one is found in under 90%.
    """
    for what, names, valid in (("case", case, CASES), ("selector", selector, SELECTORS)):
        for name in names or ():
            check_choice(what, name, valid)
    selectors, rows = {name: SELECTORS[name] for name in selector or SELECTORS}, []
    for name in dict.fromkeys(case or CASES):
        print(f"Simulating: {name}", file=sys.stderr)
        own_seed = zlib.crc32(f"{seed} {name}".encode())
        found = measure(CASES[name], selectors, studies=studies, runs=runs, seed=own_seed, parallel=parallel)
        rows += [
            {"case": name, "episodes": parallel * CASES[name].waves(parallel), **each._asdict()}
            for each in found
        ]
    rates = pd.DataFrame(rows).assign(judged=lambda frame: frame["helpful"] + frame["harmful"])
    idle = rates["case"].isin(list(NO_EFFECT))
    _show("A rule that changes nothing: % called helpful or harmful", rates[idle], "judged")
    _show("The same: % with an interval", rates[idle], "answered")
    _show("A worse rule: % called harmful", rates[~idle], "harmful")
    _show("The same: % of intervals that miss the true gain", rates[~idle].dropna(), "missed")
    _show("% of runs that dropped the rule", rates.drop_duplicates(["case", "selector"]), "dropped")
    too_many = idle & (rates["judged"].round(9) > MOST_FALSE)
    too_few = rates["case"].isin(list(HARMFUL)) & (rates["harmful"] < LEAST_FOUND)
    if (too_many | too_few).any():
        raise SystemExit(f"\nThese miss their targets:\n{rates[too_many | too_few].to_string(index=False)}")


if __name__ == "__main__":
    run_script(main)
