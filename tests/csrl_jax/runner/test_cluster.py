"""Sweeps on a real Ray cluster of two nodes, both on loopback. The tests share it, and run in order."""

import os
import signal
import socket
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path

from tests import toys

# Ray reads these on import. The first keeps it on loopback, and from probing for its own address.
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}

import pytest
import ray
import xarray as xr
from ray.cluster_utils import Cluster

import csrl_jax as csrl
from csrl_jax.runner import batches
from csrl_jax.runner.cluster import connect

pytestmark = pytest.mark.slow
# Its environment and lambda rules are in no module that a node could import.
JOB, quiet_sweep = toys.JOB | {"evaluate": 2}, toys.quiet_sweep


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        # Even with the dashboard and usage statistics off, this process asks cloud metadata servers.
        patch.setattr(ray._private.node.Node, "start_api_server", lambda *_, **__: None)
        # On a machine with a TPU, so does the search for accelerators.
        patch.setattr(ray._private.accelerators, "get_all_accelerator_resource_names", set)
        patch.setenv("JAX_LOG_COMPILES", "1")
        assert ray.util.get_node_ip_address() == "127.0.0.1"
        nodes = Cluster(enable_token_auth=False)
        try:
            config = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200, "worker_niceness": 0}
            nodes.add_node(include_dashboard=False, no_monitor=True, _system_config=config)
            nodes.add_node()
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(batches, "CHUNK_SECONDS", 0)
    monkeypatch.setattr(batches, "CHECKPOINT_SECONDS", 0.05)


def test_a_missing_ray_a_bad_address_and_a_closed_port_are_named(monkeypatch):
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{own.getsockname()[1]}"
    with pytest.raises(csrl.InputError, match=f"Cannot join a Ray cluster at {address}"):
        quiet_sweep(**JOB, cluster=address)
    with pytest.raises(csrl.InputError, match="host:port"):
        quiet_sweep(**JOB, cluster="no port")
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(csrl.InputError, match="needs Ray"):
        quiet_sweep(**JOB, cluster=address)


def test_a_connection_is_closed_only_if_it_was_not_the_users(cluster):
    with connect(cluster.address) as executor:
        assert executor.capacity(False, 0).slots == 2
    assert not ray.is_initialized()
    ray.init(cluster.address, log_to_driver=False)  # the tests below share it, and so its workers
    with connect("auto"):
        pass
    assert ray.is_initialized()


def test_ctrl_c_cancels_the_tasks(cluster, short_chunks):
    seeds = set()

    def interrupt(update):
        if update.seed not in seeds and (seeds.add(update.seed) or len(seeds) == 2):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        quiet_sweep(**JOB | {"episodes": 10**5, "seeds": 3}, cluster=cluster.address, callback=interrupt)
    signal.signal(signal.SIGINT, previous)
    deadline = time.monotonic() + 60
    while ray.available_resources().get("CPU") != 2:
        assert time.monotonic() < deadline, "a task is still running"
        time.sleep(0.2)
    assert seeds == {0, 1}


def test_a_lost_node_and_moves_to_and_from_the_cluster_change_no_number(cluster, short_chunks, tmp_path):
    quiet_sweep(**JOB | {"seeds": [0], "episodes": 17}, out=tmp_path)
    episodes, both = defaultdict(list), threading.Event()

    def lose_a_node(update):
        episodes[update.seed] += update.episode.tolist()
        if len(episodes) == 1:
            time.sleep(0.3 * (not both.is_set()))  # leave the first batch unfinished until the second starts
        elif len(episodes[1]) > 20 < len(episodes[0]) and not both.is_set():
            both.set()
            cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)

    job = JOB | {"seeds": 3, "episodes": 150}
    remote = quiet_sweep(**job, out=tmp_path, cluster=cluster.address, callback=lose_a_node)
    assert not cluster.worker_nodes
    assert episodes == {0: [*range(18, 151)], 1: [*range(1, 151)], 2: [*range(1, 151)]}
    local = quiet_sweep(**job | {"seeds": 4}).data
    xr.testing.assert_equal(remote.data, local.sel(seed=[0, 1, 2]))
    xr.testing.assert_equal(quiet_sweep(**job | {"seeds": 4}, out=tmp_path).data, local)

    logs = Path(cluster.head_node.get_logs_dir_path()).glob("worker-*.err")
    assert max(log.read_text().count("Compiling jit(call)") for log in logs) == 4, (
        "init, run, and the two of an evaluation"
    )


def test_vmapped_batches_equal_local_ones_of_the_same_size(cluster):
    job = JOB | {"seeds": 4, "episodes": None, "steps": 150, "parallel": 2, "evaluate": 0, "batch": 2}
    remote = quiet_sweep(**job, cluster=cluster.address).data
    xr.testing.assert_equal(remote, quiet_sweep(**job).data)
    assert len({tuple(row[:20]) for row in remote["episode_return"].squeeze().values.tolist()}) == 4
    assert (abs(remote["step"].max("episode") - 145) <= 5).all()
