"""PQN's rollouts and targets against plain Python, and PQN in each kind of run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces

import csrl_jax as csrl
from csrl_jax.learners.memory import Shapes, Transition
from csrl_jax.learners.pqn.rollout import Rollouts, lambda_returns, shuffled
from csrl_jax.testing import check_learner
from tests.csrl_jax.loop.test_parallel import PAYS, RULES, Rooms

K, A, SIZE, GAMMA, LAMBDA = 3, 4, 24, 0.9, 0.7
KEY, OBS = jax.random.key(0), jax.ShapeDtypeStruct((1,), jnp.float32)
SMALL = csrl.PQN(gamma=0.5, learning_rate=0.01, epsilon_steps=999, hidden=(16,), rollout=64, batch_size=16)


def play(rng, slots, ticks):
    """Each tick's transitions, which are kept, and their places; and all that were kept, in their order.

    Every observation is a new number. Episodes terminate, are truncated, sit out, or are abandoned.
    """
    given, kept, now, names = [], [], [None] * slots, iter(range(10**6))
    for _ in range(ticks):
        keep, last = rng.random(slots) < 0.8, rng.random(slots) < 0.2
        order = [i for i in np.argsort(~last, kind="stable") if keep[i]]
        places, moves = np.array([order.index(i) if keep[i] else 0 for i in range(slots)], np.int32), []
        for i in range(slots):
            step, obs, latest = now[i] or (0, next(names), 0)
            place, after, allowed = len(kept) + places[i], next(names), rng.random((K, A)) < 0.5
            allowed[:, 0] = True
            allowed &= not (last[i] and rng.random() < 0.2)
            signals = rng.integers(A), rng.normal(), [after], last[i] and rng.random() < 0.5, last[i]
            moves.append(Transition(step, [obs], *signals, rng.random(K) < 0.8, allowed, place - latest))
            if keep[i]:
                now[i] = None if last[i] or rng.random() < 0.05 else (step + 1, after, place)
        kept += [moves[i] for i in order]
        given.append((Transition(*map(np.array, zip(*(x[:-2] for x in moves), strict=True))), keep, places))
    return given, kept


def plain_return(rollout, values, i, k):
    move = rollout[i]
    if move.terminated or not move.next_allowed[0].any():
        return move.reward
    later = values[i, k][move.next_allowed[k]].max()
    for j, other in enumerate(rollout):
        if other.obs == move.next_obs and other.shared[k]:
            later = (1 - LAMBDA) * later + LAMBDA * plain_return(rollout, values, j, k)
    return move.reward + GAMMA * later


@pytest.mark.parametrize(("slots", "parallel"), [(1, 1), (5, 5), (5, None), (70, 70)])
def test_every_step_is_in_one_rollout_and_has_its_lambda_return(slots, parallel):
    rng, due = np.random.default_rng(slots), np.ones(K, bool)
    memory = Rollouts(Shapes(OBS, A, K, None, slots > 1, parallel), SIZE)
    given, kept = play(rng, slots, 200 // slots + 2)

    @jax.jit
    def take(store, values):
        table, steps, *_ = memory.sample(KEY, store, due)
        targets = lambda_returns(steps, values, gamma=GAMMA, td_lambda=LAMBDA)
        return memory.take_feedback(store, (), due), table[steps.obs], table[steps.next_obs], targets

    store, add, done = memory.init(), jax.jit(memory.add_by_slot), 0
    for tick in given:
        store = add(store, *tick)
        while memory.ready(store).all():
            rollout, values = kept[done : (done := done + SIZE)], rng.normal(size=(SIZE, K, A))
            values[[move.terminated for move in rollout]] = np.nan
            store, obs, next_obs, targets = take(store, values)
            assert obs.tolist() == [x.obs for x in rollout]
            assert next_obs.tolist() == [x.next_obs for x in rollout]
            expected = [[plain_return(rollout, values, i, k) for k in range(K)] for i in range(SIZE)]
            np.testing.assert_allclose(targets, expected, atol=1e-5)
    assert done == len(kept) // SIZE * SIZE > 4 * SIZE

    for tick in given:  # with no updates, the oldest rollouts go whole
        store = add(store, *tick)
    assert store.waiting <= memory.capacity and store.waiting % SIZE == 2 * len(kept) % SIZE


def test_each_epoch_is_a_new_order_in_which_any_two_steps_may_meet():
    orders = np.asarray(shuffled(KEY, 3000, 5, 6)).reshape(-1, 30)
    assert (np.sort(orders) == np.arange(30)).all()
    batch = np.argsort(orders) // 6
    together = (batch[:, :, None] == batch[:, None]).mean(0)[~np.eye(30, dtype=bool)]
    np.testing.assert_allclose(together, 5 / 29, atol=0.05)


def test_actions_are_drawn_with_the_stated_probabilities():
    learner, allowed = SMALL.replace(epsilon_floor=0.2, epsilon_steps=160), np.array([1, 1, 0, 1, 1], bool)

    @jax.jit
    def decide(favoured, bonus):
        states = jax.tree.map(lambda x: x[None], learner.init(KEY, Shapes(OBS, 5, K, None), jnp.bool(True)))
        actor = learner.follow(learner.actor(states, 1)._replace(updates=jnp.int32(10)), favoured, bonus)
        given = actor, jnp.ones(1), allowed
        actions = jax.vmap(lambda key: learner.act(key, *given).action)(jax.random.split(KEY, 20_000))
        return actions, learner.probabilities(KEY, *given), learner.greedy(*given)

    for favoured, near in [([0, 0, 1, 1, 1], [0, 0, 0, 0.5, 0.5]), ([0, 0, 1, 0, 0], allowed / 4)]:
        actions, chances, best = decide(np.array(favoured, bool), 9.0)
        # After 80 of its 160 steps, epsilon is halfway from 1 to its floor.
        expected = 0.4 * np.array(near) + 0.2 * allowed / 4 + 0.4 * (np.arange(5) == best)
        np.testing.assert_allclose(chances, expected, atol=1e-6)
        np.testing.assert_allclose(np.bincount(actions) / len(actions), expected, atol=0.012)
        assert near[best] > 0 and 2 not in actions


@pytest.mark.parametrize(
    "change",
    [{"batch_size": 100}, {"td_lambda": 1.5}, {"hidden": ()}, {"value_scale": 0.0}, {"epsilon_steps": 0}],
)
def test_bad_settings_are_refused_by_name(change):
    with pytest.raises(csrl.InputError, match=f"learner.{next(iter(change))}"):
        csrl.sweep(Rooms(), learner=csrl.PQN(**change), steps=1000)


@pytest.mark.slow
def test_it_keeps_to_the_protocol():
    check_learner(SMALL)


@pytest.mark.slow
def test_a_cohort_learns_from_all_of_a_large_day_in_any_units(tmp_path):
    """A day holds many rollouts. Only its first steps show what each rule should do in room 3."""
    rng, names = np.random.default_rng(0), np.arange(4000)
    rooms, actions = np.where(names < 1500, 3, rng.integers(3, size=len(names))), []
    for unit in (2.0**-12, 2.0**12):
        cohort = csrl.Cohort(spaces.Discrete(4), 3, RULES, learner=SMALL, seed=1)
        first = cohort.act(rooms, episode=names)
        cohort.observe(None, unit * (PAYS[rooms, first] + (rooms == 3) * (first == 0)), True, episode=names)
        actions.append(cohort.act(rooms, episode=names + len(names)))
    np.testing.assert_array_equal(*actions)
    cohort.policy("bad").save(tmp_path / "policy.npz")
    assert list(map(csrl.load_policy(tmp_path / "policy.npz"), (1, 3))) == [1, 2]
    assert list(map(cohort.policy("U"), range(3))) == [1, 0, 2]


@pytest.mark.slow
def test_a_sweep_is_the_same_on_both_paths_and_each_head_learns_its_own_values(monkeypatch):
    """The kernel reuses the values of its decisions, but not those from before an update or from a copy."""

    def run():
        given = {"methods": ["ssbas"], "selector": csrl.UCB(c=100.0), "seeds": 1, "progress": False}
        learner = SMALL.replace(rollout=100, batch_size=20)
        return csrl.sweep(Rooms(), RULES, learner=learner, steps=5000, budget=csrl.Budget(20, 900), **given)

    ours = run()
    monkeypatch.setenv("CSRL_JAX_NATIVE", "0")
    assert ours.config["methods"]["ssbas"]["parallel"] == 3 and ours.config["kernel"] == {"ssbas": "native"}
    q, theirs = (x.data["q"].squeeze() for x in (ours, run()))
    np.testing.assert_allclose(q[:300], theirs[:300], atol=1e-4)
    free, good, bad = q[-200:].mean("episode").values
    assert min(free, good) > 0.4 and bad < 0.2
