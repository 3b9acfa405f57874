import os
import subprocess
import sys
from pathlib import Path

import pytest

from kvmesh_ops import numa
from kvmesh_ops.arena import Arena
from kvmesh_ops.mapping import Mapping
from kvmesh_ops.memory_limit import memory_limit

MIB = 1 << 20


@pytest.fixture
def arena():
    arena = Arena.create(16 * MIB, near_gpu=True)
    yield arena
    arena.close()


def mapped_starts():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {int(line.split("-")[0], 16) for line in lines if "kvmesh-arena" in line}


def resident_bytes(address):
    entry = Path("/proc/self/smaps").read_text().split(f"\n{address:x}-")[1]
    return int(entry.split("Rss:")[1].split()[0]) << 10


def test_memory_comes_only_with_touch_which_keeps_what_was_written(arena):
    assert os.fstat(arena.fd).st_blocks == 0
    arena.views([(5, 3)])[0][:] = b"abc"
    arena.touch(0, 4 * MIB)
    assert os.fstat(arena.fd).st_blocks * 512 == 4 * MIB
    assert os.pread(arena.fd, 5, 4) == b"\0abc\0"


def test_both_sides_map_the_arena_where_huge_pages_can_lie(arena):
    mapping = Mapping(os.dup(arena.fd), arena.size_bytes, MIB)
    assert arena.address % (2 * MIB) == mapping.address % (2 * MIB) == 0
    mapping.close()


def test_a_client_cannot_resize_the_arena(arena):
    for size_bytes in (0, 32 * MIB):
        with pytest.raises(PermissionError):
            os.ftruncate(arena.fd, size_bytes)


def test_bytes_outside_the_arena_are_refused(arena):
    with pytest.raises(ValueError, match="outside"):
        arena.touch(15 * MIB, 2 * MIB)
    with pytest.raises(ValueError, match="smaller"):
        Mapping(os.dup(arena.fd), 32 * MIB, MIB)


def test_the_arena_is_unmapped_with_its_last_view(arena):
    (view,) = arena.views([(0, 1)])
    arena.close()
    view[0] = 1
    del view
    assert arena.address not in mapped_starts()


def test_an_arena_over_the_memory_limit_is_refused():
    with pytest.raises(ValueError, match=r"1048576.00 GiB is larger than the memory limit of \d+"):
        Arena.create(1 << 50)


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/pod/box", {"pod/memory.max": "1000", "pod/box/memory.max": "max"}),
        ("0::/", {"memory.max": "1000"}),
        ("4:memory:/seen/from/the/host\n0::/", {"memory/memory.limit_in_bytes": "1000"}),
    ],
)
def test_the_tightest_cgroup_limit_counts(tmp_path, membership, limits):
    files = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory_limit(tmp_path) == (1000, "the cgroup's memory limit")


def test_memory_prefers_the_numa_node_of_the_gpus(arena, tmp_path):
    for name, node in {"0000:01:00.0": 0, "0000:02:00.0": -1}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "numa_node").write_text(f"{node}\n")
    assert numa.gpu_numa_nodes(tmp_path) == {0}
    if not numa.prefer(arena.address, arena.size_bytes, {0}):
        pytest.skip("this system refuses memory policies")
    assert f"{arena.address:x} prefer:0" in Path("/proc/self/numa_maps").read_text()


def test_a_mapping_faults_in_only_what_was_announced(arena):
    mapping = Mapping(os.dup(arena.fd), arena.size_bytes, 4 * MIB)
    address = mapping.address
    for ready_bytes in (4 * MIB, 12 * MIB):
        mapping.prepare(ready_bytes, "cpu")
        mapping.wait_prepared()
        assert resident_bytes(address) == ready_bytes
    mapping.prepare(16 * MIB, "cpu")
    mapping.close()
    mapping.close()
    assert address not in mapped_starts()


FORK = """
import os
from pathlib import Path
from kvmesh_ops.arena import Arena
from kvmesh_ops.mapping import Mapping

arena = Arena.create(4096)
mappings = [Mapping(os.dup(arena.fd), 4096, 4096, device) for device in ("", "GPU-0")]
arena.close()
if os.fork() == 0:
    files = [os.readlink(path) for path in Path("/proc/self/fd").iterdir() if path.exists()]
    inherited = "kvmesh-arena" in Path("/proc/self/maps").read_text() + "".join(files)
    for mapping in mappings:
        mapping.close()
    os._exit(inherited)
assert os.wait()[1] == 0
assert mappings[0].address
"""


def test_a_forked_child_keeps_no_arena_alive():
    subprocess.run([sys.executable, "-c", FORK], check=True)
