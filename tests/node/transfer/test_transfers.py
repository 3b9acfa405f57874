import shutil
import socket
import ssl
import subprocess
import sys

import grpc
import psutil
import pytest

from kvmesh_api.addresses import split_address
from kvmesh_api.v1.fetch_pb2 import FetchRequest, TcpTarget
from kvmesh_cli.certs import issue_all
from kvmesh_cli.local import LocalCluster
from kvmesh_node.transfer import frames
from kvmesh_serving.streams import ssl_context
from support.nodes import metric
from support.peer_rig import BLOCK_BYTES, CHUNKS, Side, is_closed, new_tokens


def test_chunks_arrive_whole_by_the_best_transport_that_both_sides_have(holder, receiver, transport):
    before = metric(receiver.node, "kvmesh_transfer_received_bytes_total", transport=transport)
    prompts = [holder.store(chunks) for chunks in (1, 5, CHUNKS)]
    fetches = [receiver.fetch(holder.node.address, tokens) for tokens in prompts]
    assert [(one.result().chunks, one.result().transport) for one in fetches] == [
        (n, transport) for n in (1, 5, CHUNKS)
    ]
    assert [receiver.load(tokens) for tokens in prompts] == [1, 5, CHUNKS]
    received = metric(receiver.node, "kvmesh_transfer_received_bytes_total", transport=transport) - before
    assert received == (6 + CHUNKS) * BLOCK_BYTES


def test_a_holder_without_ucx_answers_by_tcp(sides):
    tokens = sides[2].store()
    assert sides[1].fetch(sides[2].node.address, tokens).result().transport == "tcp"
    assert sides[1].load(tokens) == CHUNKS


def test_a_chunk_that_the_holder_lacks_is_a_miss_and_no_failure(holder, receiver):
    failures = metric(receiver.node, "kvmesh_transfer_failures_total")
    longer = new_tokens()
    longer[:] = holder.store(3)[0]
    assert receiver.fetch(holder.node.address, longer).result().chunks == 3
    assert receiver.load(longer) == 3
    assert metric(receiver.node, "kvmesh_transfer_failures_total") == failures


def test_a_link_names_its_transport(holder, receiver, transport):
    with receiver.node.admin() as admin:
        (link,) = admin.link([holder.node.address]).peers
    assert (link.error, link.transport) == ("", transport)


def test_a_transfer_that_comes_before_the_first_segment_waits_for_ucx():
    code = """
import asyncio
from kvmesh_node.transfer import ucx
from kvmesh_ops.arena import Arena
async def main():
    ucx._READY_WAIT_S, agents, arena = 60, ucx.Ucx(["lo"]), Arena.create(1 << 20)
    await agents.start()
    asyncio.get_running_loop().call_soon(agents.add_segment, arena.address, arena.size_bytes)
    print(bool(await agents.ready()))
    await agents.close()
asyncio.run(main())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split()[-1] == "True"


def test_a_node_with_ucx_listens_only_on_loopback_and_loads_no_torch(holder):
    process = psutil.Process(holder.node.pid)
    listening = {one.laddr.ip for one in process.net_connections() if one.status == psutil.CONN_LISTEN}
    assert listening <= {"127.0.0.1", "::ffff:127.0.0.1"}
    libraries = " ".join(one.path for one in process.memory_maps())
    assert "libucp" in libraries and "libtorch" not in libraries


def test_under_tls_the_data_port_is_for_nodes_alone(tmp_path):
    issue_all(tmp_path / "ours")
    issue_all(tmp_path / "theirs")
    shutil.copy(tmp_path / "ours/node/ca.crt", tmp_path / "theirs/node/ca.crt")  # so that only our side can object
    with LocalCluster(tls=tmp_path / "ours") as cluster:
        data_port = split_address(cluster.free_address())
        nodes = [
            cluster.node("--transport", "tcp", *flags, listen=True, host_memory="64MiB")
            for flags in ([], ["--data-port", data_port[1]])
        ]
        holder, receiver = (Side(node, tmp_path / "ours/node") for node in nodes)
        tokens = holder.store(4)
        assert receiver.fetch(holder.node.address, tokens).result().chunks == receiver.load(tokens) == 4

        def greet(role):
            with ssl_context(tmp_path / role, server=False).wrap_socket(socket.create_connection(data_port, 20)) as one:
                frames.expect(one, frames.GREETING)

        greet("ours/node")
        for role in ("ours/gateway", "ours/admin", "theirs/node"):
            with pytest.raises((ConnectionError, ssl.SSLError)):
                greet(role)
        with socket.create_connection(data_port, 20) as plain:
            plain.sendall(frames.HEADER.pack(bytes(16), 0, 1))
            assert is_closed(plain) or frames.GREETING[1:] not in plain.recv(100)

        with socket.create_server(("127.0.0.1", 0)) as impostor:
            impostor.settimeout(20)
            target = TcpTarget(address=f"127.0.0.1:{impostor.getsockname()[1]}", token=bytes(16))
            push = holder.peer.Fetch(FetchRequest(tcp=target))
            accepted = ssl_context(tmp_path / "ours/gateway", server=True).wrap_socket(impostor.accept()[0], True)
            with accepted, pytest.raises(grpc.RpcError, match="not a node's"):
                list(push)
        holder.client.close()
        receiver.client.close()
