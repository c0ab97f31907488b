"""With many open episodes, a GPU counts, selects and tabulates in forms of its own. They change no result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import csrl_jax as csrl
from csrl_jax.base import xla
from csrl_jax.learners.memory import Shapes, Transition
from csrl_jax.loop import accelerator
from csrl_jax.loop.simulator import Simulator
from csrl_jax.runner.program import Program
from csrl_jax.runner.sweep import check_request
from csrl_jax.tasks import recommender
from envs_jax.xla import accelerator_forms
from tests import toys
from tests.csrl_jax.loop.test_parallel import RULES, Rooms

PLANNER = csrl.UCRL(4, gamma=0.8, reward_width=0.1, move_width=0.1)


@pytest.mark.slow
def test_a_sweep_in_the_forms_of_a_gpu_agrees_with_one_on_a_cpu(monkeypatch):
    monkeypatch.setattr(accelerator, "_TURNS_PER_KERNEL", 3)
    given = {"methods": ["auto"], "learner": PLANNER, "episodes": 300, "seeds": 2, "parallel": 9}
    given["selector"] = csrl.Randomised(caution=0, risk=1, alone=0.3)  # so that a rule is dropped
    expected = csrl.sweep(Rooms(), RULES, **given, progress=False).data
    with accelerator_forms():
        found = csrl.sweep(Rooms(), RULES, **given, batch=2, progress=False).data
    xr.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-5)
    assert len(np.unique(found["chosen"])) == 3 and found["dropped_at"].any()


@pytest.mark.parametrize("selector", [csrl.UCB, csrl.AdaptiveUCB, csrl.RegretBalancing])
def test_a_kernel_counts_many_episodes_and_another_selects_many(selector, monkeypatch):
    fold, folds = xla.fold, []
    monkeypatch.setattr(xla, "fold", lambda *given: folds.append(given) or fold(*given))
    request = check_request(Rooms(), RULES, learner=toys.DQN, selector=selector(), episodes=1, seeds=1)
    function, specs = Program(request.problem, RULES, request.runs()[0].settings, 2, parallel=4).chunk()
    jax.eval_shape(function, *specs)
    assert len(folds) == 2


@pytest.mark.parametrize("linear", [False, True])
def test_a_planner_counts_transitions_at_once_as_it_does_in_turn(linear):
    learner = recommender.task("smoke").arguments["learner"] if linear else PLANNER.replace(horizon=3)
    memory = learner.memory(Shapes(jax.ShapeDtypeStruct((), jnp.int32), 5, 1, None))
    step, obs, action, after, ended, kept = np.random.default_rng(0).integers(0, 3, (6, 80), np.int32)
    rewards, unused = np.linspace(-1, 2, 80, dtype=np.float32), np.ones(80, bool)
    given = (
        Transition(step, np.where(kept, obs, -1), action, rewards, after, ended == 0, *[unused] * 3),
        kept > 0,
    )
    store = memory.init()
    store = store._replace(counts=store.counts.at[-1].set(7), rewards=store.rewards + 0.5)
    with accelerator_forms():
        found = jax.jit(memory.add_all)(store, *given)
    expected = jax.jit(memory.add_all)(store, *given)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5), found, expected)
    assert (found.counts - store.counts).max() > 3


@pytest.mark.slow
def test_a_single_restriction_needs_no_draws(monkeypatch):
    given = {"methods": ["auto"], "learner": PLANNER, "episodes": 60, "seeds": 1, "parallel": 9}
    found = csrl.sweep(Rooms(), **given, progress=False).data
    monkeypatch.setattr(Simulator, "_has_no_choice", lambda *_: False)
    xr.testing.assert_allclose(found, csrl.sweep(Rooms(), **given, progress=False).data)
