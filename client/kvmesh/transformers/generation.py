"""Loads a prompt's KV before `generate()`, and stores the new KV after it."""

import logging
import threading
import uuid
from typing import Any, Self

import torch
from transformers import DynamicCache

import kvmesh
from kvmesh.transformers.eligibility import Uncacheable, cache_argument, check_call, check_model, probe
from kvmesh.transformers.pages import Outcome, Pages
from kvmesh.transformers.state import LiveWeights, variant_of

logger = logging.getLogger(__name__)


class CachedModel:
    """A causal language model whose `generate` reuses any prefix that the cluster has."""

    def __init__(
        self, model: Any, client: kvmesh.Client | None = None, *, name: str = "", chunk_tokens: int = 256
    ) -> None:
        if not (hasattr(model, "config") and hasattr(model, "generate")):
            raise kvmesh.InvalidRequest(f"model must be a transformers model, not {type(model).__name__}")
        if not isinstance(chunk_tokens, int) or chunk_tokens < 1:
            raise kvmesh.InvalidRequest(f"chunk_tokens is {chunk_tokens!r}; it must be a positive integer")
        self.model: Any = model
        self.last = Outcome()
        self._client = client or kvmesh.connect(required=False)
        self._owns_client = client is None
        self._name = name or model.config.model_type
        self._chunk_tokens = chunk_tokens
        self._engine = f"transformers-{uuid.uuid4().hex[:12]}"
        self._weights = LiveWeights(model)
        self._lock = threading.Lock()
        self._pages: Pages | None = None
        self._logged: set[str] = set()
        try:
            self._current_pages()  # so that the first call does not pay for the fingerprint
        except Uncacheable as reason:
            self._explain(reason)
        if self._owns_client and not self._client.wait_attached(1.0):
            self._explain("no node answers yet; start one with `kvmesh node`")

    def generate(self, inputs: Any = None, *, salt: str = "", **arguments: Any) -> Any:
        """The model's own `generate`, with the same arguments and result. `salt` keeps tenants apart."""
        input_ids = arguments.pop("input_ids", None) if inputs is None else inputs
        prompt = {} if input_ids is None else {"inputs": input_ids}
        try:
            rows = check_call(self.model, input_ids, arguments)
            pages, past = self._current_pages(), DynamicCache(config=self.model.config)
            # The last token is never loaded: the model needs to run on it for the next token's logits.
            outcome = pages.load(input_ids[0, :-1], salt, past)
        except Uncacheable as reason:
            self.last = Outcome(uncached=self._explain(reason))
            return self.model.generate(**prompt, **arguments)

        if rows > 1:
            past.batch_repeat_interleave(rows)
        arguments[cache_argument(self.model)] = past
        # Without a mask, generate() may take the whole prompt to come after what is cached.
        if arguments.get("attention_mask") is None:
            arguments["attention_mask"] = torch.ones_like(input_ids)
        result = self.model.generate(**prompt, **arguments)

        # Beams are reordered as they grow, so of several rows only the prompt is known to match.
        tokens = getattr(result, "sequences", result)[0] if rows == 1 else input_ids[0]
        try:
            outcome.stored_tokens = pages.store(tokens, salt, past)
        except Uncacheable as reason:
            outcome.uncached = self._explain(reason)
        self.last = outcome
        return result

    def close(self) -> None:
        """Unregister the model, and close the client unless it was given."""
        if self._pages:
            self._pages.close()
        if self._owns_client:
            self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _current_pages(self) -> Pages:
        check_model(self.model)
        with self._lock:
            identity = {"weights": self._weights.fingerprint(), "variant": variant_of(self.model)}
            identity |= {"model": self._name, "engine": self._engine}
            pages = self._pages
            if pages is None or (pages.identity, pages.device) != (identity, self.model.device):
                self._pages = Pages(self._client, identity, self._chunk_tokens, probe(self.model))
                if pages:
                    pages.close()
            assert self._pages
            return self._pages

    def _explain(self, cause: Uncacheable | str) -> str:
        reason = str(cause)
        if reason not in self._logged and len(self._logged) < 64:
            self._logged.add(reason)
            logger.warning("kvmesh: running uncached, because %s", reason)
        return reason
