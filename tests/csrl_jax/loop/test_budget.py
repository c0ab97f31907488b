"""A deployment budget, seen from outside: through what the acting policies reveal of themselves."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment, spaces

import csrl_jax as csrl
from csrl_jax import deployment
from csrl_jax.learners import Learner, Traits
from csrl_jax.learners.protocol import Choice, Report
from csrl_jax.learners.replay import Replay
from csrl_jax.selection.protocol import Situation, empty_tally
from scripts.reproduction.linear_mdp import restricted_task

LENGTH, EPISODES = 3, 120
RULES = csrl.restrictions(
    low=lambda obs: jnp.array([True, True, False]), high=lambda obs: jnp.array([False, True, True])
)


class Coins(environment.Environment):
    """Action a pays 1 with chance a / 2."""

    default_params = environment.EnvParams(LENGTH)

    def reset_env(self, key, params):
        return jnp.zeros(1), environment.EnvState(0)

    def step_env(self, key, state, action, params):
        reward = jax.random.uniform(key) < action / 2
        return jnp.zeros(1), state.replace(time=state.time + 1), reward, state.time == LENGTH - 1, {}

    def action_space(self, params):
        return spaces.Discrete(3)


@struct.dataclass
class Versioned(Learner):
    """Its state counts its updates, and is the value that it claims, so `delta` gives it away."""

    train_every: int | None = struct.field(pytree_node=False)

    @property
    def traits(self):
        return Traits(plans=self.train_every is None, train_every=self.train_every or 1)

    def memory(self, shapes):
        return Replay(shapes, 16, (1, 1), 0, 1.0)

    def init(self, key, shapes, unrestricted):
        return jnp.float32(0)

    def greedy(self, version, obs, allowed):
        return jnp.argmax(allowed)

    def act(self, key, version, obs, allowed):
        return Choice(self.greedy(version, obs, allowed), version, jnp.float32(0))

    def update(self, key, version, burst):
        return version + 1, Report(version + 1, version)


def budgets():
    rng = np.random.default_rng(0)
    sizes = [(1, EPISODES), (2, 2), (EPISODES, EPISODES), (8, EPISODES)]
    sizes += [(int(rng.integers(2, 30)), int(rng.integers(30, 2 * EPISODES))) for _ in range(6)]
    return [csrl.Budget(*size, schedule) for size in sizes for schedule in deployment.SCHEDULES]


@pytest.mark.slow
@pytest.mark.parametrize(("train_every", "batch"), [(2, None), (2, 30), (None, None)])
def test_the_acting_policies_change_at_most_as_often_as_the_budget_allows(train_every, batch):
    methods = {str(budget): csrl.Method(budget=budget, selector=csrl.UCB(c=10)) for budget in budgets()}
    given = {"return_range": (0, LENGTH), "episodes": EPISODES, "seeds": 2, "progress": False}
    learner, elimination = Versioned(train_every), csrl.Elimination(threshold=1e9, patience=7)
    result = csrl.sweep(
        Coins(), RULES, learner=learner, elimination=elimination, methods=methods, batch=batch, **given
    )
    data = result.data
    assert result.active().isel(restriction=data["chosen"]).all()
    # `low` is dropped at its 7th use after the first deployment, and then serves out its share.
    run = data.sel(method_name=str(csrl.Budget(8, EPISODES, "uniform")), seed=0)
    uses = run["episode"].values[(run["chosen"] == 1) & (run["deployment"] > 1)]
    assert run["dropped_at"][1] == uses[6] < uses[-1] <= 15 * np.ceil(uses[6] / 15)
    for budget, seed in itertools.product(budgets(), range(2)):
        run = data.sel(method_name=str(budget), seed=seed)
        chosen, number, delta = (run[name].values for name in ("chosen", "deployment", "delta"))
        versions = delta * LENGTH if train_every is None else run["episode_return"].values / LENGTH - delta
        np.testing.assert_allclose(versions, np.round(versions), atol=1e-3)  # none changed within an episode
        # The fewest stretches of episodes within which each learner keeps one version.
        stretches, seen = 1, {}
        for k, version in zip(chosen, np.round(versions), strict=True):
            if seen.setdefault(k, version) != version:
                stretches, seen = stretches + 1, {k: version}
        assert stretches <= number[-1] <= budget.deployments, budget
        assert len(set(zip(number, chosen, strict=True))) == len(
            set(zip(number, chosen, np.round(versions), strict=True))
        )
        if budget.deployments == 8:
            assert stretches >= 6 and number[-1] == 8

    def starts(schedule):
        number = data["deployment"].sel(method_name=str(csrl.Budget(8, EPISODES, schedule)), seed=0).values
        return np.flatnonzero(np.diff(number, prepend=0))

    np.testing.assert_array_equal(starts("uniform"), np.arange(8) * 15)
    np.testing.assert_allclose(starts("geometric")[1:], np.geomspace(3, EPISODES, 8)[:-1], rtol=0.1)


def test_the_information_schedule_divides_new_information_evenly_whatever_came_before():
    def starts(information):
        terms = csrl.Budget(6, 729, "information").traced()
        current, made = deployment.first(terms, 3), []
        episodes, uses = np.arange(1, 730), np.zeros(3, int)
        while (due := deployment.is_due(terms, current, episodes=episodes, information=information)).any():
            made.append(now := episodes[due & (episodes > max(made, default=0))][0])
            known = {"episodes": now, "information": information[now - 1], "uses": uses}
            current = deployment.following(terms, current, lambda _: jnp.ones(3) / 3, **known)
        return made

    steady = np.log(np.arange(1, 730))
    for before in (0, 50):
        np.testing.assert_allclose(starts(before + 2 * steady), [3, 9, 27, 81, 243], rtol=0.1)
    assert 40 in starts(steady + 5 * (np.arange(1, 730) >= 40))


def test_shares_are_those_of_the_selector_if_returns_stay_as_they_are():
    tally = empty_tally(4, jnp.array([0.0, 1.0]))
    for k, value in enumerate([0.2, 0.9, 0.5, 1.0]):
        tally = tally.add(k, value)
    uses = np.ones(4)
    for h in range(5, 205):
        uses[np.argmax(tally.mean[:3] + np.sqrt(np.log(h) / uses[:3]))] += 1
    active = jnp.array([True, True, True, False])
    shares = csrl.UCB().shares((), tally, Situation(active, tally.mean, True, False, False), 200)
    np.testing.assert_allclose(shares, (uses - 1) / 200, atol=1e-6)


def play(agent, episodes, reward):
    """Each episode's deployment, restriction and actions."""
    log = []
    for _ in range(episodes):
        log.append([agent.deployments, agent.restriction])
        for step in range(LENGTH):
            log[-1].append(action := agent.act([step]))
            agent.observe([step + 1], reward(action), step == LENGTH - 1)
    return log


@pytest.mark.slow
def test_nothing_that_an_agent_sees_during_a_deployment_changes_what_it_does(tmp_path):
    learner = csrl.DoubleDQN(
        hidden=(), learning_rate=0.1, warmup=4, batch_size=8, train_every=2, updates=2, epsilon_decay=0.9
    )
    agent = csrl.Agent([0.0], 3, RULES, learner=learner, budget=csrl.Budget(3, 90, "uniform"))
    assert agent.shares == pytest.approx(dict.fromkeys(RULES.names, 1 / 3))
    play(agent, 33, float)
    agent.save(tmp_path / "agent.npz")
    shares, frozen = agent.shares, agent.policy("U", deployed=True)
    kept = play(agent, 27, float) + play(agent, 40, float)
    agent.load(tmp_path / "agent.npz")
    reversed_ = play(agent, 27, lambda action: -5.0 * action)
    assert agent.policy("U", deployed=True)([0.0]) == frozen([0.0]) == 2 != agent.policy("U")([0.0])
    reversed_ += play(agent, 40, lambda action: -5.0 * action)

    assert kept[:27] == reversed_[:27]
    assert kept[27:] != reversed_[27:]
    numbers = agent.result().data["deployment"].values.ravel()
    assert np.bincount(numbers).tolist() == [0, 30, 30, 40]
    played = np.bincount(agent.result().data["chosen"].values.ravel()[30:60], minlength=3)
    np.testing.assert_allclose(played, 30 * np.array(list(shares.values())), atol=1e-3)


@pytest.mark.slow
def test_restricted_lsvi_plans_only_at_deployments_and_gains_from_good_rules():
    task = restricted_task("smoke")
    budget = csrl.Budget(6, 150, "information")
    data = task.run(None, episodes=150, methods=["csrl"], budget=budget, progress=False).data
    new_plans, new_deployment = (data[name].diff("episode") > 0 for name in ("switches", "deployment"))
    assert (new_plans == new_deployment).all()
    assert (new_deployment.sum("episode") == 5).all()
    values = data["policy_value"].groupby(data["chosen"]).mean().values
    assert values[data["restriction"] == "right8"] > values[0] > values[data["restriction"] == "wrong4"]


@pytest.mark.parametrize(
    ("budget", "message"),
    [
        (20, r"such as Budget\(deployments=20"),
        (csrl.Budget(0, 10), "budget.deployments must be a whole number"),
        (csrl.Budget(100, 20), "at most budget.episodes"),
        (csrl.Budget(2, 20, "geometrical"), "Did you mean 'geometric'"),
    ],
)
def test_a_bad_budget_is_refused(budget, message):
    with pytest.raises(csrl.InputError, match=message):
        csrl.sweep(Coins(), episodes=10, budget=budget)
    with pytest.raises(csrl.InputError, match=message):
        csrl.Agent([0.0], 3, budget=budget)
