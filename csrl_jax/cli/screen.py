"""The command that screens rules on a log."""

import csv
from pathlib import Path
from typing import Annotated, Any

import typer

from csrl_jax.base.errors import InputError
from csrl_jax.cli.references import References
from csrl_jax.logs.log import read_log
from csrl_jax.results import tables
from csrl_jax.rules.sets import Restrictions
from csrl_jax.screening import screening


def _listed(text: str) -> list[str]:
    return [name.strip() for name in next(csv.reader([text], skipinitialspace=True))]


def _rules(reference: str) -> Restrictions:
    found = References(Path.cwd()).find("--rules", reference)
    if not isinstance(found, Restrictions):
        raise InputError(f"{reference} must come from csrl_jax.restrictions(...).")
    return found


def _column(what: str) -> Any:
    return typer.Option(metavar="COLUMN", help=f"The column with {what}.")


def screen(
    log: Annotated[Path, typer.Argument(metavar="LOG", help="CSV, Parquet, a journal or a Minari folder.")],
    rules: Annotated[
        str | None, typer.Option(metavar="FILE.py:NAME", help="Made by csrl_jax.restrictions.")
    ] = None,
    actions: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="The actions' labels in order, or their count.")
    ] = None,
    html: Annotated[Path, typer.Option(metavar="FILE", help="The report.")] = Path("screening.html"),
    csv_file: Annotated[Path | None, typer.Option("--csv", metavar="FILE", help="Write the summary.")] = None,
    policy: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the recommended policy.")] = None,
    outcome: Annotated[str, typer.Option(help="What an episode's return measures.")] = "total reward",
    episode: Annotated[str, _column("the episode's id")] = "episode",
    step: Annotated[str, _column("the step or time")] = "step",
    action: Annotated[str, _column("the action")] = "action",
    reward: Annotated[str, _column("the reward")] = "reward",
    probability: Annotated[str, _column("the action's probability, or '' to use none")] = "probability",
    features: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="The observation. By default all other columns.")
    ] = None,
    states: Annotated[
        int | None, typer.Option(min=0, help="The number of states, or 0 if the column is a measurement.")
    ] = None,
    decimal: Annotated[str | None, typer.Option(help="The decimal mark, if it is ambiguous.")] = None,
    encoding: Annotated[str, typer.Option(help="Of a CSV file.")] = "utf-8-sig",
    seed: Annotated[int, typer.Option(help="Decides how the episodes are split.")] = 0,
) -> None:
    """Estimate from past episodes what each rule would gain, and write a report."""
    taken = {log.resolve()}
    for target in filter(None, (html, csv_file, policy)):
        if target.is_dir() or target.resolve() in taken:
            raise InputError(f"{target} is a directory, the log or another output. Name another file.")
        taken.add(target.resolve())
    restrictions = None if rules is None else _rules(rules)
    read = read_log(
        log,
        None if actions is None else int(actions) if actions.isdecimal() else _listed(actions),
        episode=episode,
        step=step,
        action=action,
        reward=reward,
        probability=probability or None,
        features=None if features is None else _listed(features),
        states=False if states == 0 else states,
        decimal=decimal,
        encoding=encoding,
    )
    found = screening.screen(read, restrictions, seed=seed)
    print(read, found, sep="\n\n")
    found.report(html, outcome=outcome)
    print(f"Report: {html}")
    if csv_file:
        tables.write_csv(found.summary().reset_index(), csv_file)
        print(f"CSV: {csv_file}")
    if policy:
        try:
            found.policy().save(policy)
        except OSError as error:
            raise InputError(f"Cannot write {policy}: {error.strerror}.") from None
        print(f"Policy: {policy}")
