import dataclasses
import hashlib
import shutil
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from sglang.srt import runtime_context
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.device_pool_info import MambaStateBufferInfo
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorageConfig,
    HiCacheStorageExtraInfo,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
)
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import build_pool_entry
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool
from sglang.srt.mem_cache.pool_host.group import HostPoolGroup
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import get_mha_host_pool_cls
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.mem_cache.utils import get_hash_str
from sglang.srt.server_args import ServerArgs
from transformers import LlamaConfig, LlamaForCausalLM

from kvmesh.sglang import identity
from kvmesh_cli.local import LocalCluster
from support.waiting import until

PAGE = 16
TOKENS = 16 * PAGE
KEYS = [hashlib.sha256(bytes([page])).hexdigest() for page in range(8)]
PLUGIN = {"backend_name": "kvmesh", "module_path": "kvmesh.sglang", "class_name": "KVMeshStorage"}
TRAILING = PoolHitPolicy.TRAILING_PAGES


def checkpoint(folder, seed=0):
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def serve(folder, **settings):
    arguments = ServerArgs(model_path=str(folder), device="cpu", **settings)
    arguments.resolve_once()
    arguments.check_server_args()
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=0, gpu_id=0))


@pytest.fixture(scope="module")
def nodes():
    with LocalCluster() as cluster:
        controller = cluster.controller()
        yield [cluster.node(controllers=[controller], host_memory="64MiB") for _ in range(2)]


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def server(model_folder, monkeypatch):
    monkeypatch.setattr(identity, "_weight_updates", 0)
    serve(model_folder)


@pytest.fixture
def backend(nodes):
    """Makes backends for one model name, as SGLang's controller does."""
    model, made = uuid.uuid4().hex, []

    def make(pool, side_pools=None, node=nodes[0], options=None, **changes):
        extra = {**PLUGIN, "socket": str(node.socket), **(options or {})}
        config = HiCacheStorageConfig(0, 1, 0, 1, 0, 1, False, False, False, model, extra_config=extra)
        storage = StorageBackendFactory.create_backend("dynamic", dataclasses.replace(config, **changes), pool)
        made.append(storage)
        storage.register_mem_pool_host(pool)
        for name, one in {PoolName.KV: pool, **(side_pools or {})}.items():
            storage.register_mem_host_pool_v2(one, name)
        storage.on_host_pools_registered()
        return storage

    yield make
    for storage in made:
        storage.close()


def filled(pool):
    buffers = pool.get_hybrid_pool_buffer() if isinstance(pool, MambaPoolHost) else pool.kv_buffer
    for buffer in buffers:
        buffer.view(torch.uint8).random_()
    return pool


def host_pool(kind, device_pool, layout, **options):
    info = device_pool.get_device_pool_infos()[0].buffer_info
    options |= {"device_capacity_tokens": TOKENS, "start_layer": 0, "end_layer": 3, "pin_memory": False}
    return filled((kind or get_mha_host_pool_cls(info))(info, 2, 0, PAGE, layout, **options))


def mha(layout="page_first", dtype=torch.bfloat16, heads=2, dim=8, **options):
    return host_pool(None, MHATokenToKVPool(TOKENS, PAGE, dtype, heads, dim, 3, "cpu", False, **options), layout)


def mla(layout="page_first"):
    device_pool = MLATokenToKVPool(TOKENS, PAGE, torch.bfloat16, 32, 8, 3, "cpu", False)
    return host_pool(MLATokenToKVPoolHost, device_pool, layout, target_layer_num=3)


def mamba():
    info = MambaStateBufferInfo(temporal=torch.zeros(2, 8, 2, 4, 4), conv=(torch.zeros(2, 8, 6, 3).bfloat16(),))
    return filled(MambaPoolHost(info, 2, 0, device_capacity=8, pin_memory=False, layout="page_first"))


def indices(pool, pages):
    return (torch.tensor(pages)[:, None] * pool.page_size + torch.arange(pool.page_size)).flatten()


def contents(pool, pages):
    """As SGLang itself reads them."""
    return [pool.get_data_page(page * pool.page_size).view(torch.uint8).tolist() for page in pages]


def store(storage, pages=range(8)):
    return storage.batch_set_v1(KEYS[: len(pages)], indices(storage.mem_pool_host, pages))


@pytest.mark.parametrize(
    ("kind", "layout"),
    [(mha, layout) for layout in ("layer_first", "page_first", "page_first_direct", "page_head")]
    + [(mla, layout) for layout in ("layer_first", "page_first", "page_first_direct")],
)
def test_pages_reach_another_node_and_nothing_else_is_written(backend, nodes, kind, layout):
    source, target = kind(layout), kind(layout)
    assert store(backend(source), [9, 2, 32, 0, 5]) == [True] * 5
    reader = backend(target, node=nodes[1])
    until(lambda: reader.batch_exists(KEYS) == 5)
    expected = contents(target, range(33))
    for page, data in zip([1, 32, 7, 4, 0], contents(source, [9, 2, 32, 0, 5]), strict=True):
        expected[page] = data
    assert reader.batch_get_v1(KEYS[:7], indices(target, [1, 32, 7, 4, 0, 8, 9])) == [True] * 5 + [False] * 2
    assert contents(target, range(33)) == expected


def test_keys_and_values_of_different_widths(backend):
    source, target = mha(v_head_dim=4), mha(v_head_dim=4)
    store(backend(source))
    assert all(backend(target).batch_get_v1(KEYS, indices(target, range(8))))
    assert all(
        torch.equal(a[:128].view(torch.int16), b[:128].view(torch.int16))
        for a, b in zip(source.kv_buffer, target.kv_buffer, strict=True)
    )


def test_a_lookup_may_start_in_the_middle_of_a_prefix(backend):
    pool = mha()
    storage = backend(pool)
    assert store(storage, [0, 1, 2])
    assert all(storage.batch_set_v1(KEYS[3:6], indices(pool, [3, 4, 5]), HiCacheStorageExtraInfo(KEYS[:3])))
    assert [storage.batch_exists(KEYS[start:]) for start in (0, 4, 6, 8)] == [6, 2, 0, 0]
    storage.clear()
    assert not storage.exists(KEYS[0])
    assert storage.batch_get_v1(KEYS[:2], indices(pool, [0, 1])) == [False, False]


def test_whatever_changes_the_pages_changes_the_keys(backend, model_folder, tmp_path):
    store(backend(mha()))
    for pool in mha("page_head"), mha("page_first_direct"), mha(dtype=torch.float16), mha(heads=4, dim=4):
        assert backend(pool).batch_exists(KEYS) == 0
    for changes in (
        {"model_name": "other"},
        {"tp_size": 2},
        {"tp_size": 2, "tp_rank": 1},
        {"pp_size": 2},
        {"attn_cp_size": 2},
        {"options": {"weights": "other"}},
        {"options": {"variant": "other"}},
    ):
        assert backend(mha(), **changes).batch_exists(KEYS) == 0, changes
    for folder, settings in (
        (checkpoint(tmp_path / "retrained", seed=1), {}),
        (model_folder, {"kv_cache_dtype": "fp8_e4m3"}),
        (model_folder, {"json_model_override_args": '{"rms_norm_eps": 0.1}'}),
        (model_folder, {"load_format": "dummy"}),
    ):
        serve(folder, **settings)
        assert backend(mha()).batch_exists(KEYS) == 0, settings

    moved = shutil.copytree(model_folder, tmp_path / "moved")
    (moved / "README.md").write_text("Not everybody downloads this.")
    serve(moved)
    assert backend(mha()).batch_exists(KEYS) == 8


def test_an_adapter_is_known_by_its_contents(backend, model_folder, tmp_path):
    def start(data):
        (tmp_path / "adapter_model.safetensors").write_bytes(data)
        serve(model_folder, lora_paths=[f"tuned={tmp_path}"])
        return backend(mha())

    store(start(b"one"))
    assert [start(data).batch_exists(KEYS) for data in (b"two", b"one")] == [0, 8]


def test_after_a_weight_update_nothing_is_cached_until_the_weights_are_named(backend, caplog):
    storage = backend(mha())
    store(storage)
    updater = object.__new__(SchedulerWeightUpdaterManager)
    failing = SimpleNamespace(weight_updater=SimpleNamespace(update_weights_from_ipc=lambda _: 1 / 0))
    updater.tp_worker = SimpleNamespace(weight_update_runners=lambda: [("target", failing)])
    updater.draft_worker = updater.metrics_collector = None
    with pytest.raises(ZeroDivisionError):  # even an update that fails half-way has changed the weights
        updater.update_weights_from_ipc(None)
    assert (storage.batch_exists(KEYS), store(storage)) == (0, [False] * 8)
    assert caplog.text.count("the weights were updated") == 1
    assert backend(mha()).batch_exists(KEYS) == 0
    assert all(store(backend(mha(), options={"weights": "step 2"})))


def test_mla_is_written_once_but_each_rank_has_its_own_mamba_state(backend):
    pools = [(mla(), mamba()) for _ in range(2)]
    ranks = [
        backend(kv, {PoolName.MAMBA: state}, is_mla_model=True, tp_size=2, tp_rank=rank)
        for rank, (kv, state) in enumerate(pools)
    ]
    state = PoolTransfer(PoolName.MAMBA, torch.tensor([3]), keys=KEYS[7:], hit_policy=TRAILING)
    store(ranks[0])
    ranks[0].batch_set_v2([state])
    assert all(ranks[1].batch_get_v1(KEYS, indices(pools[1][0], range(8))))
    assert contents(pools[1][0], range(8)) == contents(pools[0][0], range(8))
    assert [rank.batch_exists_v2(KEYS, [state]).kv_hit_pages for rank in ranks] == [8, 0]


def test_a_hybrid_hit_ends_where_every_pool_can_serve(backend):
    sources, targets = ({PoolName.SWA: mha(), PoolName.MAMBA: mamba(), PoolName.DRAFT: mha()} for _ in range(2))
    writer, reader = backend(mha(), sources), backend(mha(), targets)

    def transfer(name, pages, shift=0):
        policy = PoolHitPolicy.ALL_PAGES if name == PoolName.DRAFT else TRAILING
        host_indices = indices(sources[name], [page + shift for page in pages])
        return PoolTransfer(name, host_indices, keys=[KEYS[page] for page in pages], hit_policy=policy)

    store(writer)
    for name, runs in {
        PoolName.SWA: [[0], [2, 3, 4], [6, 7]],
        PoolName.MAMBA: [[0], [2], [4], [7]],
        PoolName.DRAFT: [range(7)],
    }.items():
        for pages in runs:
            before = HiCacheStorageExtraInfo(KEYS[: pages[0]])
            assert writer.batch_set_v2([transfer(name, pages)], before) == {name: [True] * len(pages)}

    wanted = [
        transfer(PoolName.SWA, [3, 4], 5),
        transfer(PoolName.MAMBA, [4], 5),
        transfer(PoolName.DRAFT, range(5), 5),
    ]
    hit = reader.batch_exists_v2(KEYS, wanted)
    assert (hit.kv_hit_pages, hit.restorable_prefix_pages) == (5, [1, 5])
    assert hit.extra_pool_hit_pages == {PoolName.KV: 8, PoolName.SWA: 8, PoolName.MAMBA: 8, PoolName.DRAFT: 7}
    assert reader.batch_get_v2(wanted) == {one.name: [True] * len(one.keys) for one in wanted}
    for one in wanted:
        pages = [KEYS.index(key) for key in one.keys]
        assert contents(targets[one.name], [page + 5 for page in pages]) == contents(sources[one.name], pages)
    assert reader.batch_get_v2([transfer(PoolName.SWA, [4, 5, 6])]) == {PoolName.SWA: [True, False, True]}


def test_an_anchor_with_no_bytes_still_knows_what_was_stored(backend):
    storage = backend(LogicalHostPool(TOKENS, PAGE))
    assert store(storage, [4, 5, 6]) == [True] * 3
    assert storage.batch_exists(KEYS) == 3


def test_a_pool_without_zero_copy_pages_is_a_miss(backend, caplog):
    state = mamba()
    state.slot_state_device_tensors = [torch.zeros(1)]
    storage = backend(mha(), {PoolName.MAMBA: state})
    transfer = PoolTransfer(PoolName.MAMBA, torch.tensor([3]), keys=KEYS[7:], hit_policy=TRAILING)
    store(storage)
    assert storage.batch_set_v2([transfer]) == {PoolName.MAMBA: [False]}
    assert storage.batch_exists_v2(KEYS, [transfer]).kv_hit_pages == 0
    assert caplog.text.count("'mamba' is not cached") == 1


def test_threads_share_a_backend(backend, nodes):
    pool = mha()
    storage = backend(pool)

    def round_trips(thread):
        sources, targets = range(8 * thread, 8 * thread + 4), range(8 * thread + 4, 8 * thread + 8)
        for round_ in range(10):
            keys = [f"{thread} {round_} {key}" for key in KEYS[:4]]
            assert all(storage.batch_set_v1(keys, indices(pool, sources)))
            assert all(storage.batch_get_v1(keys, indices(pool, targets)))
        assert contents(pool, sources) == contents(pool, targets)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(round_trips, range(4)))
    with nodes[0].admin() as admin:
        until(lambda: not any(node.leases or node.holds for node in admin.status().nodes))


def test_a_dead_node_is_a_miss_and_a_new_one_is_found(backend, cluster):
    node = cluster.node(host_memory="64MiB")
    pool = mha()
    storage = backend(pool, node=node)
    store(storage)
    node.kill()
    assert storage.batch_exists(KEYS) == 0
    assert not any(storage.batch_get_v1(KEYS, indices(pool, range(8))) + store(storage))
    node.start()
    until(lambda: all(store(storage)))


def test_clearing_does_not_wait_for_a_frozen_node(backend, cluster, caplog):
    storage = backend(mha(), node=(node := cluster.node(host_memory="64MiB")))
    node.freeze()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(storage.clear).result(20)
    assert "nothing was cleared" in caplog.text


def test_sglangs_own_controller_backs_up_and_prefetches(nodes, tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", world_size=1, rank=0)
    device_pool = MHATokenToKVPool(TOKENS, PAGE, torch.bfloat16, 2, 8, 3, "cpu", False)
    pool = host_pool(None, device_pool, "page_first")
    entry = build_pool_entry(
        name=PoolName.KV,
        host_pool=pool,
        device_pool=device_pool,
        layer_mapping={layer: layer for layer in range(3)},
        transfer_layer_id_max=3,
        is_anchor=True,
    )
    controller = HybridCacheController(
        PagedTokenToKVPoolAllocator(TOKENS, PAGE, torch.bfloat16, "cpu", device_pool, False),
        HostPoolGroup([entry]),
        PAGE,
        torch.distributed.group.WORLD,
        threading.Event(),
        storage_backend="dynamic",
        model_name="controlled",
        storage_backend_extra_config={**PLUGIN, "socket": str(nodes[0].socket)},
    )
    try:
        tokens = list(range(10 * PAGE))
        controller.write_storage(indices(pool, range(8)), tokens, get_hash_str(tokens[: 8 * PAGE], None, PAGE))
        assert controller.ack_backup_queue.get(timeout=20).completed_tokens == 8 * PAGE

        controller.prefetch(SimpleNamespace(rid="request"), tokens)
        operation = controller.prefetch_hit_queue.get(timeout=20)
        assert operation.storage_hit_count == 8 * PAGE
        operation.host_indices = indices(pool, range(20, 28))
        controller.prefetch_buffer.put(operation)
        assert controller.ack_prefetch_queue.get(timeout=20).completed_tokens == 8 * PAGE
        assert contents(pool, range(20, 28)) == contents(pool, range(8))
    finally:
        controller.detach_storage_backend()
        torch.distributed.destroy_process_group()
