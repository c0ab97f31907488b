"""The student: a Deep Knowledge Tracing LSTM (Piech et al., 2015).

Shapes: H hidden units, S skill ids. The 4H gate inputs are ordered input, forget, candidate, output.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from envs_jax import _weights

NUM_SKILL_IDS = 124


class Student(NamedTuple):
    """The model's weights."""

    embedding: jax.Array  # float32[S, 2, 4H]: gate inputs of a wrong and a right answer, bias included
    recurrent: jax.Array  # float32[H, 4H]
    readout: jax.Array  # float32[S, H]
    readout_bias: jax.Array  # float32[S]


class Memory(NamedTuple):
    """What the LSTM remembers of the answers so far."""

    hidden: jax.Array  # float32[H]
    cell: jax.Array  # float32[H]


def load_student() -> Student:
    """Return the shipped student, trained by `scripts/train_student.py`."""
    return Student(**{name: jnp.asarray(array) for name, array in _weights.load("student").items()})


def blank_memory(student: Student) -> Memory:
    """Return the memory before any answer."""
    units = student.recurrent.shape[0]
    return Memory(jnp.zeros(units, jnp.float32), jnp.zeros(units, jnp.float32))


def observe_answer(student: Student, memory: Memory, answer: jax.Array) -> Memory:
    """Take one LSTM step on `answer: float32[4H]`, a row of `student.embedding`."""
    gates = answer + jnp.matmul(memory.hidden, student.recurrent, precision="highest")
    admit, keep, candidate, show = jnp.split(gates, 4)
    cell = jax.nn.sigmoid(keep) * memory.cell + jax.nn.sigmoid(admit) * jnp.tanh(candidate)
    return Memory(jax.nn.sigmoid(show) * jnp.tanh(cell), cell)


def chance(student: Student, memory: Memory, skill: jax.Array) -> jax.Array:
    """Return the predicted chance of a right answer on `skill`, which may be an array of ids."""
    logit = jnp.matmul(student.readout[skill], memory.hidden, precision="highest")
    return jax.nn.sigmoid(logit + student.readout_bias[skill])
