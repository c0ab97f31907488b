import jax
import jax.numpy as jnp
import numpy as np
import pytest

from csrl_jax import InputError, SwitchInBatches, SwitchRarely
from csrl_jax.switching import Progress


def switches(rule, gains, dim=3):
    """`bool[E]`: the episodes that get a new policy, if each adds `gains: float[E, H]` to `log det`."""

    def episode(progress, gain):
        now = (progress.policies == 0) | rule.due(progress._replace(dim=dim))
        last = jnp.where(now, progress.episodes, progress.last_switch)
        growth = jnp.where(now, 0, progress.growth) + gain
        return Progress(progress.episodes + 1, last, progress.policies + now, growth, None), now

    zero = jnp.int32(0)
    return jax.lax.scan(episode, Progress(zero, zero, zero, jnp.zeros(gains.shape[1]), None), gains)[1]


def test_batches_start_where_the_paper_says_and_the_last_one_never_ends():
    episodes, batches = np.array([(k, b) for k in range(1, 41) for b in range(1, k + 1)], np.float32).T
    found = jax.vmap(lambda rule: switches(rule, jnp.ones((100, 1))))(SwitchInBatches(batches, episodes))
    for k, b, row in zip(episodes, batches, np.asarray(found), strict=True):
        assert (np.flatnonzero(row) + 1).tolist() == [(i - 1) * (k // b) + 1 for i in range(1, int(b) + 1)]


def test_a_learner_that_sat_out_the_start_of_a_batch_switches_at_its_next_turn():
    rule = SwitchInBatches(batches=4, episodes=40)
    assert rule.due(Progress(jnp.int32(27), jnp.int32(19), jnp.int32(2), jnp.zeros(1), 3))
    assert not rule.due(Progress(jnp.int32(29), jnp.int32(27), jnp.int32(3), jnp.zeros(1), 3))


def test_one_step_that_outgrows_eta_is_enough_and_steps_do_not_add_up():
    gains = np.log(np.tile([1.5, 1.4, 1.4], (10, 1)))  # 1.5 ** 3 < 4 < 1.5 ** 4
    assert np.flatnonzero(switches(SwitchRarely(eta=4), gains)).tolist() == [0, 4, 8]
    assert np.flatnonzero(switches(SwitchRarely(eta=4, budget=2), gains)).tolist() == [0, 4]


@pytest.mark.parametrize(("ratio", "due"), [(7.9, False), (8.1, True)])
def test_a_budget_sets_the_papers_eta(ratio, due):
    rule = SwitchRarely(budget=4, episodes=9)  # (1 + 9 / 3) ** (3 * 2 / 4) = 8
    progress = Progress(jnp.int32(5), jnp.int32(0), jnp.int32(1), jnp.log(jnp.array([1, ratio])), 3)
    assert rule.due(progress) == due


@pytest.mark.parametrize("given", ["eta", "episodes"])
def test_no_budget_is_ever_exceeded(given):
    rng, cases = np.random.default_rng(0), 2000
    budgets = rng.integers(1, 60, cases).astype(np.float32)
    other = {"eta": 1 + rng.exponential(3, cases), "episodes": rng.integers(1, 300, cases)}[given]
    rules = SwitchRarely(budget=budgets, **{given: other.astype(np.float32)})
    gains = rng.exponential(size=(cases, 200, 2)) * 10 ** rng.uniform(-3, 3, (cases, 1, 1))
    used = np.asarray(jax.vmap(switches)(rules, gains)).sum(1)
    assert (used <= budgets).all()
    assert 0.2 < (used == budgets).mean() < 0.9


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (SwitchInBatches(0, 10), "switching.batches must be a whole number"),
        (SwitchInBatches(2.5, 10), "switching.batches must be a whole number"),
        (SwitchInBatches(11, 10), r"at most switching.episodes \(10\)"),
        (SwitchInBatches(2, 2**24 + 1), "at most 16,777,216"),
        (SwitchRarely(), "takes `eta`, or `budget` and `episodes`"),
        (SwitchRarely(budget=5), "takes `eta`, or `budget` and `episodes`"),
        (SwitchRarely(episodes=5), "takes `eta`, or `budget` and `episodes`"),
        (SwitchRarely(eta=2, budget=5, episodes=50), "takes `eta`, or `budget` and `episodes`"),
        (SwitchRarely(eta=0.5), "switching.eta must be a number from 1"),
        (SwitchRarely(eta=float("nan")), "switching.eta must be a number from 1"),
        (SwitchRarely(eta=2, budget=0), "switching.budget must be a whole number"),
    ],
)
def test_bad_settings_are_named(rule, message):
    with pytest.raises(InputError, match=message):
        rule.check()
