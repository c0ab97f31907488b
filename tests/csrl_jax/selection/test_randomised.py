"""`Randomised` against plain NumPy, which recomputes everything from the whole history in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import csrl_jax as csrl
from csrl_jax.selection import Draw, Situation
from csrl_jax.selection.protocol import empty_tally
from csrl_jax.testing import check_selector

K, SELECTOR = 3, csrl.Randomised(share=0.35, alone=0.15, risk=0.2, recency=2.0, caution=1.5)


def summary(arms, returns):
    """Each arm's faded weight, mean and variance."""
    fades = 1 - SELECTOR.recency / (np.arange(len(arms)) + 10 + 4 * (K + 1))
    weights = np.array([fades[i + 1 :].prod() for i in range(len(arms))])
    weight = np.bincount(arms, weights, K + 1)
    mean = np.bincount(arms, weights * returns, K + 1) / np.maximum(weight, 1e-9)
    squares = np.bincount(arms, weights * (returns - mean[arms]) ** 2, K + 1)
    between = np.average((mean - np.average(mean, weights=weight)) ** 2, weights=weight) if len(arms) else 0
    spare = np.maximum(weight - 1, 0)
    pooled = (squares.sum() + between) / (spare.sum() + 1)
    return weight, mean, (squares + 2 * pooled) / (spare + 2) + 1e-12


def plain_offer(arms, returns, plans, consults):
    """The probabilities of the K learners and of the led arm, and the guide."""
    weight, mean, variance = summary(arms, returns)
    error = np.sqrt(variance / np.maximum(weight, 1e-6))
    lead = (mean - mean[0]) / np.sqrt(
        (variance / np.maximum(weight, 1))[[np.arange(K + 1), [0] * (K + 1)]].sum(0)
    )
    undecided = np.where(weight > 0, np.minimum(2 * stats.norm.cdf(lead + 0.5), 1), 1)
    patient = np.where(mean > mean[0], (len(arms) + 1) / (len(arms) + 31), 1)
    mean[1:] -= (SELECTOR.caution * error * (plans + consults * patient * (np.arange(K + 1) < K)))[1:]
    guide = max((k for k in range(1, K) if weight[k]), key=lambda k: mean[k] - error[k], default=0)
    leads = not plans and guide > 0 and mean[guide] > mean[0]
    offered = range(K + leads)
    best = max((arm for arm in offered if weight[arm]), key=mean.__getitem__, default=0)
    odds, floors = np.zeros((2, K + 1))
    for arm in offered:
        odds[arm] = (
            stats.norm.cdf(mean[arm] - mean[best], 0, np.hypot(*error[[arm, best]])) if weight[arm] else 0.5
        )
    floors[0], floors[K] = SELECTOR.alone, leads * (SELECTOR.share - SELECTOR.alone)
    floors[1:K] = (
        (plans or consults) * (1 - SELECTOR.alone) * undecided[1:K] / np.sqrt(len(arms) + 6) / (K - 1)
    )
    floors[1:K] *= len(arms) > 0
    return floors + (1 - floors.sum()) * odds / odds.sum(), guide


def plain_evidence(arms, returns, offers):
    """By rule: the log of the forecast chance of each draw between it and `U`, over the true chance."""
    evidence = np.zeros(K)
    for i, (arm, value, chances) in enumerate(zip(arms, returns, offers, strict=True)):
        weight, mean, variance = summary(arms[:i], returns[:i])
        for k in range(1, K):
            if arm in (0, k) and weight[0] and weight[k] and mean[0] > mean[k]:
                sd = np.sqrt((variance[0] + variance[k]) / 2)
                ratio = np.exp(np.clip(np.subtract(*stats.norm.logpdf(value, mean[[k, 0]], sd)), -5, 5))
                true = chances[k] / (chances[k] + chances[0])
                forecast = true * ratio / (true * ratio + 1 - true)
                evidence[k] = max(
                    0, evidence[k] + np.log(forecast / true if arm else (1 - forecast) / (1 - true))
                )
    return evidence


@pytest.mark.parametrize(
    ("plans", "consults", "open_"),
    [(False, False, 1), (False, False, 12), (False, True, 12), (True, False, 12)],
)
def test_its_offers_and_its_evidence_are_their_formulas_while_returns_are_to_come(plans, consults, open_):
    rng, tally = np.random.default_rng(1), empty_tally(K, jnp.array([-np.inf, np.inf]))
    situation = Situation(jnp.ones(K, bool), jnp.zeros(K), True, not plans, plans, consults)
    prepare, draw, credit = (
        jax.jit(lambda x: SELECTOR.prepare(x, situation)),
        *map(jax.jit, (SELECTOR.draw, SELECTOR.credit)),
    )
    state, waiting, arms, returns, offers = SELECTOR.init(K), [], np.zeros(0, int), np.zeros(0), []
    for number in range(150):
        state, (chances, guide) = prepare(state), plain_offer(arms, returns, plans, consults)
        np.testing.assert_allclose(state.offer.probabilities, chances, atol=2e-4)
        assert state.offer.guide == guide
        waiting.append(draw(jax.random.key(number), state, 0))
        if len(waiting) == open_:
            drawn = waiting.pop(0)
            arms, offers = np.append(arms, drawn.arm), [*offers, np.array(drawn.offer.probabilities, float)]
            returns = np.append(returns, 40 + rng.normal([0, 0.5, -1.5, 0.4][drawn.arm]))
            state = credit(state, tally, situation.recent, drawn, jnp.float32(returns[-1]))[0]
    evidence = plain_evidence(arms, returns, offers)
    np.testing.assert_allclose(state.evidence, evidence, atol=5e-3)
    assert evidence[2] > (0 if plans or consults else 1) and (K in arms) != plans
    bar = np.log((K - 1) * np.log(np.e + len(arms)) ** 3 / SELECTOR.risk)
    near = state._replace(evidence=bar + jnp.array([-9, -0.01, 0.01]))
    assert SELECTOR.beaten(near).tolist() == [False, False, True]


def test_a_bad_return_that_comes_late_does_not_lower_the_bonus():
    state = SELECTOR.init(K)._replace(unit=jnp.float32(9), bonus=jnp.array([0, 0, 0, 2.0]))
    early = Draw(jnp.int32(K), state.offer._replace(bonus=jnp.array([0, 0, 0, 0.01])))
    assert SELECTOR.credit(state, None, None, early, jnp.float32(-5))[0].bonus[K] >= 2


def test_it_keeps_to_the_protocol():
    check_selector(csrl.Randomised())
