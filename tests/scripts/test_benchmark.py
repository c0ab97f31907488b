import itertools
import json
import sys

import jax
import jax.numpy as jnp
import pytest

from scripts import benchmark, benchmark_gpu
from scripts.benchmarks import apart, matched, minatar, work
from scripts.flags import run_script


def run(script, *arguments):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(sys, "argv", ["benchmark.py", *map(str, arguments)])
        patch.setenv("JAX_PLATFORMS", "cpu")  # so that the script's own setting is undone
        run_script(script.main)
    return stop.value.code


def test_the_flop_count_is_xlas_for_a_plain_update():
    sizes = work.Sizes(widths=(300, 400, 500, 200), learners=1, batch=32, train_every=1, updates=1)

    def network(weights, x):
        for layer in weights[:-1]:
            x = jax.nn.relu(x @ layer)
        return x @ weights[-1]

    def gradients(online, target, obs, next_obs):
        goal = jnp.take_along_axis(network(target, next_obs), network(online, next_obs).argmax(1)[:, None], 1)
        return jax.grad(lambda weights: jnp.square(network(weights, obs) - goal).sum())(online)

    weights = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in itertools.pairwise(sizes.widths)]
    obs = jax.ShapeDtypeStruct((sizes.batch, sizes.widths[0]), jnp.float32)
    counted = jax.jit(gradients).lower(weights, weights, obs, obs).cost_analysis()["flops"]
    assert 0.99 * counted < sizes.update_flops <= counted


def test_memory_binds_only_learners_that_outgrow_the_cache():
    sizes = work.Sizes(widths=(100, 100), learners=1, batch=1, train_every=1, updates=2)
    rates = {"updates": 1000, "steps": 1000, "gflops": 1.0, "gigabytes": 1.0}
    assert work.shares(sizes, runs=1, **rates)["share_of_limit"] == pytest.approx(0.08 + 0.02)
    assert work.shares(sizes, runs=10, **rates)["share_of_limit"] == pytest.approx(0.14)


def test_the_return_is_that_of_episodes_ending_in_the_second_half():
    assert matched.late_return([10, 40, 20, 30, 500], steps=100) == 25


@pytest.mark.skipif(sys.platform != "linux", reason="The benchmark needs Linux.")
def test_a_peer_that_fails_is_named_and_loses_no_other_figures(tmp_path, monkeypatch, capsys):
    def workload(figures):
        with figures.trying("peer"):
            apart.run_one("peers.absent:pace", {}, apart.cores())
        figures.add("ours", {"updates_per_second": 5.0})

    monkeypatch.setitem(benchmark.WORKLOADS, "cartpole", workload)
    assert run(benchmark, "--only", "cartpole", "--json", tmp_path / "figures.json") == 1
    figures = json.loads((tmp_path / "figures.json").read_text())["cartpole"]
    assert figures["updates_per_second"] == {"ours": 5.0}
    assert "No module named 'scripts.benchmarks.peers.absent'" in figures["failure"]["peer"]
    assert "No figures for peer" in capsys.readouterr().err


@pytest.mark.parametrize("script", [benchmark, benchmark_gpu])
def test_an_unknown_part_is_refused(script, capsys):
    assert run(script, "--only", "cartpol") == 2
    assert "Did you mean 'cartpole'?" in capsys.readouterr().err


def test_the_gpu_script_refuses_a_cpu_resumes_and_keeps_devices_apart(tmp_path, monkeypatch, capsys):
    device, calls = {"backend": "cpu", "device": "A", "versions": {"jax": "1"}}, []

    def piece(session, function, **arguments):
        if function == "device:describe":
            return device
        calls.append(function)
        reached = {f"seed {len(calls)}": 10}
        return {"finished": len(calls) > 2, "reached": reached, "episodes": 50, "peak_device_memory_mib": 1.0}

    monkeypatch.setattr(benchmark_gpu.Session, "run", piece)
    flags = ("--only", "figure2-hiv", "--out", tmp_path)
    assert run(benchmark_gpu, *flags) == 2
    assert "no accelerator" in capsys.readouterr().err

    device["backend"] = "gpu"
    assert [run(benchmark_gpu, *flags) for _ in range(2)] == [benchmark_gpu.UNFINISHED] * 2
    assert "Left: figure2-hiv, drawing-hiv." in capsys.readouterr().out
    assert json.loads((tmp_path / "benchmark.json").read_text())["sweeps"]["hiv"]["share_done"] == 0.4
    assert [run(benchmark_gpu, *flags) for _ in range(2)] == [0, 0]
    assert calls == ["device:train"] * 3 + ["device:draw"]
    assert (tmp_path / "benchmark.md").read_text().startswith("## A (backend gpu)")

    device["device"] = "B"
    assert run(benchmark_gpu, *flags) == 2
    assert "Choose another --out" in capsys.readouterr().err


def test_the_gpu_script_sets_each_task_beside_rejax_with_as_many_seeds(tmp_path, monkeypatch):
    def piece(session, function, **arguments):
        if function == "device:describe":
            return {"backend": "gpu", "device": "A", "versions": {"jax": "1"}}
        if arguments.get("peer") == "rejax":
            assert arguments["name"].endswith("Freeway-MinAtar")
            return {"steps_per_second": 10.0 * len(arguments["seeds"])}
        return {"steps_per_second": 30.0 * arguments["batch"]}

    monkeypatch.setattr(benchmark_gpu.Session, "run", piece)
    assert run(benchmark_gpu, "--only", "minatar-freeway", "--out", tmp_path) == 0
    assert "| freeway, rejax | 16 | 160 | 3 |" in (tmp_path / "benchmark.md").read_text()


def test_minatars_speedups_are_averaged_geometrically(monkeypatch):
    rates = dict(zip(minatar.GAMES, (10.0, 20.0, 40.0, 320.0), strict=True))

    def ours(function, arguments, **_):
        return {"scores": [3.0, 5.0], "steps_per_cpu_second": rates[arguments["game"]]}

    monkeypatch.setattr(apart, "run_one", ours)
    monkeypatch.setattr(minatar, "_rejax", lambda *_: {"steps_per_cpu_second": 10.0})
    monkeypatch.setattr(minatar, "rejax_scores", lambda _: [1.0, 2.0])
    minatar.measure(figures := benchmark.Figures())
    assert figures["our_speedup"]["geometric mean"] == pytest.approx(4)
    assert figures["score"]["freeway, ours"] == 4 and figures["our_lead"]["freeway, rejax"] == 2.5
