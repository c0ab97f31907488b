"""The tiny sweeps, agents and cohorts whose files are stored here. They use only the public API.

The stored files depend on everything below, so add a case rather than change one.
"""

import warnings

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from flax import struct
from gymnax.environments import environment, spaces

import csrl_jax as csrl

STATES, ACTIONS, HORIZON = 4, 3, 5
STORED, EXTENDED = 12, 18
"""The episodes in a stored file, and after going on from it."""
MOVES = (np.arange(STATES)[:, None] + np.arange(ACTIONS)) % STATES
PAY = np.float32([[0.05, 0.5, 0.9], [0.1, 0.8, 0.4], [0.0, 0.45, 0.7], [0.15, 0.95, 0.6]])
POINTS = np.float32([[1, 0], [0, 2], [-1, 0.5], [0.25, -2]])
LEAVE = 0.1


@struct.dataclass
class Place(environment.EnvState):
    at: int


class Ring(environment.Environment):
    """Four places in a ring. Action a moves a places on, and staying pays least."""

    def __init__(self, numbered):
        self.numbered = numbered

    @property
    def default_params(self):
        return environment.EnvParams(max_steps_in_episode=HORIZON)

    def action_space(self, params=None):
        return spaces.Discrete(ACTIONS)

    def observation_space(self, params):
        return spaces.Discrete(STATES) if self.numbered else spaces.Box(-2, 2, (2,))

    def _show(self, at):
        return at if self.numbered else jnp.asarray(POINTS)[at]

    def reset_env(self, key, params):
        at = (jax.random.uniform(key) * STATES).astype(jnp.int32)
        return self._show(at), Place(jnp.int32(0), at)

    def step_env(self, key, state, action, params):
        noise, leave = jax.random.uniform(key, (2,))
        at = jnp.asarray(MOVES, jnp.int32)[state.at, action]
        reward = jnp.asarray(PAY)[state.at, action] + 0.05 * noise
        return self._show(at), Place(state.time + 1, at), reward, leave < LEAVE, {"shut": at == 3}


def _features(obs, action):
    return jnp.concatenate([jax.nn.one_hot(action, ACTIONS), jnp.ravel(obs) / 4])


def _rules(**more):
    return csrl.restrictions(
        move=lambda obs: jnp.arange(ACTIONS) > 0,
        stay=csrl.top_actions(lambda obs: -jnp.arange(ACTIONS)),
        **more,
    )


_DEEP = {"hidden": (8,), "batch_size": 4, "replay_size": 48, "warmup": 6, "train_every": 4, "updates": 2}
_DEEP |= {"learning_rate": 0.01, "epsilon_decay": 0.95, "target_period": 6}
_DQN = csrl.DoubleDQN(**_DEEP)
_RAINBOW = csrl.Rainbow(**_DEEP, atoms=7, value_range=(0.0, 6.0))
_AUTO = csrl.AutoDQN(**_DEEP)
_UCRL = csrl.UCRL(STATES, horizon=HORIZON, reward_width=0.1, move_width=0.1)
_MODEL = csrl.LinearModel(
    MOVES, np.stack([PAY, np.ones_like(PAY)], -1) / 2, np.zeros((STATES, ACTIONS), np.int32)
)
_LINEAR_UCRL = csrl.LinearUCRL(_MODEL, weight_norm=2.0, reward_width=0.1, leave_width=0.1, min_leave=0.05)
_STORED_LSVI = csrl.LSVI(HORIZON, _features, capacity=EXTENDED, switching=csrl.SwitchRarely(2.0), beta=0.3)
_HASTY = csrl.Elimination(threshold=100.0, patience=2)
_BUDGET = csrl.Budget(deployments=5, episodes=EXTENDED, schedule="uniform")
_SHUT = csrl.from_info(
    lambda info: (jnp.arange(ACTIONS) != 2) | ~info["shut"], at_reset=lambda obs: jnp.ones(ACTIONS, bool)
)

# By name: whether observations are state numbers, the rules, and the other settings.
SWEEPS = {
    "dqn": (
        False,
        _rules(),
        {
            "learner": _DQN,
            "elimination": _HASTY,
            "methods": ["csrl", "ssbas"],
            "grid": {"selector.c": [0.5, 2.0]},
            "seeds": [0, 3],
            "scale_observation": (-2, 2),
            "shape_reward": lambda reward: 2 * reward,
        },
    ),
    "dqn-discrete": (True, None, {"learner": _DQN}),
    "rainbow-budget": (
        False,
        csrl.restrictions(hard=_SHUT, vary=csrl.from_state(lambda s: jnp.arange(ACTIONS) != s.time % 2)),
        {"learner": _RAINBOW, "budget": _BUDGET},
    ),
    "ucrl": (True, _rules(), {"learner": _UCRL, "selector": csrl.SlidingWindowUCB(window=5)}),
    "linear-ucrl": (True, _rules(), {"learner": _LINEAR_UCRL, "selector": csrl.AdaptiveUCB()}),
    "lsvi-counts": (
        True,
        _rules(),
        {"learner": csrl.LSVI(HORIZON, states=STATES, beta=0.3), "selector": csrl.RegretBalancing()},
    ),
    "lsvi-regressions": (
        True,
        None,
        {"learner": csrl.LSVI(HORIZON, _features, STATES, switching=csrl.SwitchInBatches(4, EXTENDED))},
    ),
    "lsvi-stored": (False, None, {"learner": _STORED_LSVI}),
    "auto": (False, _rules(), {"learner": _AUTO, "methods": ["auto"]}),
}

# The same, and the calls of `act` and `observe` made in the episode under way when it was saved.
AGENTS = {
    "dqn": (False, _rules(), {"learner": _DQN, "elimination": _HASTY}, 3),
    "rainbow-budget": (False, _rules(), {"learner": _RAINBOW, "budget": _BUDGET}, 4),
    "ucrl": (True, _rules(), {"learner": _UCRL, "selector": csrl.SlidingWindowUCB(window=5)}, 0),
    "lsvi-stored": (False, None, {"learner": _STORED_LSVI}, 2),
    "auto": (False, _rules(), {"learner": _AUTO, "method": "auto"}, 3),
    "default": (False, None, {}, 0),
}


def sweep(name, episodes, out, callback=None):
    numbered, rules, settings = SWEEPS[name]
    settings = {"seeds": 1, "methods": ["csrl"], "progress": False} | settings
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", csrl.SweepWarning)
        return csrl.sweep(Ring(numbered), rules, episodes=episodes, out=out, callback=callback, **settings)


def agent(name, **more):
    numbered, rules, settings, _ = AGENTS[name]
    observations = gymnasium.spaces.Discrete(STATES) if numbered else POINTS[0]
    return csrl.Agent(observations, ACTIONS, rules, seed=1, **settings | more)


def converse(name, agent, history, calls):
    """Play a ring without chance, until `calls` calls of `act` and `observe` have been made in all.

    `history` lists the actions so far, and grows. Every episode has `HORIZON` steps.
    """
    show = np.int32 if AGENTS[name][0] else POINTS.__getitem__
    for call in range(2 * len(history) - agent.awaits_outcome, calls):
        episode, step = divmod(call // 2, HORIZON)
        at = (episode + sum(history[episode * HORIZON : call // 2])) % STATES
        if call % 2 == 0:
            history.append(agent.act(show(at)))
        else:
            last, reward = step == HORIZON - 1, PAY[at, history[-1]] + 0.001 * call
            agent.observe(show(MOVES[at, history[-1]]), reward, last and episode % 2 == 0, last)


COHORTS = ("cold", "warm")
LABELS, COLUMNS = ["stay", "step", "leap"], ["east", "north"]
PEOPLE = [*range(8), "1", "1.0", "", " a", "a", "\u00e9", "e\u0301", "last"]


def no_leap_in_the_north(obs):
    return (jnp.arange(ACTIONS) != 2) | (obs[1] < 1)


def cohort(name, journal, hard=no_leap_in_the_north):
    rules = _rules(hard=hard)
    if name == "cold":
        budget = csrl.Budget(3, 12, "uniform")
        return csrl.Cohort(
            POINTS[0], LABELS, rules, learner=_AUTO, budget=budget, journal=journal, columns=COLUMNS
        )
    row = np.arange(300)
    at = row // 2 % STATES
    action = row // 8 % np.where(at == 1, 2, 3)
    table = {"episode": row, "step": 0, "action": np.take(LABELS, action), "reward": PAY[at, action]}
    log = csrl.read_log(pd.DataFrame(table | dict(zip(COLUMNS, POINTS[at].T, strict=True))), LABELS)
    return csrl.Cohort.warm_start(csrl.screen(log, rules), gamma=0.9, journal=journal)


def serve(cohort, waves):
    """Four people start in each wave, for two steps. The first one's last outcome comes a wave late."""
    actions = []
    for wave in waves:
        names, at = PEOPLE[4 * wave : 4 * wave + 4], np.arange(STATES)
        for step in range(2):
            mask = np.arange(ACTIONS) != np.array([[0], [3], [3], [3]]) if step else None
            actions.append(cohort.act(POINTS[at], episode=names, step=step, mask=mask).tolist())
            reward, at = PAY[at, actions[-1]], MOVES[at, actions[-1]]
            ends = np.array([[True, False, True], [False, True, False]]) & (step == 1)
            cohort.observe(POINTS[at[1:]], reward[1:], *ends, episode=names[1:], step=step)
            if not step:
                cohort.observe(None, reward[0], episode=names[0], step=0)
        if wave:
            cohort.observe(None, 0.25, True, episode=PEOPLE[4 * wave - 4], step=1)
    return actions


def decisions(policy, numbered):
    """A policy's action at every place and step, under masks that reveal its whole ranking."""
    return [
        policy(
            at if numbered else POINTS[at], state=Place(step, at), info={"shut": at == 3}, mask=m, step=step
        )
        for at in range(STATES)
        for step in range(HORIZON)
        for m in (None, [1, 1, 0], [1, 0, 1], [0, 1, 1])
    ]


def numbers(result):
    """A result's variables as lists."""
    return {name: variable.values.tolist() for name, variable in result.data.data_vars.items()}
