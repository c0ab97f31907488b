"""The jitted loop, on a small problem that plain NumPy can follow step by step."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import csrl_jax as csrl
from csrl_jax.loop.methods import make_settings
from csrl_jax.loop.problem import Problem
from csrl_jax.runner.program import Program
from tests.toys import (
    DQN,
    GAMMA,
    LIMIT,
    MASKS,
    NEXT,
    Q0,
    RANGE,
    REWARD,
    RULES,
    A,
    Maze,
    Probe,
    S,
    quiet_sweep,
)

pytestmark = pytest.mark.slow


def plain_loop(given, episodes, c, threshold, patience):
    """Algorithm 1 of Mu et al. (2022). The `given` choices decide only the first uses and exact ties."""
    masks = np.stack([np.ones((S, A), bool), *MASKS.values()])
    size, single = len(masks), masks.sum(-1).max(-1) == 1
    looser = [[(a >= b).all() and (a > b).any() for b in masks] for a in masks]
    q, returns, deltas = np.stack([Q0] * size), [[] for _ in masks], [[] for _ in masks]
    active, replay, log, dropped_at = set(range(size)), [], [], [0] * size
    for h in range(1, episodes + 1):
        if h <= size:
            k = given[h - 1]
        else:
            scores = {j: np.mean(returns[j]) + c * np.sqrt(np.log(h) / len(returns[j])) for j in active}
            k, other = max(sorted(active), key=scores.get), given[h - 1]
            # Equal scores may round differently in the compiled loop, so either learner is right.
            if other in active and scores[other] > scores[k] - 1e-12:
                k = other
        s, total, error = 0, 0.0, 0.0
        for t in range(LIMIT):
            for j in active:
                enough = sum(masks[j][pair] for pair in replay[-40:]) >= 4
                if len(replay) % 5 == 0 and enough and not single[j]:
                    q[j] += 0.125 * (REWARD - q[j])
            a = np.where(masks[k, s], q[k, s], -np.inf).argmax()
            error += (GAMMA * q[k, s, a] if t else 0) + REWARD[s, a] - q[k, s, a]
            replay.append((s, a))
            s, total = NEXT[s, a], total + REWARD[s, a]
            if s == S - 1:
                break
        else:
            error += GAMMA * q[k, s][masks[k, s]].max()
        returns[k].append((np.clip(total, *RANGE) - RANGE[0]) / (RANGE[1] - RANGE[0]))
        deltas[k].append(0.0 if single[k] else error / (RANGE[1] - RANGE[0]))
        if (
            len(deltas[k]) >= patience
            and max(deltas[k][-patience:]) <= threshold
            and any(looser[j][k] for j in active)
            and any(returns[j] and np.mean(returns[j]) > np.mean(returns[k]) + 1e-9 for j in active)
        ):
            active.remove(k)
            dropped_at[k] = h
        log.append((k, total, deltas[k][-1]))
    return *map(np.array, zip(*log, strict=True)), dropped_at


GRID = {"selector.c": [0.3, 1.1], "elimination.threshold": [-0.05, 0.3, 9.0]}


@pytest.mark.parametrize("batch", [None, 5])
def test_the_loop_agrees_with_plain_numpy_alone_and_under_vmap(batch):
    elimination = csrl.Elimination(patience=4)
    result = quiet_sweep(
        learner=Probe(), elimination=elimination, grid=GRID, episodes=80, seeds=3, batch=batch
    )
    assert (result.data["failure"] == "").all(), "a learner trained on a forbidden action"
    patterns = set()
    for i, j, seed in np.ndindex(2, 3, 3):
        run = result.data.isel({"method_name": 0, "selector.c": i, "elimination.threshold": j, "seed": seed})
        given = run["chosen"].values
        assert sorted(given[:5]) == [0, 1, 2, 3, 4]
        chosen, returns, deltas, dropped_at = plain_loop(
            given, 80, GRID["selector.c"][i], GRID["elimination.threshold"][j], 4
        )
        np.testing.assert_array_equal(run["chosen"], chosen)
        np.testing.assert_array_equal(run["dropped_at"], dropped_at)
        np.testing.assert_allclose(run["episode_return"], returns)
        np.testing.assert_allclose(run["delta"], deltas, atol=1e-5)
        patterns.add(tuple(dropped_at))
    assert {np.count_nonzero(pattern) for pattern in patterns} >= {0, 1, 3}, "the grid should vary the drops"


def test_maximal_restrictions_are_never_dropped_and_ssbas_drops_none():
    without_u = ("wide", "narrow", "single", "other")
    methods = {"eager": csrl.Method(without_u), "ssbas": csrl.Method(without_u, eliminate=False)}
    eager = csrl.Elimination(threshold=1e9, patience=1)
    result = quiet_sweep(learner=Probe(), elimination=eager, methods=methods, episodes=40, seeds=12)
    dropped = result.data["dropped_at"] > 0
    assert not dropped.sel(restriction=["wide", "other"]).any()
    assert dropped[0].any("restriction").all()
    assert not dropped[1].any()


def program_for(learner, batch):
    method = csrl.Method(learner=learner, selector=csrl.UCB(), elimination=csrl.Elimination())
    return Program(Problem(Maze(), Maze.default_params), RULES, make_settings(method, 0, RANGE), batch)


def test_runs_that_are_out_of_step_fall_into_step_and_then_share_every_update():
    program = program_for(DQN.replace(train_every=8), 4)
    start = program.start(program.example)._replace(next_burst=jnp.int32(8))
    runs = [start._replace(steps=jnp.int32(steps)) for steps in (0, 3, 5, 6)]
    settings, goals = program.join([program.example] * 4), program.join([np.int32([1000, -1])] * 4)
    states, _ = program.advance(settings, program.join(runs), goals, 30)
    assert len(set((states.steps % 8).tolist())) == 1 and states.steps.min() > 30


DEEP = [DQN.replace(replay_size=7776), csrl.Rainbow(hidden=(8,), atoms=5, replay_size=7776, n_step=2)]


@pytest.mark.parametrize("learner", DEEP, ids=["dqn", "rainbow"])
def test_no_step_copies_the_replay_or_the_stack_of_learners(learner):
    compiled = program_for(learner, None).compile()[1].as_text()
    loops = compiled[: compiled.index("\nENTRY")]
    assert "7777" in loops
    assert "f32[5,1,8]" in loops
    assert not re.findall(r"= \w+\[(?:[\d,]*7777[\d,]*|5,1,8)\]\S* copy\(", loops)


@pytest.mark.parametrize("learner", DEEP, ids=["dqn", "rainbow"])
def test_the_vectorised_step_lowers_for_cuda_and_tpu_with_no_host_callback(learner):
    function, specs = program_for(learner, 4).chunk()
    module = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(*specs).mlir_module()
    assert "stablehlo.while" in module
    assert not re.search(
        "callback|infeed|outfeed|stablehlo.send|stablehlo.recv", re.sub(r"loc\(.*", "", module)
    )
