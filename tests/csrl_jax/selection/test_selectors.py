"""The selectors against plain NumPy, on bandits whose arms change as learners do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import csrl_jax as csrl
from csrl_jax.selection.protocol import empty_tally
from tests.toys import tally_of

EPISODES = 300
RISING = np.stack([np.linspace(0.1, 0.9, EPISODES), np.full(EPISODES, 0.5), np.full(EPISODES, 0.3)])
NOISY = np.clip(RISING + np.random.default_rng(0).normal(0, 0.1, RISING.shape), 0, 1).astype(np.float32)


def choices(selector, payoffs, bounds=(0.0, 1.0)):
    """Who is picked in each episode, when learner k would earn `payoffs[k, episode]`."""

    def play(carry, offered):
        state, tally = carry
        k = jnp.argmax(jnp.where((tally.uses == 0).any(), tally.uses == 0, selector.scores(state, tally)))
        tally = tally.add(k, offered[k])
        return (selector.observe(state, tally, k, offered[k]), tally), k

    start = selector.init(len(payoffs)), empty_tally(len(payoffs), jnp.array(bounds))
    return np.asarray(jax.lax.scan(play, start, jnp.asarray(payoffs, jnp.float32).T)[1])


def plain_choices(score):
    """`score(picks, returns)` gives the three learners' scores from the whole history."""
    picks = [0, 1, 2]
    while len(picks) < EPISODES:
        picks.append(np.argmax(score(np.array(picks), NOISY[picks, range(len(picks))].astype(float))))
    return picks


def test_adaptive_ucb_is_its_formula():
    def score(picks, returns):
        scores, h = [], len(picks) + 1
        for k in range(3):
            i = np.arange(1, (picks == k).sum() + 1)
            mean = np.average(returns[picks == k], weights=i * (i + 1) * (i + 2))
            scores.append(mean + 0.7 * returns.std() * np.sqrt(np.log(h) / len(i)))
        return [1, 0, 0] if (picks == 0).sum() < 1.3 * np.sqrt(h) else scores

    np.testing.assert_array_equal(choices(csrl.AdaptiveUCB(0.7, 3, 1.3), NOISY), plain_choices(score))


def test_sliding_window_ucb_is_its_formula():
    def score(picks, returns):
        picks, returns = picks[-40:], returns[-40:]
        uses = np.bincount(picks, minlength=3)
        if not uses.all():
            return uses == 0
        return np.bincount(picks, returns) / uses + 0.2 * np.sqrt(np.log(len(picks) + 1) / uses)

    np.testing.assert_array_equal(choices(csrl.SlidingWindowUCB(0.2, 40), NOISY), plain_choices(score))


def test_regret_balancing_is_its_formula():
    def score(picks, returns):
        potential, uses, total = np.full(3, 0.05), np.zeros(3), np.zeros(3)
        for k, value in zip(picks, returns, strict=True):
            uses[k], total[k] = uses[k] + 1, total[k] + value
            n = np.maximum(uses, 1)
            width = 0.03 * np.sqrt(np.log(3 * np.maximum(np.log(n), 1) / 0.05) / n)
            lead = (total / n - width)[uses > 0].max() - (total / n + width)[k]
            coefficient = max(0.05, np.sqrt(n[k]) * lead)
            potential[k] = np.clip(coefficient * np.sqrt(n[k]), potential[k], 2 * potential[k])
        return -np.round(potential, 6)

    np.testing.assert_array_equal(choices(csrl.RegretBalancing(0.03, 0.05), NOISY), plain_choices(score))


def test_adaptive_ucb_ignores_the_units_and_the_range():
    usual = choices(csrl.AdaptiveUCB(), NOISY)
    for scale, offset in ((1e-6, 0), (1e7, -3e7)):
        found = choices(csrl.AdaptiveUCB(), scale * NOISY + offset, (-np.inf, np.inf))
        np.testing.assert_array_equal(found, usual)


def test_adaptive_ucb_takes_turns_until_a_reward_is_found():
    for constant in (0.0, -200.1):
        picks = choices(csrl.AdaptiveUCB(), np.full((3, EPISODES), constant), (-np.inf, np.inf))
        assert np.bincount(picks).tolist() == [100] * 3


def test_selectors_that_forget_notice_a_learner_that_has_overtaken():
    late = [
        (choices(selector, NOISY)[-50:] == 0).mean()
        for selector in (csrl.UCB(0.05), csrl.AdaptiveUCB(), csrl.SlidingWindowUCB(0.05, 40))
    ]
    assert late[0] < 0.1 and min(late[1:]) > 0.8


@pytest.mark.parametrize(
    "selector", [csrl.UCB(), csrl.AdaptiveUCB(), csrl.SlidingWindowUCB(), csrl.RegretBalancing()]
)
def test_episodes_that_start_together_are_spread_over_learners_that_are_close(selector):
    returns = [[5.0, 5.4] * 10, [5.0, 5.3] * 10, [5.1, 5.3] * 10]
    state, tally = selector.init(3), tally_of([[], [], []])
    for k, value in zip([0, 1, 2] * 20, np.transpose(returns).ravel(), strict=True):
        tally = tally.add(k, value)
        state = selector.observe(state, tally, k, value)
    tally = jax.lax.fori_loop(0, 200, lambda _, x: x.start(jnp.argmax(selector.scores(state, x))), tally)
    assert tally.open.sum() == 200 and tally.open.min() > 10


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        (csrl.AdaptiveUCB(reserve=-1), "selector.reserve"),
        (csrl.SlidingWindowUCB(window=10**6), "selector.window"),
        (csrl.SlidingWindowUCB(window=1), r"at least the number of restrictions \(2\)"),
        (csrl.RegretBalancing(floor=0), "selector.floor"),
    ],
)
def test_a_bad_setting_is_refused(selector, message):
    rules = csrl.restrictions(first=lambda obs: jnp.array([True, False]))
    with pytest.raises(csrl.InputError, match=message):
        csrl.Agent([0.0], 2, rules, selector=selector)
