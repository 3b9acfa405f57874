import asyncio
import errno
import os
import random
import stat
import threading

import pytest

from kvmesh_api.v1.model_pb2 import LayerGroup, Model, Namespace
from kvmesh_node.disk import reader, update
from support.disk_rig import KIB, MIB, TENANT, allocated_bytes, eventually, in_loop, keys_of, opened, slabs_in


@pytest.fixture
def gate(monkeypatch):
    """Stops a function of the tier's threads until the test lets it go."""

    def install(module, name):
        reached, go_on, real = threading.Event(), threading.Event(), getattr(module, name)

        def slow(*args):
            reached.set()
            assert go_on.wait(20)
            return real(*args)

        monkeypatch.setattr(module, name, slow)
        return reached, go_on

    return install


@pytest.mark.parametrize("size_bytes", [1, KIB, 4 * KIB, 4 * KIB + 1, 300_000, 9 * MIB + 5])
@in_loop
async def test_chunks_come_back_after_a_restart(tmp_path, size_bytes):
    keys = keys_of("a", 3)
    # Segments of 7 MiB cut the largest chunks into several extents.
    sizes = {"host_bytes": 35 * MIB, "segment_bytes": 7 * MIB}
    async with opened(tmp_path, **sizes) as rig:
        rig.put(keys, size_bytes)  # closing drains
    assert rig.announced == dict.fromkeys(keys, True)
    before = rig.disk.status()
    async with opened(tmp_path, **sizes) as rig:
        assert rig.disk.status().cached_bytes == before.cached_bytes
        assert await rig.load(keys, size_bytes) == [True] * 3
        assert [rig.disk.describe(key) for key in keys[:2]] == [(b"", TENANT), (keys[0][16:], TENANT)]
        assert await rig.load(keys[:1], size_bytes + 1) == [False]
        assert not rig.announced


@in_loop
async def test_a_file_system_without_direct_io_works(tmp_path, monkeypatch):
    real_open, refused = os.open, []

    def no_direct(path, flags, *args, **kwargs):
        if flags & os.O_DIRECT:
            refused.append(path)
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(path, flags, *args, **kwargs)

    monkeypatch.setattr(os, "open", no_direct)
    async with opened(tmp_path) as rig:
        await rig.store(keys_of("a", 4), 5000)
        assert all(await rig.load(keys_of("a", 4), 5000))
    assert len(refused) == 1


@in_loop
async def test_a_prompt_is_striped_and_directories_may_be_reordered(tmp_path):
    drives, keys = [tmp_path / name for name in "abc"], keys_of("a", 30)
    async with opened(*drives) as rig:
        await rig.store(keys, 64 * KIB)
    assert all(10 * 64 * KIB <= allocated_bytes(drive) < 11 * 64 * KIB for drive in drives)
    async with opened(*reversed(drives)) as rig:
        assert all(await rig.load(keys, 64 * KIB))


@in_loop
async def test_files_are_private_and_hold_nothing_else_from_the_arena(tmp_path):
    directory = tmp_path / "new"
    async with opened(directory) as rig:
        rig.arena.views([(0, 16 * MIB)])[0][:] = b"SECRET!!" * (2 * MIB)
        await rig.store(keys_of("a", 2), KIB)
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in directory.iterdir()} == {0o600}
    assert b"SECRET" not in slabs_in(directory)[0].read_bytes()


@in_loop
async def test_layouts_are_remembered_within_a_bound(tmp_path):
    model = Model(name="m", weights="w", world=1000, chunk_tokens=256, groups=[LayerGroup(block_tokens=16)])
    namespaces = [Namespace(model=model, rank=rank, chunk_bytes=KIB, tensors="t" * 200) for rank in range(1000)]
    async with opened(tmp_path, capacity_bytes=MIB) as rig:
        for namespace in namespaces:
            rig.disk.remember(namespace)
    async with opened(tmp_path, capacity_bytes=MIB) as rig:
        kept = rig.disk.namespaces()
    assert 100 < len(kept) < 1000
    assert kept == namespaces[-len(kept) :]


@in_loop
async def test_eviction_keeps_what_is_used_and_takes_tails_first(tmp_path):
    used, idle = keys_of("used", 5), keys_of("idle", 8)
    async with opened(tmp_path, capacity_bytes=MIB) as rig:
        await rig.store(used, 64 * KIB)
        await rig.store(idle, 64 * KIB)
        rig.disk.touch(used)
        await rig.store(keys_of("new", 5), 64 * KIB)
        assert all(rig.present(used + keys_of("new", 5)))
        assert rig.present(idle) == [True] * 5 + [False] * 3
        assert [rig.announced[key] for key in idle] == rig.present(idle)
        assert rig.disk.evictions == 3


@in_loop
async def test_a_prompt_larger_than_the_disk_keeps_its_head(tmp_path):
    keys = keys_of("long", 40)
    async with opened(tmp_path, capacity_bytes=MIB) as rig:
        await rig.store(keys, 64 * KIB)
        assert rig.present(keys) == [True] * 15 + [False] * 25
        await rig.store(keys_of("huge", 1), 2 * MIB)
        assert len(rig.disk) == 15


@in_loop
async def test_a_sliding_window_keeps_its_tail(tmp_path):
    keys = keys_of("window", 40)
    async with opened(tmp_path, capacity_bytes=MIB, host_bytes=4 * MIB) as rig:
        await rig.store(keys, 64 * KIB, chained=False)
        assert rig.present(keys) == [False] * 25 + [True] * 15


@in_loop
async def test_a_prefix_that_fell_off_the_disk_is_written_again_before_its_child(tmp_path):
    keys = keys_of("chat", 6)
    async with opened(tmp_path, capacity_bytes=MIB) as rig:
        rig.put(keys[:5], 64 * KIB)
        await rig.store(keys_of("flood", 15), 64 * KIB)
        await rig.store(keys_of("another flood", 15), 64 * KIB)
        assert not any(rig.present(keys))
        await rig.store(keys, 64 * KIB)
        assert all(await rig.load(keys, 64 * KIB))


@pytest.mark.parametrize("seed", range(3))
@in_loop
async def test_mixed_traffic_stays_within_the_size_and_strands_nothing(tmp_path, seed):
    rng, drives = random.Random(seed), [tmp_path / "a", tmp_path / "b"]
    prompts = [(keys_of(at, rng.randint(1, 30)), [KIB, 20_000, 150_000][at % 3]) for at in range(20)]
    for capacity_bytes in (4 * MIB, 2 * MIB, 3 * MIB):
        async with opened(*drives, capacity_bytes=capacity_bytes) as rig:
            for _ in range(30):
                keys, size_bytes = rng.choice(prompts)
                assert await rig.load(keys, size_bytes) == rig.present(keys)
                await rig.store(keys[: rng.randint(1, len(keys))], size_bytes)
                status = rig.disk.status()
                assert status.cached_bytes + status.free_bytes == capacity_bytes
                # The file system adds blocks of its own, to map a file with many holes.
                slack_bytes = 4 * KIB * sum(len(slabs_in(drive)) for drive in drives)
                assert sum(map(allocated_bytes, drives)) <= status.cached_bytes + slack_bytes
                assert all(rig.present(keys) == sorted(rig.present(keys), reverse=True) for keys, _ in prompts)
            assert rig.disk.evictions


@in_loop
async def test_removal_erases_the_bytes_and_then_the_file(tmp_path):
    keys = keys_of("a", 4)
    async with opened(tmp_path) as rig:
        await rig.store(keys, 64 * KIB)
        assert rig.disk.remove(keys[1])
        assert not rig.disk.remove(keys[1])
        await rig.disk.sync()
        data = slabs_in(tmp_path)[0].read_bytes()
        assert keys[1] not in data
        assert data[-3 * 64 * KIB : -2 * 64 * KIB] == bytes(64 * KIB)
        for key in keys:
            rig.disk.remove(key)
        await rig.disk.sync()
        assert not slabs_in(tmp_path)


@pytest.mark.parametrize("tier", ["host", "disk"])
@in_loop
async def test_a_chunk_removed_in_mid_write_does_not_stay(tmp_path, gate, tier):
    keys = keys_of("a", 2)
    async with opened(tmp_path) as rig:
        reached, go_on = gate(update, "_write_run")
        rig.put(keys, KIB)
        await eventually(reached.is_set)
        getattr(rig, tier).remove(keys[1])
        go_on.set()
        await rig.disk.sync()
        assert rig.present(keys) == [True, False]
        assert keys[1] not in slabs_in(tmp_path)[0].read_bytes()


@in_loop
async def test_a_stalled_disk_holds_little_and_never_blocks_a_store(tmp_path, gate):
    async with opened(tmp_path, host_bytes=MIB) as rig:
        reached, go_on = gate(update, "_write_run")
        rig.put(keys_of(0, 16), 16 * KIB)
        await eventually(reached.is_set)
        for prompt in range(1, 20):
            rig.put(keys_of(prompt, 16), 16 * KIB)
        assert rig.host.holds == 4
        go_on.set()
        await rig.settle()
        assert all(rig.present(keys_of(19, 16)))
        assert not any(rig.present(keys_of(5, 16)))


@in_loop
async def test_a_cancelled_read_ends_only_once_its_thread_has(tmp_path, gate):
    (key,) = keys_of("a", 1)
    async with opened(tmp_path) as rig:
        await rig.store([key], KIB)
        reached, go_on = gate(reader, "read_all")
        chunk = rig.host.reserve(key, b"", TENANT, KIB)
        read = asyncio.create_task(rig.disk.read(chunk))
        await eventually(reached.is_set)
        for _ in range(3):
            read.cancel()
            await asyncio.sleep(0)
        assert not read.done()
        go_on.set()
        with pytest.raises(asyncio.CancelledError):
            await read
        rig.host.abort(chunk)


@in_loop
async def test_a_drive_that_hangs_is_given_no_more_reads(tmp_path, gate):
    keys = keys_of("a", 2)
    async with opened(tmp_path) as rig:
        await rig.store(keys, KIB)
        reached, go_on = gate(reader, "read_all")
        hanging = asyncio.create_task(rig.load(keys[:1], KIB))
        await eventually(reached.is_set)
        rig.now_s += 6
        assert await rig.load(keys[1:], KIB) == [False]
        go_on.set()
        assert await hanging == [True]
        assert await rig.load(keys[1:], KIB) == [True]


@pytest.mark.parametrize("length", [1, 2, 3])
@in_loop
async def test_hashes_that_form_a_loop_cannot_stay_for_ever(tmp_path, length):
    keys = keys_of("loop", length)
    async with opened(tmp_path, capacity_bytes=MIB) as rig:
        for at, key in enumerate(keys):
            chunk = rig.host.reserve(key, keys[at - 1][16:], TENANT, 64 * KIB)
            rig.host.commit(chunk)
            rig.disk.write_behind(chunk)
        await rig.settle()
        await rig.store(keys_of("flood", 15), 64 * KIB)
        assert all(rig.present(keys_of("flood", 15)))
        assert not any(rig.present(keys))
