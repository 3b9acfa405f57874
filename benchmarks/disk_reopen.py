"""How long a node takes to start on a disk tier of a million chunks, with nothing in the page cache."""

import argparse
import asyncio
import os
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.report import Figure, publish
from benchmarks.workload import seconds
from kvmesh_api.hashes import HASH_BYTES, tenant_of
from kvmesh_api.keys import NAMESPACE_BYTES
from kvmesh_api.v1.model_pb2 import DISK
from kvmesh_cli.local import LocalCluster
from kvmesh_node.core.tier import MemoryTier
from kvmesh_node.disk.tier import DiskTier
from kvmesh_ops.arena import Arena

CHUNK_BYTES = 1024
PROMPT_CHUNKS = 100
HOST_BYTES = 64 << 20
DISK_BYTES = 1 << 40


async def fill(directory: Path, chunks: int) -> None:
    """Through the node's own disk tier, without the client, which would only make this slower."""
    host = MemoryTier(HOST_BYTES, HOST_BYTES, "lru", time.monotonic)
    host.grow()
    written = asyncio.Event()
    disk = DiskTier([directory], DISK_BYTES, Arena.create(HOST_BYTES), host, lambda key, present: None, written.set)
    await disk.open()
    namespace, tenant, parent = os.urandom(NAMESPACE_BYTES), tenant_of(""), b""
    for at in range(chunks):
        key = namespace + os.urandom(HASH_BYTES)
        chunk = host.reserve(key, parent if at % PROMPT_CHUNKS else b"", tenant, CHUNK_BYTES)
        assert chunk
        host.commit(chunk)
        disk.write_behind(chunk)
        parent = key[NAMESPACE_BYTES:]
        while at - len(disk) > 1000:
            written.clear()
            await written.wait()
    await disk.close(60)


def drop_from_page_cache(directory: Path) -> None:
    for path in directory.iterdir():
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def start_on(directory: Path, chunks: int) -> tuple[float, int]:
    """The seconds until a new node is ready, and its resident bytes then."""
    with LocalCluster() as cluster:
        start_s = seconds(lambda: cluster.node("--disk", directory, "--disk-size", DISK_BYTES, host_memory="1MiB"))
        (node,) = cluster.processes
        with node.admin() as admin:
            assert [tier.chunks for tier in admin.status().nodes[0].tiers if tier.tier == DISK] == [chunks]
        return start_s, psutil.Process(node.pid).memory_info().rss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunks", type=int, default=1_000_000, help="each takes 4 KiB of disk")
    parser.add_argument("--directory", help="on the drive to measure; the temporary directory by default")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.directory) as name:
        directory = Path(name)
        empty_s, empty_bytes = start_on(directory, 0)
        asyncio.run(fill(directory, options.chunks))
        drop_from_page_cache(directory)
        full_s, full_bytes = start_on(directory, options.chunks)
    figures = [
        Figure(f"Start with {options.chunks:,} chunks on disk", full_s, "s", target=10, lower_is_better=True),
        Figure("Start with none", empty_s, "s"),
        Figure("Memory for each chunk on disk", (full_bytes - empty_bytes) / options.chunks, "bytes"),
    ]
    publish("disk_reopen", figures)


if __name__ == "__main__":
    main()
