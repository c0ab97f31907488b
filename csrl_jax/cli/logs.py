"""The arguments that every command on a log takes."""

import csv
import functools
import inspect
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from csrl_jax.base.errors import InputError
from csrl_jax.cli.references import References
from csrl_jax.logs import chances
from csrl_jax.logs.log import Log, read_log
from csrl_jax.rules.sets import Restrictions


def listed(text: str) -> list[str]:
    return [name.strip() for name in next(csv.reader([text], skipinitialspace=True))]


def _rules(reference: str) -> Restrictions:
    found = References(Path.cwd()).find("--rules", reference)
    if not isinstance(found, Restrictions):
        raise InputError(f"{reference} must come from csrl_jax.restrictions(...).")
    return found


def _column(what: str) -> typer.models.OptionInfo:
    return typer.Option(metavar="COLUMN", help=f"The column with {what}.")


def _number_or_name(text: str) -> float | str:
    return float(text) if re.fullmatch(r"\d*\.?\d+", text) else text


def _probability(text: str) -> chances.Given:
    if "=" not in text:
        return _number_or_name(text) if text else None
    pairs = (pair.rpartition("=") for pair in listed(text))
    return {label.strip(): _number_or_name(chance.strip()) for label, _, chance in pairs}


def _as_option(argument: re.Match[str]) -> str:
    """An argument of `read_log` in a message, as it is written on the command line."""
    name, value = argument.groups("")
    if name not in inspect.signature(read_log).parameters:
        return argument[0]
    typed = re.sub(r"[\[\]{}']", "", value).replace(": ", "=").replace(", ", ",")
    shown = "" if value in ("", "True") else " " + shlex.quote("" if value == "None" else typed)
    return f"`--{name.replace('_', '-')}{shown}`"


def _read(
    log: Annotated[Path, typer.Argument(metavar="LOG", help="A table of past decisions, or a journal.")],
    rules: Annotated[
        str | None, typer.Option(metavar="FILE.py:NAME", help="Made by csrl_jax.restrictions.")
    ] = None,
    actions: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="The actions' labels in order, or their count.")
    ] = None,
    episode: Annotated[str, _column("the episode's id, or '' if each row is an episode")] = "episode",
    step: Annotated[str, _column("the step or time, or '' if the rows are in order")] = "step",
    action: Annotated[str, _column("the action")] = "action",
    reward: Annotated[str, _column("the reward")] = "reward",
    probability: Annotated[
        str,
        typer.Option(
            metavar="COLUMN",
            help="The column with the probability of the action taken, or '' to use none. Or the chance "
            "of each action but one, as in drug=0.25 or drug=COLUMN. Or the chance that all share.",
        ),
    ] = "probability",
    features: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="The observation. By default all that are fit.")
    ] = None,
    leave_out: Annotated[
        str, typer.Option(metavar="A,B,...", help="Columns that were not known before the action.")
    ] = "",
    states: Annotated[
        int | None, typer.Option(min=0, help="The number of states, or 0 if the column is a measurement.")
    ] = None,
    drop_missing: Annotated[
        bool, typer.Option("--drop-missing", help="Leave out rows that lack their action or reward.")
    ] = False,
    na_values: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="Codes for a missing value, or '' for none.")
    ] = None,
    table: Annotated[str | None, typer.Option(help="The sheet, or the data frame in an R file.")] = None,
    dates: Annotated[str | None, typer.Option(help="dmy, mdy or ymd, if dates are ambiguous.")] = None,
    separator: Annotated[str | None, typer.Option(help="Of a text file, if it is not found.")] = None,
    decimal: Annotated[str | None, typer.Option(help="The decimal mark, if it is ambiguous.")] = None,
    encoding: Annotated[str | None, typer.Option(help="Of the file's text, if not UTF-8.")] = None,
) -> tuple[Log, Restrictions | None]:
    restrictions = None if rules is None else _rules(rules)
    try:
        read = read_log(
            log,
            None if actions is None else int(actions) if actions.isdecimal() else listed(actions),
            episode=episode or None,
            step=step or None,
            action=action,
            reward=reward,
            probability=_probability(probability),
            features=None if features is None else listed(features),
            leave_out=listed(leave_out),
            states=False if states == 0 else states,
            drop_missing=drop_missing,
            na_values=None if na_values is None else listed(na_values),
            table=table,
            dates=dates,
            separator=separator,
            decimal=decimal,
            encoding=encoding,
        )
    except InputError as error:
        raise InputError(re.sub(r"`(\w+)(?:=([^`]+))?`", _as_option, str(error))) from None
    print(read, end="\n\n", flush=True)
    return read, restrictions


def on_a_log(command: Callable[..., None]) -> Callable[..., None]:
    """`command(log, rules, ...)` with the options of `read_log`. Its own paths are files that it writes."""
    shared, own = (
        inspect.signature(_read).parameters,
        list(inspect.signature(command).parameters.values())[2:],
    )

    @functools.wraps(command)
    def wrapped(**options: Any) -> None:
        reading = {name: options.pop(name) for name in shared}
        taken = {reading["log"].resolve()}
        for target in (x for x in options.values() if isinstance(x, Path)):
            if target.is_dir() or target.resolve() in taken:
                raise InputError(f"{target} is a directory, the log or another output. Name another file.")
            taken.add(target.resolve())
        command(*_read(**reading), **options)

    first, later = list(shared.values())[:3], list(shared.values())[3:]
    parameters = [x.replace(kind=x.KEYWORD_ONLY) for x in (*first, *own, *later)]
    wrapped.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapped.__annotations__ = {x.name: x.annotation for x in parameters}
    return wrapped
