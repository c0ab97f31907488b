"""Methods, which configure the loop, and runs: one method at one grid point with one seed."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from csrl_jax.base.errors import InputError, check_choice, check_count
from csrl_jax.deployment import Budget
from csrl_jax.elimination import Elimination
from csrl_jax.learners.auto.learner import AutoDQN
from csrl_jax.learners.deep.dqn import DoubleDQN
from csrl_jax.learners.protocol import Learner
from csrl_jax.loop.chances import checked
from csrl_jax.loop.effects import PARTS, Effects
from csrl_jax.loop.state import Settings
from csrl_jax.rules.sets import UNRESTRICTED, Restrictions
from csrl_jax.selection.protocol import Selector
from csrl_jax.selection.randomised import Randomised
from csrl_jax.selection.ucb import UCB

UNLIMITED = 2**31 - 1
"""The `episodes` of a run that only its steps limit."""
_EXAMPLES = {
    "learner": "DoubleDQN()",
    "selector": "UCB()",
    "elimination": "Elimination()",
    "budget": "Budget(deployments=20, episodes=1000)",
}
ENV_PREFIX = "env_params."
"""Of a grid key that varies a parameter of the environment."""
NOW_AUTO = (
    " A call that names no method, learner, selector or elimination runs 'auto'. "
    "For the paper's method, name 'csrl'."
)


@dataclass(frozen=True)
class Method:
    """One configuration of the loop. Whatever is None is taken from the sweep.

    Attributes:
        only: the names of the restrictions to use, instead of all of them.
        eliminate: false keeps every restriction active, which is SSBAS.
        auto: the default learner is `AutoDQN`, and the default selector `Randomised`.
        episodes, steps, parallel, probability_range: as in `sweep`.
    """

    only: tuple[str, ...] | None = None
    eliminate: bool = True
    learner: Learner | None = None
    selector: Selector | Randomised | None = None
    elimination: Elimination | None = None
    episodes: int | None = None
    budget: Budget | None = None
    auto: bool = False
    steps: int | None = None
    parallel: int | None = None
    probability_range: tuple[float, float] | None = None


Methods = Iterable[str] | Mapping[str, Method] | None
BUILT_IN = {
    "auto": Method(auto=True),
    "csrl": Method(),
    "ssbas": Method(eliminate=False),
    "unconstrained": Method(only=(UNRESTRICTED,)),
}


class Run(NamedTuple):
    """One run of the loop. `place` is its index along (method, *grid, seed)."""

    place: tuple[int, ...]
    method: str
    point: dict[str, object]
    restrictions: Restrictions
    settings: Settings
    episodes: int
    steps: int | None = None
    parallel: int = 1

    @property
    def goal(self) -> np.ndarray:
        """`int32[2]`: the episodes and the steps in all, as a chunk takes them."""
        return np.array([self.episodes, self.steps or -1], np.int32)

    @property
    def seed(self) -> int:
        return int(self.settings.seed)

    @property
    def env_changes(self) -> dict[str, object]:
        """The parameters of the environment that its grid point sets."""
        return {k.removeprefix(ENV_PREFIX): x for k, x in self.point.items() if k.startswith(ENV_PREFIX)}

    def __str__(self) -> str:
        return ", ".join(
            [self.method, *(f"{key}={value}" for key, value in self.point.items()), f"seed {self.seed}"]
        )


def reached(goal: np.ndarray, episodes: ArrayLike, steps: ArrayLike, parallel: int) -> np.ndarray:
    """Whether runs with these counts are finished, given each one's `Run.goal`. None passes its steps."""
    return (goal[..., 0] <= episodes) | ((goal[..., 1] >= 0) & (goal[..., 1] - parallel < steps))


def fill(method: Method, defaults: Method) -> Method:
    """`method`, with what it leaves as None taken from `defaults`."""
    for name in PARTS:
        part = getattr(method, name)
        if part is not None and (isinstance(part, type) or not hasattr(part, "check")):
            advice = " For no elimination, use the method 'ssbas'." if name == "elimination" else ""
            raise InputError(
                f"`{name}` must be an instance, such as {_EXAMPLES[name]}, not {part!r}.{advice}"
            )
    if method.learner is not None and Learner not in type(method.learner).__mro__:
        raise InputError(
            f"The learner {type(method.learner).__name__} must subclass csrl_jax.learners.Learner."
        )
    only = (method.only,) if isinstance(method.only, str) else method.only
    given: dict[str, Any] = vars(method) | {"only": only}
    return dataclasses.replace(defaults, **{key: value for key, value in given.items() if value is not None})


def defaults(auto: bool = False, gamma: float | None = None) -> Method:
    """The parts of a method for which the user names none."""
    if not auto:
        return Method(learner=DoubleDQN(), selector=UCB(), elimination=Elimination())
    learner = AutoDQN() if gamma is None else AutoDQN(gamma=gamma)
    return Method(learner=learner, selector=Randomised(), elimination=Elimination())


def usual_names(names_a_part: bool, rules: Restrictions) -> tuple[str, ...]:
    """The methods of a call that names none: `auto`, unless it names a learner, selector or elimination."""
    return ("csrl", "unconstrained")[: len(rules)] if names_a_part else ("auto",)


def _names_a_part(shared: Method) -> bool:
    return any(part is not None for part in (shared.learner, shared.selector, shared.elimination))


def by_name(methods: Methods, shared: Method, rules: Restrictions) -> dict[str, Method]:
    """The methods as they were written."""
    if methods is None:
        methods = usual_names(_names_a_part(shared), rules)
    if not isinstance(methods, Mapping):
        names = [methods] if isinstance(methods, str) else list(methods)
        for name in names:
            check_choice("method", name, BUILT_IN)
        methods = {name: BUILT_IN[name] for name in names}
    if not methods:
        raise InputError("Give at least one method.")
    for name, method in methods.items():
        if not isinstance(name, str) or not isinstance(method, Method):
            raise InputError(f"`methods` must map names to csrl_jax.Method, not {name!r} to {method!r}.")
    return dict(methods)


def complete(methods: Mapping[str, Method], shared: Method, gamma: float | None = None) -> dict[str, Method]:
    """With what the methods leave open taken from `shared`, or else from the defaults, and checked."""
    shared = fill(shared, Method())
    filled = {name: fill(fill(x, shared), defaults(x.auto, gamma)) for name, x in methods.items()}
    for method in filled.values():
        method.learner.check()  # type: ignore[union-attr]  # its traits are read next
    return filled


def resolve(
    methods: Methods,
    shared: Method,
    rules: Restrictions,
    *,
    gamma: float | None = None,
    return_range: tuple[float, float] | None = None,
    grid: Iterable[str] = (),
    stored: bool = False,
) -> dict[str, Method]:
    """A call's methods by name, complete. Refuses an argument, or a `grid` key, that none would use.

    A sweep that is already `stored` keeps every key, since its checkpoints are named by its grid.
    """
    written, grid = by_name(methods, shared, rules), [x for x in grid if not str(x).startswith(ENV_PREFIX)]
    resolved = complete(written, shared, gamma)
    if gamma is not None and (shared.learner or not any(x.auto and not x.learner for x in written.values())):
        raise InputError(
            "`gamma` is the discount of the method 'auto'. Any other learner has its own setting."
        )
    hint = NOW_AUTO if methods is None and not _names_a_part(shared) else ""
    for method, key in itertools.product(resolved.values(), grid):
        try:
            check_choice("setting", key, _settings(method))
        except InputError as error:
            raise InputError(f"{error}{hint}") from None
    others = ["return_range"] * (return_range is not None) + ([] if stored else grid)
    for key, why in Effects(resolved, rules, grid).in_vain(written, shared, others).items():
        what = f"The grid's {key!r}" if key in grid else f"`{key}`"
        raise InputError(f"{what} would have no effect: {why}. Remove it.{hint}")
    return resolved


def resolve_one(
    method: str | None,
    shared: Method,
    rules: Restrictions,
    *,
    gamma: float | None = None,
    return_range: tuple[float, float] | None = None,
) -> tuple[str, Method]:
    """`resolve` for an agent, which has one method: its name, and the method."""
    if method is None and _names_a_part(shared):
        method = "csrl"
    named = None if method is None else [method]
    (only,) = resolve(named, shared, rules, gamma=gamma, return_range=return_range).items()
    return only


def _settings(method: Method) -> list[str]:
    parts = {name: part for name in PARTS if (part := getattr(method, name)) is not None}
    return [f"{name}.{field.name}" for name, part in parts.items() for field in dataclasses.fields(part)]


def override(method: Method, settings: Mapping[str, object]) -> Method:
    """A copy of `method` with settings such as `{"selector.c": 3}` replaced."""
    for key, value in settings.items():
        check_choice("setting", key, _settings(method))
        part, name = key.split(".")
        value = tuple(value) if isinstance(value, list) else value
        method = dataclasses.replace(
            method, **{part: dataclasses.replace(getattr(method, part), **{name: value})}
        )
    return method


def seed_numbers(seeds: int | Sequence[int]) -> Sequence[int]:
    """A count means 0, 1, 2 and so on."""
    if not isinstance(seeds, Iterable) or isinstance(seeds, str):
        check_count("seeds", seeds)
        return range(seeds)
    for seed in seeds:
        check_count("A seed", seed, 0)
    if not len(seeds) or len(set(seeds)) < len(seeds):
        raise InputError(f"seeds must be a count or a list of different numbers, not {seeds!r}.")
    return [int(seed) for seed in seeds]


def grid_axes(grid: Mapping[str, object] | None) -> dict[str, list[object]]:
    axes = {}
    for key, values in (grid or {}).items():
        if not isinstance(values, Iterable) or isinstance(values, str):
            raise InputError(f"The grid's {key!r} must be a list of values, not {values!r}.")
        axes[key] = [np.asarray(x).item() if isinstance(x, np.generic | jax.Array) else x for x in values]
        if not axes[key] or len(set(map(repr, axes[key]))) < len(axes[key]):
            raise InputError(f"The grid's {key!r} must list different values, not {values!r}.")
    return axes


def make_settings(method: Method, seed: int, return_range: tuple[float, float] | None) -> Settings:
    """Check a resolved method, and give its settings as float32, so that 1 and 1.0 share a program."""
    parts: Any = [method.learner, method.selector, method.elimination]
    for part in filter(None, [*parts, method.budget]):
        part.check()
    if not method.eliminate:
        parts[-1] = parts[-1].replace(threshold=-math.inf)
    learner, selector, elimination = jax.tree.map(lambda x: np.asarray(x, np.float32), parts)
    bounds = np.asarray(return_range or (-math.inf, math.inf), np.float32)
    terms = None if method.budget is None else method.budget.traced()
    chances = None if method.probability_range is None else checked(method.probability_range)
    return Settings(np.asarray(seed, np.uint32), learner, selector, elimination, bounds, terms, chances)


def make_runs(
    methods: Mapping[str, Method],
    grid: Mapping[str, Sequence[object]],
    seeds: Sequence[int],
    restrictions: Restrictions,
    return_range: tuple[float, float] | None,
) -> list[Run]:
    runs = []
    for m, (name, method) in enumerate(methods.items()):
        subset = restrictions if method.only is None else restrictions.only(*method.only)
        limits = (
            int(method.episodes or UNLIMITED),
            method.steps and int(method.steps),
            int(method.parallel or 1),
        )
        for place in itertools.product(*(range(len(values)) for values in grid.values())):
            point = {key: values[i] for (key, values), i in zip(grid.items(), place, strict=True)}
            settings = make_settings(
                override(method, {k: x for k, x in point.items() if not k.startswith(ENV_PREFIX)}),
                0,
                return_range,
            )
            for s, seed in enumerate(seeds):
                seeded = settings._replace(seed=np.asarray(seed, np.uint32))
                runs.append(Run((m, *place, s), name, point, subset, seeded, *limits))
    return runs
