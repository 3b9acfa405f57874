"""The disk tier under real node processes. A probe's chunk is 256 tokens and 1 MiB, and is verified when retrieved."""

import os
import shutil
import subprocess

import pytest

import kvmesh
from kvmesh_api.errors import Unavailable
from kvmesh_api.v1.model_pb2 import DISK, HOST, PEER
from support.disk_rig import MIB, allocated_bytes, slabs_in
from support.nodes import at_rest, metric
from support.pages import Pages, prompt
from support.waiting import until

CHUNK = 256


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "disk").mkdir()
    return tmp_path / "disk"


def disk_node(cluster, directory, size="64MiB", **options):
    return cluster.node("--disk", directory, "--disk-size", size, "--transport", "tcp", host_memory="48MiB", **options)


def disk_of(admin):
    return next(tier for tier in admin.status().nodes[0].tiers if tier.tier == DISK)


def is_drained(node):
    return not metric(node, "kvmesh_disk_pending_writes")


def store_on_disk(admin, chunks, seed=0):
    before = disk_of(admin).chunks
    assert admin.store_probe(0, chunks * CHUNK, seed=seed).tokens == chunks * CHUNK
    until(lambda: disk_of(admin).chunks == before + chunks)
    admin.clear(tiers="host")


def test_sigterm_drains_and_a_restarted_node_serves_its_peers_from_disk(cluster, directory):
    controller = cluster.controller()
    holder = disk_node(cluster, directory, controllers=[controller])
    other = cluster.node("--transport", "tcp", controllers=[controller], host_memory="48MiB")
    with holder.admin() as admin:
        assert admin.store_probe(0, 32 * CHUNK).tokens == 32 * CHUNK
    assert holder.stop() == 0
    holder.start()
    with holder.admin() as admin, other.admin() as asker:
        assert disk_of(admin).chunks == 32
        until(lambda: controller.admin().status().controller.placements == 32)
        loaded = until(lambda: (probe := asker.retrieve_probe(0, 32 * CHUNK)).tokens and probe)
        assert (loaded.tokens, loaded.source) == (32 * CHUNK, PEER)
    with pytest.raises(Unavailable, match="in use by another node"):
        disk_node(cluster, directory)


def test_sigkill_in_mid_write_loses_no_finished_chunk_and_revives_no_cleared_one(cluster, directory):
    node = disk_node(cluster, directory)
    with node.admin() as admin:
        store_on_disk(admin, 4, seed=1)
        assert admin.clear().chunks == 4
        store_on_disk(admin, 4, seed=2)
        admin.store_probe(0, 40 * CHUNK, seed=3)
    node.kill()
    node.start()
    with node.admin() as admin:
        disk = disk_of(admin)
        tokens = [admin.retrieve_probe(0, 40 * CHUNK, seed=seed).tokens for seed in (1, 2, 3)]
        assert tokens == [0, 4 * CHUNK, (disk.chunks - 4) * CHUNK]
        until(lambda: disk.chunks * MIB <= allocated_bytes(directory) <= disk.cached_bytes + 64 * 1024)
    assert "damaged" not in node.output()


def test_damage_shortens_the_hit_and_a_lost_directory_leaves_memory_working(cluster, directory):
    node = disk_node(cluster, directory)
    with node.admin() as admin:
        store_on_disk(admin, 4)
        with slabs_in(directory)[0].open("r+b") as file:
            file.seek(-MIB - 4096, os.SEEK_END)
            file.write(os.urandom(4096))
        loaded = admin.retrieve_probe(0, 4 * CHUNK)
        assert (loaded.tokens, loaded.source) == (2 * CHUNK, DISK)
        assert disk_of(admin).chunks == 3
        shutil.rmtree(directory)
        until(lambda: "is gone" in disk_of(admin).error)
        admin.store_probe(0, 4 * CHUNK, seed=1)
        loaded = admin.retrieve_probe(0, 4 * CHUNK, seed=1)
        assert (loaded.tokens, loaded.source) == (4 * CHUNK, HOST)
    assert node.stop() == 0
    assert node.output().count("damaged") == node.output().count("is gone") == 1


def test_a_full_file_system_keeps_serving_from_the_space_that_it_has(cluster, directory):
    mount = 'mount -t tmpfs -o size=6m tmpfs "$0" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, str(directory)]
    if subprocess.run([*prefix, "true"], check=False).returncode:
        pytest.skip("this user may not make a mount namespace")
    node = disk_node(cluster, directory, prefix=prefix)
    with node.admin() as admin:
        assert admin.store_probe(0, 12 * CHUNK).tokens == 12 * CHUNK
        until(lambda: is_drained(node))
        assert "is full" in disk_of(admin).error
        assert disk_of(admin).chunks == 5
        assert admin.retrieve_probe(0, 12 * CHUNK).tokens == 12 * CHUNK
        admin.store_probe(0, 2 * CHUNK, seed=1)
        until(lambda: is_drained(node))
        admin.clear(tiers="host")
        assert admin.retrieve_probe(0, 2 * CHUNK, seed=1).tokens == 2 * CHUNK
    assert node.output().count("is full") == 1


def test_after_a_restart_a_prefetch_needs_no_engine_and_an_engine_gets_its_bytes(cluster, directory):
    node, pages, tokens = disk_node(cluster, directory), Pages(), prompt(8 * CHUNK)
    with kvmesh.connect(node.socket, timeout=20) as client:
        assert pages.store(pages.register(client), tokens, salt="a secret salt") == len(tokens)
    until(lambda: is_drained(node))
    node.kill()
    assert not any(b"a secret salt" in path.read_bytes() for path in directory.iterdir())
    node.start()
    with node.admin() as admin:
        job = admin.prefetch("model", tokens[: 3 * CHUNK], salt="a secret salt").job_id
        until(lambda: admin.prefetch_status(job).found_keys == 3)
    with kvmesh.connect(node.socket, timeout=20) as client:
        assert pages.load(pages.register(client), tokens, salt="a secret salt") == len(tokens)
    assert metric(node, "kvmesh_hit_tokens_total", tier="disk") == 5 * CHUNK
    at_rest(node)
