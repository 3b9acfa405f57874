"""A dead or frozen node is a miss, and a dead or frozen client costs the node nothing that it cannot get back."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import kvmesh
from support.engine_process import TOKENS
from support.nodes import at_rest, status
from support.pages import Pages, prompt
from support.waiting import until

WITH_SUPPORT = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
AS_CONDA_BUILDS_IT = """
import fcntl, os
for module in os, fcntl:
    for name in dir(module):
        if name.startswith(("memfd_", "MFD_", "pidfd_", "F_SEAL_", "F_ADD_SEALS")):
            delattr(module, name)
"""


def arenas_mapped():
    return Path("/proc/self/maps").read_text().count("memfd:kvmesh")


@contextmanager
def frozen_in_a_copy(node, call):
    command = [sys.executable, "-m", "support.engine_process", node.socket, call]
    with subprocess.Popen(command, env=WITH_SUPPORT, stdout=subprocess.PIPE, text=True) as engine:
        try:
            assert os.waitid(os.P_PID, engine.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT).si_code == os.CLD_STOPPED
            yield engine
        finally:
            engine.kill()


def test_a_client_starts_without_a_node_and_follows_its_restarts(cluster):
    node, pages, tokens, mapped = cluster.node(), Pages(), prompt(512), arenas_mapped()
    node.kill()
    with kvmesh.connect(node.socket, required=False) as client:
        cache = pages.register(client)
        assert (pages.store(cache, tokens), pages.load(cache, tokens)) == (0, 0)
        for _ in range(2):
            node.start()
            assert client.wait_attached(20)
            assert (pages.load(cache, tokens), pages.store(cache, tokens)) == (0, 512)
            hit = cache.lookup(tokens)
            assert arenas_mapped() > mapped
            node.kill()
            until(lambda: arenas_mapped() == mapped)
            assert cache.retrieve(hit, ids := pages.take(512)).result() == 0
            assert pages.untouched(ids)
        assert client.counters()["dropped_stores"] == 1


def test_every_call_to_a_frozen_node_ends_as_a_miss_and_nothing_lands_when_it_wakes(cluster):
    node, pages, tokens = cluster.node(), Pages(), prompt(512)
    with kvmesh.connect(node.socket) as client:
        cache = pages.register(client)
        pages.store(cache, tokens)
        hit, ids, unstored = cache.lookup(tokens), pages.take(512), prompt(512)
        node.freeze()
        transfers = [cache.retrieve(hit, ids), *(cache.store(unstored, pages.compute(unstored)) for _ in range(3))]
        assert cache.lookup_async(tokens).result(10).tokens == 0
        assert [transfer.result(20) for transfer in transfers] == [0] * 4
        node.thaw()
        assert client.wait_attached(20)
        assert pages.load(cache, tokens) == 512
        at_rest(node)
        assert pages.untouched(ids)


@pytest.mark.parametrize("call", ["store", "retrieve"])
def test_a_frozen_engines_bytes_are_not_reused_until_it_wakes(cluster, call):
    node, pages = cluster.node(host_memory="4MiB"), Pages()
    with frozen_in_a_copy(node, call) as engine, kvmesh.connect(node.socket) as client, node.admin() as admin:
        cache, prompts = pages.register(client), [prompt(1024) for _ in range(40)]
        admin.clear()
        assert all(pages.store(cache, tokens) == 1024 for tokens in prompts)
        assert status(node).holds == 4
        engine.send_signal(signal.SIGCONT)
        assert engine.communicate(timeout=30)[0] == ("0\n" if call == "store" else "1024\n")
        assert sum(pages.load(cache, tokens) for tokens in prompts) > 10 * 1024
    at_rest(node)


@pytest.mark.parametrize("call", ["store", "retrieve"])
def test_an_engine_killed_in_a_copy_leaves_nothing_held_or_half_written(cluster, call):
    node, pages = cluster.node(), Pages()
    with frozen_in_a_copy(node, call):
        assert status(node).holds
    at_rest(node, timeout_s=5)
    assert (status(node).clients, list(status(node).engines)) == (0, [])
    with kvmesh.connect(node.socket) as client:
        assert pages.load(pages.register(client), TOKENS) == (0 if call == "store" else 1024)


def test_a_dead_engine_holds_nothing_although_its_child_has_its_sockets_even_in_condas_python(cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(AS_CONDA_BUILDS_IT)
    as_conda = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{WITH_SUPPORT['PYTHONPATH']}"}
    node = cluster.node(host_memory="4MiB", env=as_conda)
    code = f"""
import ctypes, kvmesh, os
from support.pages import Pages, prompt
pages = Pages()
assert pages.store(pages.register(kvmesh.connect({str(node.socket)!r}, timeout=20)), prompt(256)) == 256
if not ctypes.PyDLL(None).fork():
    ctypes.PyDLL(None).getchar()
os._exit(0)
"""
    with subprocess.Popen([sys.executable, "-c", code], env=os.environ | as_conda, stdin=subprocess.PIPE) as engine:
        assert engine.wait(60) == 0
        until(lambda: not status(node).clients, 5)


def test_the_client_leaves_its_process_alone_and_a_fork_inherits_nothing(node):
    code = f"""
import logging, os, signal, threading
from pathlib import Path
def settings():
    return dict(os.environ), [signal.getsignal(s) for s in signal.Signals], logging.root.handlers[:], logging.root.level
before = settings()
import kvmesh, sys
from support.pages import Pages, prompt
pages = Pages()
cache = pages.register(kvmesh.connect({str(node.socket)!r}, timeout=20))
assert pages.store(cache, tokens := prompt(256)) == 256
assert settings() == before and "torch" not in sys.modules
if not (child := os.fork()):
    try:
        cache.lookup(tokens)
    except kvmesh.InvalidRequest as error:
        assert "after a fork" in str(error) and "memfd:kvmesh" not in Path("/proc/self/maps").read_text()
        os._exit(pages.load(pages.register(kvmesh.connect({str(node.socket)!r}, timeout=20)), tokens) != 256)
    os._exit(2)
assert os.waitpid(child, 0)[1] == 0
assert pages.load(cache, tokens) == 256
def after_the_main_thread():
    threading.main_thread().join()
    assert pages.load(cache, tokens) == 256
    cache.store(long := prompt(2048), pages.compute(long))  # Exit closes the client, in mid-store.
threading.Thread(target=after_the_main_thread).start()
"""
    ended = subprocess.run([sys.executable, "-c", code], env=WITH_SUPPORT, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 0, ended.stderr
    assert "Traceback" not in ended.stderr
