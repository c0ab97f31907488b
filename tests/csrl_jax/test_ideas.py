"""Masks, selection and elimination, against numbers worked by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from csrl_jax import UCB, Elimination, masks, selection
from csrl_jax.elimination import Errors

T, F = True, False


def tally_of(returns, return_range=(0.0, 10.0)):
    tally = selection.empty_tally(len(returns), jnp.array(return_range))
    for k, values in enumerate(returns):
        for value in values:
            tally = tally.add(k, jnp.float32(value))
    return tally


@pytest.mark.parametrize(
    ("values", "expected"),
    [([9.0, 1.0, 2.0], 2), ([0.0, -np.inf, -np.inf], 1), ([np.nan, 2.0, 1.0], 1), ([5.0, np.nan, 1.0], 1)],
)
def test_argmax_never_picks_the_forbidden_first_action(values, expected):
    arguments = jnp.array(values), jnp.array([F, T, T])
    assert masks.masked_argmax(*arguments) == jax.jit(masks.masked_argmax)(*arguments) == expected


def test_uniform_choice_is_uniform_over_the_allowed():
    keys = jax.random.split(jax.random.key(0), 3000)
    picks = jax.vmap(masks.uniform_choice, (0, None))(keys, jnp.array([F, T, T, F, T]))
    counts = np.bincount(picks, minlength=5)
    assert counts[[0, 3]].sum() == 0
    np.testing.assert_allclose(counts[[1, 2, 4]], 1000, atol=100)


def test_fallback_stays_inside_the_hard_mask():
    written = jnp.array([[T, T, F], [F, F, F], [T, F, F]])
    allowed, empty = masks.with_fallback(written, jnp.array([F, T, T]))
    assert allowed.tolist() == [[F, T, F], [F, T, T], [F, T, T]]
    assert empty.tolist() == [F, T, T]


@pytest.mark.parametrize("size", [1, 32, 33, 70])
def test_packing_loses_nothing(size):
    bits = np.random.default_rng(size).random((4, size)) < 0.5
    np.testing.assert_array_equal(jax.jit(lambda x: masks.unpack(masks.pack(x), size))(bits), bits)


def test_ucb_scores():
    tally = tally_of([[2, 4, 6, 8], [9]])
    root = np.sqrt(np.log(6))
    np.testing.assert_allclose(UCB(c=2).scores((), tally), [0.5 + root, 0.9 + 2 * root], rtol=1e-6)
    np.testing.assert_allclose(UCB(exponent=0.25).scores((), tally)[0], 0.5 + root / 2**0.5, rtol=1e-6)


def test_without_a_range_returns_are_scaled_by_those_seen():
    tally = tally_of([[-30, -10], [10]], (-np.inf, np.inf))
    np.testing.assert_allclose(UCB(c=0).scores((), tally), [0.25, 1])


def test_unused_learners_go_first_in_random_order_and_dropped_ones_never():
    def choose(key, count):
        scores, active = jnp.array([0.0, 9.0, 5.0, 1.0]), jnp.array([T, F, T, T])
        return selection.choose(key, scores=scores, count=jnp.array(count), active=active)

    keys = jax.random.split(jax.random.key(0), 40)
    assert set(jax.vmap(lambda key: choose(key, [0, 0, 1, 0]))(keys).tolist()) == {0, 3}
    assert choose(keys[0], [1, 0, 1, 1]) == 2


@pytest.mark.parametrize(
    ("change", "dropped"),
    [
        ({}, T),
        ({"calm": 2}, F),
        ({"active": [F, T, T]}, F),  # its only looser learner is gone
        ({"active": [T, T, F]}, F),  # only a dropped learner has a higher mean
        ({"margin": 2.0}, T),  # the lead is 3, and the standard error of the difference is sqrt(2)
        ({"margin": 2.2}, F),
    ],
)
def test_elimination_needs_all_three_conditions(change, dropped):
    case = {"calm": 3, "active": [T, T, T], "margin": 0.0} | change
    looser = jnp.array([[F, T, T], [F, F, F], [F, F, F]])
    rule, tally = Elimination(patience=3, margin=case["margin"]), tally_of([[1, 1], [3, 5], [6, 8]])
    assert (
        rule.drops(1, calm=case["calm"], tally=tally, active=jnp.array(case["active"]), looser=looser)
        == dropped
    )


@pytest.mark.parametrize(("measure", "expected"), [("signed", -2), ("absolute", 2), ("per_step", 2.5)])
def test_measures_of_change(measure, expected):
    errors = Errors(0.0, 0.0).add(1.5).add(-3.5)
    assert Elimination(measure=measure).change(errors, 2) == expected
