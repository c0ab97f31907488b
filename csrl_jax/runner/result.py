"""The result of a sweep in this process, which still has the learned policies."""

from collections.abc import Mapping, Sequence

import jax
import xarray as xr

from csrl_jax.base.errors import InputError
from csrl_jax.learners.protocol import consults
from csrl_jax.loop.problem import Problem
from csrl_jax.policy.greedy import Policy
from csrl_jax.results.collect import CAUSES, RunOutput, label
from csrl_jax.results.result import Result
from csrl_jax.rules.rule import View


class SweepResult(Result):
    """A `Result` that also gives each seed's policy."""

    def __init__(self, data: xr.Dataset, problem: Problem, example: View, outputs: Sequence[RunOutput]):
        super().__init__(data)
        self._problem, self._example = problem, example
        self._outputs = sorted(outputs, key=lambda output: output.run.place)

    def policy(
        self, method: str | None = None, *, seed: int | None = None, point: Mapping[str, object] | None = None
    ) -> Policy:
        """The greedy policy of the active learner with the best recent returns.

        Args:
            method: by default the first.
            seed: by default the first that did not fail.
            point: grid values, such as `{"selector.c": 1}`; by default the first of each.
        """
        wanted = {key: label(value) for key, value in (point or {}).items()}
        method = self.methods[0] if method is None else method
        matches = [
            output
            for output in self._outputs
            if output.run.method == method
            and seed in (None, output.run.seed)
            and wanted.items() <= {key: label(value) for key, value in output.run.point.items()}.items()
        ]
        if not matches:
            axes = "; ".join(f"{dim}: {self.data[dim].values.tolist()}" for dim in self.data["best"].dims)
            raise InputError(
                f"No run has method {method!r}, seed {seed} and point {wanted}. There are {axes}."
            )
        output = min(matches, key=lambda output: output.status)
        run = output.run
        if output.status:
            raise InputError(f"{run} has no policy: {CAUSES[output.status]}.")
        return Policy(
            learner=run.settings.learner,
            learner_state=jax.device_put(output.best_state),
            restrictions=run.restrictions.only(run.restrictions.names[output.best]),
            num_actions=self._problem.num_actions,
            scale_observation=self._problem.seen_by(run.settings.learner).scale_observation,
            example=self._example,
            evidence=run.restrictions if consults(run.settings.learner) else None,
        )
