"""`sweep`: methods x hyperparameters x seeds, on every core or device."""

import contextlib
import datetime
import inspect
import json
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from csrl_jax.base import caches, scaling
from csrl_jax.base.errors import InputError, SweepWarning
from csrl_jax.base.inputs import as_path
from csrl_jax.base.resources import gibibytes
from csrl_jax.deployment import Budget
from csrl_jax.elimination import Elimination
from csrl_jax.learners.protocol import Learner
from csrl_jax.loop import bounds, sampling
from csrl_jax.loop.methods import Method
from csrl_jax.results import notices
from csrl_jax.results.collect import Collector, software
from csrl_jax.results.result import FILE_NAME, load
from csrl_jax.rules.check import examine
from csrl_jax.rules.sets import Restrictions
from csrl_jax.runner.batches import Worker
from csrl_jax.runner.directory import RunDirectory
from csrl_jax.runner.execution import estimate_seconds, execute, open_executor
from csrl_jax.runner.monitor import Monitor, Update
from csrl_jax.runner.plan import make_plan
from csrl_jax.runner.request import Request
from csrl_jax.runner.result import SweepResult
from csrl_jax.selection.protocol import Selector
from csrl_jax.selection.randomised import Randomised


def sweep(
    env: object,
    rules: Restrictions | None = None,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    parallel: int | None = None,
    seeds: int | Sequence[int] = 5,
    env_params: object = None,
    learner: Learner | None = None,
    selector: Selector | Randomised | None = None,
    elimination: Elimination | None = None,
    budget: Budget | None = None,
    methods: Iterable[str] | Mapping[str, Method] | None = None,
    grid: Mapping[str, Iterable[object]] | None = None,
    return_range: tuple[float, float] | None = None,
    scale_observation: scaling.Scaling = None,
    shape_reward: Callable[[jax.Array], jax.Array] | None = None,
    policy_value: Callable[[Callable[[Any], jax.Array]], jax.Array] | None = None,
    evaluate: int = 0,
    out: str | os.PathLike[str] | None = None,
    name: str | None = None,
    batch: int | None = None,
    cluster: str | None = None,
    progress: bool = True,
    estimate: bool = False,
    callback: Callable[[Update], None] | None = None,
    gamma: float | None = None,
    probability_range: tuple[float, float] | None = None,
) -> SweepResult:
    """Train every method at every grid point with every seed.

    An argument that none of the methods would use is refused.

    Args:
        env: an environment of gymnax, Jumanji or pgx, for one player and with discrete actions.
        rules: from `restrictions`; by default only `U`.
        episodes: per run. Give this, `steps` or both: a run ends at whichever it reaches first.
        steps: environment steps per run. Results are then summarised and plotted over steps.
        parallel: the episodes that each run plays side by side. They share its learners. By default 1,
            or 128 with `PQN()`.
        seeds: a count, or the seeds' numbers. A seed's randomness depends on its number alone.
        env_params: a gymnax environment's parameters; by default its own.
        learner: by default `AutoDQN()` for the method `auto`, and `DoubleDQN()` for the others.
        selector: by default `Randomised()` for `auto`, and `UCB()` for the others.
        elimination: by default `Elimination()`. `auto` and `ssbas` have none.
        budget: a `Budget` of deployments. By default policies may change at any time.
        methods: names among `auto`, `csrl`, `ssbas` and `unconstrained`, or your own `Method`s by name.
            By default `auto`. If you give a `learner`, `selector` or `elimination`, the default is `csrl`
            and, if there are rules, `unconstrained`.
        grid: values to try, such as `{"selector.c": [0.1, 1]}`. Each key is an axis of the result.
            `"env_params.NAME"` varies a parameter of the environment.
        return_range: scales returns to [0, 1] for the selector; by default the range seen so far.
            `auto` has none.
        scale_observation: a function, or bounds `(low, high)` to map to [-1, 1]. Rules see raw values.
        shape_reward: changes the reward that learners and the selector see. Results keep both.
        policy_value: gives the exact value of a greedy policy `obs -> action`, for every episode.
            A policy that depends on the episode's step is called as `policy(obs, step)`.
        evaluate: greedy episodes to play with each learner after training.
        out: a directory for checkpoints and results. The same call resumes there, and one with
            more episodes, steps or seeds extends the run.
        name: a title for the progress bar, plots and reports.
        batch: runs per `vmap`, on each device. By default a CPU gives each run a core, and an
            accelerator takes as many as fit.
        cluster: the address of a Ray cluster to train on, as `"host:port"` or `"auto"`.
        progress: show a progress bar.
        estimate: first time a few episodes, and print the time and memory to expect.
        callback: called with an `Update` about once a second for each run in progress.
        gamma: the discount of the method `auto`; by default 0.99.
        probability_range: bounds on the probability of each legal action, at every decision with a choice.
            They may bend a rule, and never the hard mask.
    """
    request = Request.of(locals())
    name = name or str(getattr(request.problem.env, "name", type(env).__name__))
    directory = None if out is None else RunDirectory(as_path(out))
    problem, identity = request.problem, request.identity()
    with contextlib.ExitStack() as stack:
        stack.enter_context(caches.compilations())
        executor = stack.enter_context(open_executor(cluster))
        samples = sampling.sample(problem, request.rules)
        rules, findings = examine(request.rules, samples)
        for finding in findings:
            warnings.warn(str(finding), SweepWarning, stacklevel=2)
        runs = replace(request, rules=rules).runs()
        learners = [run.settings.learner for run in runs if run.place[-1] == 0]
        if problem.scale_observation is None:
            sampling.check_numbered(samples, learners)

        def claim(directory: RunDirectory) -> None:
            stack.enter_context(directory.locked())
            directory.claim(identity, problem, rules, samples, learners)
            _check_keeps_results(directory.path, request, evaluate)

        # A stored sweep is compared before anything is traced. A new one is recorded only once it can start.
        if begun := directory and directory.is_begun():
            claim(directory)
        else:
            bounds.check(problem, samples, learners)
        plan = make_plan(problem, runs, batch, executor.capacity)
        if directory:
            if not begun:
                claim(directory)
            plan.check_disk(directory.path)
        monitor = Monitor(runs, name, progress, callback)
        if estimate:
            time = datetime.timedelta(seconds=round(estimate_seconds(plan, executor, evaluate)))
            monitor.bar.console.print(f"{name}: about {time} and {gibibytes(plan.memory)}.", markup=False)
        collector = Collector(
            problem,
            {"method_name": list(request.methods), **request.grid, "seed": request.seeds},
            rules.names,
            episodes=max(0 if run.steps else run.episodes for run in runs),
            learners=learners,
            evaluated=evaluate > 0,
            randomised=any(run.settings.is_randomised for run in runs),
            budgeted=any(method.budget for method in request.methods.values()),
        )
        outputs, worker = [], Worker(directory, evaluate, monitor.report, plan.room)
        with monitor.bar, contextlib.closing(execute(plan, executor, worker)) as ends:
            for output in ends:
                collector.add(output)
                outputs.append(output._replace(rows=output.rows[:0].copy()))
            monitor.finish()

        data = collector.dataset()
        told = list(notices.notices(data, runs, return_range))
        config = identity | {
            "name": name,
            "order": sorted(rules.order or ()),
            **request.limits,
            "seeds": list(request.seeds),
            "evaluate": int(evaluate),
            "warnings": [*map(str, findings), *told],
            **software(),
            "backend": executor.backend,
            "kernel": plan.kernels,
        }
        data.attrs["config"] = json.dumps(config)
        example = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), samples.after)
        result = SweepResult(data, problem, example, outputs)
        if directory:
            result.save(directory.path)

    if len(failed := notices.failures(data, runs)) == len(runs):
        raise InputError(f"Every run failed. {failed[0]}.")
    for notice in told:
        warnings.warn(notice, SweepWarning, stacklevel=2)
    return result


def check_request(*arguments: object, **named: object) -> Request:
    """What `sweep` would run with these arguments. Raises `InputError` for a bad one."""
    given = inspect.signature(sweep).bind(*arguments, **named)
    given.apply_defaults()
    return Request.of(given.arguments)


def _check_keeps_results(path: Path, request: Request, evaluate: int) -> None:
    """Refuse a sweep whose results would replace stored ones that hold more."""
    if not (path / FILE_NAME).exists():
        return
    result, advice = load(path), "Nothing was changed. Ask for as much, or choose another directory."
    stored, counted = result.config, result.data["step"]
    if lost := set(stored["seeds"]) - set(request.seeds):
        raise InputError(
            f"{path} holds results for seeds {sorted(lost)}, which this run leaves out. {advice}"
        )
    for unit, reach in (("episodes", (counted > 0).sum("episode")), ("steps", counted)):
        for method, limit in request.limits[unit].items():
            held = stored[unit][method] or reach.sel(method_name=method).values.max(initial=0)
            if limit is not None and held > limit:
                raise InputError(
                    f"{path} holds {held} {unit} of {method!r}. "
                    f"A run can be extended but not shortened. {advice}"
                )
    if stored["evaluate"] and not evaluate:
        raise InputError(f"{path} holds results with evaluate={stored['evaluate']}. {advice}")
