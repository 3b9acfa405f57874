"""How long a decoder waits after a chunked prefill ends: with chunks sent on as they are computed, and without.

Two nodes on loopback, and the public Python API. The prefill is a pause for each step, since only its pace matters.
"""

import time

import kvmesh
from benchmarks.compare.kvmesh_driver import Node
from benchmarks.report import Figure, publish
from benchmarks.workload import BLOCK_AXIS, BLOCK_TOKENS, GEOMETRIES, Geometry, Pages, median_of, new_prompt
from kvmesh_cli.local import LocalCluster

STEP_TOKENS = 512
STEP_S = 0.1


def decoder_wait_s(prefill: kvmesh.Cache, decode: kvmesh.Cache, pages: Pages, destination: str) -> float:
    tokens = new_prompt(pages.geometry.tokens - 1)  # so that the last block is partial
    pages.wipe()
    for start in range(0, len(tokens), STEP_TOKENS) if destination else ():
        time.sleep(STEP_S)
        if (end := start + STEP_TOKENS) < len(tokens):
            prefill.store(tokens[:end], pages.sources, skip_tokens=start, destination=destination)
    prefill_ended = time.perf_counter()
    ticket = prefill.ticket(tokens)
    prefill.publish(tokens, pages.sources, ticket=ticket, destination=destination)
    pulled = decode.pull(ticket, tokens, pages.targets).result()
    wait_s = time.perf_counter() - prefill_ended
    if pulled != len(tokens):
        raise AssertionError(f"pulled {pulled} of {len(tokens)} tokens")
    pages.verify(len(tokens))
    return wait_s


def measure(geometry: Geometry) -> Figure:
    pages = Pages(geometry)
    with LocalCluster() as cluster:
        nodes = [Node(cluster, listen=True, memory_bytes=5 * geometry.size_bytes // 2) for _ in range(2)]
        with kvmesh.connect(nodes[0].socket) as first, kvmesh.connect(nodes[1].socket) as second:
            prefill, decode = (
                client.register(pages.tensors, model="m", weights="w", block_tokens=BLOCK_TOKENS, block_axis=BLOCK_AXIS)
                for client in (first, second)
            )
            during = median_of(lambda: decoder_wait_s(prefill, decode, pages, second.node_address), rounds=3)
            afterwards = median_of(lambda: decoder_wait_s(prefill, decode, pages, ""), rounds=3)
    name = f"End of prefill to decoder ready, {geometry.name}, {geometry.tokens - 1:,} tokens"
    return Figure(name, during * 1e3, "ms", "all moved afterwards", afterwards * 1e3, target=4, lower_is_better=True)


if __name__ == "__main__":
    publish("hand_off", [measure(geometry) for geometry in GEOMETRIES])
