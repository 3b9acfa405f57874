"""Bugs that the checker must catch. `python -m faults.plants BUG python -m kvmesh_cli ...` runs a server with one."""

import asyncio
import sys


def expiring_holds():
    """A reader's holds are taken back after a while, as if a timeout proved that it had stopped."""
    from kvmesh_node.paths.reader import Reader

    grant = Reader.next

    def expire(reader, batch):
        if reader.batch is batch:
            reader._release(batch)
            reader.batch = []

    async def granting(reader, *arguments):
        chunks = await grant(reader, *arguments)
        asyncio.get_running_loop().call_later(1, expire, reader, reader.batch)
        return chunks

    Reader.next = granting


def skipped_checksum():
    """What is read from disk is believed."""
    from types import SimpleNamespace

    from kvmesh_node.disk.reader import Reader

    judge = Reader._judge

    def trusting(reader, read):
        read.hash = SimpleNamespace(intdigest=lambda: read.record.checksum)
        return judge(reader, read)

    Reader._judge = trusting


def ignored_boot_id():
    """A controller takes a restarted node for the one that it knew."""
    from kvmesh_controller import session

    can_resume = session._can_resume

    async def credulous(store, join, earlier):
        restarted = session.Member.FromString(earlier.value).boot_id != join.boot_id
        return restarted or await can_resume(store, join, earlier)

    session._can_resume = credulous


PLANTS = {plant.__name__: plant for plant in (expiring_holds, skipped_checksum, ignored_boot_id)}

if __name__ == "__main__":
    from kvmesh_cli.__main__ import main

    PLANTS[sys.argv[1]]()
    sys.argv = sys.argv[sys.argv.index("kvmesh_cli") :]
    main()
