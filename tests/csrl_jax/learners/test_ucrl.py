from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import csrl_jax as csrl
import envs_jax
from csrl_jax import exact
from csrl_jax.learners.memory import Shapes, Transition
from csrl_jax.learners.migrations import upgrade
from csrl_jax.learners.ucrl import linear as ucrl_linear
from csrl_jax.learners.ucrl import tabular as ucrl_tabular
from csrl_jax.learners.ucrl.sparse import Edges
from envs_jax import recommender, tabular
from tests.toys import view_of

KEY = jax.random.key(0)
S, A = 4, 3
RNG = np.random.default_rng(1)
OUTCOMES = RNG.dirichlet(np.ones(S + 1), (S, A))  # the last outcome ends the episode
REWARDS = RNG.uniform(-0.5, 0.8, (S, A))
ALLOWED = REWARDS.argmax(1)[:, None] != np.arange(A)  # each state's best reward is forbidden

SUCCESSORS, FEATURES, GROUPS = (
    RNG.integers(S, size=(S, A)),
    RNG.normal(size=(S, A, 2)),
    RNG.integers(3, size=(S, A)),
)
THETA, LEAVE = RNG.uniform(-0.7, 0.7, (A, 2)), np.array([0.1, 0.2, 0.4])
MODEL = csrl.LinearModel(SUCCESSORS, FEATURES, GROUPS)


def value_iteration(rewards, moves, allowed, sweeps):
    """`Q` with 1, 2, ... `sweeps` steps to go. `moves: [S, A, S]` includes any discount."""
    qs = [np.zeros_like(rewards)]
    for _ in range(sweeps):
        qs.append(rewards + moves @ np.where(allowed, qs[-1], -np.inf).max(1))
    return np.array(qs[1:])


def blank(learner, num_actions=A):
    return learner.init(KEY, Shapes(None, num_actions, 1, None), True)


def replan(learner, plan, statistics, allowed=ALLOWED):
    return learner.update(KEY, plan, view_of(statistics, allowed[None], 0))


def tabular_data(rng, samples, noise=0.5):
    means = REWARDS + noise * rng.normal(size=(S, A)) / np.sqrt(samples)
    moves = rng.multinomial(samples, OUTCOMES)
    return ucrl_tabular.Counts(np.full(2 * S * A, samples, np.int32), means.ravel(), moves.ravel())


def linear_data(rng, samples):
    """Every pair of `MODEL` is a cell of its own."""
    order = np.argsort(MODEL.cells.of_pair.ravel())
    means = (FEATURES * THETA).sum(-1) + 0.5 * rng.normal(size=(S, A)) / np.sqrt(samples)
    leaves = rng.binomial(samples, LEAVE[GROUPS])
    return ucrl_linear.Counts(np.full(S * A, samples, np.int32), means.ravel()[order], leaves.ravel()[order])


@pytest.mark.parametrize("horizon", [None, 5])
def test_tabular_value_iteration_matches_numpy(horizon):
    learner = csrl.UCRL(S, horizon=horizon, gamma=0.9, reward_width=0, move_width=0)
    data = tabular_data(np.random.default_rng(0), 50)
    plan, _ = jax.jit(replan)(learner, blank(learner), data)
    rewards, moves = data.rewards.reshape(S, A), data.moves.reshape(S, A, -1)[..., :S] / 50
    if horizon:
        expected = value_iteration(rewards, moves, ALLOWED, horizon)[::-1]
    else:
        expected = value_iteration(rewards, 0.9 * moves, ALLOWED, 300)[-1:]
    np.testing.assert_allclose(plan.q, expected, atol=2e-5)


@pytest.mark.parametrize("radius", [0.0, 0.1, 0.9, 2.0])
def test_the_optimistic_mean_solves_its_linear_program(radius):
    values, p, eye = np.array([0.3, -2.0, 1.5, 0.0, 0.3]), OUTCOMES[0, 0], np.eye(S + 1)
    # The variables are the probability added to each outcome, and that taken from it.
    best = optimize.linprog(
        np.r_[-values, values],
        A_ub=np.vstack([np.ones(2 * len(p)), np.c_[-eye, eye]]),
        b_ub=np.r_[radius, p],
        A_eq=[np.repeat([1, -1], len(p))],
        b_eq=[0],
    )
    ours = jax.jit(ucrl_tabular.optimistic_mean)(values, probabilities=p, radius=radius)
    assert ours == pytest.approx(p @ values - best.fun, abs=1e-6)


@pytest.mark.parametrize("shift", [1.0, 0.0, -1.0])
def test_linear_value_iteration_matches_numpy_for_rewards_of_either_sign(shift):
    rewards, low, high = REWARDS + shift, LEAVE[GROUPS] / 10, LEAVE[GROUPS]
    values = np.zeros(S)
    for _ in range(3000):
        q = rewards + np.maximum((1 - low) * values[SUCCESSORS], (1 - high) * values[SUCCESSORS])
        values = np.where(ALLOWED, q, -np.inf).max(1)
    ours = jax.jit(ucrl_linear.best_values, static_argnames="steps")(
        np.zeros((S, A)),
        rewards=rewards,
        leave=(low, high),
        successors=SUCCESSORS,
        allowed=ALLOWED,
        steps=2048,
    )
    np.testing.assert_allclose(ours, q, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("most", [3, 30_000_000])
def test_ridge_regression_keeps_its_accuracy_on_the_recommenders_features(most):
    rng, features = np.random.default_rng(0), np.unique(recommender.FEATURES[:, 0], axis=0)
    counts = np.floor(most ** rng.uniform(-0.5, 1, len(features)))
    means = features @ recommender.THETA[0] + 0.1 * rng.normal(size=len(counts)) / np.sqrt(counts + 1)
    gram = np.eye(10) + features.T * counts @ features
    solved = np.linalg.solve(gram, features.T)
    estimates, spreads, log_det = jax.jit(ucrl_linear.ridge)(
        features, counts=counts, means=means, penalty=1.0
    )
    np.testing.assert_allclose(estimates, features @ solved @ (counts * means), atol=1e-3)
    np.testing.assert_allclose(spreads, np.sqrt(np.diag(features @ solved)), rtol=1e-2)
    assert log_det == pytest.approx(np.linalg.slogdet(gram)[1], abs=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tabular", "linear"])
def test_optimistic_values_bound_the_true_ones_as_often_as_promised(kind):
    if kind == "tabular":
        learner, draw, other_width = csrl.UCRL(S, gamma=0.9), tabular_data, "move_width"
        truth = value_iteration(REWARDS, 0.9 * OUTCOMES[..., :S], ALLOWED, 300)[-1]
    else:
        learner, draw, other_width = (
            csrl.LinearUCRL(MODEL, max_reward=3, min_leave=0.05),
            linear_data,
            "leave_width",
        )
        moves = np.eye(S)[SUCCESSORS] * (1 - LEAVE[GROUPS, None])
        truth = value_iteration((FEATURES * THETA).sum(-1), moves, ALLOWED, 300)[-1]
    rng, sizes = np.random.default_rng(0), np.tile([1, 10, 1000, 1_000_000], 100)
    data = jax.tree.map(lambda *xs: np.stack(xs), *(draw(rng, size) for size in sizes))
    solve = jax.jit(jax.vmap(lambda learner, data: replan(learner, blank(learner), data)[0].q, (None, 0)))

    def excess(**settings):
        q = solve(jax.tree.map(np.float32, learner.replace(**settings)), data)
        return np.reshape(q, (100, 4, S, A)) - truth

    def failure_rate(**settings):
        """The share of the 100 runs in which any value is too low at any of the four sample sizes."""
        return (excess(**settings) < -1e-5).any((1, 2, 3)).mean()

    for delta in (0.01, 0.3):
        assert failure_rate(delta=delta) <= delta
    assert failure_rate(reward_width=0.02, **{other_width: 0.02}) > 0.5
    assert excess()[:, -1].max() < 0.5  # the bounds close in
    assert excess(delta=0.3).mean() < excess(delta=0.01).mean()


def test_a_plan_is_kept_until_a_count_has_grown_and_reports_eq_2():
    learner, rng, update = csrl.UCRL(S, gamma=0.9, growth=1.5), np.random.default_rng(0), jax.jit(replan)
    first, _ = update(learner, blank(learner), tabular_data(rng, 100))
    later = tabular_data(rng, 149)
    kept, report = update(learner, first, later)
    np.testing.assert_array_equal(kept.q, first.q)
    assert (report.switches, report.loss) == (1, first.change)
    later.counts[5] = 150
    second, report = update(learner, kept, later)
    assert report.switches == 2
    assert report.loss == pytest.approx(np.abs(second.q - first.q)[0][ALLOWED].mean(), rel=1e-5)


def test_the_models_count_what_happened_but_not_the_horizon():
    shapes = Shapes(jax.ShapeDtypeStruct((), jnp.int32), A, 1, None)
    memories = csrl.UCRL(S, horizon=3).memory(shapes), csrl.LinearUCRL(MODEL).memory(shapes)
    stores, add = [memory.init() for memory in memories], [jax.jit(memory.add) for memory in memories]
    # step, reward, terminated, last, keep
    for step, reward, terminated, last, keep in [
        (0, 1.0, False, True, True),
        (1, 2.0, True, True, True),
        (1, 9.0, True, True, False),
        (2, 6.0, True, True, True),
    ]:
        transition = Transition(step, np.int32(2), 1, reward, np.int32(3), terminated, last, None, None)
        stores = [f(store, transition, keep) for f, store in zip(add, stores, strict=True)]
    table, linear = jax.device_get(stores)
    assert table.counts.reshape(2, S, A)[:, 2, 1].tolist() == [3, 2]
    assert table.moves.reshape(S, A, -1)[2, 1].tolist() == [0, 0, 0, 1, 1]
    assert table.rewards.reshape(S, A)[2, 1] == 3
    assert [x[MODEL.cells.of_pair[2, 1]] for x in linear] == [x.sum() for x in linear] == [3, 3, 2]


@pytest.mark.slow
@pytest.mark.parametrize("batch", [None, 2])
def test_tabular_ucrl_learns_a_corridor_and_never_takes_a_forbidden_action(batch):
    # Going right pays off only while there is time to reach the end. Action 2 pays most, and is illegal.
    moves, rewards = np.zeros((4, 3, 4)), np.zeros((4, 3))
    for s in range(4):
        moves[s, 0, 0] = moves[s, 2, s] = 1
        moves[s, 1, min(s + 1, 3)] += 0.8
        moves[s, 1, s] += 0.2
    rewards[:, 0], rewards[3, 1], rewards[:, 2] = 0.1, 1, 1000
    env, params = tabular.make(moves, rewards, horizon=8)
    rules = csrl.restrictions(left=lambda obs: jnp.arange(3) == 0, hard=lambda obs: jnp.arange(3) < 2)
    data = csrl.sweep(
        env,
        rules,
        learner=csrl.UCRL(4, horizon=8, reward_width=0.1, move_width=0.1),
        methods=["csrl"],
        policy_value=exact.policy_value(params),
        episodes=4000,
        seeds=2,
        batch=batch,
        progress=False,
    ).data.isel(method_name=0)
    best = exact.optimal_values(params, rules)
    assert data["episode_return"].max() <= 8
    for name in ("episode_return", "policy_value"):
        np.testing.assert_allclose(data[name].values[data["chosen"] == 1], 0.8, rtol=1e-5)
    unrestricted = data["policy_value"].where(data["chosen"] == 0)
    np.testing.assert_allclose(unrestricted[:, -500:].mean("episode"), best["U"], atol=0.01)
    assert abs((data["episode_return"] - data["policy_value"]).mean()) < 0.15
    assert (data["switches"][:, -1] < 150).all()


ENV, _ = tabular.make(np.full((S, A, S), 1 / S), REWARDS, horizon=5)


@pytest.mark.parametrize(
    ("learner", "options", "message"),
    [
        (csrl.UCRL(S + 1, horizon=5), {}, "expects 5 states, but the environment has 4"),
        (csrl.UCRL(S), {}, "horizon=5, not None"),
        (csrl.UCRL(S, horizon=6), {}, "horizon=5, not 6"),
        (csrl.UCRL(S, horizon=5, gamma=1), {}, "learner.gamma"),
        (csrl.UCRL(S, horizon=5, delta=0), {}, "learner.delta"),
        (csrl.UCRL(S, horizon=5), {"scale_observation": lambda obs: obs / S}, "unscaled"),
        (csrl.UCRL(S), {"env": envs_jax.make("HIV-v0")[0]}, "numbered states"),
        (csrl.LinearUCRL(MODEL, growth=0.5), {}, "learner.growth"),
        (csrl.LinearUCRL(FEATURES), {}, "must be a LinearModel"),
        (
            csrl.LinearUCRL(csrl.LinearModel(SUCCESSORS[:, :2], FEATURES[:, :2], GROUPS[:, :2])),
            {},
            "expects 2 actions",
        ),
    ],
)
def test_a_learner_that_does_not_fit_is_refused(learner, options, message):
    with pytest.raises(csrl.InputError, match=message):
        csrl.sweep(**{"env": ENV, "learner": learner, "episodes": 1, "progress": False} | options)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ((SUCCESSORS, FEATURES[0], GROUPS), "must have shapes"),
        ((SUCCESSORS + S, FEATURES, GROUPS), "from 0 to 3"),
        ((SUCCESSORS, FEATURES * np.nan, GROUPS), "finite"),
        ((SUCCESSORS, FEATURES, GROUPS / 2), "whole numbers"),
    ],
)
def test_a_bad_model_is_refused(arrays, message):
    with pytest.raises(csrl.InputError, match=message):
        csrl.LinearModel(*arrays)


@pytest.mark.parametrize("horizon", [None, 4])
def test_planning_on_the_list_of_moves_gives_the_dense_plan(horizon):
    learner, rng = csrl.UCRL(S, horizon, gamma=0.9, move_width=0.3), np.random.default_rng(0)
    dense = tabular_data(rng, 6)
    seen = rng.permutation(np.flatnonzero(dense.moves))
    assert 0 < len(seen) < len(dense.moves)
    listed = dense._replace(edges=Edges(np.resize(seen, len(dense.moves) + 1).astype(np.int32), len(seen)))
    plans = (jax.jit(lambda x: replan(learner, blank(learner), x)[0].q)(each) for each in (listed, dense))
    np.testing.assert_allclose(*plans, rtol=1e-4)


@pytest.mark.slow
def test_a_large_table_is_learned_and_its_first_release_checkpoint_goes_on(tmp_path):
    size = 400
    moves = np.zeros((size, 2, size))
    moves[:, :, :6] = 1 / 6
    env, _ = tabular.make(moves, np.eye(2)[np.arange(size) % 2], terminal=[5])
    learner = csrl.UCRL(size, gamma=0.3, reward_width=0.1, move_width=0.01, least_growth=1.05)
    job = {"learner": learner, "seeds": 1, "progress": False, "out": tmp_path}
    assert list(map(csrl.sweep(env, episodes=100, **job).policy(), range(5))) == [0, 1, 0, 1, 0]
    with np.load(tmp_path / "checkpoints" / "0-seed0.npz") as file:
        arrays = dict(file)
    migrated = upgrade({k: x for k, x in arrays.items() if "edges" not in k}, SimpleNamespace(store=None))
    count = arrays[".store.edges.size"]
    assert count == migrated[".store.edges.size"] > 30
    assert sorted(arrays[".store.edges.entries"][:count]) == migrated[".store.edges.entries"][:count].tolist()
