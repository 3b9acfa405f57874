"""The commands that start servers of their own."""

import json
import re
import signal
import subprocess

import psutil
import pytest

from support.cli import COMMAND, clean_environment, cli
from support.waiting import until


@pytest.fixture
def up(tmp_path_factory):
    socket = tmp_path_factory.mktemp("up") / "n.sock"
    command = [*COMMAND, "up", "--nodes", "1", "--host-memory", "16MiB", "--transport", "tcp"]
    environment = clean_environment(KVMESH_SOCKET=socket, TMPDIR=socket.parent)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment) as up:
        up.socket, up.advice = socket, ""
        while "Ctrl-C" not in up.advice:
            up.advice += (line := up.stdout.readline())
            assert line, up.stderr.read()
        up.servers = psutil.Process(up.pid).children()
        yield up
        up.kill()


def test_up_ends_when_a_server_dies(up):
    psutil.Process(int(re.search(r"node-1 +(\d+)", up.advice)[1])).kill()
    assert up.wait() == 1 and up.stderr.read().startswith("error: node-1 ended with status -9")
    assert not any(server.is_running() for server in up.servers)


def has_ended(process):
    """An orphan stays a zombie where nobody reaps it, and its files stay open until its last thread has gone."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


def test_up_says_how_to_reach_its_cluster_and_stops_it_all(up):
    assert f"export KVMESH_SOCKET={up.socket}" in up.advice and "kept in etcd" in up.advice
    controller = re.search(r"--controller (\S+)", up.advice)[1]
    until(lambda: cli("status", "--controller", controller, "--json").json["nodes"])
    up.send_signal(signal.SIGINT)
    assert up.wait() == 0 and len(up.servers) == 3
    assert not any(server.is_running() for server in up.servers)


def test_servers_die_with_their_parent_and_doctor_finds_the_stale_socket(up):
    up.kill()
    until(lambda: all(map(has_ended, up.servers)))
    outcome = cli("doctor", "--socket", up.socket, "--json", UCX_TLS="nonsense")
    failed = {each["check"]: each["fix"] for each in json.loads(outcome.out)["findings"] if each["result"] == "fail"}
    assert "stale socket" in failed["sockets"] and "UCX_" in failed["ucx"] and "sockets, ucx" in outcome.error


def test_bench_measures_each_tier_and_leaves_the_drive_as_it_was(tmp_path):
    results = cli("bench", "--size", "32MiB", "--disk", tmp_path, "--json").json["results"]
    assert [result["path"] for result in results] == ["host store", "host load", "disk load", "peer load (ucx)"]
    assert all(result["gb_per_s"] > 0 and result["limit_gb_per_s"] > 0 for result in results)
    assert not list(tmp_path.iterdir())
