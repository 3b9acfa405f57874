import json
import os
import subprocess
import sys

from support.vllm_processes import CHECKOUT, ENVIRONMENT


def test_installing_the_wheel_changes_no_package_in_vllms_environment(tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, CHECKOUT], check=True)
    command = [ENVIRONMENT.PYTHON, "-m", "pip", "install", "-q", "--dry-run", "--report", "-", *tmp_path.glob("*.whl")]
    plan = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert [package["metadata"]["name"] for package in plan["install"]] == ["kvmesh"]


def test_the_connector_imports_no_server_code_and_not_numba():
    """vLLM's CPU worker crashes at its start if numba is already imported."""
    check = "import sys, kvmesh.vllm; print([name for name in ('numba', 'kvmesh_serving') if name in sys.modules])"
    env = os.environ | ENVIRONMENT.variables()
    result = subprocess.run([ENVIRONMENT.PYTHON, "-c", check], env=env, check=True, stdout=subprocess.PIPE, text=True)
    assert result.stdout.splitlines()[-1] == "[]"
