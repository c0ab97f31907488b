"""ICU-Sepsis (Choudhary, Gupta and Thomas, 2024): a finite MDP built from the records of real patients.

It is a benchmark, and no guide to treating anyone. The tables are those of the `icu-sepsis` package.
"""

import functools
import importlib.util
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import spaces

from envs_jax import tabular
from envs_jax.tabular import TabularParams, TabularState

LEVELS = 5
"""Action `5 * f + v` gives fluids at level f and vasopressors at level v, each from 0 to 4."""
_TERMINAL, _STEP_LIMIT = (713, 714, 715), 500


@functools.cache
def _tables() -> dict[str, np.ndarray]:
    package = importlib.util.find_spec("icu_sepsis")  # importing it would load Gym and print a warning
    if package is None or package.origin is None:
        raise ValueError(
            "ICU-Sepsis needs its tables. Install csrl-jax with its extra: pip install '.[sepsis]'."
        )
    with np.load(
        Path(package.origin).parent / "envs" / "assets" / "dynamics.npz", allow_pickle=False
    ) as file:
        return dict(file)


class Sepsis(tabular.Tabular):
    """The finite MDP under its own name."""

    @property
    def name(self) -> str:
        return "ICU-Sepsis-v0"


class MeasuredSepsis(Sepsis):
    """The observation is the centre of the state's cluster of patients, `float[47]`."""

    def step_env(
        self, key: jax.Array, state: TabularState, action: int | float | jax.Array, params: TabularParams
    ) -> tuple[jax.Array, TabularState, jax.Array, jax.Array, dict[str, jax.Array]]:
        _, state, *rest = super().step_env(key, state, action, params)
        return self.get_obs(state), state, *rest  # type: ignore[return-value]

    def reset_env(self, key: jax.Array, params: TabularParams) -> tuple[jax.Array, TabularState]:
        _, state = super().reset_env(key, params)
        return self.get_obs(state), state

    def get_obs(
        self, state: TabularState, params: TabularParams | None = None, key: jax.Array | None = None
    ) -> jax.Array:
        return jnp.asarray(state_features())[state.index]

    def observation_space(self, params: TabularParams | None = None) -> spaces.Box:  # type: ignore[override]
        return spaces.Box(-np.inf, np.inf, state_features().shape[1:], jnp.float32)


def make(features: bool = False) -> tuple[tabular.Tabular, tabular.TabularParams]:
    """Return `(env, params)`: 716 states, 25 actions, and a reward of 1 when the patient survives.

    The observation is the state's number, or with `features` its row of `state_features`.
    """
    tables = _tables()
    _, params = tabular.make(tables["tx_mat"], tables["r_mat"], start=tables["d_0"], terminal=_TERMINAL)
    params = params.replace(max_steps_in_episode=_STEP_LIMIT)
    return (MeasuredSepsis if features else Sepsis)(params), params


def state_features() -> np.ndarray:
    """Return each state's 47 measurements, `float32[S, 47]`: the centre of its cluster, in standard units."""
    return _tables()["state_cluster_centers"].astype(np.float32)


def clinicians() -> np.ndarray:
    """Return the clinicians' policy as estimated from the records, `float[S, A]`. Terminal rows are even."""
    policy = _tables()["expert_policy"]
    return np.where(policy.any(1, keepdims=True), policy, 1 / policy.shape[1])


def sofa_scores() -> np.ndarray:
    """Return each state's mean Sequential Organ Failure Assessment score, `float[S]`. Higher is sicker."""
    return _tables()["sofa_scores"].copy()
