"""The commands."""

import io
import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from csrl_jax.base.errors import InputError
from csrl_jax.cli import catalog, document, suite
from csrl_jax.cli.commands import as_command
from csrl_jax.cli.experiment import out_of, sweep_arguments
from csrl_jax.cli.preview import preview
from csrl_jax.cli.rehearse import rehearse
from csrl_jax.cli.screen import screen
from csrl_jax.loop.methods import BUILT_IN
from csrl_jax.results.across import aggregate
from csrl_jax.results.result import FILE_NAME, Result, load
from csrl_jax.runner.sweep import sweep

REPORT_NAME = "report.html"

app = typer.Typer(
    help="Constraint Sampling RL: from rules of thumb to a policy, and a verdict on each rule.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _present(result: Result, path: Path, statistic: str = "mean", by: str | None = None) -> None:
    print(result.summary(statistic, by=by), end="\n\n")
    if len(verdicts := result.verdicts()):
        print(verdicts, end="\n\n")
    result.report(path, statistic=statistic, by=by)
    print(f"Report: {path}")


@app.command()
@as_command
def run(
    file: Annotated[Path, typer.Argument(metavar="FILE.toml", help="The experiment.")],
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Such as learner.gamma=0.9. May be repeated."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default the file's `out`, or results/FILE.")
    ] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Train on the Ray cluster at host:port, or auto.")
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Validate and print the configuration, without training.")
    ] = False,
) -> None:
    """Run, resume or extend an experiment, and write its report."""
    given = document.read(file, overrides or ())
    out, where = out or out_of(given, file), {} if cluster is None else {"cluster": cluster}
    if "tasks" in given:
        return _run_tasks(suite.read(given, file, out), where, out, check)
    arguments: dict[str, Any] = {**sweep_arguments(given, file), **where, "out": out}
    if check:
        print(json.dumps(preview(arguments), indent=2))
    else:
        _present(sweep(**arguments), out / REPORT_NAME)


def _run_tasks(given: suite.Suite, where: Mapping[str, str], out: Path, check: bool) -> None:
    """Every task is checked before the first one trains."""
    previews, results = {}, {}
    for name, arguments in given.tasks.items():
        with suite.about(name):
            previews[name] = preview({**arguments, **where})
    if check:
        return print(json.dumps({"tasks": previews, "aggregate": given.options}, indent=2))
    for name, arguments in given.tasks.items():
        print(f"Task {name}", end="\n\n")
        with suite.about(name):
            _present(sweep(**{**arguments, **where}), out / name / REPORT_NAME)
            results[name] = load(out / name)  # without the policies, which would pile up in memory
        print()
    print(together := aggregate(results, **given.options), end="\n\n")
    together.save(out)
    print(f"Aggregate: {out / 'aggregate.png'}")


@app.command()
@as_command
def report(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A finished run.")],
    html: Annotated[Path | None, typer.Option(metavar="FILE", help=f"By default DIR/{REPORT_NAME}.")] = None,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a row per episode.")] = None,
    statistic: Annotated[str, typer.Option(help="mean, or iqm for the interquartile mean.")] = "mean",
    by: Annotated[
        str | None, typer.Option(help="episodes or steps. By default what limited the run.")
    ] = None,
) -> None:
    """Print a run's summary and verdicts, and write its HTML report."""
    result, home = load(directory), directory.parent if directory.is_file() else directory
    for target in filter(None, (html, csv)):
        if target.is_dir() or target.suffix in (".nc", ".npz"):
            raise InputError(f"{target} is a directory or a run's own data. Name another file.")
    try:
        _present(result, html or home / REPORT_NAME, statistic, by)
        if csv:
            result.to_csv(csv)
            print(f"CSV: {csv}")
    except OSError as error:
        raise InputError(f"Cannot write {error.filename}: {error.strerror}.") from None


app.command()(as_command(screen))
app.command()(as_command(rehearse))


@app.command("list")
@as_command
def list_(
    directory: Annotated[Path | None, typer.Argument(metavar="[DIR]", help="List the runs below it.")] = None,
) -> None:
    """List what an experiment can name, or the runs in a directory."""
    if directory is None:
        sections = {
            "Environments (only those with discrete actions can be used)": catalog.environments(),
            "Environments of other libraries": [f"{library}/NAME" for library in catalog.LIBRARIES],
            "Tasks": list(catalog.tasks()),
            "Learners": list(catalog.parts("learner")),
            "Selectors": list(catalog.parts("selector")),
            "Methods": list(BUILT_IN),
        }
        print("\n\n".join("\n  ".join([title, *names]) for title, names in sections.items()))
    elif not directory.is_dir():
        raise InputError(
            f"There is no directory {directory}. Plain `csrl list` shows environments and tasks."
        )
    else:
        print("\n".join(_runs(directory)) or f"There are no runs in {directory}.")


def _runs(directory: Path) -> Iterator[str]:
    for path in sorted({file.parent for name in ("run.npz", FILE_NAME) for file in directory.rglob(name)}):
        if not (path / FILE_NAME).exists():
            yield f"{path}: unfinished"
            continue
        try:
            config = load(path).config
        except InputError as error:
            yield f"{path}: {error}"
            continue
        limits = {
            method: " or ".join(
                f"{n:,} {unit}" for unit in ("episodes", "steps") if (n := config[unit][method])
            )
            for method in config["episodes"]
        }
        methods = ", ".join(f"{method} ({limit})" for method, limit in limits.items())
        grid = "".join(f"; {len(options)} values of {key}" for key, options in config["grid"])
        yield f"{path}: {config['name']}; {len(config['seeds'])} seeds of {methods}{grid}"


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the terminal's encoding
    app(prog_name="csrl")
