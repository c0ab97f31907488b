"""Jumanji's and pgx's environments, against the libraries themselves."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import csrl_jax as csrl
from csrl_jax.cli import document
from csrl_jax.cli.experiment import sweep_arguments
from csrl_jax.loop.adapters import adapted, with_legal
from csrl_jax.loop.problem import Problem
from csrl_jax.rules.rule import View
from csrl_jax.runner.sweep import check_request

KEY = jax.random.key(0)
SMALL = {"learner": csrl.DoubleDQN(hidden=(8,), replay_size=256), "seeds": 1, "progress": False}


@pytest.fixture
def jumanji():
    return pytest.importorskip("jumanji")


@pytest.fixture
def pgx():
    return pytest.importorskip("pgx")


def snake(jumanji, time_limit=30):
    return jumanji.make("Snake-v1", num_rows=3, num_cols=3, time_limit=time_limit)


def legal(problem, view, hard=None):
    return with_legal(csrl.restrictions(hard=hard), problem.env).written(view, problem.num_actions)[1]


def test_an_action_of_two_parts_is_served_flat_and_steps_are_the_librarys(jumanji):
    env = jumanji.make("Minesweeper-v0", generator=_mines(jumanji))
    problem = Problem(*adapted(env))
    ours, theirs, state = jax.jit(problem.step), jax.jit(env.step), jax.jit(problem.reset)(KEY).state
    for row, column in np.ndindex(2, 3):
        outcome, (state, timestep) = (
            ours(KEY, state, 3 * row + column),
            theirs(state, np.array([row, column])),
        )
        chex.assert_trees_all_equal(
            (*outcome.view[:2], *outcome[1:4]),
            (timestep.observation, state, timestep.reward, timestep.last(), timestep.last()),
        )
        if row == 0:
            assert legal(problem, outcome.view).tolist() == [i > column for i in range(6)]


def _mines(jumanji):
    return jumanji.environments.logic.minesweeper.generator.UniformSamplingGenerator(2, 3, 1)


def test_a_time_limit_is_told_from_an_ending_on_the_same_step(jumanji):
    """The library calls both a termination. Its automatic reset would hide the last observation."""
    env = snake(jumanji, time_limit=1)
    problem = Problem(*adapted(pytest.importorskip("jumanji.wrappers").AutoResetWrapper(env)))

    @jax.jit
    def play(key):
        start = problem.reset(key)
        both = jax.vmap(lambda a: (problem.step(key, start.state, a), env.step(start.state, a)[1]))
        return start.obs.action_mask, *both(jnp.arange(4))

    safe, outcome, timestep = play(KEY)
    assert safe.any() and not safe.all() and not timestep.discount.any() and env.time_limit == 1
    assert outcome.last.all() and (outcome.terminated == ~safe).all()
    chex.assert_trees_all_equal(outcome.view.obs, timestep.observation)


def test_a_reward_for_reaching_the_time_limit_makes_it_a_true_ending(jumanji):
    class Paid(pytest.importorskip("jumanji.wrappers").Wrapper):
        def step(self, state, action):
            state, timestep = super().step(state, action)
            return state, timestep.replace(reward=1.0 * timestep.last())

    problem = Problem(*adapted(Paid(snake(jumanji, time_limit=1))))

    def play(start):
        return problem.step(KEY, start.state, jnp.argmax(start.obs.action_mask))

    assert jax.jit(lambda: play(problem.reset(KEY)).terminated)()


def test_both_hard_masks_hold_and_a_trapped_snake_may_end_its_episode(jumanji):
    problem = Problem(*adapted(snake(jumanji)))

    def allowed(*mask):
        view = View(problem.spec[0]._replace(grid=None, step_count=None, action_mask=np.array(mask, bool)))
        return legal(problem, view, lambda obs: np.arange(4) > 0).tolist()

    assert allowed(1, 1, 0, 1) == [0, 1, 0, 1] and allowed(0, 0, 0, 0) == [0, 1, 1, 1]
    assert allowed(1, 0, 0, 0) == [0, 0, 0, 0]


def test_pgx_steps_are_the_librarys_and_its_truncation_is_one(pgx):
    class Short(type(pgx.make("2048"))):
        def _step(self, state, action, key):
            return state.replace(rewards=jnp.float32([action]), truncated=state._step_count == 2)

    problem = Problem(*adapted(Short()))
    view, step = jax.jit(problem.reset)(KEY), jax.jit(problem.step)
    action, mask = np.int32(3), np.array([False, True, False, True])
    state = view.state.replace(legal_action_mask=mask)
    first = step(KEY, state, action)
    assert (legal(problem, first.view) == mask).all() and (first.view.obs == view.state.observation).all()
    ends = first, step(KEY, first.view.state, action), step(KEY, state, np.int32(0))
    assert [tuple(x.item() for x in end[1:4]) for end in ends] == [(3, 0, 0), (3, 0, 1), (-1, 1, 1)]


def test_the_clock_of_freeway_is_a_time_limit(pgx):
    problem = Problem(*adapted(pgx.make("minatar-freeway")))
    late = jax.jit(lambda: problem.step(KEY, problem.reset(KEY).state.replace(_terminate_timer=0), 0))()
    assert late.view.state.terminated and late.last and not late.terminated


@pytest.mark.slow
def test_a_sweep_resumes_and_its_saved_policy_obeys_the_environment(jumanji, tmp_path):
    """A snake's only early ending is an illegal move, and it cannot be trapped within three steps."""
    env, given = snake(jumanji, time_limit=3), {**SMALL, "out": tmp_path}
    result = csrl.sweep(env, episodes=40, **given)
    assert (result.data["length"] == 3).all() and result.config["name"] == "jumanji/Snake"
    result.policy().save(tmp_path / "policy.npz")
    policy, obs = csrl.load_policy(tmp_path / "policy.npz"), env.observation_spec.generate_value()
    assert [policy(obs._replace(action_mask=mask)) for mask in np.eye(4, dtype=bool)] == [0, 1, 2, 3]

    longer = csrl.sweep(snake(jumanji, time_limit=3), episodes=50, **given)
    assert (longer.data["episode_return"][..., :40] == result.data["episode_return"]).all()
    assert check_request(snake(jumanji), episodes=50, **given).identity()["env"] != result.config["env"]


def test_check_rules_knows_what_is_legal(jumanji):
    (finding,) = csrl.check_rules(
        snake(jumanji), csrl.restrictions(same=lambda obs: obs.action_mask | ~obs.action_mask.any())
    )
    assert finding.kind == "never binds"


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"name": "pgx/kuhn_poker"}, "a game for 2 players"),
        ({"name": "pgx/2049"}, "Did you mean '2048'"),
        ({"name": "pgx/2048", "params": {"x": 1}}, r"takes no \[env.params\]"),
        ({"name": "jumanji/Cleaner-v0"}, "has 3 agents"),
        ({"name": "jumanji/JobShop-v0"}, "10 parts"),
        ({"name": "jumanji/MultiCVRP-v0"}, "needs discrete actions"),
        ({"name": "jumanji/Snake-v1", "options": {"rows": 3}}, "unexpected keyword argument 'rows'"),
        ({"name": "jumanji/Sokoban-v0"}, "would download"),
    ],
)
def test_refusals(jumanji, pgx, env, message, tmp_path, monkeypatch):
    monkeypatch.setattr(jumanji.environments, "Sokoban", None)  # whatever goes wrong, nothing is fetched
    with pytest.raises(csrl.InputError, match=message):
        check_request(**sweep_arguments({"env": env, "episodes": 1}, tmp_path / "x.toml"))


def test_an_experiment_names_one(jumanji, tmp_path):
    (path := tmp_path / "x.toml").write_text('env = "jumanji/Snake-v1"\nepisodes = 1')
    request = check_request(**sweep_arguments(document.read(path, ["env.options.num_rows=5"]), path))
    assert request.problem.spec[0].grid.shape == (5, 12, 5) and request.rules.hard is not None
    late = request.problem.spec[0]._replace(grid=0, step_count=1000, action_mask=0)
    assert request.problem.perceive(late).step_count == 0.25
