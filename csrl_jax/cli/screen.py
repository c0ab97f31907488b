"""The command that screens rules on a log."""

from pathlib import Path
from typing import Annotated

import typer

from csrl_jax.base.errors import InputError
from csrl_jax.cli.logs import listed, on_a_log
from csrl_jax.logs.log import Log
from csrl_jax.results import tables
from csrl_jax.rules.sets import Restrictions
from csrl_jax.screening import screening


@on_a_log
def screen(
    log: Log,
    rules: Restrictions | None,
    html: Annotated[Path, typer.Option(metavar="FILE", help="The report.")] = Path("screening.html"),
    csv_file: Annotated[Path | None, typer.Option("--csv", metavar="FILE", help="Write the summary.")] = None,
    policy: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the recommended policy.")] = None,
    outcome: Annotated[str, typer.Option(help="What an episode's return measures.")] = "total reward",
    by: Annotated[
        str, typer.Option(metavar="A,B,...", help="Print the actions' effects by these columns.")
    ] = "",
    seed: Annotated[int, typer.Option(help="Decides how the episodes are split.")] = 0,
) -> None:
    """Estimate from past episodes what each rule would gain, and write a report."""
    found = screening.screen(log, rules, seed=seed)
    print(found, found.tree(), sep="\n\n", end="\n\n")
    if by or found.recommended is None:
        print(
            f"Effects on the next outcome, against {log.actions[0]}",
            found.effects(listed(by)),
            sep="\n",
            end="\n\n",
        )
    found.report(html, outcome=outcome)
    print(f"Report: {html}")
    if csv_file:
        tables.write_csv(found.summary().reset_index(), csv_file)
        print(f"CSV: {csv_file}")
    if policy and found.recommended is None:
        print(f"No policy was written to {policy}, since none is shown to beat current practice.")
    elif policy:
        try:
            found.policy().save(policy)
        except OSError as error:
            raise InputError(f"Cannot write {policy}: {error.strerror}.") from None
        print(f"Policy: {policy}")
