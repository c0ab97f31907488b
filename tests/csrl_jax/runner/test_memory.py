"""The memory that a sweep expects is never below what the compiler counts."""

import jax.numpy as jnp
import numpy as np
import pytest

import csrl_jax as csrl
from csrl_jax.runner import plan
from csrl_jax.runner.sweep import check_request
from envs_jax import tabular
from tests.toys import LINEAR_DQN, Shop

ACTIONS = 512
TABLE = tabular.make(np.ones((1, ACTIONS, 1)), np.zeros((1, ACTIONS)), horizon=2)[0]


def features(obs, action):
    return jnp.cos((1 + action) * jnp.arange(32.0))


def planned(env, learner, memory):
    request = check_request(env, learner=learner, episodes=5, seeds=4)
    capacity = plan.Capacity("gpu", (), 1, memory, pooled=False)
    return plan.make_plan(request.problem, request.runs(), None, lambda *_: capacity)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "learner"),
    [
        (TABLE, csrl.LSVI(2, features, capacity=64)),
        (Shop(shown=lambda t: t * jnp.ones(64)), LINEAR_DQN.replace(batch_size=512, updates=8)),
    ],
    ids=["every action's features", "a burst's batches"],
)
def test_work_in_progress_that_dwarfs_the_state_is_counted(env, learner):
    whole = planned(env, learner, 2**40)
    (program,) = whole.programs
    counted = program.compile()[1].memory_analysis()
    held = counted.argument_size_in_bytes + counted.output_size_in_bytes - counted.alias_size_in_bytes
    held += counted.temp_size_in_bytes
    assert program.layout.batch == 4 and held <= plan.batch_bytes(program) <= 10 * held
    assert len(planned(env, learner, plan.batch_bytes(program) - 1).batches) == 2
