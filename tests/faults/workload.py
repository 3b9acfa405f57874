"""The models and prompts that every client shares."""

from typing import NamedTuple

import numpy as np

from support.pages import Pages

BLOCK_TOKENS = 16
SALTS = ("", "acme")


class Model(NamedTuple):
    name: str
    words: int
    chunk_tokens: int
    max_chunks: int

    @property
    def chunk_bytes(self):
        return 32 * self.words * self.chunk_tokens

    def pages(self):
        blocks = (self.max_chunks + 4) * self.chunk_tokens // BLOCK_TOKENS
        return Pages(blocks, words=self.words, block_tokens=BLOCK_TOKENS, seed=self.words)

    def tokens(self, seed, count):
        return np.random.default_rng([self.words, seed]).integers(0, 100_000, count)


SMALL = Model("small", words=8, chunk_tokens=64, max_chunks=64)
ODD = Model("odd", words=3, chunk_tokens=48, max_chunks=96)  # Its chunks are not whole pages.
LARGE = Model("large", words=512, chunk_tokens=32, max_chunks=20)  # Its longest prompts outgrow a host tier.
MODELS = (SMALL, ODD, LARGE)

_LARGE_EVERY = 50


class Prompt(NamedTuple):
    model: Model
    tokens: np.ndarray
    salt: str


def document(number):
    """Neighbouring numbers differ only in their salt, so a mix-up of salts gives wrong bytes."""
    text, salt = divmod(number, len(SALTS))
    model = LARGE if text % _LARGE_EVERY == 7 else (SMALL, ODD)[text % 2]
    chunks = 1 + text * 7919 % model.max_chunks
    return Prompt(model, model.tokens(text, chunks * model.chunk_tokens), SALTS[salt])


def documents_filling(size_bytes):
    """How many documents take this many bytes."""
    count = 0
    while size_bytes > 0:
        model, tokens, _ = document(count)
        size_bytes -= len(tokens) // model.chunk_tokens * model.chunk_bytes
        count += 1
    return count


def draw(rng, first, count):
    """One of `count` documents, the earlier ones more often, perhaps cut short, with an ending of its own."""
    model, tokens, salt = document(first + int(count * rng.random() ** 3))
    if rng.random() < 0.2:
        tokens = tokens[: rng.randrange(len(tokens))]
    ending = model.tokens(rng.getrandbits(60), rng.randrange(1, 3 * model.chunk_tokens // 2))
    return Prompt(model, np.concatenate([tokens, ending]), salt)


def fresh(seed):
    """A prompt outside the documents."""
    return Prompt(SMALL, SMALL.tokens(1 << 61 | seed, 8 * SMALL.chunk_tokens), "")
