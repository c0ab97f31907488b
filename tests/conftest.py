import gc
import importlib.metadata
import os
import tempfile

import pytest

# Tests never write to the user's caches of compiled code; their subprocesses share this one.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", os.path.join(tempfile.gettempdir(), "csrl-jax-test-cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
os.environ["XDG_CACHE_HOME"] = os.path.join(os.environ["JAX_COMPILATION_CACHE_DIR"], "home")
os.environ.setdefault("MPLBACKEND", "Agg")

# The workers of `pytest -n auto` fill all cores, so threads that spin while they wait would only slow them.
for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(name, "1")

# Most programs here run for milliseconds, so making good machine code for them would be most of the time.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
os.environ.setdefault("JAX_INCLUDE_FULL_TRACEBACKS_IN_LOCATIONS", "0")
if importlib.metadata.version("jaxlib").startswith("0.10."):
    os.environ.setdefault(
        "XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    )
# Tracing makes millions of objects that JAX keeps, and each full collection would visit them all.
gc.set_threshold(200_000, 50, 100)


@pytest.fixture
def large_machine(monkeypatch):
    """For checking a sweep of a paper's size, which is refused where its results would not fit."""
    monkeypatch.setattr("csrl_jax.runner.plan.host_bytes", lambda: 2**36)
