"""Algorithm 1 joined to an environment: a run's start, one step, and an episode's end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from csrl_jax import deployment, selection
from csrl_jax.base.control import like, put, take
from csrl_jax.base.keys import Stream
from csrl_jax.base.sums import Sum
from csrl_jax.learners.memory import Shapes, Transition
from csrl_jax.learners.protocol import Choice, blank_report, is_shared
from csrl_jax.loop.algorithm import Algorithm
from csrl_jax.loop.budget import Budgeted, When
from csrl_jax.loop.problem import Outcome, Problem
from csrl_jax.loop.randomised import BudgetedDraws, RandomDraws
from csrl_jax.loop.state import NEVER, Bandit, Learners, Record, Settings, State, Status, World, first_world
from csrl_jax.rules.rule import View
from csrl_jax.rules.sets import UNRESTRICTED, Restrictions


@dataclass(frozen=True, eq=False)
class Episodes:
    problem: Problem
    algorithm: Algorithm

    @classmethod
    def of(cls, problem: Problem, settings: Settings, rules: Restrictions, shapes: Shapes) -> "Episodes":
        kinds = (RandomDraws, BudgetedDraws) if settings.is_randomised else (Algorithm, Budgeted)
        return cls(problem, kinds[settings.budget is not None](settings, rules, shapes))

    def start(self, world: World) -> State:
        """A run's first state, with its first learner chosen."""
        algorithm, zero = self.algorithm, jnp.int32(0)
        settings, learner, size = algorithm.settings, algorithm.learner, len(algorithm.restrictions)
        unrestricted = algorithm.in_stack(
            jnp.asarray([name == UNRESTRICTED for name in algorithm.restrictions.names])
        )
        store, keys = (
            algorithm.memory.init(),
            jax.random.split(algorithm.key(Stream.WEIGHTS, 0), len(unrestricted)),
        )
        states = jax.vmap(lambda key, flag: learner.init(key, algorithm.shapes, flag))(keys, unrestricted)
        blank = blank_report(learner, algorithm.shapes)
        reports = jax.tree.map(lambda x: jnp.zeros((len(keys), *x.shape), x.dtype), blank)
        numbers, counts = jnp.zeros(size, jnp.float32), jnp.zeros(size, jnp.int32)
        bandit = Bandit(
            chosen=zero,
            active=jnp.ones(size, bool),
            streak=counts,
            recent=numbers,
            value=numbers,
            valued_plan=counts,
            tally=selection.empty_tally(size, settings.return_range),
            selector=settings.selector.init(size),
            deployment=settings.budget and deployment.first(settings.budget, size),
        )
        copies = states if settings.budget and not algorithm.plans else None
        retired = jnp.where(algorithm.restrictions.single_action, counts, NEVER)
        bandit, healthy = algorithm.select(bandit), jnp.int32(Status.HEALTHY)
        return State(zero, healthy, world, bandit, Learners(states, reports), store, copies, retired)

    def reset(self, episodes: Array, ended: World | None = None) -> World:
        """The start of the episode that follows `episodes` others, the last of which `ended`."""
        if ended is not None and self.problem.carries_over:
            view = View(ended.restart, ended.env_state)
        else:
            view = self.problem.reset(self.algorithm.key(Stream.RESET, episodes))
        world = first_world(view, *self._masks(view))
        return world._replace(restart=view.obs) if self.problem.carries_over else world

    def _masks(self, view: View) -> tuple[Array, Array]:
        return self.algorithm.restrictions.allowed(view, self.problem.num_actions)

    def step(
        self, actor: Any, bandit: Bandit, world: World, store: Any, steps: Array, keep: Array
    ) -> tuple[World, Any]:
        """Act once with the chosen learner, whose state is `actor`, and share the transition if `keep`."""
        choice = self.choose(actor, bandit, world, steps)
        move = self.algorithm.key(Stream.STEP, steps), world.env_state, choice.action
        outcome, reads = self.problem.step(*move), self.algorithm.restrictions.reads
        view = self.problem.true_view(*move, outcome) if "state" in reads else outcome.view
        return self.absorb(bandit.chosen, world, store, choice, outcome, self._masks(view), keep)

    def choose(self, actor: Any, bandit: Bandit, world: World, steps: Array) -> Choice:
        """The action of the chosen learner, whose state is `actor`."""
        obs, allowed = self.problem.perceive(world.obs), take(world.allowed, bandit.chosen)
        return self.algorithm.act(self.led(actor, bandit, world.allowed), world.episode, obs, allowed, steps)

    def led(self, actor: Any, bandit: Bandit, allowed: Array) -> Any:
        """`actor`, leaning to the rule that leads it in this episode. `allowed: bool[K, A]`."""
        learner = self.algorithm.learner
        if (leader := self.algorithm.leader(bandit)) is None or not is_shared(learner):
            return actor
        guide, bonus = leader
        return learner.follow(actor, (guide >= 0) & take(allowed, guide), bonus)

    def absorb(
        self, k: Array, world: World, store: Any, choice: Choice, outcome: Outcome, masks: Any, keep: Array
    ) -> tuple[World, Any]:
        """Share what `choice` led to. `masks` are `allowed` and `empty` at the next observation."""
        problem, (view, reward, terminated, last, restart), (allowed, empty) = self.problem, outcome, masks

        def needed(x: Array) -> Array:
            """Nothing is bootstrapped from a terminal state, but zero times its NaN would be NaN."""
            inexact = jnp.issubdtype(x.dtype, jnp.inexact)
            return jnp.where(terminated & ~jnp.isfinite(x), 0, x) if inexact else x

        transition = Transition(
            step=world.episode.steps,
            obs=problem.perceive(world.obs),
            action=choice.action,
            reward=problem.shaped(reward),
            next_obs=jax.tree.map(needed, problem.perceive(view.obs)),
            terminated=terminated,
            last=last,
            shared=lax.dynamic_index_in_dim(world.allowed, choice.action, axis=1, keepdims=False),
            next_allowed=allowed,
        )
        episode, store = self.algorithm.share(world.episode, store, choice, transition, keep)
        raw, fallbacks = (
            Sum(world.raw_return, world.excess).add(reward),
            world.fallbacks + take(world.empty, k),
        )
        return World(
            view.obs, view.state, allowed, empty, episode, *raw, fallbacks, terminated, last, restart
        ), store

    def conclude(
        self, when: When, state: State, actor: Any, compiled: Callable[[Any], Any] = lambda function: function
    ) -> tuple[Bandit, Array]:
        """Measure, eliminate and select after an episode. Also gives its record, as a row.

        `compiled` may change how the bandit's arithmetic is compiled.
        """
        algorithm, world, k, reports = (
            self.algorithm,
            state.world,
            state.bandit.chosen,
            state.learners.reports,
        )
        has_future = ~world.terminated & take(world.allowed, k).any()
        bootstrap = jnp.where(has_future, self.choose(actor, state.bandit, world, state.steps).bootstrap, 0.0)
        budget = algorithm if isinstance(algorithm, Budgeted) else None
        information: Any = budget and budget.memory.information(state.store, state.steps)

        def judge(_: tuple[()]) -> tuple[Bandit, Array]:
            bandit = algorithm.credit(state.bandit, world.episode.reward)
            delta = algorithm.measure(bandit, world.episode, reports, bootstrap)
            bandit = algorithm.eliminate(bandit, delta)
            return algorithm.select(budget.redeploy(when, bandit, information) if budget else bandit), delta

        bandit, delta = compiled(judge)(())
        if self.problem.policy_value is not None:
            bandit = self._evaluate_exactly(when, bandit, k, actor, take(reports.switches, k))
        record = Record(
            raw_return=world.raw_return,
            shaped_return=world.episode.reward,
            policy_value=take(bandit.value, k) if self.problem.policy_value else jnp.nan,
            length=world.episode.steps,
            chosen=k,
            delta=delta,
            dropped=take(state.bandit.active & ~bandit.active, k),
            fallbacks=world.fallbacks,
            switches=reports.switches.sum(),
            deployment=state.bandit.deployment.number if budget else 0,
            loss=reports.loss,
            q=reports.q,
        )
        record = record._replace(
            **dict(zip(("led", "probability"), algorithm.assignment(state.bandit), strict=False))
        )
        return like(bandit, state.bandit), record.row()

    def _evaluate_exactly(self, when: When, bandit: Bandit, k: Array, actor: Any, plan: Array) -> Bandit:
        """Work out the exact value of learner k's policy, unless it follows the `plan` that was valued."""
        learner, problem = self.algorithm.learner, self.problem
        value: Any = problem.policy_value

        def greedy(obs: Any, step: Any = None) -> Array:
            allowed = self.algorithm.shapes.allowed(obs)[k]
            return learner.greedy(learner.at_step(actor, step), problem.perceive(obs), allowed)

        changed = (plan == 0) | (plan != take(bandit.valued_plan, k))
        exact = when(changed, lambda _: jnp.float32(value(greedy)), take(bandit.value, k))
        return bandit._replace(
            value=put(bandit.value, k, exact), valued_plan=put(bandit.valued_plan, k, plan)
        )

    def is_stuck(self, world: World) -> Array:
        """The hard mask leaves no action. It is never widened, so the run stops."""
        if self.algorithm.restrictions.hard is None:
            return jnp.bool(False)
        return ~world.last & ~world.allowed[0].any()

    def diagnose(self, state: State) -> Array:
        """The run's `Status`. The first cause found stays."""
        world, reports = state.world, state.learners.reports
        causes = {
            Status.NON_FINITE_RETURN: ~jnp.isfinite(world.raw_return + world.episode.reward),
            Status.DIVERGED: ~jnp.isfinite(reports.loss + reports.q).all(),
            Status.NO_LEGAL_ACTION: self.is_stuck(world),
        }
        status = state.status
        for cause, found in causes.items():
            status = jnp.where((status == Status.HEALTHY) & found, jnp.int32(cause), status)
        return status
