"""Input past the stated limits is refused, by a node that has no memory to spare for it."""

import resource

import grpc
import psutil
import pytest

import kvmesh
from kvmesh_api.channels import socket_target
from kvmesh_api.limits import MAX_CHUNKS, MAX_MESSAGE_BYTES, MAX_TOKENS
from kvmesh_api.v1 import admin_pb2 as pb
from kvmesh_api.v1.admin_pb2_grpc import AdminServiceStub
from kvmesh_api.v1.model_pb2 import LayerGroup, Model
from support.pages import Pages, prompt

WIDE = Model(name="m", weights="w", chunk_tokens=1, world=1024, groups=[LayerGroup(block_tokens=1)])


def too_large():
    many = [1] * (MAX_TOKENS + 1)
    yield "Prefetch", pb.PrefetchRequest(model="model", tokens=many)
    yield "Pin", pb.PinRequest(model="model", tokens=many)
    yield "Delete", pb.DeleteRequest(model="model", tokens=many)
    yield "Prefetch", pb.PrefetchRequest(model="model", tokens=[1], salt="s" * 1025)
    yield "Clear", pb.ClearRequest(model="m" * (MAX_MESSAGE_BYTES - 100))
    yield "Clear", pb.ClearRequest(model="m" * (2 * MAX_MESSAGE_BYTES))
    yield "Prefetch", pb.PrefetchRequest(hashed=pb.HashedPrefix(model=WIDE, hashes=bytes(16 * MAX_CHUNKS)))
    yield "StoreProbe", pb.ProbeRequest(end=2**32 - 1)
    yield "Checksum", pb.ChecksumRequest(slots=f"[0,{10**17}]")
    yield "Checksum", pb.ChecksumRequest(slots="1," * (4 << 20) + "1")
    yield "Link", pb.LinkRequest(peers=["127.0.0.1:1"] * 100_000)


def test_each_is_refused_under_a_cap_on_memory_and_the_node_serves_on(cluster):
    node, pages, tokens = cluster.node(host_memory="8MiB"), Pages(), prompt(256)
    with kvmesh.connect(node.socket) as client, grpc.insecure_channel(socket_target(node.socket)) as channel:
        pages.store(cache := pages.register(client), tokens)
        cap_bytes = psutil.Process(node.pid).memory_info().data + (400 << 20)
        resource.prlimit(node.pid, resource.RLIMIT_DATA, (cap_bytes, cap_bytes))
        for name, request in too_large():
            with pytest.raises(grpc.RpcError) as refusal:
                getattr(AdminServiceStub(channel), name)(request, timeout=30)
            assert refusal.value.code() in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED), name
        assert pages.load(cache, tokens) == 256


def test_the_client_refuses_before_it_allocates(client):
    cache = Pages().register(client)
    with pytest.raises(kvmesh.InvalidRequest, match="more than the limit"):
        cache.lookup(range(10**15))
    with pytest.raises(kvmesh.InvalidRequest, match="more than the limit"):
        cache.store(prompt(256), range(10**15))
    with pytest.raises(kvmesh.InvalidRequest, match="the limits are"):
        client.open(WIDE).lookup(prompt(1000))
