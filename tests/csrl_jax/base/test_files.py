import os
import stat
import subprocess
import sys
import time

import numpy as np
import pytest

from csrl_jax.base import files


def test_two_writers_of_one_file_each_leave_a_whole_one(tmp_path):
    path = tmp_path / "shared.txt"
    with files.replacing(path) as slow, slow.open("w") as file:
        file.write("first half, ")
        file.flush()
        with files.replacing(path) as quick:
            quick.write_text("another")
        assert path.read_text() == "another"
        file.write("second half")
    assert path.read_text() == "first half, second half"
    assert os.listdir(tmp_path) == ["shared.txt"]


@pytest.mark.parametrize(
    ("umask", "private", "mode"), [(0o002, False, 0o664), (0o027, False, 0o640), (0o002, True, 0o600)]
)
def test_the_umask_sets_the_permissions_unless_the_file_is_private(tmp_path, umask, private, mode):
    before = os.umask(umask)
    try:
        files.save_arrays(tmp_path / "a.npz", "test", 1, {"x": np.ones(2)}, private=private)
    finally:
        os.umask(before)
    assert stat.S_IMODE((tmp_path / "a.npz").stat().st_mode) == mode


def test_the_file_and_then_its_name_are_put_on_disk(tmp_path, monkeypatch):
    path, synced = tmp_path / "new" / "a.txt", []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, path.exists())))
    with files.replacing(path) as scratch:
        scratch.write_text("a")
    assert synced == [(each.stat().st_ino, each != path) for each in (path, path.parent, tmp_path)]


@pytest.mark.slow
def test_what_a_killed_writer_left_is_deleted_once_it_is_old(tmp_path):
    code = "with replacing(Path(sys.argv[1])) as p: p.write_text('half'); os._exit(9)"
    imports = "import os, sys; from pathlib import Path; from csrl_jax.base.files import replacing"
    subprocess.run([sys.executable, "-c", f"{imports}\n{code}", tmp_path / "a.txt"])
    (left,) = tmp_path.iterdir()
    (live := tmp_path / f"{left.name}-live").mkdir()
    (live / "partial.txt").touch()
    (own := tmp_path / ".partial-notes").mkdir()
    for path in (*left.iterdir(), left, live, own):
        os.utime(path, (time.time() - 7200,) * 2)
    with files.replacing(tmp_path / "b.txt") as scratch:
        scratch.write_text("b")
    assert set(tmp_path.iterdir()) == {live, own, tmp_path / "b.txt"}
