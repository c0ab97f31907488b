"""The algorithm's steps as separate programs, for an environment that is the caller's.

A call costs more for each array that it takes or gives than for the work, so episodes, observations and moves
travel as rows of 32-bit words.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from jax import Array, lax

from csrl_jax.base import caches, contexts, resources, trees, xla
from csrl_jax.base.control import first, put, stack_of_one, take
from csrl_jax.base.errors import InputError
from csrl_jax.base.masks import with_fallback
from csrl_jax.base.rows import RowFormat
from csrl_jax.learners import native
from csrl_jax.learners.memory import Shapes
from csrl_jax.learners.protocol import Choice, actor_of, consulted, is_shared
from csrl_jax.loop.algorithm import Algorithm
from csrl_jax.loop.cpu import CORE, bursts_owed
from csrl_jax.loop.problem import Problem
from csrl_jax.loop.state import Bandit, Move, Record, Seen, Settings, State
from csrl_jax.native import build
from csrl_jax.rules.rule import View
from csrl_jax.rules.sets import Restrictions

_MOST_ROWS, _MOST_WORDS = 64, 2**15
Look = Callable[[View], tuple[Array, Array]]
"""From a view to its masks, and whether it is finite."""


class Observation(NamedTuple):
    """A raw observation, and its `masks: bool[K + 1, A]`: as written, then the hard one."""

    obs: Any
    masks: Any

    def under(self, mask: np.ndarray) -> "Observation":
        """With one more hard mask, `bool[..., A]`."""
        masks = self.masks.copy()
        masks[..., -1, :] &= mask
        return Observation(self.obs, masks)

    def seen(self) -> Seen:
        return Seen(self.obs, *with_fallback(self.masks[:-1], self.masks[-1]))


class Signals(NamedTuple):
    """The numbers of a move, beside its two observations. They travel as float32.

    Attributes:
        value, bootstrap: as in `Choice`.
        stored: false if no next observation is known, so that the move has no target.
        closing: the discounted value of the state at which an episode was cut short, or else 0.
    """

    action: Any
    value: Any
    bootstrap: Any
    reward: Any
    terminated: Any
    last: Any
    stored: Any = True
    closing: Any = 0.0


def _program(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit`, which keeps what it compiles. Only the first call of each kind pays for that."""
    jitted = jax.jit(
        contexts.true_float32()(function), compiler_options=contexts.compiler_options(), **options
    )
    known = set()

    def call(settings: Settings, *arguments: Any) -> Any:
        if (kind := (arguments[0] if "static_argnames" in options else 0, arguments[-1].shape)) in known:
            return jitted(settings, *arguments)
        known.add(kind)
        with caches.compilations():
            return jitted(settings, *arguments)

    call.trace = jitted.trace  # type: ignore[attr-defined]  # a later call reuses the trace
    return call


class Programs:
    """Each takes the traced settings first and an array of the host's last, and consumes what it replaces.

    Attributes:
        episodes, observations: the formats of their rows.
        size: the rows that `select`, `share` and `count` take or give in one call.
    """

    def __init__(
        self,
        problem: Problem,
        rules: Restrictions,
        shapes: Shapes,
        obs: ArrayTree,
        settings: Settings,
        look: Look,
    ):
        self._problem, self._rules, self._shapes = problem, rules, shapes
        self.native = native.suits(settings.learner) and build.is_available()
        self.init, self.select = _program(self._init), _program(self._select)
        self.decide, self.final = _program(self._decide), jax.jit(self._final)
        self.greedy = jax.jit(contexts.true_float32()(self._greedy))
        self.foresee = _program(partial(self._foresee, look))
        self.share = _program(self._share, donate_argnames="store")
        self.abandon = _program(self._abandon, donate_argnames="store")
        # Only these two depend on what is found out about the rules later, such as their order.
        self.learn = _program(self._learn, static_argnames="rules", donate_argnames="state")
        self.count = _program(self._count, static_argnames="rules")
        self.spec = self.init.trace(settings, np.empty(0)).out_info
        number = jax.ShapeDtypeStruct((), jnp.int32)
        episode = jax.eval_shape(
            lambda x, *given: self.algorithm(x).select(*given)[1], settings, self.spec.bandit, number
        )
        masks = jax.ShapeDtypeStruct((len(rules) + 1, shapes.num_actions), bool)
        self.episodes, self.observations = RowFormat(episode), RowFormat(Observation(obs, masks))
        self.size = int(np.clip(_MOST_WORDS // self.observations.width, 1, _MOST_ROWS))

    def algorithm(
        self, settings: Settings, rules: Restrictions | None = None, native: bool = False
    ) -> Algorithm:
        return Algorithm(
            settings, self._problem, rules or self._rules, self._shapes, native, self._shapes.interleaved
        )

    def check_memory(self, settings: Settings) -> None:
        """Refuse what would not fit, before the state is allocated. Saving it takes a second copy."""
        needed = 2 * trees.size_in_bytes(self.spec)
        free = min(resources.host_bytes(), resources.device_bytes() or math.inf)
        if needed <= free:  # tracing a planner makes tables
            flags = np.zeros(len(self._rules) + 1, bool)
            needed += xla.working_bytes(self.learn.trace(settings, self._rules, self.spec, flags).jaxpr)
        if needed > free:
            raise InputError(
                f"This agent needs {resources.gibibytes(needed)} of memory, and "
                f"{resources.gibibytes(free)} is free. Use a smaller replay_size, capacity or network."
            )

    def _init(self, settings: Settings, _: Array) -> State:
        return self.algorithm(settings).init()

    def _select(self, settings: Settings, bandit: Bandit, numbers: Array) -> tuple[Any, Array]:
        """`numbers` are the first episode's, and how many start. Gives the tally and their rows."""
        bandit, episodes = self.algorithm(settings).select_all(
            CORE, bandit, numbers[0], numbers[1], self.size
        )
        return bandit.tally, jax.vmap(self.episodes.encode)(episodes)

    def _decide(self, settings: Settings, states: ArrayTree, rows: Array) -> Array:
        """A row is an episode, an observation, the step and the decision's number. Gives its `Choice`.

        A cohort's answers end with the action's probability, and come from JAX whatever their number.
        """
        cuts, together = [self.episodes.width, -2], self._shapes.interleaved
        episodes, observations, numbers = jnp.split(rows, np.mod(cuts, rows.shape[1]), axis=1)
        steps, numbers = numbers.astype(jnp.int32).T
        episodes = self.episodes.decode(episodes)._replace(steps=steps)
        seen = jax.vmap(Observation.seen)(self.observations.decode(observations))
        policy = self.algorithm(settings, native=self.native and not together).policy(states, episodes.draw)
        choices, chances = policy(episodes, seen, numbers)
        return jnp.stack([*choices[:3], *jax.tree.leaves(chances)], axis=1, dtype=jnp.float32)

    def _foresee(self, look: Look, settings: Settings, states: ArrayTree, view: View, row: Array) -> Array:
        """`_decide` for one `row` that lacks its observation, which `look` finds at `view`.

        Gives words: the observation's row, its `Choice`, and whether it is finite.
        """
        masks, finite = look(view)
        seen = self.observations.encode(Observation(view.obs, masks))
        choice = self._decide(settings, states, jnp.concatenate([row[:-2], seen, row[-2:]])[None])[0]
        return jnp.concatenate([seen, lax.bitcast_convert_type(choice, jnp.uint32), jnp.uint32(finite)[None]])

    def _share(self, settings: Settings, steps: Array, store: ArrayTree, rows: Array) -> tuple[Any, ...]:
        """Make moves in turn. A row is its episode, two observations, `Signals`, and a last word.

        That word is the row, from 1, of the episode's first move here, and 0 after the last move. Gives the
        episodes in those rows, each with one more word: the shaped reward of the row's own move.
        """
        algorithm, width, seen = self.algorithm(settings), self.episodes.width, self.observations.width
        cuts = np.cumsum([width, seen, seen, len(Signals._fields)])
        table, *columns, owners = jnp.split(rows, cuts, axis=1)

        def one(i: Array, carry: tuple[Array, ArrayTree, Array]) -> tuple[Array, ArrayTree, Array]:
            (steps, store, table), (*observations, words), owner = carry, take(columns, i), owners[i, 0] - 1
            before, after = (self.observations.decode(x).seen() for x in observations)
            x = Signals(*lax.bitcast_convert_type(words, jnp.float32))
            choice = Choice(x.action.astype(jnp.int32), x.value, x.bootstrap)
            move, keep = Move(before, choice, x.reward, x.terminated > 0, x.last > 0, after), x.stored > 0
            given = stack_of_one((self.episodes.decode(take(table, owner)), move, keep))
            store, episodes = algorithm.share(store, steps, *given)
            episode = first(episodes._replace(pending=episodes.pending + x.closing))
            return steps + keep, store, put(table, owner, self.episodes.encode(episode))

        steps, store, table = lax.fori_loop(0, (owners > 0).sum(), one, (steps, store, table))
        rewards = lax.bitcast_convert_type(columns[-1][:, Signals._fields.index("reward")], jnp.float32)
        shaped = lax.bitcast_convert_type(jnp.float32(jax.vmap(self._problem.shaped)(rewards)), jnp.uint32)
        return steps, store, jnp.column_stack([table, shaped])

    def _abandon(self, settings: Settings, store: ArrayTree, count: Array) -> ArrayTree:
        return self.algorithm(settings).memory.abandon(store, count)

    def _learn(
        self, settings: Settings, rules: Restrictions, state: State, flags: Array
    ) -> tuple[State, Array]:
        """`flags` are `Algorithm.plan`'s. Also gives the steps until the next update, and the status."""
        algorithm, now = self.algorithm(settings, rules, self.native), jnp.bool(True)
        if algorithm.plans:
            state = algorithm.plan(CORE, state, now, flags[:-1], flags[-1])
        else:
            state = algorithm.learn(CORE, state, now, bursts_owed(algorithm, state))
        state = algorithm.deploy(CORE, state._replace(status=algorithm.diagnose(state)), now)
        return state, jnp.stack([state.next_burst - state.steps, state.status])

    def _count(
        self, settings: Settings, rules: Restrictions, state: State, numbers: Array, rows: Array
    ) -> tuple[Bandit, Array, Array]:
        """Count the first episodes of `rows`, and give the status and their records too.

        `numbers` say how many, whether to `renew` then (2 asks for a deployment), and
        the run's finished episodes and decisions.
        """
        algorithm, episodes = self.algorithm(settings, rules), self.episodes.decode(rows)
        count, renews, finished, decisions = numbers

        def one(i: Array, carry: tuple[Bandit, Array]) -> tuple[Bandit, Array]:
            (bandit, records), episode = carry, take(episodes, i)
            after, delta = algorithm.count(bandit, episode, state.learners.reports)
            return after, put(records, i, algorithm.record(state, bandit, after, episode, delta).row())

        records = jnp.zeros((len(rows), Record.width(len(rules), settings)), jnp.float32)
        bandit, records = lax.fori_loop(0, count, one, (state.bandit, records))
        information = algorithm.information(state.store, decisions)
        bandit = CORE.when(
            renews > 0, lambda x: algorithm.renew(CORE, x, finished, information, renews > 1), bandit
        )
        return bandit, algorithm.diagnose(state, episodes), records

    def _final(self, settings: Settings, states: ArrayTree, bandit: Bandit, k: Array) -> ArrayTree:
        """The state of learner k's policy. After a warm start it still leans to its safe actions."""
        learner, selector = settings.learner, bandit.selector
        actor = actor_of(learner, states, k)
        if not (settings.is_randomised and is_shared(learner)):
            return actor
        return learner.follow(actor, jnp.zeros(self._shapes.num_actions, bool), selector.offer.bonus[k])

    def _greedy(
        self, settings: Settings, actor: ArrayTree, k: Array, seen: Observation, steps: Array
    ) -> Array:
        """What `Policy` would choose at N observations. One program serves every actor."""

        def one(observation: Observation, step: Array) -> Array:
            (obs, allowed, _), learner = observation.seen(), settings.learner
            now = learner.at_step(consulted(learner, actor, allowed, self._shapes.evidence), step)
            return learner.greedy(now, self._problem.perceive(obs), take(allowed, k))

        return jax.vmap(one)(seen, steps)
