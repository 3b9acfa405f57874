"""The client's own threads outlast whatever its callers and its process do."""

import queue
import resource
import threading

import kvmesh
from kvmesh.link.keeper import Keeper
from kvmesh_ops.cpu_copier import CpuCopier
from support.nodes import status
from support.pages import Pages, prompt
from support.waiting import until


def test_a_callback_may_wait_for_other_calls(client, monkeypatch):
    go_on, gather, loaded = threading.Event(), CpuCopier.gather, queue.SimpleQueue()
    monkeypatch.setattr(CpuCopier, "gather", lambda *arguments: (go_on.wait(), gather(*arguments)))
    pages, tokens = Pages(), prompt(512)
    cache = pages.register(client)
    cache.store(tokens, pages.compute(tokens)).add_done_callback(lambda _: loaded.put(pages.load(cache, tokens)))
    go_on.set()
    assert loaded.get(timeout=20) == 512


def test_every_close_waits_for_a_copy_that_has_started(node, monkeypatch):
    started, go_on, scatter = threading.Event(), threading.Event(), CpuCopier.scatter
    monkeypatch.setattr(CpuCopier, "scatter", lambda *arguments: (started.set(), go_on.wait(), scatter(*arguments)))
    client, pages, tokens = kvmesh.connect(node.socket), Pages(), prompt(512)
    pages.store(cache := pages.register(client), tokens)
    retrieve = cache.retrieve(cache.lookup(tokens), ids := pages.take(512))
    started.wait()
    closings = [threading.Thread(target=close) for close in (client.close, client.close, cache.close)]
    try:
        for closing in closings:
            closing.start()
            until(lambda: not client.attached)
        assert status(node).holds and not retrieve.done()
        assert [closing.is_alive() for closing in closings] == [True] * 3
    finally:
        go_on.set()
    for closing in closings:
        closing.join()
    assert retrieve.result(0) == pages.valid(tokens, ids) == 512


def test_a_client_attaches_once_its_process_has_descriptors_again(node, monkeypatch):
    tries, attach, limits = queue.SimpleQueue(), Keeper._attach, resource.getrlimit(resource.RLIMIT_NOFILE)

    def without_descriptors(keeper):
        monkeypatch.undo()
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            attach(keeper)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            tries.put(None)

    monkeypatch.setattr(Keeper, "_attach", without_descriptors)
    with kvmesh.connect(node.socket, required=False) as client:
        tries.get(timeout=20)
        assert client.wait_attached(5)


def test_a_lookup_that_was_given_up_does_not_end_the_session(cluster):
    node = cluster.node(controllers=[controller := cluster.controller()], host_memory="4MiB")
    until(lambda: status(node).controller == "connected")
    with kvmesh.connect(node.socket) as client:
        cache, session = Pages().register(client), client._keeper.attachment
        until(lambda: any(session.notice.ready_bytes))
        controller.freeze()
        node.freeze()
        assert cache.lookup(prompt(256)).tokens == 0
        node.thaw()
        until(lambda: session._owed_since is None or session.broken)
        controller.thaw()
        assert not session.broken


def test_allocations_are_reported_as_they_were_at_the_call(node, client):
    cache, block_ids = Pages().register(client, engine="reporter"), [1, 2, 3]
    cache.report_allocation("a", block_ids, 40)
    block_ids.clear()
    found = until(lambda: [one for one in status(node).engines if one.engine.id == "reporter" and one.requests])
    assert found[0].used_blocks == 3
