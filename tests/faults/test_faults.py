"""A one-minute schedule, and proof that its checker can fail. The runner makes its own namespaces, so it is a child."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.timeout(400)


def run(module, *options):
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", f"faults.{module}", *map(str, options)]
    result = subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)
    print(result.stdout, result.stderr)
    return result


def test_a_minute_of_faults_breaks_no_invariant(tmp_path):
    assert run("run", "--logs", tmp_path).returncode == 0


@pytest.mark.parametrize(
    ("plant", "kind", "complaint"),
    [
        ("expiring_holds", "freeze_in_copy", "wrong bytes"),
        ("skipped_checksum", "damage_disk", "wrong bytes"),
        ("ignored_boot_id", "bounce", "10 s after healing"),
    ],
)
def test_the_checker_catches_a_planted_bug(tmp_path, plant, kind, complaint):
    result = run("run", "--plant", plant, "--kinds", kind, "--round", 10, "--seconds", 120, "--logs", tmp_path)
    assert result.returncode == 1 and complaint in result.stderr
    assert "FAILED with --seed" in result.stdout and f" {kind} " in result.stdout
