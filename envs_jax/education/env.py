"""The education task of Mu et al. (2022): choose which skill a simulated student practises next."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces

from envs_jax import _weights, xla
from envs_jax.education.student import Memory, Student, blank_memory, chance, load_student, observe_answer

# The ASSISTments skill that each action practises.
SKILL_IDS = (
    0, 3, 4, 6, 8, 9, 10, 14, 15, 16, 17, 18, 19, 21, 23, 24, 31, 32, 33, 34, 40, 45, 47, 48, 55, 56,
    63, 66, 67, 70, 71, 72, 73, 77, 79, 80, 81, 82, 83, 84, 86, 87, 88, 90, 91, 92, 93, 94, 98, 106, 114,
)  # fmt: skip
NUM_SKILLS = len(SKILL_IDS)

_MASTERY = 0.85
_ATTEMPTS_PER_STEP = 10
_ATTEMPTS_PER_EPISODE = 100
_ATTEMPT_BITS = _ATTEMPTS_PER_EPISODE.bit_length()


@struct.dataclass
class EducationState(environment.EnvState):
    memory: Memory
    shown: jax.Array  # float32[51]: each skill's prediction when it was last practised
    attempts: jax.Array  # int32[]: attempts used in this episode


@struct.dataclass
class EducationParams(environment.EnvParams):
    max_steps_in_episode: int = _ATTEMPTS_PER_EPISODE


def mastered(obs: jax.Array) -> jax.Array:
    """Return which skills `obs: float32[..., 58]` shows as mastered, `bool[..., 51]`."""
    return obs[..., :NUM_SKILLS] >= _MASTERY


class Education(environment.Environment[EducationState, EducationParams]):
    """Bring as many skills as possible to mastery within 100 attempts. The task is deterministic."""

    version = 0

    def __init__(self, student: Student) -> None:
        # Keep only the skills on offer, so that an action indexes the weights directly.
        ids = np.array(SKILL_IDS)
        self._student = student._replace(
            embedding=student.embedding[ids],
            readout=student.readout[ids],
            readout_bias=student.readout_bias[ids],
        )

    @property
    def name(self) -> str:
        return "Education-v0"

    @property
    def default_params(self) -> EducationParams:
        return EducationParams()

    @property
    def num_actions(self) -> int:
        return NUM_SKILLS

    def reset_env(self, key: jax.Array, params: EducationParams) -> tuple[jax.Array, EducationState]:
        state = EducationState(
            time=jnp.int32(0),
            memory=blank_memory(self._student),
            shown=jnp.zeros(NUM_SKILLS, jnp.float32),
            attempts=jnp.int32(0),
        )
        return self.get_obs(state), state

    def step_env(
        self, key: jax.Array, state: EducationState, action: int | float | jax.Array, params: EducationParams
    ) -> tuple[jax.Array, EducationState, jax.Array, jax.Array, dict[str, jax.Array]]:
        skill = jnp.asarray(action, jnp.int32)
        memory, prediction, attempts = xla.by_platform(
            state, skill, cpu=self._practise, accelerator=self._practise_ahead
        )
        reward = (state.shown[skill] < _MASTERY) & (prediction >= _MASTERY)
        shown = jnp.where(jnp.arange(NUM_SKILLS) == skill, prediction, state.shown)
        state = EducationState(time=state.time + 1, memory=memory, shown=shown, attempts=attempts)
        return self.get_obs(state), state, reward.astype(jnp.float32), self.is_terminated(state, params), {}

    def _practise(self, state: EducationState, skill: jax.Array) -> tuple[Memory, jax.Array, jax.Array]:
        """Answer `skill` correctly until it is mastered or the attempts run out.

        Returns the new memory, the last prediction and the attempts used in the episode.
        """
        right_answer = self._student.embedding[skill, 1]
        limit = jnp.minimum(state.attempts + _ATTEMPTS_PER_STEP, _ATTEMPTS_PER_EPISODE)

        def unfinished(carry: tuple[Memory, jax.Array, jax.Array]) -> jax.Array:
            _, prediction, attempts = carry
            return (prediction < _MASTERY) & (attempts < limit)

        def attempt(carry: tuple[Memory, jax.Array, jax.Array]) -> tuple[Memory, jax.Array, jax.Array]:
            memory, _, attempts = carry
            memory = observe_answer(self._student, memory, right_answer)
            return memory, chance(self._student, memory, skill), attempts + 1

        # Starting from a prediction of 0 forces one attempt, even at a mastered skill.
        return jax.lax.while_loop(unfinished, attempt, (state.memory, jnp.float32(0), state.attempts))

    def _practise_ahead(self, state: EducationState, skill: jax.Array) -> tuple[Memory, jax.Array, jax.Array]:
        """As `_practise`, with no data-dependent loop: make every attempt, then find the last that counts."""
        right_answer = self._student.embedding[skill, 1]

        def attempt(memory: Memory, _: None) -> tuple[Memory, Memory]:
            memory = observe_answer(self._student, memory, right_answer)
            return memory, memory

        _, ahead = jax.lax.scan(attempt, state.memory, length=_ATTEMPTS_PER_STEP, unroll=True)
        predictions = jax.vmap(chance, (None, 0, None))(self._student, ahead, skill)
        made = np.arange(1, _ATTEMPTS_PER_STEP + 1, dtype=np.int32)
        allowed = jnp.clip(_ATTEMPTS_PER_EPISODE - state.attempts, 0, _ATTEMPTS_PER_STEP)
        count = jnp.minimum(jnp.where(predictions < _MASTERY, _ATTEMPTS_PER_STEP, made).min(), allowed)
        # After the episode's end no attempt is left, and nothing changes.
        memory, prediction = jax.tree.map(
            lambda after, before: jnp.where(count > 0, after.at[count - 1].get(mode="clip"), before),
            (ahead, predictions),
            (state.memory, jnp.float32(0)),
        )
        return memory, prediction, state.attempts + count

    def get_obs(
        self, state: EducationState, params: object = None, key: jax.Array | None = None
    ) -> jax.Array:
        """Return the shown predictions, then the attempts used in binary, lowest bit first: `float32[58]`."""
        bits = (state.attempts >> jnp.arange(_ATTEMPT_BITS)) & 1
        return jnp.concatenate([state.shown, bits.astype(jnp.float32)])

    def is_terminated(self, state: EducationState, params: EducationParams) -> jax.Array:
        return state.attempts >= _ATTEMPTS_PER_EPISODE

    def action_space(self, params: EducationParams | None = None) -> spaces.Discrete:
        return spaces.Discrete(NUM_SKILLS)

    def observation_space(self, params: EducationParams | None = None) -> spaces.Box:
        return spaces.Box(0.0, 1.0, (NUM_SKILLS + _ATTEMPT_BITS,), jnp.float32)


def make() -> tuple[Education, EducationParams]:
    """Return the environment with the shipped student, and its parameters."""
    env = Education(load_student())
    return env, env.default_params


def prerequisite_graphs() -> dict[str, np.ndarray]:
    """Return the shipped graphs c8, c30, c50, c55, ..., c100, each contained in the next.

    `graph[j, i]` of `bool[51, 51]` is true when action i is a prerequisite of action j, directly or not.
    """
    return _weights.load("graphs")
