"""The scheduler's idea of which weights the engine has."""

import dataclasses
import secrets
from collections.abc import Sequence

from kvmesh.vllm.messages import Introduction, Naming, Report, Step
from kvmesh.vllm.namespace import digest
from kvmesh.vllm.uncached import logger


class Epochs:
    """Whenever the weights may have changed, their identity is random until every rank has fingerprinted them again.

    A counter would not do: two engines that were updated differently would count alike.
    """

    def __init__(self, model: str, workers: Sequence[Introduction]) -> None:
        summary = workers[0].layout.rpartition(" ")[0]
        self.naming = Naming(
            model,
            weights=digest([worker.fingerprint for worker in workers]),
            variant=workers[0].variant,
            layout=f"{summary} {digest([worker.layout for worker in workers])}",
            epoch="",
        )
        self._workers = len(workers)
        self._fingerprints: dict[int, str | None] = {}
        self._ordered = True
        self._pool_empty = True
        self._pool_weights: str | None = None  # what the next fingerprint must be, for the pool's KV to be right
        self._announced: Naming | None = None
        self._emptied = False
        self._awaited = False

    @property
    def needs_step(self) -> bool:
        return self._awaited or self._announced is not self.naming

    def pool_emptied(self) -> None:
        self._pool_empty = self._emptied = True
        self._pool_weights = None
        if self.naming.weights == self.naming.epoch:
            self._begin()

    def reset(self) -> None:
        """The user says that cached KV is no longer valid."""
        if not self._pool_empty and self._pool_weights is None:
            self._pool_weights = self.naming.weights
        self._begin()

    def instruct(self, step: Step) -> None:
        if self._announced is not self.naming:
            step.naming = self._announced = self.naming
        step.pool_emptied, self._emptied = self._emptied, False
        if step.fills_pool:
            self._pool_empty = False
            # Not sooner: weights are often updated after the reset, but always before the engine computes again.
            if not self._ordered:
                step.fingerprint = self._ordered = self._awaited = True

    def hear(self, report: Report) -> None:
        if self.naming.epoch in report.outdated:
            self._begin()
        for epoch, rank, fingerprint in report.fingerprints:
            if epoch == self.naming.epoch:
                self._fingerprints[rank] = fingerprint
        if self._awaited and len(self._fingerprints) == self._workers:
            self._awaited = False
            self._settle([self._fingerprints[rank] for rank in sorted(self._fingerprints)])

    def _begin(self) -> None:
        epoch = f"unknown-{secrets.token_hex(12)}"
        self.naming = dataclasses.replace(self.naming, weights=epoch, epoch=epoch)
        self._fingerprints = {}
        self._ordered = self._awaited = False

    def _settle(self, fingerprints: list[str | None]) -> None:
        if None in fingerprints:  # the worker has said why
            return
        weights = digest(fingerprints)
        if self._pool_weights not in (None, weights):
            logger.warning("kvmesh: this engine shares no KV until its prefix cache is reset while it is idle")
            return
        self._pool_weights = None
        self.naming = dataclasses.replace(self.naming, weights=weights)
