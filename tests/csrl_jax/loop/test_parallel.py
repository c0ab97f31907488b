"""Many episodes at once: in a sweep, in a cohort, and in plain NumPy."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from flax import struct
from gymnax.environments import environment, spaces

import csrl_jax as csrl
from csrl_jax.base.keys import Stream, stream_key
from csrl_jax.loop import accelerator, simulator
from csrl_jax.loop.problem import Problem
from csrl_jax.loop.state import Record
from csrl_jax.runner import batches
from csrl_jax.serving import history
from scripts import check_cohort
from tests import toys
from tests.toys import GAMMA, LIMIT, MASKS, NEXT, Q0, RANGE, REWARD, A, Place, S

pytestmark = pytest.mark.slow
PAYS = np.float32([[0.1, 0.9, 0.3], [0.8, 0.2, 0.5], [0.0, 0.4, 1.0], [0.6, 0.7, 0.1]])


class Rooms(environment.Environment):
    """No two moves pay the same, so equal returns mean equal actions. Action 2 often ends the episode."""

    default_params = environment.EnvParams(7)

    def action_space(self, params):
        return spaces.Discrete(3)

    def observation_space(self, params):
        return spaces.Discrete(4)

    def reset_env(self, key, params):
        at = jax.random.randint(key, (), 0, 4)
        return at, Place(0, at)

    def step_env(self, key, state, action, params):
        noise, leave = jax.random.uniform(key, (2,))
        at, reward = (state.at + action) % 4, jnp.asarray(PAYS)[state.at, action] * noise
        return at, Place(state.time + 1, at), reward, leave < 0.05 + 0.3 * (action == 2), {}


RULES = csrl.restrictions(
    good=lambda at: jnp.asarray(PAYS)[at] > 0.35, bad=lambda at: jnp.asarray(PAYS)[at] < 0.35, order=[]
)
SMALL = csrl.AutoDQN(gamma=0.8, hidden=(8,), replay_size=300, warmup=16, epsilon_decay=0.99, updates=2)
INFORMED = csrl.Budget(12, 400, "information")
PROBLEM = Problem(Rooms(), Rooms.default_params)


@jax.jit
def reset(seed, number):
    return PROBLEM.reset(stream_key(seed, Stream.RESET, number))[:2]


@jax.jit
def step(seed, number, state, action):
    view, *signals, _ = PROBLEM.step(stream_key(seed, Stream.STEP, number), state, action)
    return *view[:2], *signals


def serve(cohort, seed, episodes, size):
    """The environment with a sweep's randomness. A new episode takes the place of one that has ended."""
    slots, started, decisions = [None] * size, 0, 0
    while started < episodes or any(slots):
        for i in range(size):
            if not slots[i] and started < episodes:
                slots[i], started = (started, *reset(seed, started)), started + 1
        places = [i for i in range(size) if slots[i]]
        names, obs, states = zip(*(slots[i] for i in places), strict=True)
        actions = cohort.act(np.array(obs), episode=names)
        moves = [step(seed, decisions + i, *each) for i, each in enumerate(zip(states, actions, strict=True))]
        obs, states, *signals = zip(*moves, strict=True)
        reward, terminated, last = map(np.array, signals)
        cohort.observe(np.array(obs), reward, terminated, last & ~terminated, episode=names)
        for j, i in enumerate(places):
            slots[i] = None if last[j] else (names[j], obs[j], states[j])
        decisions += len(places)


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        (1, {"learner": SMALL}),
        (50, {"learner": SMALL}),
        (50, {"learner": toys.DQN.replace(n_step=2), "budget": csrl.Budget(5, 400)}),
        (50, {"learner": csrl.UCRL(4, gamma=0.8, reward_width=0.1, move_width=0.1), "budget": INFORMED}),
        (50, {"learner": csrl.UCRL(4, gamma=0.8, reward_width=0.1, move_width=0.1)}),
        (50, {"learner": csrl.PQN(gamma=0.8, epsilon_steps=500, hidden=(8,), rollout=64, batch_size=32)}),
    ],
    ids=["one", "fifty", "budget", "information", "planner", "pqn"],
)
def test_a_cohort_makes_the_decisions_of_a_sweep(size, settings, monkeypatch):
    monkeypatch.setenv("CSRL_JAX_NATIVE", "0")
    seed, episodes = 5, 400 if size > 1 else 120
    given = {"methods": ["auto"], "episodes": episodes, "seeds": [seed], "progress": False}
    swept = csrl.sweep(Rooms(), RULES, parallel=size, **given, **settings)
    cohort = csrl.Cohort(spaces.Discrete(4), 3, RULES, seed=seed, **settings)
    serve(cohort, np.uint32(seed), episodes, size)
    served = cohort.result().data
    for name in {"chosen", "led", "length", "dropped_at", "deployment", "switches"} & set(swept.data):
        np.testing.assert_array_equal(served[name], swept.data[name], name)
    for name in {"episode_return", "probability", "loss"} & set(swept.data):
        np.testing.assert_allclose(served[name], swept.data[name], rtol=2e-3, atol=1e-5, err_msg=name)
    assert list(map(cohort.policy(), range(4))) == list(map(swept.policy(), range(4)))
    assert len(np.unique(served["chosen"])) == 3 and len(np.unique(served["length"])) == 7


class Exit(toys.Maze):
    """It ends in state 2, which some rules reach sooner than others."""

    def step_env(self, key, state, action, params):
        at, state, reward, _, info = super().step_env(key, state, action, params)
        return at, state, reward, at == 2, info


def plain_loop(given, size, c, threshold, patience):
    """`test_algorithm.plain_loop` with `size` open episodes. It checks each of the `given` choices."""
    masks = np.stack([np.ones((S, A), bool), *MASKS.values()])
    single, looser = (
        masks.sum(-1).max(-1) == 1,
        [[(a >= b).all() and (a > b).any() for b in masks] for a in masks],
    )
    q, returns, deltas = np.stack([Q0] * len(masks)), [[] for _ in masks], [[] for _ in masks]
    active, dropped_at, width = set(range(len(masks))), [0] * len(masks), RANGE[1] - RANGE[0]
    slots, started, replay, bursts, ended, log = [None] * size, 0, [], 0, {}, []
    while len(log) < len(given):
        for i in (i for i in range(size) if slots[i] is None and started < len(given)):
            counts, k = np.bincount(given[:started], minlength=len(masks)), given[started]
            unknown = [j for j in active if not returns[j]]
            if unknown and counts[unknown].min() <= counts[list(active)].mean():
                assert k in unknown and counts[k] == counts[unknown].min()
            else:
                known = active - set(unknown)
                scores = {
                    j: np.mean(returns[j]) + c * np.sqrt(np.log(started + 1) / counts[j]) for j in known
                }
                assert scores[k] > max(scores.values()) - 1e-6
            slots[i], started = (
                {"number": started, "k": k, "s": 0, "t": 0, "total": 0.0, "error": 0.0},
                started + 1,
            )
        while 5 * bursts <= len(replay):
            bursts += 1
            for j in active:
                if sum(masks[j][pair] for pair in replay[-40:]) >= 4 and not single[j]:
                    q[j] += 0.125 * (REWARD - q[j])
        pairs = []
        for i, x in enumerate(slots):
            if x is None:
                continue
            k, s = x["k"], x["s"]
            a = np.where(masks[k, s], q[k, s], -np.inf).argmax()
            x["error"] += (GAMMA * q[k, s, a] if x["t"] else 0) + REWARD[s, a] - q[k, s, a]
            x["s"], x["t"], x["total"] = (after := NEXT[s, a]), x["t"] + 1, x["total"] + REWARD[s, a]
            if last := after == 2 or x["t"] == LIMIT:
                x["error"] += (after != 2) * GAMMA * q[k, after][masks[k, after]].max()
                ended[x["number"]], slots[i] = x, None
            pairs.append((not last, i, (s, a)))
        replay += [pair for *_, pair in sorted(pairs)]
        while x := ended.pop(len(log), None):
            returns[k := x["k"]].append((np.clip(x["total"], *RANGE) - RANGE[0]) / width)
            deltas[k].append(0.0 if single[k] else x["error"] / width)
            log.append((x["total"], deltas[k][-1], len(replay)))
            if (
                k in active
                and len(deltas[k]) >= patience
                and max(deltas[k][-patience:]) <= threshold
                and any(looser[j][k] for j in active)
                and any(returns[j] and np.mean(returns[j]) > np.mean(returns[k]) + 1e-9 for j in active)
            ):
                active.remove(k)
                dropped_at[k] = len(log)
    return *np.transpose(log), dropped_at


@pytest.mark.parametrize("batch", [None, 6])
def test_the_loop_agrees_with_plain_numpy(batch, monkeypatch):
    monkeypatch.setattr(accelerator, "STAGE_STEPS", 8)
    thresholds, elimination = [0.3, 9.0], csrl.Elimination(patience=4)
    job = {"learner": toys.Probe(), "elimination": elimination, "episodes": 150, "seeds": 3, "batch": batch}
    job |= {"methods": ["csrl"], "return_range": RANGE, "progress": False, "parallel": 7}
    data = csrl.sweep(Exit(), toys.RULES, **job, grid={"elimination.threshold": thresholds}).data
    assert (data["failure"] == "").all(), "a learner trained on a forbidden action"
    for j, seed in np.ndindex(2, 3):
        run = data.isel({"method_name": 0, "elimination.threshold": j, "seed": seed})
        *columns, dropped_at = plain_loop(run["chosen"].values, 7, 1.0, thresholds[j], 4)
        np.testing.assert_array_equal(run["dropped_at"], dropped_at)
        for name, column in zip(("episode_return", "delta", "step"), columns, strict=True):
            np.testing.assert_allclose(run[name], column, atol=1e-5, err_msg=name)
    assert data["dropped_at"].any() and len(np.unique(data["length"])) > 1


def test_neither_chunks_nor_an_extension_by_steps_change_a_number(tmp_path, monkeypatch):
    monkeypatch.setattr(simulator, "AHEAD", 1)  # so that slots wait for the oldest episode

    def run(steps, **more):
        given = {"methods": ["auto"], "learner": SMALL, "seeds": 1, "parallel": 5, "progress": False}
        return csrl.sweep(Rooms(), RULES, steps=steps, **given, **more).data

    whole = run(900)
    monkeypatch.setattr(batches, "CHUNK_SECONDS", 1e-9)
    counted = run(333, out=tmp_path).sizes["episode"]
    with pytest.raises(csrl.InputError, match="extended but not shortened"):  # others are still open
        run(None, episodes=counted, out=tmp_path)
    xr.testing.assert_equal(run(900, out=tmp_path), whole)
    assert 860 < whole["length"].sum() <= whole["step"].max() <= 900


@struct.dataclass
class Fate(environment.EnvState):
    left: int


class Trap(environment.Environment):
    """Action 0 lasts 5 steps. Action 1 is better, since it lasts 40, but one time in four it lasts 1."""

    default_params = environment.EnvParams(100)

    def action_space(self, params):
        return spaces.Discrete(2)

    def reset_env(self, key, params):
        return jnp.int32(0), Fate(0, 0)

    def step_env(self, key, state, action, params):
        length = jnp.where(action == 0, 5, jnp.where(jax.random.uniform(key) < 0.25, 1, 40))
        left = jnp.where(state.time == 0, length, state.left) - 1
        return jnp.int32(0), Fate(state.time + 1, left), 1.0, left == 0, {}


@struct.dataclass
class Stubborn(toys.Probe):
    """It takes the first action that it may."""

    def greedy(self, q, obs, allowed):
        return jnp.argmax(allowed)

    def init(self, key, shapes, unrestricted):
        return jnp.zeros((1, 2))

    def update(self, key, q, batch):
        return q, toys.Report(0.0, 0.0)


def test_a_rule_whose_bad_episodes_end_first_is_not_dropped():
    rules = csrl.restrictions(bold=lambda obs: jnp.array([False, True]))
    given = {"learner": Stubborn(), "episodes": 1000, "seeds": 4, "parallel": 200, "progress": False}
    result = csrl.sweep(Trap(), rules, methods=["auto"], **given)
    assert not result.data["dropped_at"].any()
    assert result.verdicts()["verdict"].iloc[1] == "helpful"


def test_people_who_all_start_on_one_day_are_served_better_long_before_any_has_finished():
    cohort, regrets = check_cohort.daily_study(0, days=45)
    assert cohort.episodes == 0
    assert regrets[44] < 0.7 * regrets[0]


@pytest.mark.parametrize("keeps_calling", [False, True])
def test_a_cohort_stops_waiting_for_someone_who_has_vanished_or_never_ends(keeps_calling):
    cohort = csrl.Cohort(spaces.Discrete(4), 3, RULES, learner=SMALL)
    cohort.act(0, episode="first")
    for first in range(0, 300, 4):
        names = list(range(first, first + 4))
        actions = cohort.act(np.zeros(4, int), episode=names)
        cohort.observe(None, PAYS[0, actions] + np.arange(4) / 50, True, episode=names)
        if keeps_calling:
            cohort.observe(None, 0.0, episode="first")
            cohort.act(0, episode="first")
    cohort.observe(None, 7.0, True, episode="first")
    data = cohort.result().data.squeeze()
    assert data["episode_return"][0] == 7 and data["probability"][-1].sel(restriction="bad") < 0.05
    assert data["step"][0] < data["step"][-1] / 1.5, "the late episode's clock must not spread to the others"


def test_a_drop_that_a_late_outcome_causes_comes_after_the_rules_other_episodes():
    records = np.zeros((4, len(Record._fields)), np.float32)
    records[:, Record._fields.index("chosen")], records[-1, Record._fields.index("dropped")] = [1, 1, 0, 1], 1
    rows = history.in_starting_order(list(records), [1, 2, 3, 0], 4)
    assert rows[:, Record._fields.index("dropped")].tolist() == [0, 0, 1, 0]


def test_outcomes_that_come_one_by_one_spend_no_deployment_that_never_acts_and_none_after_the_end():
    cohort = csrl.Cohort(spaces.Discrete(4), 3, RULES, learner=toys.LINEAR_DQN, budget=csrl.Budget(10, 120))
    for first in range(0, 200, 40):
        cohort.act(np.zeros(40, int), episode=range(first, first + 40))
        for name in range(first, first + 40):
            cohort.observe(None, 1.0, True, episode=name)
    assert cohort.result().data["deployment"].values.ravel()[::40].tolist() == [1, 2, 3, 3, 3]


def test_episodes_that_are_ended_count_for_a_planners_switching_rule():
    cohort = csrl.Cohort(
        spaces.Discrete(4), 3, learner=csrl.LSVI(3, states=4, switching=csrl.SwitchInBatches(4, 40))
    )
    for name in range(30):
        cohort.act(0, episode=name)
        cohort.observe(None, 0.5, episode=name)
        cohort.end(name)
    assert cohort.result().data["switches"].max() == 3


OPTIMISED = """import sys, jax
from tests.csrl_jax.loop.test_parallel import whole_sweep
assert not jax.config.values["jax_disable_most_optimizations"]
whole_sweep(sys.argv[1])"""


def whole_sweep(out):
    planner = csrl.UCRL(4, gamma=0.8, reward_width=0.1, move_width=0.1)
    methods = {
        "auto": csrl.Method(auto=True, learner=SMALL, parallel=8),
        "csrl": csrl.Method(learner=planner),
    }
    return csrl.sweep(Rooms(), RULES, methods=methods, episodes=100, seeds=1, out=out, progress=False)


def test_a_whole_sweep_gives_the_same_with_the_compiler_as_users_have_it(tmp_path):
    """The other tests turn most of XLA's optimisations off, to compile faster."""
    plain = {
        name: value
        for name, value in os.environ.items()
        if name not in ("XLA_FLAGS", "JAX_DISABLE_MOST_OPTIMIZATIONS")
    }
    subprocess.run([sys.executable, "-c", OPTIMISED, tmp_path], env=plain, check=True)
    xr.testing.assert_allclose(csrl.load(tmp_path).data, whole_sweep(None).data, rtol=1e-2, atol=1e-4)
