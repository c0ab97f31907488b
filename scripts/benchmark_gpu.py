"""Run the benchmark and then Figure 2 on an accelerator, a few minutes at a time. See --help."""

import functools
import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import jax
import typer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
if __name__ == "__main__":  # The imports below start JAX, which would reserve most of the device's memory.
    jax.config.update("jax_platforms", "cpu")

from csrl_jax.base import files
from csrl_jax.base.errors import InputError
from csrl_jax.tasks.minatar import GAMES
from csrl_jax.tasks.task import Preset
from scripts import flags
from scripts.benchmarks import apart, work
from scripts.benchmarks.figures import Figures
from scripts.benchmarks.peers import environments
from scripts.flags import run_script

UNFINISHED = 3
"""The exit status that asks for another run."""
_GRACE_SECONDS = 90
"""A piece that is still compiling or saving this long after the time is up is killed."""
_PRECISIONS = ("float32", "bfloat16")
_BATCHES = {"cartpole": 32, "education": 20, "hiv": 20, "lander": 40}
_GAMES, _GAME_SEEDS = {f"minatar-{game}": game for game in GAMES}, 16
_SWEEPS = {f"figure2-{task}": task for task in ("hiv", "lander", "education", "recommender")}


@dataclass
class Session:
    """One invocation. `record` holds what all of them have measured, and is what the JSON file holds."""

    preset: Preset
    out: Path
    deadline: float
    record: dict[str, Any]

    @property
    def small(self) -> bool:
        return self.preset == Preset.SMOKE

    def run(self, function: str, *, warm: bool = False, peer: str = "", **arguments: Any) -> dict[str, Any]:
        """This process never opens the device, so each piece has all of its memory, and its own peak."""
        python = environments.python(peer) if peer else sys.executable
        seconds, cache = self.deadline + _GRACE_SECONDS - time.time(), self.out / "cache" if warm else None
        return apart.run(
            [apart.Job(function, arguments, apart.cores(), python)], cache=cache, seconds=seconds
        )[0]

    def open(self) -> None:
        """Check the device, and take up the record that earlier invocations left."""
        try:
            found = self.run("device:describe")
        except apart.Failure as failure:
            raise InputError(f"Nothing was started. {failure}") from None
        if found["backend"] == "cpu" and not self.small:
            raise InputError("JAX finds no accelerator. To try this script on a CPU, add --preset smoke.")
        identity = {"preset": self.preset.value, "backend": found["backend"], "device": found["device"]}
        path = self.out / "benchmark.json"
        try:
            stored = json.loads(path.read_text()) if path.exists() else identity
            before = {name: stored[name] for name in identity}
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is not this script's record. Choose another --out.") from None
        if before != identity:
            raise InputError(f"{path} has figures for {before}, not {identity}. Choose another --out.")
        self.record = (
            {"done": [], "training": {}, "peers": {}, "sweeps": {}} | stored | {"versions": found["versions"]}
        )
        self.save()

    def limits(self) -> bool:
        self.record["limits"] = self.run("limits:device", size=512 if self.small else 8192)
        del self.record["limits"]["peak_memory_mib"]
        return True

    def pace(self, task: str, precision: str) -> bool:
        if "limits" not in self.record:
            raise apart.Failure("The device's limits have not been measured.")
        batch, limits = 2 if self.small else _BATCHES[task], self.record["limits"]
        length = {"seconds": 0.5, "fill": 300} if self.small else {"seconds": 5, "fill": 3000}
        changes = {} if precision == "float32" else {"precision": precision}
        result = self.run(
            "training:pace", task=task, preset=self.preset, batch=batch, changes=changes, **length
        )
        result |= work.shares(
            work.Sizes(*result.pop("sizes")),
            updates=result["updates_per_second"],
            steps=result["steps_per_second"],
            runs=batch,
            gflops=limits["gflops"][precision],
            gigabytes=limits["gigabytes"],
        )
        figures = self.record["training"] = Figures(self.record["training"])
        figures.add(f"{task}, {precision}", {"seeds": batch} | result)
        return (
            self._beside(task, "ours", batch, result)
            if (task, precision) == ("cartpole", "float32")
            else True
        )

    def minatar(self, game: str) -> bool:
        seeds, steps = (2, 50_000) if self.small else (_GAME_SEEDS, 2_000_000)
        result = self.run("minatar:our_pace", warm=True, game=game, seeds=seeds, steps=steps, batch=seeds)
        return self._beside(game, "ours", seeds, result)

    def rejax(self, task: str) -> bool:
        """With our settings, and as many seeds under `vmap`."""
        name = (
            f"rejax_pqn:with_our_settings:{GAMES[task][0]}"
            if task in GAMES
            else "rejax_dqn:with_our_settings"
        )
        seeds, seconds = (2, 0.5) if self.small else (_BATCHES.get(task, _GAME_SEEDS), 5)
        result = self.run(
            "peers.jax_runs:pace", peer="rejax", name=name, seeds=list(range(seeds)), seconds=seconds
        )
        return self._beside(task, "rejax", seeds, result)

    def _beside(self, task: str, contender: str, seeds: int, result: dict[str, Any]) -> bool:
        figures = self.record["peers"] = Figures(self.record["peers"])
        figures.add(f"{task}, {contender}", {"seeds": seeds, "steps_per_second": result["steps_per_second"]})
        ours, theirs = (figures["steps_per_second"].get(f"{task}, {name}") for name in ("ours", "rejax"))
        if ours and theirs:
            figures.add(f"{task}, rejax", {"our_speedup": ours / theirs})
        return True

    def sweep(self, task: str) -> bool:
        blank = {"seconds": 0.0, "reached": {}, "peak_device_memory_mib": 0.0}
        sweep, started = self.record["sweeps"].setdefault(task, blank), time.time()
        try:
            result = self.run("device:train", warm=True, task=task, deadline=self.deadline, **self._place())
        finally:
            sweep["seconds"] += time.time() - started
        sweep["reached"] |= result["reached"]
        sweep["share_done"] = 1 if result["finished"] else sum(sweep["reached"].values()) / result["episodes"]
        sweep["peak_device_memory_mib"] = max(x["peak_device_memory_mib"] for x in (sweep, result))
        return bool(result["finished"])

    def draw(self, tasks: list[str]) -> bool:
        if any(f"figure2-{task}" not in self.record["done"] for task in tasks):
            return False
        self.run("device:draw", warm=True, tasks=tasks, **self._place())
        return True

    def _place(self) -> dict[str, str]:
        return {"preset": self.preset, "out": str(self.out)}

    def pieces(self, parts: list[str]) -> dict[str, Callable[[], bool]]:
        """The work in order, by name. Each piece says whether it is finished."""
        pieces: dict[str, Callable[[], bool]] = {}
        for task in (part for part in parts if part in _BATCHES):
            pieces["limits"] = self.limits
            pieces |= {f"{task}-{kind}": functools.partial(self.pace, task, kind) for kind in _PRECISIONS}
            if task == "cartpole":
                pieces["cartpole-rejax"] = functools.partial(self.rejax, task)
        for part in (part for part in parts if part in _GAMES):
            pieces[part] = functools.partial(self.minatar, _GAMES[part])
            pieces[f"{part}-rejax"] = functools.partial(self.rejax, _GAMES[part])
        if tasks := [_SWEEPS[part] for part in parts if part in _SWEEPS]:
            pieces |= {f"figure2-{task}": functools.partial(self.sweep, task) for task in tasks}
            pieces[f"drawing-{'-'.join(tasks)}"] = functools.partial(self.draw, tasks)
        return {name: piece for name, piece in pieces.items() if name not in self.record["done"]}

    def markdown(self) -> str:
        record, sweeps = self.record, Figures()
        for task, sweep in record["sweeps"].items():
            sweeps.add(task, {name: value for name, value in sweep.items() if name != "reached" and value})
        text = [
            f"## {record['device']} (backend {record['backend']})",
            f"Preset {record['preset']}, with jax {record['versions']['jax']}.",
        ]
        if limits := record.get("limits"):
            rates = " and ".join(f"{rate:,.0f} GFLOP/s in {name}" for name, rate in limits["gflops"].items())
            text[-1] += (
                f" Large matrix products run at {rates}, and memory at {limits['gigabytes']:,.0f} GB/s."
            )
        if record["training"]:
            text += ["Training under `vmap`, with no elimination:", Figures(record["training"]).markdown()]
        if record["peers"]:
            text += ["Beside rejax, with the same settings:", Figures(record["peers"]).markdown()]
        if sweeps:
            text += [
                "Figure 2's sweeps. Times include every start, compilation and checkpoint:",
                sweeps.markdown(),
            ]
        return "\n\n".join(text) + "\n"

    def save(self) -> None:
        for name, text in (("json", json.dumps(self.record, indent=2)), ("md", self.markdown())):
            try:
                with files.replacing(self.out / f"benchmark.{name}") as scratch:
                    scratch.write_text(text, encoding="utf-8")
            except OSError as error:
                raise InputError(f"Cannot write in {self.out}: {error.strerror}.") from None


def main(
    preset: flags.PresetFlag = Preset.PAPER,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="By default results/gpu-PRESET.")] = None,
    only: flags.OnlyFlag = None,
    minutes: Annotated[float, typer.Option(min=0, help="Stop after this long, or 90 seconds later.")] = 8,
) -> None:
    """Measure training on an accelerator, and then run Figure 2 there. Run it again until nothing is left.

    It writes benchmark.md and benchmark.json. The exit status is 3 while work is left, and 1 if a piece
    failed. The parts are cartpole, education, hiv and lander; minatar-asterix, minatar-breakout,
    minatar-freeway and minatar-space-invaders; and then figure2-hiv, figure2-lander, figure2-education and
    figure2-recommender. CartPole and MinAtar are timed beside rejax, which is installed on first use.
    """
    parts = flags.parts(only, [*_BATCHES, *_GAMES, *_SWEEPS])
    session = Session(preset, out or Path("results") / f"gpu-{preset}", time.time() + 60 * minutes, {})
    session.open()
    failed = False
    for name, piece in session.pieces(parts).items():
        print(f"Running {name} on {session.record['device']}.", flush=True)
        try:
            if piece():
                session.record["done"].append(name)
        except apart.Failure as failure:
            failed |= not isinstance(failure, apart.Overtime)
            print(f"{name} is not finished. {failure}", file=sys.stderr, flush=True)
        session.save()
        if time.time() > session.deadline:
            break
    print(f"\n{session.markdown()}\nWrote {session.out / 'benchmark.md'} and benchmark.json.")
    if left := session.pieces(parts):
        print(f"Left: {', '.join(left)}. Run the same command again.")
        raise typer.Exit(1 if failed else UNFINISHED)
    print("Nothing is left.")


if __name__ == "__main__":
    run_script(main)
