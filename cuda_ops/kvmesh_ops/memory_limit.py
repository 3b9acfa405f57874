"""How much memory this process may use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def memory_limit(root: Path = Path("/")) -> tuple[int, str]:
    """The tightest limit in bytes, and a few words on what sets it."""
    ram_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [(ram_bytes, "the machine's RAM")]
    for path in _cgroup_limit_files(root):
        with suppress(OSError, ValueError):  # absent, or "max"
            limits.append((int(path.read_text()), "the cgroup's memory limit"))
    return min(limits)


def _cgroup_limit_files(root: Path) -> Iterator[Path]:
    """Our cgroup's and its ancestors'. A container sees its own at the top of the mount."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        path = Path(group.lstrip("/"))
        yield from (mount / ancestor / name for ancestor in (path, *path.parents))
