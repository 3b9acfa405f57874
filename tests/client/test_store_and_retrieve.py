import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import kvmesh
from support.layouts import BLOCKS, LAYOUTS, bytes_of, tensors_in
from support.nodes import status
from support.pages import Pages, prompt
from support.waiting import until


@pytest.fixture
def pages():
    return Pages()


@pytest.fixture
def cache(pages, client):
    return pages.register(client)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_comes_back_exactly_and_touches_no_other_block(client, layout):
    (source, axes), (target, _) = tensors_in(layout, seed=1), tensors_in(layout, seed=2)
    before = [bytes_of(*pair) for pair in zip(target, axes, strict=True)]
    options = {"model": layout, "weights": "w", "block_tokens": 16, "chunk_tokens": 32, "token_axis": None}
    writer, reader = (client.register(t, block_axis=dict(enumerate(axes)), **options) for t in (source, target))
    tokens, stored_ids, loaded_ids = prompt(100), [9, 2, 13, 0, 5, 6], [1, 12, 3, 7, 4, 10]
    assert writer.store(tokens, stored_ids).result() == 96
    with reader.lookup(tokens) as hit:
        assert reader.retrieve(hit, loaded_ids).result() == 96
    for was, one, other, axis in zip(before, source, target, axes, strict=True):
        was[loaded_ids] = bytes_of(one, axis)[stored_ids]
        assert np.array_equal(bytes_of(other, axis), was)
        assert len(was) == BLOCKS


def test_a_store_is_visible_as_soon_as_it_resolves(pages, cache):
    for _ in range(20):
        tokens = prompt(600)
        assert pages.store(cache, tokens) == 512
        assert pages.load(cache, tokens) == 512


def test_a_hit_is_the_shared_prefix(pages, cache):
    tokens = prompt(1024)
    pages.store(cache, tokens)
    assert pages.load(cache, tokens[:700] + prompt(500)) == 512


@pytest.mark.parametrize("length", [0, 1, 255])
def test_a_prompt_shorter_than_a_chunk_is_a_plain_miss(cache, length):
    assert cache.store(prompt(length), []).result() == 0
    with cache.lookup(prompt(length)) as hit:
        assert (hit.tokens, list(hit.lengths)) == (0, [])
        assert cache.retrieve(hit, []).result() == 0


@pytest.mark.parametrize(("skip", "limit", "valid"), [(256, None, 768), (48, 752, 752), (768, None, 768), (0, 16, 16)])
def test_only_the_blocks_between_skip_and_limit_are_written(pages, cache, skip, limit, valid):
    tokens = prompt(800)
    source = pages.compute(tokens)
    cache.store(tokens, source).result()
    ids = pages.take(800)
    with cache.lookup(tokens) as hit:
        assert cache.retrieve(hit, torch.tensor(ids), skip_tokens=skip, limit_tokens=limit).result() == valid
    assert pages.untouched(ids[: skip // 16] + ids[valid // 16 :])
    assert pages.valid(tokens, source[: skip // 16] + ids[skip // 16 :]) == valid


def test_a_growing_sequence_is_stored_a_step_at_a_time(pages, cache, client):
    tokens, chain = prompt(1024), kvmesh.HashChain(cache.chunk_tokens)
    ids = pages.compute(tokens)
    for done in 0, 512:
        prefix = chain.extend(tokens[done : done + 512]).prefix()
        assert cache.store(prefix, [None] * (done // 16) + ids[done // 16 :], skip_tokens=done).result() == done + 512
    assert cache.store(tokens, ids).result() == 1024
    assert client.counters()["stored_bytes"] == 4 * 65536
    assert pages.load(cache, tokens) == 1024


def test_a_store_whose_beginning_is_missing_reports_nothing_cached(pages, cache):
    tokens = prompt(512)
    assert cache.store(tokens, pages.compute(tokens), skip_tokens=256).result() == 0


def test_an_engine_can_bring_its_own_hashes(pages, cache):
    tokens = prompt(512)
    hashes, ids = [str(tokens[:256])[:500], b"second"], pages.take(512)
    assert cache.store(block_ids=pages.compute(tokens), hashes=hashes).result() == 512
    assert cache.lookup(hashes=hashes, salt="other").tokens == 0
    with cache.lookup(hashes=[*hashes, "third"]) as hit:
        assert cache.retrieve(hit, ids).result() == 512
    assert pages.valid(tokens, ids) == 512


def test_ranks_read_one_lease_and_a_hit_needs_them_all(node, client):
    tokens, ranks = prompt(768), [Pages(seed=rank) for rank in range(2)]
    with kvmesh.connect(node.socket) as first, kvmesh.connect(node.socket) as second:
        caches = [ranks[i].register(one, shard=(i, 2), layout="L") for i, one in enumerate((first, second))]
        scheduler = client.open(model="model", weights="w", block_tokens=16, layout="L", world=2)
        ranks[0].store(caches[0], tokens)
        assert scheduler.lookup(tokens).tokens == 0
        ranks[1].store(caches[1], tokens[:512])
        with scheduler.lookup_async(tokens).result() as hit:
            for pages, cache in zip(ranks, caches, strict=True):
                with pickle.loads(pickle.dumps(hit)) as copy:
                    assert cache.retrieve(copy, ids := pages.take(768)).result() == 512
                assert pages.valid(tokens, ids) == 512
            assert status(node).leases == 1
        until(lambda: not status(node).leases)


def test_a_view_opens_from_a_pickled_spec(pages, cache, client):
    pages.store(cache, tokens := prompt(256))
    with client.open(pickle.loads(pickle.dumps(cache.spec))).lookup(tokens) as hit:
        assert hit.sources == {"gpu": 0, "host": 256, "disk": 0, "peer": 0}


def test_threads_share_a_client(client):
    def work(seed):
        pages = Pages(seed=seed)
        cache = pages.register(client)
        return [(pages.store(cache, tokens), pages.load(cache, tokens)) for tokens in map(prompt, [512] * 10)]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(6))) == [[(512, 512)] * 10] * 6


def test_a_future_cannot_be_cancelled_while_its_blocks_may_be_touched(pages, cache):
    future = cache.store(tokens := prompt(512), pages.compute(tokens))
    assert not future.cancel()
    assert future.result() == 512
