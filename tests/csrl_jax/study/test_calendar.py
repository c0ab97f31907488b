"""A rehearsal's compiled study against a real cohort that meets the same people."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import csrl_jax as csrl
from csrl_jax.loop.problem import Problem
from csrl_jax.loop.state import Record
from csrl_jax.rules.rule import View
from csrl_jax.serving.programs import Observation
from csrl_jax.study.calendar import NOBODY, Calendar, Plan
from scripts.study_checks import worlds

DAYS, ENTRY = 5, np.repeat(np.arange(8), 7)


@pytest.mark.slow
@pytest.mark.parametrize("every", [3, None])
def test_it_makes_the_decisions_of_a_cohort(every, tmp_path):
    cohort = csrl.Cohort(
        np.zeros(4),
        worlds.ACTIONS,
        worlds.rules(),
        columns=worlds.COLUMNS,
        learner=csrl.AutoDQN(hidden=(4,), gamma=0.5, replay_size=300, warmup=20),
        budget=every and csrl.Budget(manual=True),
        probability_range=(0.1, 0.8),
        journal=tmp_path / "j",
    )
    live = cohort._live
    calendar = Calendar(
        Problem(worlds.ENV, worlds.Truth()),
        lambda obs: Observation(obs, cohort._reader.look(View(obs))[0]).seen(),
        lambda obs: jnp.full(2, 0.5),
        DAYS,
    )
    plan = Plan(np.uint32(0), np.append(ENTRY, [NOBODY] * 3).astype(np.int32), np.float32(1))

    @jax.jit
    def study(state):
        algorithm = live.programs.algorithm(live.settings, native=live.programs.native)
        return calendar.study(algorithm, state, plan, jnp.int32(every or 1))

    diary, records, _ = jax.device_get(study(live.state))
    move, everyone = jax.jit(jax.vmap(calendar._move, (None, 0, 0, 0))), np.arange(len(ENTRY))
    views, seen = calendar._start(plan.seed, len(ENTRY)), []
    for step in range(DAYS):  # a diary lacks each person's last observation
        views = move(plan.seed, everyone * DAYS + step, views, diary.action[everyone, step])[0]
        seen.append(views.obs)
    with cohort:
        for day in range(ENTRY[-1] + DAYS):
            if every and day % every == 0:
                cohort.deploy()
            (people,) = np.nonzero((day >= ENTRY) & (day < ENTRY + DAYS))
            steps = day - ENTRY[people]
            cohort.act(diary.obs[people, steps], episode=people)
            outcomes = np.array(seen)[steps, people], diary.reward[people, steps]
            cohort.observe(*outcomes, truncated=steps == DAYS - 1, episode=people)
        data, log = cohort.result().data.squeeze(), csrl.read_log(tmp_path / "j")

    np.testing.assert_array_equal(log.action, diary.action[everyone].ravel())
    np.testing.assert_allclose(log.probability, diary.chance[everyone].ravel(), atol=1e-3)
    rehearsed = Record.from_rows(records[everyone], 2)
    np.testing.assert_array_equal(data["chosen"], rehearsed.chosen)
    np.testing.assert_allclose(data["probability"], rehearsed.probability, atol=1e-4)
    assert np.ptp(rehearsed.probability[:, 0]) > 0.02 and not diary.chance[len(ENTRY) :].any()
