"""LoRA adapters are keyed by their contents. vLLM itself knows them only by id, name and path."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path
from vllm.v1.worker.worker_base import WorkerBase

import kvmesh
from kvmesh.vllm.hooks import around_calls
from kvmesh.vllm.messages import Adapter
from kvmesh.vllm.uncached import Uncacheable, explain

_CHANGED = "the files of its LoRA adapter have changed; load them from a new path, under a new name"


class AdapterFiles:
    """The scheduler's side. Files are read on a thread, once for each time that vLLM loads them."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "kvmesh-adapters")
        self._reads: dict[tuple[int, str, str], Future[Adapter]] = {}
        self._first_seen: dict[tuple[str, str], str] = {}

    def identify(self, lora: LoRARequest) -> Future[Adapter]:
        key = (lora.lora_int_id, lora.lora_name, lora.lora_path)
        if key not in self._reads or lora.load_inplace:
            self._reads[key] = self._thread.submit(self._read, lora)
        return self._reads[key]

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _read(self, lora: LoRARequest) -> Adapter:
        fingerprint = _fingerprint(lora)
        # vLLM's prefix cache would serve the old contents' KV under this name and path, and we would save it as new.
        if self._first_seen.setdefault((lora.lora_name, lora.lora_path), fingerprint) != fingerprint:
            raise Uncacheable(_CHANGED)
        return lora.lora_int_id, fingerprint


class LoadedAdapters:
    """A worker's side: what the files held when it loaded them, which may not be what the scheduler read."""

    def __init__(self, worker: WorkerBase) -> None:
        self._fingerprints: dict[int, str | None] = {}
        around_calls(getattr(worker.model_runner, "lora_manager", None), "_load_adapter", self._load)

    def agree_with(self, adapter: Adapter | None) -> bool:
        if adapter is None or self._fingerprints.get(adapter[0], adapter[1]) == adapter[1]:
            return True
        explain("a request", _CHANGED)
        return False

    def _load(self, load: Callable[[LoRARequest], object], lora_request: LoRARequest) -> object:
        adapter = load(lora_request)
        try:
            self._fingerprints[lora_request.lora_int_id] = _fingerprint(lora_request)
        except kvmesh.InvalidRequest:
            self._fingerprints[lora_request.lora_int_id] = None
        return adapter


def _fingerprint(lora: LoRARequest) -> str:
    return kvmesh.fingerprint(get_adapter_absolute_path(lora.lora_path))
