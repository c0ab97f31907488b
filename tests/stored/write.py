"""Write the files of the cases, and what the csrl_jax that wrote them gave when it went on from them.

    PYTHONPATH=CHECKOUT python tests/stored/write.py NAME.zip KIND/CASE...

`release-0.1.zip` was written by commit f8d7474, and `release-6b2d889.zip` by that commit. An archive is
never written again: a release with a new format adds its own.
"""

import json
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import cases
import jax

import csrl_jax as csrl


def write_sweep(name, folder):
    run = cases.sweep(name, cases.STORED, folder / "sweep")
    (folder / "sweep" / ".lock").unlink(missing_ok=True)
    run.policy().save(folder / "policy.npz")
    with tempfile.TemporaryDirectory() as scratch:
        extended = cases.sweep(
            name, cases.EXTENDED, shutil.copytree(folder / "sweep", Path(scratch, "sweep"))
        )
    numbered = cases.SWEEPS[name][0]
    return {
        "stored": cases.numbers(run),
        "extended": cases.numbers(extended),
        "stored_policy": cases.decisions(csrl.load_policy(folder / "policy.npz"), numbered),
        "extended_policy": cases.decisions(extended.policy(), numbered),
    }


def write_agent(name, folder):
    agent, history = cases.agent(name), []
    cases.converse(name, agent, history, 2 * cases.HORIZON * cases.STORED + cases.AGENTS[name][3])
    agent.save(folder / "agent.npz")
    expected = {"stored": cases.numbers(agent.result()), "stored_actions": list(history)}
    agent.load(folder / "agent.npz")
    cases.converse(name, agent, history, 2 * cases.HORIZON * cases.EXTENDED)
    return expected | {"extended": cases.numbers(agent.result()), "extended_actions": history}


def write_cohort(name, folder):
    with cases.cohort(name, folder / "journal.db") as cohort:
        expected = {"stored_actions": cases.serve(cohort, range(3)), "stored": cases.numbers(cohort.result())}
        expected["open"] = list(cohort.open_episodes.items())
    (folder / "journal.db.lock").unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(folder, Path(scratch, "copy"))
        with cases.cohort(name, copy / "journal.db") as cohort:
            actions = cases.serve(cohort, [3])
            return expected | {"extended_actions": actions, "extended": cases.numbers(cohort.result())}


def write_case(root, kind, name):
    folder = root / kind / name
    expected = {"sweeps": write_sweep, "agents": write_agent, "cohorts": write_cohort}[kind](name, folder)
    (folder / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


def pack(root, target):
    with zipfile.ZipFile(target, "x") as archive:
        for path in sorted(filter(Path.is_file, root.rglob("*"))):
            entry = zipfile.ZipInfo(path.relative_to(root).as_posix())
            archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED, 9)


def main(target, *wanted):
    jax.config.update("jax_traceback_in_locations_limit", 0)  # keeps this machine's paths out of policies
    with tempfile.TemporaryDirectory() as scratch:
        for case in wanted:
            write_case(Path(scratch), *case.split("/"))
        pack(Path(scratch), target)


if __name__ == "__main__":
    main(*sys.argv[1:])
