"""Fit the student to answer histories.

Histories are packed end to end into B lanes, and the lanes are cut into N windows of T attempts. The memory
carries over from one window to the next and is cleared where a history starts, so one program serves
histories of every length with almost no padding.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import stats

from envs_jax.education.student import NUM_SKILL_IDS, Memory, Student, blank_memory, observe_answer
from scripts.student.assistments import History

_DROPOUT = 0.1
_MAX_LANES = 64
_WINDOW = 32
_VALIDATION_SHARE = 0.1
_PATIENCE = 3
_AVERAGING_RATE = 0.01
_OPTIMISER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-3, weight_decay=0.05))


class _Windows(NamedTuple):
    """Packed attempts, each field `int32[N, T, B]`, or `int32[T, B]` for one window."""

    skills: jax.Array
    correct: jax.Array
    position: jax.Array  # Within its history; 0 for padding too. Attempts at 0 are not scored.


def _pack(histories: Sequence[History], rng: np.random.Generator) -> _Windows:
    """Deal whole histories to lanes of near-equal length, in random order within each lane."""
    lengths = np.array([len(history.skills) for history in histories])
    loads = np.zeros(min(_MAX_LANES, lengths.sum() // lengths.max()), int)
    lane_of = np.empty(len(histories), int)
    for index in np.argsort(-lengths, kind="stable"):
        lane_of[index] = loads.argmin()
        loads[lane_of[index]] += lengths[index]

    num_windows = -(-loads.max() // _WINDOW)
    packed = np.zeros((3, num_windows * _WINDOW, len(loads)), np.int32)
    ends = np.zeros_like(loads)
    for index in rng.permutation(len(histories)):
        lane, length = lane_of[index], lengths[index]
        packed[:, ends[lane] : ends[lane] + length, lane] = *histories[index], np.arange(length)
        ends[lane] += length
    return _Windows(*jnp.asarray(packed.reshape(3, num_windows, _WINDOW, -1)))


def _blank_lanes(student: Student, windows: _Windows) -> Memory:
    return jax.vmap(lambda: blank_memory(student), axis_size=windows.skills.shape[-1])()


def _predict(
    student: Student, memory: Memory, window: _Windows, dropout_key: jax.Array | None = None
) -> tuple[Memory, jax.Array]:
    """Return the memory after `window`, and each attempt's logit given those before it, `float32[T, B]`."""

    def attempt(memory: Memory, inputs: tuple[jax.Array, jax.Array]) -> tuple[Memory, jax.Array]:
        answer, position = inputs
        memory = jax.tree.map(lambda x: jnp.where(position[:, None] > 0, x, 0.0), memory)
        return jax.vmap(observe_answer, (None, 0, 0))(student, memory, answer), memory.hidden

    answers = student.embedding[window.skills, window.correct]
    memory, hidden = jax.lax.scan(attempt, memory, (answers, window.position))
    if dropout_key is not None:
        hidden *= jax.random.bernoulli(dropout_key, 1 - _DROPOUT, hidden.shape) / (1 - _DROPOUT)
    return memory, (hidden * student.readout[window.skills]).sum(-1) + student.readout_bias[window.skills]


@jax.jit
def _logits(student: Student, windows: _Windows) -> jax.Array:
    blank = _blank_lanes(student, windows)
    return jax.lax.scan(lambda memory, window: _predict(student, memory, window), blank, windows)[1]


def auc(student: Student, histories: Sequence[History]) -> float:
    """Return the area under the ROC curve, pooled over every attempt but each history's first."""
    windows = _pack(histories, np.random.default_rng(0))
    scored = np.asarray(windows.position) > 0
    logits = np.asarray(_logits(student, windows), np.float64)[scored]
    right = np.asarray(windows.correct, bool)[scored]
    if right.all() or not right.any():
        raise ValueError("The AUC needs both right and wrong answers after the students' first attempts.")
    wins = stats.mannwhitneyu(logits[right], logits[~right], method="asymptotic").statistic
    return float(wins / (right.sum() * (~right).sum()))


class _Fit(NamedTuple):
    student: Student
    average: Student  # A moving average of the weights: this is what is validated and returned.
    optimiser: optax.OptState


def _initial_fit(key: jax.Array, units: int) -> _Fit:
    def uniform(key: jax.Array, *shape: int) -> jax.Array:
        return jax.random.uniform(key, shape, minval=-1.0, maxval=1.0) / units**0.5

    keys = jax.random.split(key, 3)
    student = Student(
        embedding=uniform(keys[0], NUM_SKILL_IDS, 2, 4 * units),
        recurrent=uniform(keys[1], units, 4 * units),
        readout=uniform(keys[2], NUM_SKILL_IDS, units),
        readout_bias=jnp.zeros(NUM_SKILL_IDS),
    )
    return _Fit(student, student, _OPTIMISER.init(student))


@jax.jit
def _epoch(key: jax.Array, fit: _Fit, windows: _Windows) -> _Fit:
    """Take one gradient step per window."""

    def loss(student: Student, memory: Memory, window: _Windows, key: jax.Array) -> tuple[jax.Array, Memory]:
        memory, logits = _predict(student, memory, window, key)
        errors = optax.sigmoid_binary_cross_entropy(logits, window.correct)
        return jnp.mean(errors * (window.position > 0)), memory

    def update(
        carry: tuple[_Fit, Memory], inputs: tuple[_Windows, jax.Array]
    ) -> tuple[tuple[_Fit, Memory], None]:
        fit, memory = carry
        grads, memory = jax.grad(loss, has_aux=True)(fit.student, memory, *inputs)
        updates, optimiser = _OPTIMISER.update(grads, fit.optimiser, fit.student)
        student = optax.apply_updates(fit.student, updates)
        average = optax.incremental_update(student, fit.average, _AVERAGING_RATE)
        return (_Fit(student, average, optimiser), memory), None

    keys = jax.random.split(key, len(windows.skills))
    (fit, _), _ = jax.lax.scan(update, (fit, _blank_lanes(fit.student, windows)), (windows, keys))
    return fit


def train(
    histories: Sequence[History],
    *,
    seed: int,
    units: int,
    max_epochs: int,
    on_epoch: Callable[[int, float], None],
) -> Student:
    """Train on nine students in ten, and return the weights of the epoch with the best AUC on the rest.

    `on_epoch` receives each epoch's number and validation AUC.
    """
    held_out = int(_VALIDATION_SHARE * len(histories))
    if held_out == 0:
        raise ValueError(
            f"Training needs at least {1 / _VALIDATION_SHARE:.0f} students, not {len(histories)}."
        )
    rng = np.random.default_rng(seed)
    shuffled = [histories[index] for index in rng.permutation(len(histories))]
    validation, training = shuffled[:held_out], shuffled[held_out:]

    init_key, *epoch_keys = jax.random.split(jax.random.key(seed), 1 + max_epochs)
    fit = _initial_fit(init_key, units)
    best, best_auc, best_epoch = fit.average, 0.0, 0
    for epoch, key in enumerate(epoch_keys, start=1):
        fit = _epoch(key, fit, _pack(training, rng))
        validation_auc = auc(fit.average, validation)
        on_epoch(epoch, validation_auc)
        if validation_auc > best_auc:
            best, best_auc, best_epoch = fit.average, validation_auc, epoch
        elif epoch - best_epoch >= _PATIENCE:
            break
    return best
