"""Cluster members without tiers: a node's real reporter over a dict, and a reader of what a controller knows."""

import asyncio
import secrets
import threading

import grpc

from kvmesh_api.channels import network_channel
from kvmesh_api.hashes import hash_tokens, split_hashes
from kvmesh_api.keys import namespace_digests
from kvmesh_api.v1.controller_pb2 import LocateRequest
from kvmesh_api.v1.controller_pb2_grpc import ControllerServiceStub
from kvmesh_api.v1.model_pb2 import DISK, HOST, LayerGroup, Model, Namespace
from kvmesh_node.membership.reporter import Reporter

MODEL = Model(name="model", weights="w", chunk_tokens=1, world=1, groups=[LayerGroup(block_tokens=1)])
"""A token is a chunk, so a prompt of n tokens names n keys."""


def keys_of(tokens, model=MODEL, namespace=0, **naming):
    digest = namespace_digests(model)[namespace]
    return [digest + one for one in split_hashes(hash_tokens(tokens, model.chunk_tokens, **naming).hashes)]


class Stock:
    """What a node has."""

    def __init__(self):
        self.tiers, self.models, self.statuses = {}, [MODEL], []

    def tier_of(self, key):
        return self.tiers.get(key, 0)

    def host_keys(self):
        return [key for key, tier in self.tiers.items() if tier == HOST]

    def disk_keys(self):
        return [key for key, tier in self.tiers.items() if tier == DISK]

    def namespaces(self):
        return [Namespace(model=model) for model in self.models]

    def engines(self):
        return self.statuses

    def set(self, keys, tier, changed):
        for key in keys:
            self.tiers[key] = tier
            if not tier:
                del self.tiers[key]
            changed(key)


class Members:
    """Runs reporters on a loop of their own, so that tests can stay synchronous."""

    def __init__(self):
        self.all = []
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        for member in self.all:
            member.leave()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def add(self, name, controllers, **options):
        self.all.append(Member(self, name, [one.address for one in controllers], **options))
        return self.all[-1]

    def run(self, function, *arguments):
        async def call():
            result = function(*arguments)
            return await result if asyncio.iscoroutine(result) else result

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result(60)


class Member:
    def __init__(self, members, name, controllers, address="127.0.0.1:1", tls=None):
        self.name, self.stock, self._run = name, Stock(), members.run
        self.reporter = Reporter(
            controllers, tls, node=name, address=address, boot_id=secrets.token_hex(8), contents=self.stock
        )
        self._run(self.reporter.start)

    def set(self, keys, tier=HOST):
        self._run(self.stock.set, keys, tier, self.reporter.changed)

    def locate(self, keys):
        hashes = b"".join(key[16:] for key in keys)
        return self._run(self.reporter.locate, [keys[0][:16]], hashes, 0.6)

    def leave(self):
        self._run(self.reporter.leave, 5)


def placement(controller, tokens, tls=None):
    """What a controller says of a prompt's chunks: each holder's tiers. None if it does not answer."""
    with network_channel(controller.address, tls, "controller") as channel:
        try:
            answer = ControllerServiceStub(channel).Locate(LocateRequest(model=MODEL.name, tokens=tokens), timeout=5)
        except grpc.RpcError as error:
            return {} if error.code() is grpc.StatusCode.NOT_FOUND else None
    return {holding.node: holding.tiers for holding in answer.holdings}


def agree(controllers, members, tokens, tls=None):
    """Whether every controller's placement of a prompt is the union of what the members have."""
    keys = keys_of(tokens)
    truth = {member.name: bytes(map(member.stock.tier_of, keys)) for member in members}
    truth = {name: tiers for name, tiers in truth.items() if any(tiers)}
    return all(placement(controller, tokens, tls) == truth for controller in controllers)
