"""Constraint Sampling RL, and LSVI-UCB under a switch budget, in pure JAX."""

from csrl_jax.base.errors import InputError, SweepWarning
from csrl_jax.deployment import Budget
from csrl_jax.elimination import Elimination
from csrl_jax.learners.auto.learner import AutoDQN
from csrl_jax.learners.deep.dqn import DoubleDQN
from csrl_jax.learners.deep.rainbow import Rainbow
from csrl_jax.learners.lsvi.learner import LSVI
from csrl_jax.learners.pqn.learner import PQN
from csrl_jax.learners.ucrl.linear import LinearModel, LinearUCRL
from csrl_jax.learners.ucrl.tabular import UCRL
from csrl_jax.logs.log import read_log
from csrl_jax.logs.naming import by_name
from csrl_jax.loop.methods import Method
from csrl_jax.loop.sampling import check_rules
from csrl_jax.policy.export import load_policy
from csrl_jax.results.across import aggregate
from csrl_jax.results.result import Result, load
from csrl_jax.rules.rule import all_of, any_of, from_info, from_state, prerequisites, top_actions
from csrl_jax.rules.sets import restrictions
from csrl_jax.runner.callbacks import log_scalars
from csrl_jax.runner.sweep import sweep
from csrl_jax.screening.screening import screen
from csrl_jax.selection.balancing import RegretBalancing
from csrl_jax.selection.randomised import Randomised
from csrl_jax.selection.ucb import UCB, AdaptiveUCB, SlidingWindowUCB
from csrl_jax.serving.agent import Agent
from csrl_jax.serving.cohort import Cohort
from csrl_jax.study.rehearse import rehearse
from csrl_jax.switching import SwitchEveryEpisode, SwitchInBatches, SwitchRarely

__all__ = [
    "LSVI",
    "PQN",
    "UCB",
    "UCRL",
    "AdaptiveUCB",
    "Agent",
    "AutoDQN",
    "Budget",
    "Cohort",
    "DoubleDQN",
    "Elimination",
    "InputError",
    "LinearModel",
    "LinearUCRL",
    "Method",
    "Rainbow",
    "Randomised",
    "RegretBalancing",
    "Result",
    "SlidingWindowUCB",
    "SweepWarning",
    "SwitchEveryEpisode",
    "SwitchInBatches",
    "SwitchRarely",
    "aggregate",
    "all_of",
    "any_of",
    "by_name",
    "check_rules",
    "from_info",
    "from_state",
    "load",
    "load_policy",
    "log_scalars",
    "prerequisites",
    "read_log",
    "rehearse",
    "restrictions",
    "screen",
    "sweep",
    "top_actions",
]
