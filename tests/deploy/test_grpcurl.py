"""Runs the examples of docs/admin.md, and every grpcurl line of the other pages, against a real cluster."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import kvmesh
from kvmesh_api.v1 import admin_pb2
from kvmesh_cli.certs import issue_all
from kvmesh_cli.local import LocalCluster
from support.cli import TOKENS, clean_environment, engine, store
from support.waiting import until

ROOT = Path(__file__).parents[2]
ADMIN_PAGE = ROOT / "docs/admin.md"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, languages="sh|bash|console|"):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)
    return [text for language, text in found if re.fullmatch(languages, language)]


def grpcurl_lines(page):
    lines = "".join(blocks(page)).replace("\\\n", "").splitlines()
    return [line for line in lines if line.startswith("grpcurl ")]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a program in the setting that the page describes."""
    home = tmp_path_factory.mktemp("docs")
    issue_all(home / "pki")
    (home / "prompt.json").write_text(json.dumps(TOKENS))
    with LocalCluster(tls=home / "pki") as cluster:
        controller = cluster.controller()
        node, peer = (cluster.node(controllers=[controller]) for _ in range(2))
        environment = clean_environment(KVMESH_SOCKET=node.socket, CONTROLLER=controller.address, PEER=peer.address)
        environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])

        with engine(node, engine=kvmesh.Engine("engine-0", url="http://127.0.0.1:1")) as cache:

            def run(*command):
                store(cache)
                until(lambda: len(controller.admin().status().nodes) == 2)
                until(lambda: controller.admin().locate("llama", TOKENS).holdings)
                result = subprocess.run(command, cwd=home, env=environment, capture_output=True, text=True)
                assert result.returncode == 0, result.stdout + result.stderr
                return result.stdout

            yield run


def shell(run, script):
    return run("bash", "-euxo", "pipefail", "-c", script)


@pytest.mark.parametrize("script", blocks(ADMIN_PAGE), ids=lambda script: "-".join(script.split()[:2]))
def test_each_shell_example_runs(run, script):
    assert shell(run, script)


def test_the_python_examples_run(run):
    assert "engine-0" in run(sys.executable, "-c", "".join(blocks(ADMIN_PAGE, "python")))


def test_the_other_pages_grpcurl_lines_run(run):
    lines = [line for page in PAGES if page != ADMIN_PAGE for line in grpcurl_lines(page)]
    assert "kvmesh.v1.AdminService" in shell(run, "\n".join([*lines, grpcurl_lines(ADMIN_PAGE)[0]]))


def test_every_admin_call_has_a_grpcurl_example():
    shown = set(re.findall(r"kvmesh\.v1\.AdminService/(\w+)", "".join(blocks(ADMIN_PAGE))))
    assert shown == set(admin_pb2.DESCRIPTOR.services_by_name["AdminService"].methods_by_name)
