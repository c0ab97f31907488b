import functools
import itertools
import json
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import ode

import envs_jax
from envs_jax import _weights, hiv
from envs_jax._networks import network_values

ROOT = Path(__file__).parents[2]
GROUPS = (None, 0, 1, 2, 3, 4, 5)
START = (163573, 5, 11945, 46, 63919, 24)
DRUGS = ((0, 0), (0.7, 0), (0, 0.3), (0.7, 0.3))
KEY = jax.random.key(0)
ENV = hiv.HIV()


@functools.cache
def reference_episode(p, actions, start=START):
    """Concentrations after each action, by SciPy's implicit BDF solver in float64."""

    def slopes(_, y, e1, e2):
        t1, t2, s1, s2, v, e = y.tolist()
        i1, i2, s = (1 - e1) * p.k1 * v * t1, (1 - p.f * e1) * p.k2 * v * t2, s1 + s2
        return [
            p.lambda1 - 0.01 * t1 - i1,
            p.lambda2 - 0.01 * t2 - i2,
            i1 - 0.7 * s1 - p.m1 * e * s1,
            i2 - 0.7 * s2 - p.m2 * e * s2,
            (1 - e2) * 100 * 0.7 * s - 13 * v - i1 - i2,
            p.lambda_e + p.b_e * s / (s + p.k_b) * e - p.d_e * s / (s + p.k_d) * e - 0.1 * e,
        ]

    solver = ode(slopes).set_integrator(
        "vode", method="bdf", with_jacobian=True, rtol=1e-10, atol=1e-14, nsteps=100_000
    )
    states = [np.array(start, float)]
    for action in actions:
        solver.set_initial_value(states[-1]).set_f_params(*DRUGS[action])
        states.append(solver.integrate(5.0).copy())
        assert solver.successful()
    return np.array(states[1:])


@jax.jit
def play(params, choices, policy=-1):
    """Play the actions `choices`, or, given a known policy, the actions that it ranks at `choices`."""

    def step(state, choice):
        ranking = jnp.argsort(-hiv.known_policy_values(ENV.get_obs(state))[policy])
        action = jnp.where(policy < 0, choice, ranking[choice])
        obs, state, reward, terminated, _ = ENV.step_env(KEY, state, action, params)
        return state, {"obs": obs, "action": action, "reward": reward, "terminated": terminated}

    return jax.lax.scan(step, ENV.reset_env(KEY, params)[1], choices)[1]


def mean_log_return(group, policy, among):
    choices = np.random.default_rng(0).integers(among, size=(1 if among == 1 else 20, 200))
    return np.mean([hiv.log_reward(play(hiv.make(group)[1], c, policy)["reward"]).sum() for c in choices])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["random", "constant", "known"])
@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.usefixtures("form")
def test_episodes_match_an_implicit_solver(group, kind):
    _, params = envs_jax.make("HIV-v0", group=group)
    episodes = {
        "random": lambda: [play(params, np.random.default_rng(GROUPS.index(group)).integers(4, size=200))],
        "constant": lambda: [play(params, np.full(200, action)) for action in range(4)],
        "known": lambda: [play(params, np.zeros(200, int), policy) for policy in range(3)],
    }[kind]()
    for episode in episodes:
        assert episode["obs"].dtype == np.float32
        expected = np.log10(reference_episode(params.patient, tuple(episode["action"].tolist())))
        np.testing.assert_allclose(episode["obs"], expected, rtol=0, atol=1e-3)


@pytest.mark.usefixtures("form")
def test_a_noisy_policy_matches_step_by_step():
    """Such episodes amplify any rounding, so the solver restarts from our state at every step."""
    _, params = hiv.make()
    episode = jax.device_get(play(params, np.random.default_rng(0).choice(2, 200, p=[0.9, 0.1]), 0))
    obs = episode["obs"].astype(float)
    for before, action, after in zip(obs[:-1], episode["action"][1:], obs[1:], strict=True):
        (expected,) = np.log10(reference_episode(params.patient, (action,), start=tuple(10**before)))
        np.testing.assert_allclose(after, expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    "equilibrium", [START, (967839, 621, 76, 6, 415, 353108)], ids=["unhealthy", "healthy"]
)
def test_published_equilibria_hold_without_treatment(equilibrium):
    """Adams et al. (2004) give both, rounded to whole numbers. This checks the standard coefficients."""
    state = hiv.HIVState(jnp.int32(0), jnp.array(equilibrium, jnp.float32))
    for _ in range(199):
        _, state, *_ = ENV.step(KEY, state, 0)
    np.testing.assert_allclose(state.concentrations, equilibrium, rtol=1e-4, atol=0.5)


def test_groups_match_their_source():
    source = ROOT.parent / "shared/data/hiv_groups.json"
    if not source.exists():
        pytest.skip("needs the groups' source file")
    names = {"lambdaE": "lambda_e", "bE": "b_e", "Kb": "k_b", "dE": "d_e", "Kd": "k_d"}
    for group, changes in json.loads(source.read_text()).items():
        expected = vars(hiv.Patient()).copy()
        for name, change in changes.items():
            expected[names.get(name, name)] *= 1 + change
        assert vars(hiv.make(int(group))[1].patient) == pytest.approx(expected)


@pytest.mark.parametrize(("action", "cost"), [(0, 0), (1, 9800), (2, 180), (3, 9980)])
def test_reward_comes_from_the_next_state(action, cost):
    obs, _, reward, *_ = ENV.step(KEY, ENV.reset(KEY)[1], action)
    virus, effectors = 10 ** np.asarray(obs[4:], float)
    assert reward == pytest.approx(1000 * effectors - 0.1 * virus - cost, abs=0.1)


def test_log_reward_is_floored():
    np.testing.assert_allclose(hiv.log_reward(jnp.array([-5e4, 0.5, np.e**12])), [-10, -10, 2], atol=1e-5)


def test_the_last_step_terminates():
    assert np.flatnonzero(play(hiv.HIVParams(), np.zeros(200, int))["terminated"]).tolist() == [199]


@pytest.mark.usefixtures("form")
def test_a_batch_of_patients_matches_one_at_a_time():
    patients = [hiv.make(group)[1] for group in GROUPS]
    actions = np.random.default_rng(0).integers(4, size=(len(patients), 200))
    batch = jax.vmap(play)(jax.tree.map(lambda *x: jnp.array(x), *patients), actions)
    for params, row, obs in zip(patients, actions, batch["obs"], strict=True):
        np.testing.assert_allclose(obs, play(params, row)["obs"], atol=2e-4)


def test_states_far_from_equilibrium_stay_positive():
    exponents = np.random.default_rng(0).uniform([4, -1, -2, -2, -2, 0], [6, 3.5, 5.5, 3, 6, 5.7], (5000, 6))
    states = hiv.HIVState(np.zeros(5000, np.int32), np.float32(10**exponents))
    obs, *_ = jax.vmap(ENV.step, (None, 0, None, None))(KEY, states, 0, hiv.make(2)[1])
    assert np.isfinite(obs).all()


@pytest.mark.usefixtures("form")
def test_a_step_ends_whatever_the_coefficients():
    params = hiv.HIVParams(patient=hiv.Patient(c=np.inf))
    obs, *_ = ENV.step(KEY, ENV.reset(KEY)[1], 0, params)
    assert np.isnan(obs).all()


@pytest.mark.parametrize("group", [6, -1, "2", 2.0, True])
def test_an_unknown_group_is_refused(group):
    with pytest.raises(ValueError, match=r"Unknown HIV group .* None .* 0 to 5"):
        hiv.make(group)


def test_the_standard_policy_reaches_the_healthy_state():
    episode = play(hiv.HIVParams(), np.zeros(200, int), 0)
    assert episode["obs"][100:, 5].min() > 5
    assert episode["reward"].sum() > 4e10


@pytest.mark.parametrize(("policy", "group"), list(enumerate(hiv.KNOWN_GROUPS)))
def test_each_policy_is_the_best_for_its_own_patient(policy, group):
    greedy = [mean_log_return(group, other, among=1) for other in range(3)]
    constant = [hiv.log_reward(play(hiv.make(group)[1], np.full(200, a))["reward"]).sum() for a in range(4)]
    assert np.argmax(greedy) == policy
    assert greedy[policy] > max(constant) + 100


@pytest.mark.parametrize(("policy", "group"), list(enumerate(hiv.KNOWN_GROUPS)))
def test_the_second_best_action_beats_chance(policy, group):
    best, best_two, uniform = (mean_log_return(group, policy, among) for among in (1, 2, 4))
    assert best > best_two > uniform + 100


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(ROOT / "scripts/train_hiv_policies.py"))


def test_exported_weights_score_like_the_trained_network(script):
    rng = np.random.default_rng(0)
    sizes = itertools.pairwise(script["RANKER_SIZES"])
    ranker = [(rng.normal(size=size) / 4, rng.normal(size=size[1])) for size in sizes]
    weights, obs = script["export"](ranker), np.log10(START)
    np.testing.assert_allclose(
        jax.jit(network_values)(weights, obs), jax.jit(script["forward"])(ranker, obs), atol=1e-4
    )
    assert {name: (3, *array.shape) for name, array in weights.items()} == {
        name: array.shape for name, array in _weights.load("hiv_policies").items()
    }


def test_the_training_loss_orders_every_action(script):
    flat = script["Networks"](*([(np.zeros((6, n)), np.zeros(n))] for n in (1, 4)))
    gradient = jax.jit(jax.grad(script["loss"]))(flat, np.ones((1, 6)), np.array([[2.0, -1.0, 3.0, 0.0]]))
    assert np.argsort(gradient.ranker[0][1]).tolist() == [2, 0, 3, 1]
    assert gradient.value[0][1] < 0
