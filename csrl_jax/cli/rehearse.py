"""The command that rehearses a study on a pilot's log."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from csrl_jax.base.errors import InputError
from csrl_jax.cli import environment
from csrl_jax.cli.logs import listed, on_a_log
from csrl_jax.cli.references import References
from csrl_jax.logs.log import Log
from csrl_jax.results import tables
from csrl_jax.rules.sets import Restrictions
from csrl_jax.study import rehearse as study


def _numbers(option: str, text: str, kind: Callable[[str], Any], example: str) -> list[Any]:
    try:
        return [kind(each) for each in text.split(",")]
    except ValueError:
        raise InputError(
            f"--{option} takes numbers with commas between them, as in {example}, not {text!r}."
        ) from None


@on_a_log
def rehearse(
    log: Log,
    rules: Restrictions | None,
    people: Annotated[str, typer.Option(metavar="N,N,...", help="The sizes to try.")],
    days: Annotated[int | None, typer.Option(help="Decisions per person. By default the pilot's.")] = None,
    entry: Annotated[
        str, typer.Option(metavar="DAYS", help="The days over which people enter, or how many enter on each.")
    ] = "1",
    update_every: Annotated[
        int | None, typer.Option(metavar="DAYS", help="Between deployments. By default daily.")
    ] = None,
    probability_range: Annotated[
        str, typer.Option(metavar="LOW,HIGH", help="Bounds on each legal action's probability.")
    ] = "",
    warm_start: Annotated[
        bool, typer.Option("--warm-start/--cold-start", help="Start from the pilot.")
    ] = True,
    gamma: Annotated[float | None, typer.Option(help="The discount. By default 0.99.")] = None,
    by: Annotated[str, typer.Option(metavar="A,B,...", help="Columns with which an effect may vary.")] = "",
    simulator: Annotated[
        str | None, typer.Option(metavar="FILE.py:NAME", help="Your own. By default one is fitted.")
    ] = None,
    runs: Annotated[int, typer.Option(help="For each size and strength of the effects.")] = 100,
    html: Annotated[Path, typer.Option(metavar="FILE", help="The report.")] = Path("rehearsal.html"),
    csv_file: Annotated[
        Path | None, typer.Option("--csv", metavar="FILE", help="Write a row per simulated study.")
    ] = None,
    outcome: Annotated[str, typer.Option(help="What an episode's return measures.")] = "total reward",
    seed: Annotated[int, typer.Option(help="Of the fit and the runs.")] = 0,
) -> None:
    """Simulate a planned study from its pilot, to choose the number of people, and write a report."""
    env, params = environment.make({"name": simulator}, References(Path.cwd())) if simulator else (None, None)
    bounds: Any = (
        tuple(_numbers("probability-range", probability_range, float, "0.1,0.8"))
        if probability_range
        else None
    )
    schedule = _numbers("entry", entry, int, "14 or 50,0,0,50")
    found = study.rehearse(
        log,
        rules,
        people=_numbers("people", people, int, "100,200,400"),
        days=days,
        entry=schedule if len(schedule) > 1 else schedule[0],
        update_every=update_every,
        probability_range=bounds,
        warm_start=warm_start,
        gamma=gamma,
        by=listed(by),
        simulator=env,
        env_params=params,
        runs=runs,
        seed=seed,
    )
    print(found, end="\n\n")
    found.report(html, outcome=outcome)
    print(f"Report: {html}")
    if csv_file:
        tables.write_csv(found.runs, csv_file)
        print(f"CSV: {csv_file}")
