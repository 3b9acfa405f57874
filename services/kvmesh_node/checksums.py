"""Checksums of chunks that leave host memory. Each is bound to its key, so another chunk's bytes fail it."""

from collections.abc import Iterable

import xxhash


def hasher(key: bytes) -> xxhash.xxh3_64:
    return xxhash.xxh3_64(key)


def checksum(key: bytes, views: Iterable[memoryview]) -> int:
    running = hasher(key)
    for view in views:
        running.update(view)
    return running.intdigest()
