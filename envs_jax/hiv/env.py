"""HIV treatment as a decision problem (Ernst et al., 2006)."""

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces

from envs_jax.hiv.dynamics import integrate
from envs_jax.hiv.patients import Patient, patient_of

DAYS_PER_STEP = 5.0
# The standard patient's unhealthy equilibrium: (T1, T2, T1*, T2*, V, E) per millilitre.
START = (163573.0, 5.0, 11945.0, 46.0, 63919.0, 24.0)
# Per action, the efficacies of the reverse transcriptase inhibitor and the protease inhibitor.
DRUGS = ((0.0, 0.0), (0.7, 0.0), (0.0, 0.3), (0.7, 0.3))


@struct.dataclass
class HIVState(environment.EnvState):
    """`concentrations: float32[6]` is `(T1, T2, T1*, T2*, V, E)` per millilitre."""

    concentrations: jax.Array


@struct.dataclass
class HIVParams(environment.EnvParams):
    """The length of the treatment and who receives it."""

    max_steps_in_episode: int = 200
    patient: Patient = struct.field(default_factory=Patient)


class HIV(environment.Environment[HIVState, HIVParams]):
    """Choose which of two drugs to give for the next five days. Deterministic; observed as log10."""

    version = 0

    def step_env(
        self, key: jax.Array, state: HIVState, action: int | float | jax.Array, params: HIVParams
    ) -> tuple[jax.Array, HIVState, jax.Array, jax.Array, dict[str, jax.Array]]:
        """Treat for five days. The reward is raw (see `log_reward`), and the last step terminates."""
        drugs = jnp.array(DRUGS, jnp.float32)[action]
        concentrations = integrate(state.concentrations, DAYS_PER_STEP, drugs, params.patient)
        *_, virus, effectors = concentrations
        reward = -0.1 * virus - 2e4 * drugs[0] ** 2 - 2e3 * drugs[1] ** 2 + 1e3 * effectors
        state = HIVState(time=state.time + 1, concentrations=concentrations)
        return self.get_obs(state), state, reward, self.is_terminated(state, params), {}

    def reset_env(self, key: jax.Array, params: HIVParams) -> tuple[jax.Array, HIVState]:
        state = HIVState(time=jnp.int32(0), concentrations=jnp.array(START, jnp.float32))
        return self.get_obs(state), state

    def get_obs(
        self, state: HIVState, params: HIVParams | None = None, key: jax.Array | None = None
    ) -> jax.Array:
        return jnp.log10(state.concentrations)

    def is_terminated(self, state: HIVState, params: HIVParams) -> jax.Array:
        return jnp.asarray(state.time >= params.max_steps_in_episode)

    @property
    def default_params(self) -> HIVParams:
        return HIVParams()

    @property
    def name(self) -> str:
        return "HIV-v0"

    @property
    def num_actions(self) -> int:
        return len(DRUGS)

    def action_space(self, params: HIVParams | None = None) -> spaces.Discrete:
        return spaces.Discrete(self.num_actions)

    def observation_space(self, params: HIVParams | None = None) -> spaces.Box:
        # The lower bound is float32's: treatment can push the virus arbitrarily close to zero.
        return spaces.Box(-38.0, 8.0, (len(START),), jnp.float32)

    def state_space(self, params: HIVParams) -> spaces.Dict:
        return spaces.Dict(
            {
                "time": spaces.Discrete(params.max_steps_in_episode + 1),
                "concentrations": spaces.Box(0.0, 1e8, (len(START),), jnp.float32),
            }
        )


def make(group: int | None = None) -> tuple[HIV, HIVParams]:
    """Return `(env, params)` for a patient group from 0 to 5, or for the standard patient (`None`)."""
    return HIV(), HIVParams(patient=patient_of(group))


def log_reward(reward: jax.Array) -> jax.Array:
    """Compress a raw reward, which spans many orders of magnitude, as Mu et al. (2022) do for learning."""
    return jnp.log(jnp.maximum(reward, 1.0)) - 10.0
