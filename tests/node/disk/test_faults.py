import asyncio
import contextlib
import errno
import os
import random
import shutil
import threading
import time

import pytest

from kvmesh_api.errors import InvalidRequest, Unavailable
from kvmesh_api.v1.model_pb2 import LayerGroup, Model, Namespace
from kvmesh_node.disk import reader, tier, update, writer
from kvmesh_node.disk.drive import RETRY_S
from kvmesh_node.disk.format import RECORD_BYTES, file_name, unpack_record
from support.disk_rig import KIB, MIB, Rig, errors, eventually, in_loop, keys_of, opened, slabs_in

KEYS = keys_of("a", 8)
SIZE = 8 * KIB
TABLE = 64 * KIB


@pytest.fixture(autouse=True)
def _inspect_often(monkeypatch):
    monkeypatch.setattr(tier, "INSPECT_S", 0.02)


def overwrite(path, position, data):
    with path.open("r+b") as file:
        file.seek(position)
        file.write(data)


def contents(directory):
    return {path.name: (path.read_bytes(), path.lstat().st_mtime_ns) for path in directory.iterdir() if path.is_file()}


def swap_two_chunks(path):
    data = path.read_bytes()
    overwrite(path, TABLE, data[TABLE + SIZE : TABLE + 2 * SIZE] + data[TABLE : TABLE + SIZE])


DAMAGE = {
    "flip": (lambda path: overwrite(path, TABLE + 3 * SIZE + 9, b"??"), {3}),
    "swap": (swap_two_chunks, {0, 1}),
    "truncate": (lambda path: os.truncate(path, TABLE + 5 * SIZE + 100), {5, 6, 7}),
    "delete": (os.unlink, set(range(8))),
}


@pytest.mark.parametrize("kind", DAMAGE)
@in_loop
async def test_damage_is_a_miss_a_count_and_one_log_line(tmp_path, caplog, kind):
    damage, lost = DAMAGE[kind]
    expected, before = [at not in lost for at in range(8)], errors("damaged")
    async with opened(tmp_path) as rig:
        await rig.store(KEYS, SIZE)
        damage(slabs_in(tmp_path)[0])
        assert await rig.load(KEYS, SIZE) == expected == rig.present(KEYS)
        assert errors("damaged") == before + len(lost)
        await rig.store(KEYS, SIZE)
        assert all(await rig.load(KEYS, SIZE))
    assert len(caplog.records) == 1


@in_loop
async def test_a_deleted_file_is_noticed_without_a_read(tmp_path):
    async with opened(tmp_path) as rig:
        await rig.store(KEYS, SIZE)
        slabs_in(tmp_path)[0].unlink()
        await eventually(lambda: not len(rig.disk))
        assert not any(rig.announced.values())


@in_loop
async def test_fuzzed_files_give_right_bytes_or_a_miss(tmp_path):
    clean, model = tmp_path / "clean", Model(name="m", weights="w", world=1, chunk_tokens=16)
    model.groups.append(LayerGroup(block_tokens=16))
    namespace = Namespace(model=model, chunk_bytes=5000)
    sizes = {"capacity_bytes": MIB, "host_bytes": MIB}
    async with opened(clean, **sizes) as rig:
        rig.disk.remember(namespace)
        await rig.store(KEYS, 5000)
    loaded = 0
    for seed in range(60):
        rng, directory = random.Random(seed), shutil.copytree(clean, tmp_path / str(seed))
        for path in sorted(directory.iterdir()):
            data = bytearray(path.read_bytes())
            for _ in range(rng.randint(0, 4)):
                at, length = rng.randrange(rng.choice([8 * RECORD_BYTES, len(data) + 1])), rng.choice([1, 128, 5000])
                source = rng.randrange(8) * RECORD_BYTES
                if rng.random() < 0.3:
                    at -= at % RECORD_BYTES
                patches = [rng.randbytes(length), bytes(length), data[source : source + length], b""]
                data[at : at + length] = rng.choice(patches)
            path.write_bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.2 else data)
        async with opened(directory, **sizes) as rig:
            assert set(rig.disk.keys()) <= set(KEYS), seed
            assert rig.disk.namespaces() in ([], [namespace]), seed
            loaded += sum(await rig.load(KEYS, 5000))
            await rig.store(KEYS, 5000)
            assert all(await rig.load(KEYS, 5000)), seed
    assert 0 < loaded < 60 * len(KEYS)


@in_loop
async def test_a_crash_between_any_two_writes_leaves_only_whole_chunks(tmp_path, monkeypatch):
    live, crashes, real = tmp_path / "live", [], update.write_all

    def copy_then_write(*args):
        crashes.append(shutil.copytree(live, tmp_path / str(len(crashes))))
        real(*args)

    prompts = [keys_of(prompt, 20) for prompt in range(3)]
    sizes = {"capacity_bytes": 128 * KIB, "host_bytes": MIB}
    async with opened(live, **sizes) as rig:
        monkeypatch.setattr(update, "write_all", copy_then_write)
        for keys in prompts:
            await rig.store(keys[: 20 if keys is prompts[0] else 3], KIB)
        monkeypatch.setattr(update, "write_all", real)
        assert rig.disk.evictions
    before = errors("damaged")
    for directory in crashes:
        async with opened(directory, **sizes) as rig:
            assert all(await rig.load(rig.disk.keys(), KIB))
    assert errors("damaged") == before


@in_loop
async def test_a_vanished_directory_costs_only_its_own_chunks_and_may_return(tmp_path, caplog):
    lost, kept, before = tmp_path / "lost", tmp_path / "kept", errors("vanished")
    async with opened(lost, kept) as rig:
        await rig.store(KEYS, SIZE)
        lost.rename(tmp_path / "away")
        await eventually(lambda: "is gone" in rig.disk.status().error)
        assert sum(await rig.load(KEYS, SIZE)) == 4
        await rig.store(keys_of("b", 4), SIZE)
        assert all(await rig.load(keys_of("b", 4), SIZE))
        assert not lost.exists()
        (tmp_path / "away").rename(lost)
        await eventually(lambda: not rig.disk.status().error)
        assert all(await rig.load(KEYS, SIZE))
    assert errors("vanished") == before + 1
    assert len(caplog.records) == 1


@in_loop
async def test_a_failing_drive_rests_and_admits_that_it_could_not_erase(tmp_path, monkeypatch, caplog):
    def broken(*args):
        raise OSError(errno.EROFS, "Read-only file system")

    async with opened(tmp_path) as rig:
        await rig.store(KEYS, SIZE)
        with monkeypatch.context() as patch:
            patch.setattr(update, "write_all", broken)
            rig.disk.remove(KEYS[-1])
            with pytest.raises(Unavailable, match="Read-only"):
                await rig.disk.sync()
            assert all(await rig.load(KEYS[:-1], SIZE))
        rig.now_s += RETRY_S
        await rig.store(keys_of("b", 2), SIZE)
        assert not rig.disk.status().error
    async with opened(tmp_path) as rig:
        assert set(rig.disk.keys()) == {*KEYS[:-1], *keys_of("b", 2)}
    assert len(caplog.records) == 1


@in_loop
async def test_running_out_of_descriptors_loses_no_chunk(tmp_path, monkeypatch):
    def broken(*args):
        raise OSError(errno.EMFILE, "Too many open files")

    async with opened(tmp_path) as rig:
        await rig.store(KEYS, SIZE)
        with monkeypatch.context() as patch:
            patch.setattr(reader, "read_all", broken)
            assert not any(await rig.load(KEYS, SIZE))
        assert all(await rig.load(KEYS, SIZE))


@in_loop
async def test_closing_gives_up_on_a_stalled_disk(tmp_path, monkeypatch):
    go_on = threading.Event()
    monkeypatch.setattr(update, "_write_run", lambda *args: go_on.wait(20))
    rig = Rig([tmp_path], MIB, MIB, MIB)
    await rig.disk.open()
    rig.put(KEYS, SIZE)
    async with asyncio.timeout(10):
        await rig.disk.close(0.05)
    go_on.set()
    assert not len(rig.disk)


@in_loop
async def test_a_directory_in_use_is_refused_untouched(tmp_path):
    async with opened(tmp_path / "a") as rig:
        await rig.store(KEYS, SIZE)
        before = contents(tmp_path / "a")
        for directories in ("a", "ba", "bb"):
            with pytest.raises(InvalidRequest, match="in use by another node, or given twice"):
                async with opened(*(tmp_path / name for name in directories)):
                    pass
        assert contents(tmp_path / "a") == before
        assert not contents(tmp_path / "b")


@pytest.mark.parametrize("where", ["name", "record"])
@in_loop
async def test_a_newer_format_is_refused_untouched(tmp_path, where):
    async with opened(tmp_path) as rig:
        await rig.store(KEYS, SIZE)
    (slab,) = slabs_in(tmp_path)
    if where == "name":
        (tmp_path / file_name("anything", version=2)).touch()
    else:
        overwrite(slab, 0, unpack_record(slab.read_bytes(), 0)._replace(version=2).pack())
    before = contents(tmp_path)
    with pytest.raises(InvalidRequest, match="holds format 2"):
        async with opened(tmp_path, capacity_bytes=64 * KIB):
            pass
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("path", "capacity_bytes", "message"), [("file", MIB, "cannot use"), ("d", 500, "with a unit")]
)
@in_loop
async def test_bad_settings_are_explained(tmp_path, path, capacity_bytes, message):
    (tmp_path / "file").touch()
    with pytest.raises(InvalidRequest, match=message):
        async with opened(tmp_path / path, capacity_bytes=capacity_bytes):
            pass


@in_loop
async def test_foreign_files_are_never_touched(tmp_path):
    for name in ("notes.txt", "kvmesh-v1-slab-8192-512-1.00000000", "kvmesh-v9-backup.tar", "kvmesh-v1-layouts"):
        (tmp_path / name).write_text("mine")
    (tmp_path / file_name("slab-8192-512-2")).symlink_to("notes.txt")
    (tmp_path / file_name("slab-8192-512-3")).mkdir()
    before = contents(tmp_path)
    async with opened(tmp_path, capacity_bytes=128 * KIB) as rig:
        for prompt in range(4):
            await rig.store(keys_of(prompt, 8), SIZE)
        for key in rig.disk.keys():  # noqa: SIM118
            rig.disk.remove(key)
    assert before.items() <= contents(tmp_path).items()
    assert len(list(tmp_path.iterdir())) == 7


@in_loop
async def test_a_drive_that_hangs_costs_only_its_own_writes(tmp_path, monkeypatch):
    go_on, real, later = threading.Event(), update.Update.apply, keys_of("later", 4)

    def apply(self):
        assert self.directory.path.name != "hung" or go_on.wait(20)
        real(self)

    async with opened(tmp_path / "hung", tmp_path / "sound") as rig:
        await rig.settle()
        monkeypatch.setattr(update.Update, "apply", apply)
        monkeypatch.setattr(writer, "PATIENCE_S", 0.02)
        rig.put(KEYS, SIZE)
        await eventually(lambda: sum(rig.present(KEYS)) == 4)
        rig.put(later, SIZE)
        await eventually(lambda: all(rig.present(later)))
        assert "hung" in rig.disk.status().error

        # Two chunks are deleted while their writes hang, and one of them is stored again.
        deleted, renewed = [key for key in KEYS if key not in rig.disk][-2:]
        for key in (deleted, renewed):
            assert rig.host.remove(key) and not rig.disk.remove(key)
        rig.put([renewed], SIZE)
        with monkeypatch.context() as patch, pytest.raises(Unavailable, match="hung"):
            patch.setattr(tier, "SYNC_DEADLINE_S", 0.02)
            await rig.disk.sync()
        go_on.set()
        await rig.settle()
        assert not rig.disk.status().error
    async with opened(tmp_path / "hung", tmp_path / "sound") as rig:
        assert await rig.load(KEYS + later, SIZE) == [key != deleted for key in KEYS + later]


@in_loop
async def test_a_directory_that_was_away_during_a_removal_comes_back_empty(tmp_path):
    directory = tmp_path / "disk"
    async with opened(directory) as rig:
        await rig.store(KEYS, SIZE)
        directory.rename(tmp_path / "away")
        await eventually(lambda: "is gone" in rig.disk.status().error)
        await rig.disk.sync()
        (tmp_path / "away").rename(directory)
        await eventually(lambda: not rig.disk.status().error)
        assert not len(rig.disk)
        await eventually(lambda: not slabs_in(directory))


@pytest.mark.parametrize("seed", range(2))
@in_loop
async def test_drives_that_lag_at_random_keep_what_the_index_says(tmp_path, monkeypatch, caplog, seed):
    rng, real, drives = random.Random(seed), update.Update.apply, [tmp_path / name for name in "abc"]
    monkeypatch.setattr(update.Update, "apply", lambda self: (time.sleep(rng.choice([0, 0, 0.01])), real(self)))
    monkeypatch.setattr(writer, "PATIENCE_S", 0.002)
    prompts, sizes = [keys_of(prompt, 10) for prompt in range(8)], {"capacity_bytes": 512 * KIB, "host_bytes": MIB}
    async with opened(*drives, **sizes) as rig:
        for _ in range(80):
            rig.put(rng.choice(prompts), SIZE)
            await asyncio.sleep(0.001)
            removed = rng.choice(prompts)[rng.randrange(10) :]
            for key in removed:
                rig.host.remove(key)
                rig.disk.remove(key)
            if rng.random() < 0.1:
                await rig.disk.sync()
                for path in tmp_path.glob("*/*"):
                    with contextlib.suppress(FileNotFoundError):  # eviction goes on meanwhile
                        assert not any(map(path.read_bytes().__contains__, removed))
    kept = set(rig.disk.keys())
    async with opened(*drives, **sizes) as rig:
        assert kept and set(rig.disk.keys()) == kept
        assert all(await rig.load(kept, SIZE))
    assert all("stalled" in record.message for record in caplog.records)
