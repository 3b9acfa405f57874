"""What a user gets from pip, in clean environments outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.timeout(900)


class Environment:
    def __init__(self, folder):
        self.folder = folder
        self.mark = uuid.uuid4().hex
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)

    def pip(self, *words):
        command = [sys.executable, "-m", "pip", "--python", self.folder / "bin" / "python", *words]
        return subprocess.run(command, cwd=self.folder, check=True, stdout=subprocess.PIPE, text=True).stdout

    def install(self, *requirements):
        for requirement in requirements:
            self.pip("install", "--quiet", "--no-compile", requirement)

    def run(self, program, *words, path=os.environ["PATH"]):
        env = {name: value for name, value in os.environ.items() if not name.startswith(("KVMESH_", "PYTHON"))}
        env |= {"PATH": path, "INSTALL_TEST": self.mark, "HF_HUB_DISABLE_TELEMETRY": "1", "COLUMNS": "120"}
        env["OMP_WAIT_POLICY"] = "PASSIVE"  # on a busy machine, torch's spinning threads take ten times as long
        command = [self.folder / "bin" / program, *words]
        return subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True)

    def leftovers(self):
        found = psutil.process_iter(["environ", "cmdline"])
        return [one.info["cmdline"] for one in found if (one.info["environ"] or {}).get("INSTALL_TEST") == self.mark]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)  # through the sdist
    return next(folder.glob("*.whl"))


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path / "venv")
    shutil.rmtree(tmp_path / "venv")  # each is over a gigabyte


def check_demo(environment, store, **options):
    result = environment.run("kvmesh", "demo", **options)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"a controller with {store}" in result.stdout
    assert re.search(r"Transport\W+ucx\W*\n", result.stdout)
    assert re.search(r"Tokens reused\W+2,048 of 2,0", result.stdout)
    assert environment.leftovers() == []


def test_the_base_install_is_the_client_alone(environment, wheel):
    environment.install(wheel)
    installed = {one["name"].replace("_", "-") for one in json.loads(environment.pip("list", "--format=json"))}
    assert installed - {"typing-extensions"} == {"kvmesh", "grpcio", "protobuf", "numpy"}  # grpcio needs the first

    program = "import kvmesh, kvmesh.blocks; kvmesh.connect('absent.sock', required=False).close()"
    assert environment.run("python", "-c", program).stderr == ""
    for command, extra in ("node", "server"), ("demo", "demo"):
        result = environment.run("kvmesh", command)
        assert result.returncode == 1
        assert result.stderr.count("\n") == 1 and f"pip install 'kvmesh[{extra}]'" in result.stderr


def test_the_wheel_runs_the_demo_over_ucx_with_etcd(environment, wheel):
    environment.install("torch==2.13.0", f"{wheel}[demo]")
    check_demo(environment, "etcd")

    result = environment.run("kvmesh", "demo", "--host-memory", "8MiB")  # less than one chunk
    assert result.returncode == 1 and "did not reuse the prefix" in result.stderr
    assert environment.leftovers() == []


def test_an_install_from_git_runs_the_demo_over_ucx_without_etcd(environment):
    environment.install("torch==2.13.0", f"kvmesh[demo] @ git+{ROOT.as_uri()}")
    check_demo(environment, "its in-memory store", path=str(environment.folder / "bin"))

    result = environment.run("kvmesh", "demo", "--model", "no such/model/")
    assert result.returncode == 1 and "cannot fetch" in result.stderr and "Traceback" not in result.stderr
