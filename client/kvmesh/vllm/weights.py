"""A worker's live weights: their fingerprint, and whether they have been updated."""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from vllm.transformers_utils.repo_utils import try_get_local_file
from vllm.v1.worker.worker_base import WorkerBase

import kvmesh
from kvmesh.vllm.hooks import around_calls
from kvmesh.vllm.messages import Step
from kvmesh.vllm.namespace import digest
from kvmesh.vllm.uncached import Uncacheable


class LiveWeights:
    def __init__(self, worker: WorkerBase) -> None:
        self._worker = worker
        self._as_loaded = True
        self._pool_used = False
        self._pool_mixed = False
        self._updated = False
        self._checkpoint = ""
        for name in ("reload_weights", "update_weights", "finish_weight_update"):
            around_calls(worker, name, self._update)
        for model in self._models().values():
            around_calls(model, "load_weights", self._update)

    def follow(self, step: Step) -> bool:
        """Whether the weights were updated since the last step."""
        if step.pool_emptied:
            self._pool_used = self._pool_mixed = False
        self._pool_used |= step.fills_pool
        updated, self._updated = self._updated, False
        return updated

    def fingerprint(self) -> str:
        """Raises Uncacheable if no fingerprint describes all the KV that this worker may be asked to save."""
        if self._pool_mixed:
            raise Uncacheable("vLLM's prefix cache holds KV from before the weights were updated; reset it")
        try:
            return digest(kvmesh.fingerprint(self._tensors()), self._packed_weights())
        except kvmesh.InvalidRequest as error:
            raise Uncacheable(error) from None

    def _update(self, update: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        self._updated, self._as_loaded = True, False
        self._pool_mixed |= self._pool_used
        return update(*args, **kwargs)

    def _models(self) -> dict[str, torch.nn.Module]:
        models = {"model": self._worker.get_model(), "draft": self._worker.get_draft_model()}
        return {role: model for role, model in models.items() if model is not None}

    def _tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        # The state has the parameters and FP8 scales, but not scratch buffers, which differ between equal engines.
        for role, model in self._models().items():
            yield from model.state_dict(prefix=f"{role}.").items()

    def _packed_weights(self) -> str:
        """vLLM's CPU kernels may move a layer's weights out of reach. The checkpoint then stands for them."""
        layers = (layer for model in self._models().values() for layer in model.modules())
        if not any(hasattr(layer, "cpu_linear") and not layer.get_parameter("weight").numel() for layer in layers):
            return ""
        if not self._as_loaded:
            raise Uncacheable("its updated weights are packed for the CPU, and cannot be read back")
        if not self._checkpoint:
            model = self._worker.model_config
            config_file = try_get_local_file(model.model, "config.json", model.revision)
            if not isinstance(config_file, Path):
                raise Uncacheable("its weights are packed for the CPU, and its checkpoint is not on this machine")
            self._checkpoint = kvmesh.fingerprint(config_file.parent)
        return self._checkpoint
