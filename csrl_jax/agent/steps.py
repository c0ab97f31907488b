"""The loop's steps as separate programs, with the environment left to the caller."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from csrl_jax.base import caches, contexts, resources, trees, xla
from csrl_jax.base.control import like, take
from csrl_jax.base.errors import InputError
from csrl_jax.base.masks import with_fallback
from csrl_jax.learners import native
from csrl_jax.learners.memory import Shapes
from csrl_jax.learners.protocol import Choice, Learner, actor_of, is_shared
from csrl_jax.loop.algorithm import Algorithm
from csrl_jax.loop.cpu import Driver
from csrl_jax.loop.episodes import Episodes
from csrl_jax.loop.problem import Outcome, Problem
from csrl_jax.loop.state import Bandit, Learners, Settings, State, World, first_world
from csrl_jax.native import build
from csrl_jax.rules.rule import View
from csrl_jax.rules.sets import Restrictions


class Observation(NamedTuple):
    """A raw observation, and its `masks: bool[K + 1, A]`: as written, then the hard one."""

    obs: Any
    masks: Any

    def under(self, mask: np.ndarray) -> "Observation":
        """With one more hard mask, `bool[..., A]`."""
        masks = self.masks.copy()
        masks[..., -1, :] &= mask
        return Observation(self.obs, masks)

    def allowed(self) -> tuple[Array, Array]:
        return with_fallback(self.masks[:-1], self.masks[-1])


class StepResult(NamedTuple):
    """Where an action led. `signals` is `float[3]`, one transfer for: reward, terminated, last."""

    observation: Observation
    signals: Any

    def outcome(self) -> Outcome:
        return Outcome(View(self.observation.obs), self.signals[0], self.signals[1] > 0, self.signals[2] > 0)


class Logged(NamedTuple):
    """Transitions from a log, stacked. `step` counts from each episode's start."""

    observation: Observation
    step: Any
    action: Any
    result: StepResult


class StepState(NamedTuple):
    """What changes at every step. `choice` is the latest action."""

    steps: Array
    world: World
    choice: Choice
    store: Any


class LearningState(NamedTuple):
    """What changes only at updates and between episodes."""

    status: Array
    bandit: Bandit
    learners: Learners
    copies: Any

    @property
    def acting(self) -> Any:
        """The stacked states that actions come from."""
        return self.learners.states if self.copies is None else self.copies

    def deployed(self) -> "LearningState":
        """With the learners as they are now frozen for a new deployment."""
        copies = None if self.copies is None else jax.tree.map(jnp.copy, self.learners.states)
        return self._replace(copies=copies)


def program(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit`, which keeps what it compiles. Only the first call of each kind pays for that."""
    jitted = jax.jit(
        contexts.true_float32()(function), compiler_options=contexts.compiler_options(), **options
    )
    seen = set()

    def call(*arguments: Any) -> Any:
        kind = tuple(x if isinstance(x, Restrictions) else getattr(x, "shape", x is None) for x in arguments)
        if kind in seen:
            return jitted(*arguments)
        seen.add(kind)
        with caches.compilations():
            return jitted(*arguments)

    call.trace = jitted.trace  # type: ignore[attr-defined]  # a later call reuses the trace
    return call


class Steps:
    """Every program takes the traced settings first, and consumes the states that it replaces."""

    def __init__(
        self, problem: Problem, restrictions: Restrictions, shapes: Shapes, obs: Any, learner: Learner
    ):
        self.problem, self._restrictions, self._shapes, self._obs = problem, restrictions, shapes, obs
        self.native = native.suits(learner) and build.is_available()
        self.init = program(self._init)
        self.actor, self.final = jax.jit(self._actor), jax.jit(self._final)
        self.information = jax.jit(
            lambda settings, *given: self.loop(settings).algorithm.memory.information(*given)
        )
        self.freeze = program(self._freeze, donate_argnames="copies")
        self.turn = program(self._turn, donate_argnames="stepping")
        self.remember = program(self._remember, donate_argnames="store")
        # Only these two depend on what is found out about the rules later, such as their order.
        self.learn = program(self._learn, static_argnames="rules", donate_argnames=("learners", "store"))
        self.conclude = program(self._conclude, static_argnames="rules")

    def check_memory(self, settings: Settings) -> None:
        """Refuse what would not fit, before the state is allocated. Saving it takes a second copy."""
        stepping, learning = state = jax.eval_shape(self._init, settings)
        needed = 2 * trees.size_in_bytes(state)
        free = min(resources.host_bytes(), resources.device_bytes() or math.inf)
        if needed <= free:  # tracing a planner makes tables
            count = jax.ShapeDtypeStruct((), np.int32)
            given = learning.bandit, learning.learners, stepping.store, count, count
            needed += xla.working_bytes(self.learn.trace(settings, self._restrictions, *given).jaxpr)
        if needed > free:
            raise InputError(
                f"This agent needs {resources.gibibytes(needed)} of memory, and "
                f"{resources.gibibytes(free)} is free. Use a smaller replay_size, capacity or network."
            )

    def loop(self, settings: Settings, rules: Restrictions | None = None) -> Episodes:
        if self.native:
            settings = settings._replace(learner=native.on_kernel(settings.learner))
        return Episodes.of(self.problem, settings, rules or self._restrictions, self._shapes)

    def is_update_time(self, settings: Settings, *, steps: int, length: int) -> bool:
        algorithm = Algorithm(settings, self._restrictions, self._shapes)
        return algorithm.is_update_time(steps=steps, length=length)

    def seeded(self, settings: Settings, bandit: Bandit, estimates: Any) -> Bandit:
        """The first bandit of a warm start, whose first offer follows the screening's `estimates`."""
        algorithm: Any = self.loop(settings).algorithm
        after = bandit._replace(selector=estimates, recent=estimates.recent())
        offer = algorithm.offer(after)
        shares = offer.probabilities[:-1]  # no arm is led by a rule after a warm start
        deployment = bandit.deployment and bandit.deployment._replace(shares=shares)
        after = after._replace(selector=estimates._replace(offer=offer), deployment=deployment)
        return like(algorithm.draw(after, bandit.episodes), bandit)

    def _blank(self) -> tuple[World, Choice]:
        obs = jax.tree.map(jnp.zeros_like, self._obs)
        masks = jnp.ones((len(self._restrictions) + 1, self._shapes.num_actions), bool)
        choice = Choice(jnp.int32(0), jnp.float32(0), jnp.float32(0))
        return first_world(View(obs), *Observation(obs, masks).allowed()), choice

    def _init(self, settings: Settings) -> tuple[StepState, LearningState]:
        world, choice = self._blank()
        state = self.loop(settings).start(world)
        learning = LearningState(state.status, state.bandit, state.learners, state.copies)
        return StepState(state.steps, world, choice, state.store), learning

    def _freeze(self, settings: Settings, bandit: Bandit, learners: Learners, copies: Any) -> Any:
        return Driver(self.loop(settings)).freeze(bandit, learners, copies, jnp.bool(True))

    def _actor(self, settings: Settings, states: Any, bandit: Bandit) -> tuple[Any, Bandit]:
        return actor_of(settings.learner, states, bandit.chosen), bandit

    def _final(self, settings: Settings, states: Any, bandit: Bandit, k: Array) -> Any:
        """The state of learner k's policy. After a warm start it still leans to its safe actions."""
        actor = actor_of(settings.learner, states, k)
        if not (settings.is_randomised and is_shared(settings.learner)):
            return actor
        nothing = jnp.zeros(self._shapes.num_actions, bool)
        return settings.learner.follow(actor, nothing, bandit.selector.offer.bonus[k])

    def _turn(
        self,
        settings: Settings,
        actor: Any,
        stepping: StepState,
        result: StepResult | None,
        observation: Observation | None,
    ) -> StepState:
        """Share the last action's `result`, then choose at `observation`. Either may be left out."""
        loop, (actor, bandit), (steps, world, choice, store) = self.loop(settings), actor, stepping
        if result is not None:
            masks, keep = result.observation.allowed(), jnp.bool(True)
            world, store = loop.absorb(bandit.chosen, world, store, choice, result.outcome(), masks, keep)
            steps += 1
        if observation is not None:
            allowed, empty = observation.allowed()
            world = world._replace(obs=observation.obs, allowed=allowed, empty=empty)
            choice = loop.choose(actor, bandit, world, steps)
        return StepState(steps, world, choice, store)

    def _learn(
        self,
        settings: Settings,
        rules: Restrictions,
        bandit: Bandit,
        learners: Learners,
        store: Any,
        first: Array,
        count: Array,
    ) -> tuple[Learners, Any, Any]:
        """`count` bursts of updates, with the randomness of the steps from `first`. Also the new actor."""
        loop = self.loop(settings, rules)
        learn, train = loop.algorithm.learn, Driver(loop).train
        learners, store = lax.fori_loop(
            0,
            count,
            lambda i, carry: learn(train, bandit, carry[0], carry[1], first + i, jnp.bool(True)),
            (learners, store),
        )
        return learners, store, self._actor(settings, learners.states, bandit)

    def _conclude(
        self,
        settings: Settings,
        rules: Restrictions,
        actor: Any,
        stepping: StepState,
        learning: LearningState,
    ) -> tuple[World, Array, Bandit, Array]:
        """A fresh world, the status, the next bandit, and the record of the episode that has ended."""
        loop = self.loop(settings, rules)
        status, bandit, learners, copies = learning
        state = State(stepping.steps, status, stepping.world, bandit, learners, stepping.store, copies)
        return self._blank()[0], loop.diagnose(state), *Driver(loop).conclude(state, actor[0])

    def _remember(self, settings: Settings, store: Any, logged: Logged, count: Array) -> Any:
        """Share the first `count` logged transitions."""
        loop, (blank, choice) = self.loop(settings), self._blank()

        def add(i: Array, store: Any) -> Any:
            observation, step, action, result = take(logged, i)
            episode = blank.episode._replace(steps=step)
            world = blank._replace(obs=observation.obs, allowed=observation.allowed()[0], episode=episode)
            taken, masks = choice._replace(action=action), result.observation.allowed()
            return loop.absorb(jnp.int32(0), world, store, taken, result.outcome(), masks, jnp.bool(True))[1]

        return lax.fori_loop(0, count, add, store)
