"""Checks that move real bytes. They use names of their own, and touch no engine's chunks."""

import secrets
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

import kvmesh
from kvmesh_api.admin import Admin
from kvmesh_api.limits import CHUNK_TOKENS
from kvmesh_api.v1.admin_pb2 import NodeStatus
from kvmesh_cli.doctor.finding import Finding

_MODEL = "kvmesh-doctor"
_SPREAD_DEADLINE_S = 5.0
_LOOK_CLOSER = "read the node's log; in `kvmesh status`, its host tier must have room that is not held or pinned"


def check_as_an_engine(admin: Admin, socket: Path) -> Finding:
    """Attach, map the arena, store a chunk and load it into another block."""
    pages = np.zeros((2, CHUNK_TOKENS, 64), np.uint8)
    pages[0] = np.random.default_rng().integers(1, 256, pages.shape[1:])
    tokens, salt = list(range(CHUNK_TOKENS)), secrets.token_hex()
    try:
        with kvmesh.connect(socket) as client:
            cache = client.register([pages], model=_MODEL, weights="none", block_tokens=CHUNK_TOKENS, token_axis=1)
            if not cache.store(tokens, [0], salt=salt).result():
                return Finding("round trip", "fail", "the node dropped a store", _LOOK_CLOSER)
            with cache.lookup(tokens, salt=salt) as hit:
                cache.retrieve(hit, [1]).result()
        admin.delete(_MODEL, salt=salt)
    except kvmesh.Error as error:
        return Finding("round trip", "fail", str(error), "read the node's log, and run the node's release of kvmesh")
    if not np.array_equal(pages[0], pages[1]):
        return Finding("round trip", "fail", "a chunk that was stored did not come back", _LOOK_CLOSER)
    return Finding("round trip", "ok", "a client stored a chunk and loaded the same bytes")


def check_ring(admin: Admin, nodes: Sequence[NodeStatus]) -> Iterator[Finding]:
    """Each node loads a probe that the one before it stored."""
    seeds = [secrets.randbits(64) for _ in nodes]
    for holder, reader, seed in zip(nodes, [*nodes[1:], *nodes[:1]], seeds, strict=True):
        path = f"stored on {holder.name} and loaded on {reader.name}"
        try:
            with _admin_of(admin, holder) as first, _admin_of(admin, reader) as second:
                arrived = bool(first.store_probe(0, CHUNK_TOKENS, seed=seed).tokens) and _arrives(second, seed)
        except kvmesh.Error as error:
            fix = "run this where the nodes' --advertise addresses can be reached, with the admin certificate"
            yield Finding("round trip", "fail", f"a probe could not be {path}: {error}", fix)
            continue
        if arrived:
            yield Finding("round trip", "ok", f"a probe was {path}")
        else:
            fix = f"run `kvmesh link check {reader.address} --address {holder.address}`, which gives the cause"
            yield Finding("round trip", "fail", f"a probe could not be {path}", fix)


def _admin_of(admin: Admin, node: NodeStatus) -> Admin:
    return Admin(address=node.address or admin.targets[0], tls=admin.tls, timeout=admin.timeout)


def _arrives(reader: Admin, seed: int) -> bool:
    # The controller hears of a store a moment after it is acknowledged.
    deadline = time.monotonic() + _SPREAD_DEADLINE_S
    while not reader.retrieve_probe(0, CHUNK_TOKENS, seed=seed).tokens:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True
