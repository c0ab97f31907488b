"""HIV treatment: the environment, its patient groups and three known policies."""

from envs_jax.hiv.env import HIV, HIVParams, HIVState, log_reward, make
from envs_jax.hiv.patients import Patient
from envs_jax.hiv.policies import KNOWN_GROUPS, known_policy_values

__all__ = [
    "HIV",
    "KNOWN_GROUPS",
    "HIVParams",
    "HIVState",
    "Patient",
    "known_policy_values",
    "log_reward",
    "make",
]
