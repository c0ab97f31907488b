"""Derive the education task's prerequisite graphs from the shipped student."""

from pathlib import Path
from typing import Annotated

import typer

from envs_jax import _weights
from envs_jax.education.graphs import derive_graphs, influences
from envs_jax.education.student import load_student


def main(
    out: Annotated[Path, typer.Option(dir_okay=False, help="Where to write the graphs.")] = (
        _weights.DIRECTORY / "graphs.npz"
    ),
) -> None:
    """Derive the graphs c8 to c100 and report their sizes."""
    try:
        graphs = derive_graphs(influences(load_student()))
        out.parent.mkdir(parents=True, exist_ok=True)
        _weights.save(out, graphs)
    except (OSError, ValueError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from error
    for name, graph in graphs.items():
        free = (~graph.any(axis=1)).sum()
        typer.echo(f"{name}: {graph.sum()} edges after closure, {free} skills without prerequisites")
    typer.echo(f"Wrote {out}.")


if __name__ == "__main__":
    typer.run(main)
