"""One thread of an engine: it makes calls on pages of its own, and checks every byte that they touch."""

import concurrent.futures
import time

from faults import workload
from faults.workload import BLOCK_TOKENS, MODELS
from kvmesh_api.limits import LOOKUP_DEADLINE_S, TRANSFER_DEADLINE_S

_POLL_S = 0.1
_FLOOD = 500
_WHOLE_TRANSFER_S = 6 * TRANSFER_DEADLINE_S


class Violation(Exception):
    pass


class Worker:
    """Pages are all zero between requests. So a late write shows in them, and a late read stores wrong bytes."""

    def __init__(self, client, report):
        self._client, self._report = client, report
        self._pages = {model: model.pages() for model in MODELS}
        for pages in self._pages.values():
            for tensor in pages.tensors:
                tensor.fill(0)  # So that their first use does not look like a leak.
        self._caches = {
            model: pages.register(client, model.name, chunk_tokens=model.chunk_tokens)
            for model, pages in self._pages.items()
        }

    def step(self, rng, prompt, destinations):
        """One request, of a random sort."""
        luck = rng.random()
        if luck < 0.05:
            hit = self.lookup(prompt)
            hit.release()
            hit.release()
        elif luck < 0.1 and prompt.model is not workload.LARGE:
            self.hand_off(prompt)
        else:
            skip = rng.randrange(len(prompt.tokens)) // BLOCK_TOKENS * BLOCK_TOKENS if luck < 0.3 else 0
            if self.load(prompt, skip) + prompt.model.chunk_tokens <= len(prompt.tokens):
                self.store(prompt, rng.choice(destinations) if luck > 0.95 else "")

    def lookup(self, prompt):
        started = time.monotonic()
        hit = self._caches[prompt.model].lookup(prompt.tokens, salt=prompt.salt)
        self._report.lookup(time.monotonic() - started)
        self._timed("a lookup", started, LOOKUP_DEADLINE_S)
        return hit

    def load(self, prompt, skip=0):
        """Returns the leading tokens that came, or were skipped."""
        model, tokens, _ = prompt
        ids = self._pages[model].take(len(tokens))
        with self.lookup(prompt) as hit:
            skip = min(skip, hit.tokens)
            loaded = self._wait("a retrieve", self._caches[model].retrieve(hit, ids, skip_tokens=skip))
        self._verify(prompt, ids, skip, loaded, hit.tokens)
        self._report.count(asked_chunks=len(tokens) // model.chunk_tokens)
        if loaded == hit.tokens and not skip:
            self._report.count(**{f"{tier}_chunks": n // model.chunk_tokens for tier, n in hit.sources.items()})
        return loaded

    def store(self, prompt, destination=""):
        model, tokens, salt = prompt
        ids = self._pages[model].compute(tokens, salt=salt)
        stored = self._wait("a store", self._caches[model].store(tokens, ids, salt=salt, destination=destination))
        self._wipe(model, ids)
        self._report.count(**{"whole_stores" if stored + model.chunk_tokens > len(tokens) else "short_stores": 1})
        return stored

    def hand_off(self, prompt):
        model, tokens, salt = prompt
        cache, ids = self._caches[model], self._pages[model].compute(tokens, salt=salt)
        ticket = self._wait("a publish", cache.publish(tokens, ids, salt=salt, ttl=5))
        self._wipe(model, ids)
        if ticket:
            ids = self._pages[model].take(len(tokens))
            pulled = self._wait("a pull", cache.pull(ticket, tokens, ids, salt=salt))
            self._verify(prompt, ids, 0, pulled, len(tokens))

    def flood(self, rng):
        """Store far more at once than a node can take, and then lease all that stayed, never to release it."""
        model = workload.LARGE
        prompts = [model.tokens(rng.getrandbits(60), model.max_chunks * model.chunk_tokens) for _ in range(_FLOOD)]
        cache, ids = self._caches[model], self._pages[model].take(len(prompts[0]))
        for future in [cache.store(tokens, ids, salt="never loaded") for tokens in prompts]:
            self._report.count(short_stores=self._wait("a store", future) < len(prompts[0]))
        self._hoard = [cache.lookup(tokens, salt="never loaded") for tokens in prompts]

    def check_idle(self, models=MODELS):
        for model in models:
            if any(tensor.any() for tensor in self._pages[model].tensors):
                raise Violation(f"a block of {model.name} was written outside a request, or after its end")

    def _verify(self, prompt, ids, skip, loaded, offered):
        model, tokens, salt = prompt
        pages, skipped = self._pages[model], ids[: skip // BLOCK_TOKENS]
        if loaded > offered:
            raise Violation(f"{loaded} tokens were loaded from a hit of {offered}")
        if skipped and not pages.untouched(skipped):
            raise Violation(f"a block below skip_tokens={skip} was written")
        if skipped:
            pages.compute(tokens[:skip], skipped, salt)
        if loaded and (valid := pages.valid(tokens[:loaded], ids, salt)) != loaded:
            raise Violation(f"wrong bytes: token {valid} of {loaded} loaded for {model.name}")
        self._report.count(verified_chunks=max(0, loaded - skip) // model.chunk_tokens)
        self._wipe(model, ids[: -(-offered // BLOCK_TOKENS)])

    def _wipe(self, model, ids):
        for tensor in self._pages[model].tensors:
            tensor[:, ids] = 0
        self.check_idle([model])

    def _wait(self, what, future):
        """A transfer's deadline runs from its last progress, which the client counts in bytes."""
        started = progressed = time.monotonic()
        moved = self._moved_bytes()
        while not concurrent.futures.wait([future], _POLL_S).done:
            if moved != (moved := self._moved_bytes()):
                self._timed(f"{what} without progress", progressed, TRANSFER_DEADLINE_S)
                progressed = time.monotonic()
        self._timed(f"{what} without progress", progressed, TRANSFER_DEADLINE_S)
        self._timed(what, started, _WHOLE_TRANSFER_S)
        return future.result()

    def _moved_bytes(self):
        counters = self._client.counters()
        return counters["stored_bytes"] + counters["retrieved_bytes"]

    def _timed(self, what, started, deadline_s):
        # The runner judges it, since only the runner knows when this process was frozen.
        if (ended := time.monotonic()) - started > deadline_s:
            self._report.send(slow=what, started=started, ended=ended, deadline_s=deadline_s)
