"""Prerequisite graphs, read off the student model as in Piech et al. (2015) and Mu et al. (2022).

Every matrix here is indexed `[j, i]`, by action, for the edge from prerequisite i to skill j.
"""

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax import _weights
from envs_jax.education.env import SKILL_IDS
from envs_jax.education.student import Student, blank_memory, chance, observe_answer

__all__ = ["derive_graphs", "influences", "prerequisite_graphs"]

_EDGE_COUNTS = (8, 30, *range(50, 101, 5))
_PROBE_ANSWERS = 3
_MIN_INFLUENCE = 0.009


def prerequisite_graphs() -> dict[str, np.ndarray]:
    """Return the shipped graphs c8, c30, c50, c55, ..., c100, each contained in the next.

    `graph[j, i]` of `bool[51, 51]` is true when action i is a prerequisite of action j, directly or not.
    """
    return _weights.load("graphs")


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
