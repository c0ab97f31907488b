"""Running a script, and the flags that the scripts share."""

from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Annotated

import typer

from csrl_jax.base.errors import check_choice
from csrl_jax.cli.commands import as_command
from csrl_jax.tasks.task import Preset

PresetFlag = Annotated[
    Preset, typer.Option(help="smoke: seconds. quick: a laptop. paper: the paper's sizes.")
]
SeedsFlag = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Seeds per method; by default the preset's.")
]
OutFlag = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Where runs and figures go; by default results/PRESET.")
]
OnlyFlag = Annotated[
    list[str] | None, typer.Option(metavar="TASK", help="Run only this part. May be repeated.")
]
BatchFlag = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Run the accelerator's program, N runs at a time, on any device."),
]


def directory(out: Path | None, preset: Preset) -> Path:
    return out or Path("results") / preset


def parts(only: list[str] | None, names: Iterable[str]) -> list[str]:
    """The chosen parts, in their usual order."""
    names, wanted = list(names), [name.lower() for name in only or ()]
    for name in wanted:
        check_choice("task", name, names)
    return [name for name in names if name in wanted or not wanted]


def suffix(chosen: Collection[str], names: Collection[str]) -> str:
    """What to add to an output's name, so that a part does not overwrite the whole."""
    return "" if len(chosen) == len(names) else "-" + "-".join(chosen)


def run_script(main: Callable[..., None]) -> None:
    """Run `main` with its parameters as flags."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command()(as_command(main))
    app()
