"""The step-by-step agent, against `sweep` and against problems whose answer is known."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnax.environments import environment
from gymnax.environments.spaces import Discrete

import csrl_jax as csrl
from csrl_jax import InputError, SweepWarning
from csrl_jax.learners.ucrl.tabular import UCRL

CELLS, LIMIT, EPISODES = 6, 12, 40
LEARNER = csrl.DoubleDQN(
    hidden=(16,), warmup=20, replay_size=150, train_every=4, updates=2, batch_size=8, epsilon_decay=0.99
)
SETTINGS = {
    "learner": LEARNER,
    "elimination": csrl.Elimination(threshold=100.0, patience=2),
    "scale_observation": (0, CELLS),
    "shape_reward": lambda reward: reward / 2,
}


class Walk(NamedTuple):
    cell: int
    time: int


def move(xp, walk, action):
    """A corridor with the actions left, stay and right, and a prize at its far end."""
    cell = xp.clip(walk.cell + action - 1, 0, CELLS - 1)
    return Walk(cell, walk.time + 1), xp.where(cell == CELLS - 1, 4.0, -0.25), cell == CELLS - 1


def legal(xp, walk):
    """Staying is illegal at odd times, which the observation does not show."""
    return (xp.arange(3) != 1) | (walk.time % 2 == 0)


class Corridor(environment.Environment):
    default_params = environment.EnvParams(LIMIT)

    def action_space(self, params):
        return Discrete(3)

    def reset_env(self, key, params):
        return jnp.zeros(1), Walk(0, 0)

    def step_env(self, key, state, action, params):
        walk, reward, terminated = move(jnp, state, action)
        return walk.cell[None].astype(float), walk, reward, terminated, {}


def corridor_rules(**changes):
    rules = {
        "onward": lambda obs: jnp.arange(3) > 0,
        "timid": lambda obs: jnp.arange(3) < jnp.where(obs[0] < 2, 3, 2),
        "stay": csrl.top_actions(lambda obs: jnp.array([0, 1, 0])),
    }
    return csrl.restrictions(**rules | changes)


def corridor_agent(rules=None, **changes):
    agent = csrl.Agent(np.zeros(1), 3, rules or corridor_rules(), **{"seed": 7} | SETTINGS | changes)
    agent.check_rules(np.arange(CELLS)[:, None])
    return agent


def play(agent, between=lambda agent: agent):
    """`between` is called after every `act` and `observe`, and gives the agent to go on with."""
    actions, obs = [], np.zeros(1)
    for _ in range(EPISODES):
        walk, last = Walk(0, 0), False
        obs[0] = 0
        while not last:
            actions.append(agent.act(obs, mask=legal(np, walk)))
            agent = between(agent)
            walk, reward, terminated = move(np, walk, actions[-1])
            obs[0], truncated = walk.cell, walk.time == LIMIT  # like many environments, it reuses its array
            agent.observe(obs, reward, terminated, truncated, mask=legal(np, walk) if truncated else None)
            agent, last = between(agent), terminated or truncated
    return agent, actions


def contents(agent, path):
    agent.save(path)
    with np.load(path) as file:
        return {name: (array.dtype, array.shape, array.tobytes()) for name, array in file.items()}


@pytest.fixture(scope="module")
def blank(tmp_path_factory):
    """One compiled agent, and a file that takes it back to its start."""
    agent, path = corridor_agent(), tmp_path_factory.mktemp("agent") / "blank.npz"
    agent.save(path)
    return agent, path


@pytest.fixture
def agent(blank):
    blank[0].load(blank[1])
    return blank[0]


@pytest.fixture(scope="module")
def trained(blank):
    agent, path = blank[0], blank[1].with_name("trained.npz")
    agent.load(blank[1])
    actions = play(agent)[1]
    return path, actions, contents(agent, path), agent.result(), agent.policy()


@pytest.mark.slow
def test_it_makes_the_choices_of_sweep_with_masks_passed_to_act(trained):
    *_, result, policy = trained
    plain = corridor_rules()
    rules = csrl.restrictions(
        dict(zip(plain.names[1:], plain.rules[1:], strict=True)),
        hard=csrl.from_state(lambda walk: legal(jnp, walk)),
    )
    with pytest.warns(SweepWarning, match="'stay' allow"):
        run = csrl.sweep(
            Corridor(), rules, episodes=EPISODES, seeds=[7], methods=["csrl"], progress=False, **SETTINGS
        )
    assert set(result.data) == set(run.data)
    for name in ("episode_return", "shaped_return", "length", "chosen", "dropped_at", "fallbacks", "best"):
        np.testing.assert_array_equal(result.data[name], run.data[name], err_msg=name)
    for name in ("delta", "loss", "q"):
        np.testing.assert_allclose(result.data[name], run.data[name], rtol=1e-3, atol=1e-5, err_msg=name)
    assert result.data["dropped_at"].any() and len(np.unique(result.data["length"])) > 3
    assert result.data["length"].sum() > LEARNER.replay_size
    assert result.config["order"] == run.config["order"]
    assert result.config.keys() >= run.config.keys()
    assert policy.restriction == run.policy().restriction


def test_its_history_has_a_summary_and_a_report(trained, tmp_path):
    result = trained[3]
    assert "timid" in str(result.verdicts()) and "csrl" in str(result.summary())
    result.report(tmp_path / "report.html")
    assert "timid" in (tmp_path / "report.html").read_text()
    result.save(tmp_path)
    assert csrl.load(tmp_path).data.equals(result.data)


def test_saving_and_loading_at_any_point_changes_no_number(agent, trained, tmp_path):
    agents, calls = [agent, corridor_agent()], []

    def hand_over(current):
        calls.append(current.awaits_outcome)
        if len(calls) % 37:
            return current
        current.save(tmp_path / "agent.npz")
        agents.reverse()
        agents[0].load(tmp_path / "agent.npz")
        return agents[0]

    final, actions = play(agent, hand_over)
    assert set(calls[36::37]) == {True, False}
    assert actions == trained[1]
    assert contents(final, tmp_path / "final.npz") == trained[2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"learner": LEARNER.replace(gamma=0.5)}, "learner.gamma is 0.99 there and 0.5 here"),
        ({"seed": 8}, r"seeds is \[7\] there and \[8\] here"),
        ({"rules": corridor_rules(timid=lambda obs: jnp.arange(3) < 2)}, "rule 'timid' allows other actions"),
        (
            {"rules": corridor_rules(onward=lambda obs: (jnp.arange(3) > 0) | (obs[0] > 40))},
            "rule 'onward' allows other actions in .* made-up states",
        ),
        (
            {"scale_observation": (0, 9), "shape_reward": None},
            "`scale_observation` gives.*`shape_reward` gives",
        ),
    ],
)
def test_loading_under_other_settings_is_refused(trained, tmp_path, changes, message):
    other = corridor_agent(**changes)
    before = contents(other, tmp_path / "a.npz")
    with pytest.raises(InputError, match=message):
        other.load(trained[0])
    assert contents(other, tmp_path / "a.npz") == before


def test_a_truncated_file_is_refused_and_a_failed_save_keeps_the_old_one(
    agent, trained, tmp_path, monkeypatch
):
    path, whole = tmp_path / "agent.npz", trained[0].read_bytes()
    path.write_bytes(whole[:-100])
    with pytest.raises(InputError, match="truncated"):
        agent.load(path)

    def fill_the_disk(file, **_):
        file.write(b"PK")
        raise OSError("No space left on device")

    path.write_bytes(whole)
    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises((OSError, InputError), match="No space"):
        agent.save(path)
    assert path.read_bytes() == whole
    assert not trained[0].stat().st_mode & 0o077


NONE, ALL = [False] * 3, [True] * 3


@pytest.mark.parametrize(
    ("calls", "mistake", "message"),
    [
        (0, lambda a: a.observe([0], 0), "Call `act` first"),
        (2, lambda a: a.observe([0], 0), "Call `act` first"),
        (1, lambda a: a.act([0]), "called twice"),
        (1, lambda a: a.truncate(), "awaits its outcome"),
        (0, lambda a: a.act([0, 1]), r"shape \(2,\); it must have shape \(1,\)"),
        (0, lambda a: a.act(["left"]), "must hold numbers"),
        (0, lambda a: a.act(None), "Pass `obs`"),
        (2, lambda a: a.act([np.nan]), "not finite"),
        (1, lambda a: a.observe([1e300], 0), "not finite"),
        (1, lambda a: a.observe(0, 0), "shape"),
        (1, lambda a: a.observe([0], np.nan), "reward must be finite"),
        (1, lambda a: a.observe([0], 1e300), "reward must be finite"),
        (1, lambda a: a.observe([0], None), "`reward` must hold numbers"),
        (1, lambda a: a.observe([0], 0, False, {}), "`truncated` must hold numbers"),
        (0, lambda a: a.act([0], mask=NONE), "allows no action"),
        (2, lambda a: a.act([0], mask=NONE), "allows no action"),
        (1, lambda a: a.observe([0], 0, mask=NONE), "allows no action"),
        (0, lambda a: a.act([0], mask=[0, 1, 2]), "`mask` holds 2"),
        (0, lambda a: a.act([0], mask=[1, 1]), "`mask` has shape"),
        (1, lambda a: a.observe([0], 0, truncated=True), "Pass it as `mask`"),
        (2, lambda a: a.truncate(), "Pass it as `mask`"),
        (0, lambda a: a.result(), "no episode has finished"),
        (0, lambda a: a.policy("onwards"), "Did you mean 'onward'"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(agent, tmp_path, calls, mistake, message):
    for call in [lambda: agent.act([0], mask=ALL), lambda: agent.observe([0], 0)][:calls]:
        call()
    before = contents(agent, tmp_path / "a.npz")
    with pytest.raises(InputError, match=message):
        mistake(agent)
    assert contents(agent, tmp_path / "a.npz") == before


def test_truncate_is_the_same_as_a_truncated_outcome(agent, blank, tmp_path):
    agent.act([0], mask=ALL)
    agent.observe([1], 2.0, truncated=True, mask=[1, 0, 1])
    expected = contents(agent, tmp_path / "a.npz")
    agent.load(blank[1])
    agent.act([0], mask=ALL)
    agent.observe([1], 2.0)
    agent.truncate(mask=[1, 0, 1])
    assert agent.episodes == 1 and contents(agent, tmp_path / "a.npz") == expected


def test_a_mask_given_to_observe_binds_the_next_action(agent):
    agent.act([0])
    for step in range(30):
        agent.observe([0], 0, mask=np.arange(3) == step % 3)
        assert agent.act([step % 2]) == step % 3


def test_divergence_is_reported_and_actions_stay_legal(agent):
    with pytest.warns(SweepWarning, match="diverged") as caught:
        for _ in range(20):
            for step in range(4):
                assert agent.act([step], mask=[0, 1, 1]) > 0
                agent.observe([step + 1], 3e38 * (-1) ** step, terminated=step == 3)
    assert len(caught) == 1 and "diverged" in agent.result().data["failure"].item()
    with pytest.raises(InputError, match="diverged"):
        agent.policy()


def test_samples_give_the_order_and_the_findings():
    rules = csrl.restrictions(
        wide=lambda obs: jnp.arange(3) > 0,
        narrow=lambda obs: jnp.arange(3) > jnp.where(obs[0] < 9, 1, -1),
        twin=lambda obs: jnp.arange(3) != 0,
    )
    agent = csrl.Agent(np.zeros(1), 3, rules, **SETTINGS)
    findings = agent.check_rules([[0], [1]])
    assert {(f.kind, f.rule) for f in findings} == {("duplicate", "twin")}
    assert {("wide", "narrow"), ("twin", "narrow")} <= agent._rules.order
    findings = agent.check_rules([[10]])  # here `narrow` allows more than `wide`
    assert ("never binds", "narrow") in {(f.kind, f.rule) for f in findings}
    assert not {("wide", "narrow"), ("narrow", "wide")} & agent._rules.order


@pytest.mark.slow
def test_nested_spaces_and_rules_over_state_and_info(tmp_path):
    space = spaces.Dict(
        image=spaces.Box(0, 255, (3, 3), np.uint8),
        parts=spaces.Tuple(
            [spaces.Box(-1, 1, (2,), np.float64), spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3])]
        ),
        switches=spaces.MultiBinary(2),
    )
    space.seed(0)
    rules = csrl.restrictions(
        signed=lambda obs: jnp.arange(3) != obs["parts"][1] + 1,
        timed=csrl.from_state(lambda walk: jnp.arange(3) != walk.time % 3),
        hard=csrl.from_info(lambda info: info["legal"] == 1, at_reset=lambda obs: jnp.arange(3) < 2),
    )

    def build():
        learner = csrl.DoubleDQN(hidden=(), warmup=8, replay_size=64, train_every=8, updates=1)
        return csrl.Agent(
            space, spaces.Discrete(3, start=-1), rules, learner=learner, example_state=Walk(0, 0)
        )

    agent, random = build(), np.random.default_rng(0)
    for _ in range(9):
        obs, info, banned = space.sample(), {}, 2
        for time in range(6):
            action = agent.act(obs, info, state=Walk(0, time))
            own = {"U": banned, "signed": obs["parts"][1] + 1, "timed": time % 3}[agent.restriction]
            assert action + 1 in {0, 1, 2} - {banned, own}
            obs, banned = space.sample(), random.integers(3)
            info = {"legal": (np.arange(3) != banned).astype(np.int8), "note": "text", time: object()}
            with pytest.raises(InputError, match="reads `info`"):
                agent.observe(obs, 1.0, state=Walk(0, time + 1))
            agent.observe(obs, 1.0, False, time == 5, info, state=Walk(0, time + 1))
    assert np.isfinite(agent.result().data["loss"][0, 0, -1]).all()

    agent.save(tmp_path / "agent.npz")
    again = build()
    again.load(tmp_path / "agent.npz")
    again.policy("timed").save(tmp_path / "policy.npz")
    policy = csrl.load_policy(tmp_path / "policy.npz")
    assert policy(obs, state=Walk(0, 1), info={"legal": [0, 1, 1]}) == 1
    assert policy(obs, state=Walk(0, 1)) == -1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros(1), spaces.Box(0, 1)), "Discrete action space"),
        ((np.zeros(1), spaces.MultiBinary(3)), "Discrete action space"),
        ((np.zeros(1), 0), "number of actions"),
        ((spaces.Text(5), 2), "fixed shape"),
        ((np.zeros(1), 2, {"a": abs}), "csrl_jax.restrictions"),
        ((np.zeros(1), 2, csrl.restrictions(a=lambda obs: obs > 0)), r"Rule 'a' returned bool\[1\]"),
        ((np.zeros(1), 2, csrl.restrictions(a=csrl.from_state(abs))), "example_state"),
    ],
)
def test_a_bad_problem_is_refused_at_once(arguments, message):
    with pytest.raises(InputError, match=message):
        csrl.Agent(*arguments)


def test_a_planner_learns_a_policy_for_each_step_and_knows_its_limits(tmp_path):
    with pytest.raises(InputError, match="expects 3 states"):
        csrl.Agent(spaces.Discrete(2), 2, learner=UCRL(num_states=3))
    agent = csrl.Agent(spaces.Discrete(2), 2, learner=UCRL(2, horizon=2, reward_width=0.1, move_width=0.1))
    with pytest.raises(InputError, match="plans over all states"):
        agent.act(0, mask=[1, 0])
    with pytest.raises(InputError, match="no policy yet"):
        agent.policy()
    for _ in range(60):  # action 1 forgoes 0.3 to reach state 1, which pays 1
        obs = 0
        for step in range(2):
            action = agent.act(obs)
            obs, reward = action, 1.0 if obs else 0.3 * (1 - action)
            agent.observe(obs, reward, step == 1)
    agent.policy().save(tmp_path / "policy.npz")
    policy = csrl.load_policy(tmp_path / "policy.npz")
    assert [policy(0, step=step) for step in range(2)] == [1, 0]
    with pytest.raises(InputError, match="Pass `step`"):
        policy(0)
    with pytest.raises(InputError, match="outside its space"):
        agent.act(2)
    for _ in range(2):
        agent.observe(agent.act(0), 0.0)
    with pytest.raises(InputError, match="horizon is 2"):
        agent.act(0)


def test_a_step_reuses_the_replay_buffer(agent):
    agent.act([0])
    where = agent._live.state.store.ring.rows.unsafe_buffer_pointer()
    for _ in range(2 * LEARNER.train_every):
        agent.observe([0], 0)
        agent.act([0])
    assert jax.block_until_ready(agent._live.state).store.ring.rows.unsafe_buffer_pointer() == where
