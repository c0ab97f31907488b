"""Episodes per second of LSVI-UCB on the hard linear MDP: ours, and plain NumPy's.

Both keep sufficient statistics and compute each new policy's exact value. Compilation is left out.
"""

import time
from dataclasses import replace

import jax
import numpy as np

from csrl_jax import UCB, Elimination, restrictions
from csrl_jax.loop.methods import Method, make_settings
from csrl_jax.loop.problem import Problem
from csrl_jax.runner.program import Program
from csrl_jax.tasks import lsvi
from envs_jax.linear_mdp import LinearMDPParams

_EPISODES = 2500
_SHORT_RUNS = 1000
"""Plain LSVI-UCB plans for every episode, so K is this for it."""


def measure() -> dict[str, float]:
    """Return episodes per second of CPU time.

    The keys are `{every,rare}_{ours,ours_10x,numpy}`. `every` is plain LSVI-UCB and `rare` is
    RareSwitch with eta = 2. `ours_10x` plays ten times as many episodes.
    """
    arguments = lsvi.task().arguments
    params = arguments["env_params"]
    problem = Problem(arguments["env"], params, policy_value=params.policy_value)
    rates = {}
    for key, name, eta, episodes in (
        ("every", "LSVI-UCB", 1, _SHORT_RUNS),
        ("rare", "eta = 2", 2, _EPISODES),
    ):
        method = replace(arguments["methods"][name], selector=UCB(), elimination=Elimination())
        rates[f"{key}_ours"], rates[f"{key}_ours_10x"] = _ours(problem, method, episodes)
        start = time.process_time()
        numpy_run(params, episodes=episodes, eta=eta, beta=lsvi.BETA, seed=0)
        rates[f"{key}_numpy"] = episodes / (time.process_time() - start)
    return rates


def _ours(problem: Problem, method: Method, episodes: int) -> list[float]:
    settings = make_settings(method, 0, None)
    program = Program(problem, restrictions(), settings, None)
    program.compile()
    rates = []
    for goal in (episodes, 10 * episodes):
        start, state = time.process_time(), program.start(settings)
        while jax.device_get(state.bandit).episodes < goal:
            state, _ = program.advance(settings, state, np.array([goal, -1], np.int32), 2**30)
        rates.append(goal / (time.process_time() - start))
    return rates


def numpy_run(params: LinearMDPParams, *, episodes: int, eta: float, beta: float, seed: int) -> np.ndarray:
    """RareSwitch, which for `eta = 1` is plain LSVI-UCB. Returns each episode's exact policy value."""
    rng, delta, (horizon, bits) = np.random.default_rng(seed), params.delta, params.signs.shape
    vectors = np.where(np.arange(2**bits)[:, None] >> np.arange(bits) & 1, 1.0, -1.0)
    phi = np.zeros((2, 2**bits, bits + 2))
    phi[0, :, :bits], phi[0, :, bits:], phi[1, :, bits:] = -vectors, (1 - delta, delta), (delta, 1 - delta)
    rising = delta * (1 + params.signs @ vectors.T / bits)

    inverse = np.tile(np.eye(bits + 2), (horizon, 1, 1))
    rewards, arrivals = np.zeros((horizon, bits + 2)), np.zeros((horizon, 2, bits + 2))
    growth, policy, values = np.full(horizon, np.inf), np.zeros((horizon, 2), int), np.zeros(episodes)
    for episode in range(episodes):
        if growth.max() > np.log(eta):
            growth[:], later, exact = 0, np.zeros(2), np.zeros(2)
            for h in reversed(range(horizon)):
                weights = inverse[h] @ (rewards[h] + later @ arrivals[h])
                widths = np.sqrt(np.einsum("sad,sad->sa", phi @ inverse[h], phi))
                q = np.minimum(phi @ weights + beta * widths, horizon - h)
                policy[h], later = q.argmax(1), q.max(1)
                up = np.array([rising[h, policy[h, 0]], 1 - delta])
                exact = np.arange(2) + (1 - up) * exact[0] + up * exact[1]
        values[episode], state = exact[0], 0
        for h, draw in enumerate(rng.random(horizon)):
            action = policy[h, state]
            seen, after = phi[state, action], int(draw < (1 - delta if state else rising[h, action]))
            solved = inverse[h] @ seen
            ratio = 1 + seen @ solved
            inverse[h] -= np.outer(solved, solved / ratio)
            growth[h] += np.log(ratio)
            rewards[h] += state * seen
            arrivals[h, after] += seen
            state = after
    return values
