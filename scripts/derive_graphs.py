"""Derive the education task's prerequisite graphs from the shipped student.

The method is that of Piech et al. (2015) and Mu et al. (2022). Every matrix here is indexed `[j, i]`, by
action, for the edge from prerequisite i to skill j.
"""

from pathlib import Path
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
import typer

from envs_jax import _weights
from envs_jax.education import SKILL_IDS
from envs_jax.education.student import Student, blank_memory, chance, load_student, observe_answer

_EDGE_COUNTS = (8, 30, *range(50, 101, 5))
_PROBE_ANSWERS = 3
_MIN_INFLUENCE = 0.009


def influences(student: Student) -> np.ndarray:
    """Return the chance on skill j after three right answers on i, scaled to sum to 1 over i."""
    ids = jnp.array(SKILL_IDS)

    def probe(skill: jax.Array) -> jax.Array:
        memory = blank_memory(student)
        for _ in range(_PROBE_ANSWERS):
            memory = observe_answer(student, memory, student.embedding[skill, 1])
        return chance(student, memory, ids)

    chances = np.asarray(jax.jit(jax.vmap(probe, out_axes=1))(ids), np.float64)
    return chances / chances.sum(axis=1, keepdims=True)


def derive_graphs(influence: np.ndarray) -> dict[str, np.ndarray]:
    """Return, for each N, the transitive closure of the N strongest edges that form no cycle.

    Edges are taken from the strongest down, so one that would close a cycle is that cycle's weakest.
    """
    reaches = np.eye(len(influence), dtype=bool)
    graphs = {}
    edges = 0
    for flat in np.argsort(-influence, axis=None, kind="stable"):
        skill, prerequisite = np.unravel_index(flat, influence.shape)
        if influence[skill, prerequisite] <= _MIN_INFLUENCE:
            break
        if reaches[prerequisite, skill]:
            continue
        reaches |= np.outer(reaches[:, skill], reaches[prerequisite])
        edges += 1
        if edges in _EDGE_COUNTS:
            graphs[f"c{edges}"] = reaches & ~np.eye(len(influence), dtype=bool)
        if edges == _EDGE_COUNTS[-1]:
            return graphs
    raise ValueError(
        f"The graphs need {_EDGE_COUNTS[-1]} acyclic edges with an influence above {_MIN_INFLUENCE}; "
        f"found {edges}."
    )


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
