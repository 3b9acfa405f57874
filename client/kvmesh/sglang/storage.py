"""SGLang's storage interface. Its calls block, and come from its lookup, read and write threads at once."""

import logging
import threading
import uuid
from typing import Any

from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolHitPolicy, PoolName, PoolTransferResult

import kvmesh
from kvmesh.sglang import identity
from kvmesh.sglang.pools import HostPool

logger = logging.getLogger(__name__)

_ANSWER_S = 1.0


class KVMeshStorage(HiCacheStorage):  # type: ignore[misc]
    """The extra config may give `socket`, `weights` and `variant`."""

    def __init__(self, storage_config: Any, _: object = None) -> None:
        if storage_config.extra_config is None:
            storage_config.extra_config = {}
        options = storage_config.extra_config
        options["interface_v1"] = 1  # SGLang reads this next, and then makes its zero-copy calls
        self._config = storage_config
        self._model = storage_config.model_name or "sglang"
        self._socket = options.get("socket")
        self._engine = f"sglang-{uuid.uuid4().hex[:12]}"
        self._lock = threading.Lock()
        self._pools: dict[tuple[str, bool], HostPool | None] = {}
        self.registered_pools: dict[str, Any] = {}
        self._identity: tuple[str, str] | None = None
        try:
            self._identity = identity.identify(options)
        except kvmesh.InvalidRequest as error:
            logger.warning("kvmesh: running uncached, because %s", error)
        self._weight_updates = identity.weight_updates()
        self._client = kvmesh.connect(self._socket, required=False)

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        self.mem_pool_host = self.registered_pools[PoolName.KV] = mem_pool_host
        self._pool(PoolName.KV)
        if not self._client.wait_attached(_ANSWER_S):
            logger.warning("kvmesh: no node answers yet; pages will be cached once one does")

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return [*self._present(PoolName.KV, keys), False].index(False)

    def batch_get_v1(self, keys: list[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        return self._get(PoolName.KV, keys, host_indices)

    def batch_set_v1(self, keys: list[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        return self._set(PoolName.KV, keys, host_indices, extra_info)

    def batch_exists_v2(self, keys: list[str], pool_transfers: Any = None, extra_info: Any = None) -> Any:
        kv_pages = self.batch_exists(keys)
        hits, restorable = {PoolName.KV: kv_pages}, set(range(1, kv_pages + 1))
        for transfer in pool_transfers or ():
            if transfer.hit_policy == PoolHitPolicy.BLOCK_GROUPS:  # an optional second form of the pages
                hits[transfer.name] = 0
                continue
            trailing = _is_trailing(transfer)
            needed = max(len(transfer.keys or ()), 1) if trailing else kv_pages
            lengths = _restorable(self._present(transfer.name, keys[:kv_pages], trailing), needed)
            hits[transfer.name] = max(lengths, default=0)
            restorable &= lengths
        return PoolTransferResult(max(restorable, default=0), hits, sorted(restorable))

    def batch_get_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return {one.name: self._get(one.name, one.keys or [], one.host_indices, _is_trailing(one)) for one in transfers}

    def batch_set_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return {
            one.name: self._set(one.name, one.keys or [], one.host_indices, extra_info, _is_trailing(one))
            for one in transfers
        }

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def get(self, *arguments: Any, **options: Any) -> Any:
        raise NotImplementedError("kvmesh moves pages through the v1 and v2 calls only")

    batch_get = set = batch_set = get

    def clear(self) -> None:
        """Empty this machine's node of the model. Other nodes keep their pages."""
        try:
            # A clear may rightly take long, so first see that the node is not frozen.
            with kvmesh.Admin(self._socket, timeout=_ANSWER_S) as admin:
                admin.status()
            with kvmesh.Admin(self._socket) as admin:
                admin.clear(model=self._model)
        except kvmesh.Unavailable as error:
            logger.warning("kvmesh: nothing was cleared: %s", error)

    def close(self) -> None:
        self._identity = None
        self._client.close()

    def _present(self, name: str, keys: list[str], trailing: bool = False) -> list[bool]:
        pool = keys and self._pool(name, trailing)
        return pool.present(keys) if pool else [False] * len(keys)

    def _get(self, name: str, keys: list[str], indices: Any, trailing: bool = False) -> list[bool]:
        pool = keys and self._pool(name, trailing)
        return pool.get(keys, indices) if pool else [False] * len(keys)

    def _set(self, name: str, keys: list[str], indices: Any, extra_info: Any, trailing: bool = False) -> list[bool]:
        pool = keys and self._pool(name, trailing)
        before = (extra_info and extra_info.prefix_keys) or []
        return pool.set(keys, indices, before) if pool else [False] * len(keys)

    def _pool(self, name: str, trailing: bool = False) -> HostPool | None:
        """Side pools are registered on first use, since only a transfer tells whether a pool is a trailing one."""
        with self._lock:
            if self._identity and identity.weight_updates() != self._weight_updates:
                logger.warning("kvmesh: running uncached, because the weights were updated")
                self._identity = None
            if not self._identity or name not in self.registered_pools:
                return None
            if (name, trailing) not in self._pools:
                self._pools[name, trailing] = self._register(name, trailing, *self._identity)
            return self._pools[name, trailing]

    def _register(self, name: str, trailing: bool, weights: str, settings: str) -> HostPool | None:
        variant = f"sglang {name} {_shard(self._config, name)} {settings}"
        try:
            return HostPool(
                self._client,
                self.registered_pools[name],
                self.mem_pool_host.page_size,
                trailing,
                model=self._model,
                weights=weights,
                variant=variant,
                engine=self._engine,
            )
        except (kvmesh.InvalidRequest, AssertionError, AttributeError, NotImplementedError, ValueError) as error:
            logger.warning("kvmesh: the host pool %r is not cached: %s", str(name), error)
            return None


def _shard(config: Any, pool_name: str) -> str:
    """Each rank looks up its own pages, and SGLang takes the least hit; so to kvmesh each shard is a model.

    With MLA, rank 0 writes every pool for all the ranks, except that each rank has its own Mamba state.
    """
    tensor = "all" if config.is_mla_model and pool_name != PoolName.MAMBA else f"{config.tp_rank}/{config.tp_size}"
    return (
        f"tp={tensor} pp={config.pp_rank}/{config.pp_size} "
        f"cp={config.attn_cp_rank}/{config.attn_cp_size} dcp={config.dcp_rank}/{config.dcp_size}"
    )


def _is_trailing(transfer: Any) -> bool:
    return bool(transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES)


def _restorable(present: list[bool], needed: int) -> set[int]:
    """The lengths, in pages, whose last `needed` pages are present."""
    lengths, run = set(), 0
    for length, here in enumerate(present, 1):
        run = run + 1 if here else 0
        if run >= min(needed, length):
            lengths.add(length)
    return lengths
