"""Episodes per second of CSRL on the recommender: ours at two lengths, and the same algorithm in NumPy.

Every figure includes steps, replanning, selection, elimination and exact policy values. None includes
compilation. Plans are made most often early on, so linear time shows as a rate that does not fall.
"""

import time

import jax
import numpy as np

from csrl_jax.base import caches
from csrl_jax.elimination import Elimination
from csrl_jax.learners.ucrl.linear import LinearUCRL
from csrl_jax.loop.methods import Method, make_settings
from csrl_jax.loop.problem import Problem
from csrl_jax.runner.program import Program
from csrl_jax.selection.ucb import UCB
from csrl_jax.tasks.recommender import task
from envs_jax.recommender import HISTORIES, RecommenderParams

EPISODES = 3_000


def measure(episodes: int = EPISODES) -> dict[str, float]:
    """Return episodes per CPU second: `ours` and `numpy` over `episodes`, and `ours_10x`."""
    arguments = task().arguments
    learner, rules, params = arguments["learner"], arguments["rules"], arguments["env_params"]
    method = Method(learner=learner, selector=arguments["selector"], elimination=arguments["elimination"])
    settings = make_settings(method, 0, arguments["return_range"])
    problem = Problem(arguments["env"], params, policy_value=arguments["policy_value"])
    program = Program(problem, rules, settings, None)
    with caches.compilations():
        program.compile()

    def ours(goal: int) -> float:
        start, state = time.process_time(), program.start(settings)
        while (played := np.asarray(state.bandit.tally.uses).sum()) < goal and not state.status:
            state, _ = program.advance(settings, state, np.array([goal, -1], np.int32), 2**30)
        return float(played) / (time.process_time() - start)

    rates = {"ours": ours(episodes), "ours_10x": ours(10 * episodes)}
    allowed = np.asarray(jax.vmap(problem.shapes(rules).allowed, out_axes=1)(np.arange(len(HISTORIES))))
    start = time.process_time()
    numpy_csrl(
        params,
        learner,
        allowed=allowed,
        looser=rules.looser,
        selector=arguments["selector"],
        elimination=arguments["elimination"],
        scale=arguments["return_range"][1],
        episodes=episodes,
    )
    return rates | {"numpy": episodes / (time.process_time() - start)}


def _repeat(reward: np.ndarray, stay: np.ndarray, successor: np.ndarray, steps: int) -> np.ndarray:
    """The value of `steps` steps of a deterministic chain, by repeated doubling."""
    total = np.zeros(len(reward))
    while steps:
        if steps & 1:
            total = reward + stay * total[successor]
        reward, stay, successor = (
            reward + stay * reward[successor],
            stay * stay[successor],
            successor[successor],
        )
        steps >>= 1
    return total


def numpy_plan(
    learner: LinearUCRL,
    q: np.ndarray,
    allowed: np.ndarray,
    counts: np.ndarray,
    sums: np.ndarray,
    leaves: np.ndarray,
) -> np.ndarray:
    """Optimistic values `[S, A]` from per-cell statistics, starting at `q`. Rewards must be positive."""
    cells, successors = learner.model.cells, learner.model.successors
    features, states = cells.features.astype(float), np.arange(len(q))
    actions, size, width = features.shape
    gram = np.einsum("ac,aci,acj->aij", counts.reshape(actions, size), features, features)
    gram += learner.penalty * np.eye(width)
    solved = np.linalg.solve(gram, features.swapaxes(1, 2))
    weights = (solved * sums.reshape(actions, 1, size)).sum(-1)
    log_det = np.linalg.slogdet(gram / learner.penalty)[1]
    radius = learner.noise * np.sqrt(2 * np.log(2 * actions / learner.delta) + log_det)
    radius += np.sqrt(learner.penalty) * learner.weight_norm
    bonus = learner.reward_width * radius[:, None] * np.sqrt(np.einsum("aci,aic->ac", features, solved))
    rewards = np.minimum(np.einsum("aci,ai->ac", features, weights) + bonus, learner.max_reward).ravel()

    trials = np.maximum(np.bincount(cells.groups, counts), 1)
    rate, odds = (
        np.bincount(cells.groups, leaves) / trials,
        np.log(4 * len(trials) * trials * (trials + 1) / learner.delta),
    )
    leave = np.maximum(rate - learner.leave_width * np.sqrt(2 * rate * odds / trials), learner.min_leave)

    rewards, stay = rewards[cells.of_pair], 1 - leave[cells.groups][cells.of_pair]
    while True:
        policy = states, np.where(allowed, q, -np.inf).argmax(1)
        values = _repeat(rewards[policy], stay[policy], successors[policy], 2**13)
        q = rewards + stay * values[successors]
        if (np.where(allowed, q, -np.inf).max(1) - values).max() <= 2e-6 * values.max():
            return q


def numpy_csrl(
    params: RecommenderParams,
    learner: LinearUCRL,
    *,
    allowed: np.ndarray,
    looser: np.ndarray,
    selector: UCB,
    elimination: Elimination,
    scale: float,
    episodes: int,
) -> np.ndarray:
    """Each episode's policy value for one seed, with our savings: cells, rare plans, kept values."""
    rng, size, limit = np.random.default_rng(0), len(allowed), params.max_steps_in_episode
    of_pair, successors = learner.model.cells.of_pair, learner.model.successors
    rewards, leave, states = params.expected_rewards, params.leave_probabilities, np.arange(len(successors))
    counts, sums, leaves = np.zeros((3, len(learner.model.cells.groups)))
    q, planned_at = np.zeros(allowed.shape), np.zeros((size, len(counts)))
    uses, total, squares, change, streak, exact_value = np.zeros((6, size))
    active, first, policies = np.ones(size, bool), rng.permutation(size), np.zeros((size, len(states)), int)
    values = np.zeros(episodes)
    for episode in range(episodes):
        if episode < size:
            k = first[episode]
        else:
            scores = total / uses / scale + selector.c * np.sqrt(np.log(episode + 1) / uses)
            k = np.where(active, scores, -np.inf).argmax()
        if not uses[k] or ((counts > planned_at[k]) & (counts >= learner.growth * planned_at[k])).any():
            plan = numpy_plan(learner, q[k], allowed[k], counts, sums, leaves)
            change[k], q[k], planned_at[k] = np.abs(plan - q[k])[allowed[k]].mean(), plan, counts
            policies[k] = np.where(allowed[k], plan, -np.inf).argmax(1)
            pairs = states, policies[k]
            exact_value[k] = _repeat(rewards[pairs], 1 - leave[pairs], successors[pairs], limit)[0]

        state, gain = 0, 0.0
        for _ in range(limit):
            pair = state, policies[k, state]
            reward, cell = rewards[pair] + params.noise * rng.standard_normal(), of_pair[pair]
            counts[cell] += 1
            sums[cell] += reward
            state, gain = successors[pair], gain + reward
            if rng.random() < leave[pair]:
                leaves[cell] += 1
                break

        values[episode] = exact_value[k]
        uses[k], total[k], squares[k] = uses[k] + 1, total[k] + gain, squares[k] + gain**2
        streak[k] = streak[k] + 1 if change[k] / scale <= elimination.threshold else 0
        if streak[k] >= elimination.patience and (active & looser[:, k]).any():
            means = total / uses
            errors = (squares / uses - means**2) / np.maximum(uses - 1, 1)
            active[k] = not (
                active & (means > means[k] + elimination.margin * np.sqrt(errors + errors[k]))
            ).any()
    return values
