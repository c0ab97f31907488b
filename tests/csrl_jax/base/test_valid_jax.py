"""No trick with XLA may break a user's valid JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment, spaces
from jax import lax

import csrl_jax as csrl
import envs_jax
from csrl_jax.base import contexts, xla
from csrl_jax.runner.program import Program
from csrl_jax.runner.sweep import check_request
from csrl_jax.tasks import recommender
from envs_jax import xla as shared
from scripts.reproduction.linear_mdp import restricted_task
from tests.toys import QUIET

MARK = "xla_cpu_small_call"
TABLE = np.random.default_rng(0).random((40, 40), np.float32)


def whole(x):
    return x.astype(jnp.int32)


def drawn(x):
    key = jax.random.wrap_key_data(jax.random.key_data(jax.random.key(whole(x[0]))))
    return jax.random.normal(jax.random.fold_in(jax.random.split(key)[0], 1))


def everyday(x):
    """Uses every operation that is taken to work inside one kernel."""
    names = "abs neg sign round floor ceil is_finite square sqrt rsqrt cbrt exp exp2 expm1 log log1p logistic"
    names += " sin cos tan asin acos atan sinh cosh tanh erf erfc erf_inv lgamma stop_gradient cumsum cumprod"
    i, n = whole(x[0]), whole(x)
    parts = [getattr(lax, name)(x / 9) for name in [*names.split(), "cummax", "cummin"]]
    names = "sub rem max min pow atan2 eq ne lt le gt ge"
    parts += [getattr(lax, name)(x, x[::-1]) for name in names.split()]
    parts += [~n & 5 | n ^ 3, n << 1 >> 2, lax.shift_right_logical(n, 1), lax.population_count(n), x**3]
    parts += [
        lax.clamp(0.0, x, 2.0),
        jnp.pad(x, 1),
        jnp.tile(x, 2),
        jnp.stack(jnp.split(x, 2)).T,
        *jnp.unstack(x),
    ]
    parts += [x.prod(), x.max(), x.min(), (x > 2).all(), (x > 2).any(), x.argmax(), x.argmin(), x.copy()]
    parts += [x[i], x[n], lax.dynamic_update_slice(x, x[:1], (i,)), TABLE[:4, :4] @ x, xla.barrier(x)]
    parts += [
        x.at[i].set(0).at[i].add(1).at[i].mul(3).at[i].min(2).at[i].max(1),
        drawn(x),
        jnp.arange(3) * x[0],
    ]
    parts += [
        jax.nn.relu(x),
        jax.grad(lambda y: y * y)(x[0]),
        jnp.where(x > 2, x, 0),
        lax.bitcast_convert_type(x, jnp.int32) % 2,
    ]
    parts += [lax.scan(lambda c, y: (lax.cond(y > 2, jnp.sin, jnp.cos, c), y), x[0], x)[0]]
    return jnp.concatenate([jnp.ravel(part).astype(jnp.float32) for part in parts])


NEEDS_RUNTIME = {
    "print": lambda x: jax.debug.print("{}", x[0]) or x,
    "callback": lambda x: jax.pure_callback(np.sin, x, x, vmap_method="sequential"),
    "eig": lambda x: jnp.linalg.eigvals(jnp.diag(x)).real.max(),
    "cholesky": lambda x: jnp.linalg.cholesky(jnp.diag(x)),
    "schur": lambda x: jax.scipy.linalg.schur(jnp.diag(x))[0],
    "sort": lambda x: jnp.sort(x),
    "fft": lambda x: jnp.fft.rfft(x).real,
    "scatter": lambda x: x.at[whole(x)].add(1.0),
    "product": lambda x: (TABLE * x[0]) @ TABLE / 99,
    "nested": lambda x: lax.fori_loop(0, whole(x[0]), lambda _, y: jax.checkpoint(jnp.sort)(y), x),
}


def looped(operation):
    def step(carry):
        return carry[0] + operation(carry[0]).mean() / 99, carry[1] + 1

    return lambda x: lax.while_loop(lambda carry: carry[1] < x[1], step, (x, jnp.float32(0)))[0]


def operations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in jax.tree.leaves(list(equation.params.values())):
            yield from operations(inner) if hasattr(inner, "eqns") else ()


@pytest.mark.parametrize("name", ["everyday", *NEEDS_RUNTIME])
def test_any_operation_gives_the_same_result_and_the_everyday_ones_make_one_kernel(name):
    function, x = looped(NEEDS_RUNTIME.get(name, everyday)), jnp.arange(1.0, 5.0)
    lowered = jax.jit(xla.as_one_kernel(function)).lower(x)
    np.testing.assert_allclose(
        lowered.compile(contexts.compiler_options())(x), jax.jit(function)(x), rtol=1e-5
    )
    assert (MARK in lowered.as_text()) == (name == "everyday")


def test_every_operation_that_is_let_into_a_kernel_is_tried_there():
    tried = set(operations(jax.make_jaxpr(looped(everyday))(jnp.arange(1.0, 5.0))))
    assert not (shared._IN_ONE_KERNEL | shared._SCATTERS) - tried


@pytest.mark.slow
def test_our_own_tasks_are_still_compiled_as_one_kernel(monkeypatch):
    fits, answers = shared.fits_one_kernel, []
    monkeypatch.setattr(shared, "fits_one_kernel", lambda jaxpr: answers.append(fits(jaxpr)) or answers[-1])
    jax.clear_caches()  # what an earlier test traced would not be traced again
    for task in (recommender.task("smoke"), restricted_task("smoke")):
        request = check_request(**task.arguments)
        function, specs = Program(request.problem, request.rules, request.runs()[0].settings, None).chunk()
        jax.eval_shape(function, *specs)
        assert answers and all(answers), task.name
        answers.clear()
    for env, params in map(envs_jax.make, ("HIV-v0", "LunarLander-v0")):
        key = jax.random.key(0)
        jax.eval_shape(env.step_env, key, jax.eval_shape(env.reset, key, params)[1], 1, params)
        assert answers and all(answers), env.name
        answers.clear()


def three(number):
    """3, by way of a callback and a factorisation."""
    jax.debug.print("{}", number, ordered=True)
    values = jnp.linalg.eigvals(jnp.array([[2.0, 1.0], [1.0, 2.0]]) + 0 * number)
    return jnp.round(values.real.max())


class Spectral(environment.Environment):
    default_params = environment.EnvParams(2)

    def reset_env(self, key, params):
        return jnp.int32(0), environment.EnvState(jnp.int32(0))

    def step_env(self, key, state, action, params):
        return jnp.int32(1), environment.EnvState(state.time + 1), three(action), False, {}

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Discrete(2)


@struct.dataclass
class Talkative(csrl.UCB):
    def scores(self, state, tally):
        return three(tally.low) * super().scores(state, tally)


@pytest.mark.slow
@pytest.mark.parametrize("batch", [None, 1])
def test_a_planner_takes_any_jax_in_the_users_functions(batch, capsys):
    rules = csrl.restrictions(first=lambda s: jnp.arange(2) < three(s) - 2)
    result = csrl.sweep(
        Spectral(),
        rules,
        methods=["csrl"],
        learner=csrl.UCRL(2, horizon=2, max_reward=9),
        selector=Talkative(),
        shape_reward=lambda reward: reward * three(reward),
        episodes=3,
        evaluate=1,
        batch=batch,
        **QUIET,
    )
    assert (result.data["episode_return"] == 6).all() and (result.data["shaped_return"] == 18).all()
    assert "3.0" in capsys.readouterr().out
