import hashlib
import shlex
import subprocess

import pytest

from csrl_jax.base import caches
from csrl_jax.native import build

PREFETCHES = """
#include <cstdio>
#include <vector>
long fetched = 0, outside = 0;
std::vector<float> weights(200 * 40), inputs(200 * 32), outputs(40 * 32);
#define __builtin_prefetch(p) (++fetched, outside += (p) >= weights.data() + weights.size())
#include "products.h"
int main() {
  csrl::Multiply({weights.data(), 1, 40}, {inputs.data(), 32}, {outputs.data(), 32}, 40, 32, 200);
  std::printf("%ld %ld", fetched, outside);
}
"""


@pytest.mark.slow
def test_no_prefetch_points_outside_its_array(tmp_path):
    command = ["c++", "-std=c++17", "-I", build.SOURCES, "-x", "c++", "-", "-o", tmp_path / "count"]
    subprocess.run(command, input=PREFETCHES, text=True, check=True, capture_output=True)
    fetched, outside = map(int, subprocess.check_output([tmp_path / "count"]).split())
    assert fetched > 0 and outside == 0


@pytest.mark.parametrize("damage", ["truncated", "unloadable"])
def test_a_cached_kernel_that_does_not_load_is_built_again(damage, tmp_path, monkeypatch):
    assert build.load()
    whole = next(caches.directory("native").glob(f"{build._name()}*"))
    # This compiler logs each build, and copies the library that the real one made.
    copy = f'cp {shlex.quote(str(whole))} "$last"; echo >> "$0.log"'
    (compiler := tmp_path / "cxx").write_text(f'for last; do :; done\ncase "$last" in *.so) {copy};; esac')
    monkeypatch.setenv("CXX", shlex.join(["sh", str(compiler)]))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(build.jax.ffi, "register_ffi_target", lambda *_, **__: None)
    folder, load = caches.directory("native"), build._load.__wrapped__
    content = whole.read_bytes()[:5000] if damage == "truncated" else b"for another system"
    checksum = hashlib.sha256(whole.read_bytes() if damage == "truncated" else content).hexdigest()[:24]
    (folder / f"{build._name()}-{checksum}.so").write_bytes(content)

    assert load() and load()
    assert (tmp_path / "cxx.log").read_text() == "\n"
    assert [path.read_bytes() for path in folder.iterdir()] == [whole.read_bytes()]
