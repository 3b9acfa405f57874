"""A disk tier with a real arena and host tier, and no node around it. A chunk's bytes are a function of its key."""

import asyncio
import contextlib
import functools
import hashlib
import time

from prometheus_client import REGISTRY

from kvmesh_node.core.tier import MemoryTier
from kvmesh_node.disk.tier import DiskTier
from kvmesh_ops.arena import Arena

KIB, MIB = 1 << 10, 1 << 20
TENANT = b"tenant-1"


def in_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


def keys_of(prompt, count):
    return [b"namespace-digest" + hashlib.sha256(f"{prompt} {at}".encode()).digest()[:16] for at in range(count)]


def bytes_of(key, size_bytes):
    pattern = hashlib.shake_128(key).digest(1021)  # a prime, so that no two pages are alike
    return (pattern * (size_bytes // len(pattern) + 1))[:size_bytes]


def errors(kind):
    return REGISTRY.get_sample_value("kvmesh_disk_errors_total", {"kind": kind})


def slabs_in(directory):
    return sorted(directory.glob("kvmesh-v1-slab-*"))


def allocated_bytes(directory):
    return sum(path.stat().st_blocks * 512 for path in directory.iterdir())


async def eventually(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


class Rig:
    def __init__(self, directories, capacity_bytes, host_bytes, segment_bytes):
        self.now_s = 0.0
        self.announced = {}
        self.arena = Arena.create(host_bytes)
        self.host = MemoryTier(host_bytes, segment_bytes, "lru", time.monotonic)
        while self.host.ready_bytes < host_bytes:
            self.host.grow()
        self.disk = DiskTier(
            directories,
            capacity_bytes,
            self.arena,
            self.host,
            self.announced.__setitem__,
            lambda: None,
            lambda: self.now_s,
        )

    def put(self, keys, size_bytes, chained=True):
        """Store a prompt as a node would."""
        for parent, key in zip([b"", *keys], keys, strict=False):
            if key in self.host.chunks:
                continue
            chunk = self.host.reserve(key, parent[16:], TENANT, size_bytes, chained=chained)
            data = bytes_of(key, size_bytes)
            for view in self.arena.views(chunk.extents):
                view[:], data = data[: len(view)], data[len(view) :]
            self.host.commit(chunk)
            self.disk.write_behind(chunk)

    async def settle(self):
        await self.disk.drain()

    async def store(self, keys, size_bytes, chained=True):
        """Leave a prompt on disk alone."""
        self.put(keys, size_bytes, chained)
        await self.settle()
        for key in keys:
            self.host.remove(key)

    async def load(self, keys, size_bytes):
        """Which of the chunks can be read. Those that can must be right."""
        chunks = [self.host.reserve(key, b"", TENANT, size_bytes) for key in keys]
        for chunk in chunks:
            for view in self.arena.views(chunk.extents):
                view[:] = bytes(len(view))
        results = await asyncio.gather(*map(self.disk.read, chunks))
        for chunk, loaded in zip(chunks, results, strict=True):
            assert not loaded or b"".join(self.arena.views(chunk.extents)) == bytes_of(chunk.key, size_bytes)
            self.host.abort(chunk)
        return results

    def present(self, keys):
        return [key in self.disk for key in keys]


@contextlib.asynccontextmanager
async def opened(*directories, capacity_bytes=64 * MIB, host_bytes=16 * MIB, segment_bytes=16 * MIB):
    rig = Rig(directories, capacity_bytes, host_bytes, segment_bytes)
    with contextlib.closing(rig.arena):
        await rig.disk.open()
        try:
            yield rig
        finally:
            await rig.disk.close(20)
        assert rig.host.holds == 0
        rig.host.check()
