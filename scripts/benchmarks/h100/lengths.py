"""Measure how often the loops and branches of a program run, by running its accelerator form on the CPU."""

import collections
import functools
import re
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core, source_info_util

_VISIT = -1


class Counter:
    """`function`, compiled with a count in each of its `while`s and `cond`s.

    Under `vmap` a loop turns until its slowest member is done, so these are the lengths in lockstep.
    """

    def __init__(self, function: Callable[..., Any], *example: Any):
        self._counts: collections.Counter[tuple[str, int]] = collections.Counter()
        self._sides: dict[str, int] = {}
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*example)
        self._run, self._structure = (
            jax.jit(core.jaxpr_as_fun(self._counted(traced))),
            jax.tree.structure(shapes),
        )

    def __call__(self, *arguments: Any) -> Any:
        results = jax.block_until_ready(self._run(*jax.tree.leaves(arguments)))
        jax.effects_barrier()
        return jax.tree.unflatten(self._structure, results)

    def reset(self) -> None:
        self._counts.clear()

    def runs(self, site: str) -> int:
        """How often the body of the loop at `site` has run in all."""
        return self._counts[site, 0]

    def lengths(self) -> dict[str, list[float]]:
        """By site, the mean runs per visit of a loop's body, or of each side of a branch."""
        return {
            site: [self._counts[site, side] / visits for side in range(sides)]
            for site, sides in self._sides.items()
            if (visits := self._counts[site, _VISIT])
        }

    def _tick(self, site: str, side: int) -> list[Any]:
        """The equations that add one to a count."""
        add = functools.partial(self._counts.update, [(site, side)])
        return jax.make_jaxpr(lambda: jax.debug.callback(lambda: add()))().eqns

    def _counted(self, value: Any, first: tuple[Any, ...] = ()) -> Any:
        """A jaxpr with counts, that starts with the equations `first`. Anything else is returned as it is."""
        if not isinstance(value, core.ClosedJaxpr | core.Jaxpr):
            return value
        if not isinstance(value, core.Jaxpr):
            return value.replace(jaxpr=self._counted(value.jaxpr, first))
        equations = [*first, *(new for old in value.eqns for new in self._with_counts(old))]
        return value.replace(eqns=equations, effects=frozenset(value.effects) | _callbacks(equations))

    def _with_counts(self, equation: Any) -> list[Any]:
        name, visit = equation.primitive.name, []
        params = {key: self._counted(value) for key, value in equation.params.items() if key != "body_jaxpr"}
        site = re.sub(r"(:\d+)(:\d+)? \(.*", r"\1", source_info_util.summarize(equation.source_info))
        if name == "while":
            site += "".join(re.findall(r"turns_of(_\w+)", str(equation.source_info.name_stack)))
            params["body_jaxpr"] = self._counted(equation.params["body_jaxpr"], (*self._tick(site, 0),))
            self._sides[site], visit = 1, self._tick(site, _VISIT)
        elif name == "cond" and (platforms := params.get("branches_platforms")):
            on_gpu = next(i for i, names in enumerate(platforms) if names is None or "cuda" in names)
            params["branches"] = (self._counted(params["branches"][on_gpu]),) * len(platforms)
        elif name == "cond":
            sides = enumerate(params["branches"])
            params["branches"] = tuple(self._counted(branch, (*self._tick(site, i),)) for i, branch in sides)
            self._sides[site], visit = len(params["branches"]), self._tick(site, _VISIT)
        inner = [x for x in jax.tree.leaves(params) if isinstance(x, core.ClosedJaxpr | core.Jaxpr)]
        return [
            *visit,
            equation.replace(params=params, effects=frozenset(equation.effects) | _callbacks(inner)),
        ]


def _callbacks(parts: list[Any]) -> frozenset[Any]:
    """The effects of equations or jaxprs. JAX drops a count unless all that holds it declares them."""
    return frozenset(effect for part in parts for effect in part.effects)
