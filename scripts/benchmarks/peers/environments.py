"""The peers' virtual environments, which are made on first use from the requirements beside this file."""

import os
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from scripts.benchmarks.apart import Failure, last_line

_ON_OURS = {"rejax"}
"""These also see our own packages, and install only what those lack."""


def python(name: str) -> str:
    """The interpreter of the environment that `NAME.txt` describes."""
    requirements = Path(__file__).with_name(f"{name}.txt")
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "csrl-jax-peers" / name
    interpreter, installed = str(folder / "bin" / "python"), folder / "installed.txt"
    shared = "\n".join(site.getsitepackages()) if name in _ON_OURS else ""
    if not installed.exists() or installed.read_text() != requirements.read_text() + shared:
        print(f"Installing {requirements.name} in {folder}. This is done once.", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=True)
        Path(sysconfig.get_path("purelib", "venv", {"base": folder}), "ours.pth").write_text(shared)
        command = [sys.executable, "-m", "pip", "--python", interpreter, "install", "-r", str(requirements)]
        if (pip := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise Failure(f"pip could not install {requirements.name}: {last_line(pip.stderr)}")
        installed.write_text(requirements.read_text() + shared)
    return interpreter
