"""The shared server, with small servicers in this process."""

import asyncio
import contextlib
import functools
import logging
import urllib.error
import urllib.request

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvmesh_api.channels import Dialer
from kvmesh_api.errors import InvalidRequest, NotFound
from kvmesh_api.v1 import fetch_pb2, peer_pb2, peer_pb2_grpc
from kvmesh_cli.certs import issue_all
from kvmesh_serving.server import Server
from kvmesh_serving.streams import has_role, ssl_context
from kvmesh_serving.tasks import Tasks


class Peer(peer_pb2_grpc.PeerServiceServicer):
    def __init__(self, name):
        self.name = name
        self.stream_closed = asyncio.Event()

    async def Lease(self, request, context):
        if request.node == "long":
            raise NotFound("é" * 100_000)
        if request.node == "bug":
            raise KeyError("a secret")
        return peer_pb2.LeaseResponse(node=self.name)

    async def Fetch(self, request, context):
        try:
            while True:
                yield fetch_pb2.FetchResponse()
        finally:
            self.stream_closed.set()


@contextlib.asynccontextmanager
async def serving(name="a", tls=None, allow=frozenset({"node"})):
    server, peer = Server(tls, "127.0.0.1:0"), Peer(name)
    service = peer_pb2.DESCRIPTOR.services_by_name["PeerService"]
    server.add(peer_pb2_grpc.add_PeerServiceServicer_to_server, peer, service, allow)
    peer.server, peer.address = server, server.listen("127.0.0.1:0")
    await server.start()
    dialer = Dialer([peer.address], tls, "node")
    peer.dialer, peer.stub = dialer, peer_pb2_grpc.PeerServiceStub(dialer.channel())
    try:
        yield peer
    finally:
        await dialer.close()
        await server.stop(0)


def on_a_loop(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(test(*arguments, **fixtures))

    return run


async def failure_of(call):
    with pytest.raises(grpc.RpcError) as caught:
        await call
    return caught.value.code().name, caught.value.details()


async def name_behind(dialer):
    """Whoever answers, once the dialer has found somebody."""
    async with asyncio.timeout(20):
        while True:
            with contextlib.suppress(grpc.RpcError):
                return (await peer_pb2_grpc.PeerServiceStub(dialer.channel()).Lease(peer_pb2.LeaseRequest())).node
            await asyncio.sleep(0.01)


@on_a_loop
async def test_each_kind_of_failure_gets_its_status(caplog):
    async with serving() as peer:
        code, details = await failure_of(peer.stub.Lease(peer_pb2.LeaseRequest(node="long")))
        assert (code, set(details)) == ("NOT_FOUND", {"é"})
        code, details = await failure_of(peer.stub.Lease(peer_pb2.LeaseRequest(node="bug")))
        assert code == "INTERNAL" and "secret" not in details and "Lease crashed" in caplog.text
        assert (await failure_of(peer.stub.Release(peer_pb2.ReleaseRequest())))[0] == "UNIMPLEMENTED"
        raw = peer.dialer.channel().unary_unary("/kvmesh.v1.PeerService/Lease")
        assert (await failure_of(raw(b"\xff")))[0] == "INVALID_ARGUMENT"
        assert (await failure_of(raw(bytes(17 << 20))))[0] == "RESOURCE_EXHAUSTED"


@on_a_loop
async def test_a_method_that_the_rules_leave_out_is_closed():
    async with serving(allow={"Fetch": {"node"}}) as peer:
        assert (await failure_of(peer.stub.Lease(peer_pb2.LeaseRequest())))[0] == "PERMISSION_DENIED"


@on_a_loop
async def test_a_cancelled_stream_cleans_up_and_logs_no_crash(caplog):
    async with serving() as peer:
        call = peer.stub.Fetch(fetch_pb2.FetchRequest())
        await call.read()
        call.cancel()
        await asyncio.wait_for(peer.stream_closed.wait(), 20)
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


@on_a_loop
async def test_readiness_is_the_same_over_http_and_grpc():
    def get(path):
        try:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return opener.open(f"http://{peer.server.metrics}{path}").status
        except urllib.error.HTTPError as error:
            return error.code

    async def answers():
        pages = [await asyncio.to_thread(get, path) for path in ("/healthz", "/readyz", "/metrics?x=1", "/other")]
        health = await health_pb2_grpc.HealthStub(peer.dialer.channel()).Check(health_pb2.HealthCheckRequest())
        return pages, health.status == health.SERVING

    async with serving() as peer:
        assert await answers() == ([200, 503, 200, 404], False)
        peer.server.set_ready(True)
        idle = [await asyncio.open_connection(*peer.server.metrics.split(":")) for _ in range(80)]
        idle[-1][1].write(b"\xff" * 100_000)
        assert await answers() == ([200, 200, 200, 404], True)
        for _, writer in idle:
            writer.close()


@on_a_loop
async def test_a_port_in_use_is_refused():
    async with serving() as peer:
        with pytest.raises(InvalidRequest, match="taken"):
            Server(None, None).listen(peer.address)
        with pytest.raises(InvalidRequest, match="--metrics"):
            await Server(None, peer.server.metrics).start()


@on_a_loop
async def test_a_dialer_moves_to_the_next_server_and_stays_there():
    async with serving("a") as first, serving("b") as second:
        dialer = Dialer([first.address, second.address.replace("127.0.0.1", "localhost")], None, "node")
        assert await name_behind(dialer) == "a"
        await first.server.stop(0)
        assert await name_behind(dialer) == "b"
        assert dialer.channel() is dialer.channel()
        await dialer.close()


@on_a_loop
async def test_a_dialers_first_call_passes_over_dead_servers(cluster):
    def lease(channel):
        return peer_pb2_grpc.PeerServiceStub(channel).Lease(peer_pb2.LeaseRequest())

    async with serving("c") as live:
        dialer = Dialer([cluster.free_address(), cluster.free_address(), live.address], None, "node")
        assert (await dialer.call(lease)).node == "c"
        await live.server.stop(0)
        assert (await failure_of(dialer.call(lease)))[0] == "UNAVAILABLE"
        await dialer.close()


@on_a_loop
async def test_a_dialer_follows_its_files_to_a_new_ca(tmp_path):
    issue_all(tmp_path / "old")
    issue_all(tmp_path / "new")
    (tmp_path / "mine").symlink_to(tmp_path / "old/node")
    async with serving("old", tmp_path / "old/node") as old, serving("new", tmp_path / "new/node") as new:
        dialer = Dialer([old.address, new.address], tmp_path / "mine", "node")
        assert await name_behind(dialer) == "old"
        stream = peer_pb2_grpc.PeerServiceStub(dialer.channel()).Fetch(fetch_pb2.FetchRequest())
        await stream.read()
        (tmp_path / "mine").unlink()
        (tmp_path / "mine").symlink_to(tmp_path / "new/node")
        assert await name_behind(dialer) == "new"
        assert not stream.done()
        await dialer.close()


@on_a_loop
async def test_raw_tcp_learns_the_other_sides_role(tmp_path):
    issue_all(tmp_path)
    roles = asyncio.Queue()

    def accept(_, writer):
        roles.put_nowait([role for role in ("node", "admin") if has_role(writer.get_extra_info("ssl_object"), role)])
        writer.close()

    async with await asyncio.start_server(
        accept, "127.0.0.1", ssl=ssl_context(tmp_path / "node", server=True)
    ) as server:
        context = ssl_context(tmp_path / "admin", server=False)
        _, writer = await asyncio.open_connection(*server.sockets[0].getsockname(), ssl=context)
        assert has_role(writer.get_extra_info("ssl_object"), "node")
        assert await roles.get() == ["admin"]
        writer.close()


@on_a_loop
async def test_tasks_log_a_crash_and_cancel_those_spawned_while_cancelling(caplog):
    tasks = Tasks()

    async def crash():
        raise ValueError("lost?")

    async def leave_an_heir():
        try:
            await asyncio.Event().wait()
        finally:
            tasks.spawn(asyncio.Event().wait())

    tasks.spawn(leave_an_heir())
    await asyncio.wait([tasks.spawn(crash())])
    await tasks.cancel()
    assert len(tasks) == 0 and "lost?" in caplog.text
