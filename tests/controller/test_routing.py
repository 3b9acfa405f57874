"""Route, from records to a ranking."""

from collections import Counter

import pytest

from kvmesh_api.errors import NotFound
from kvmesh_api.hashes import hash_tokens, tenant_of
from kvmesh_api.v1.controller_pb2 import RouteRequest
from kvmesh_api.v1.model_pb2 import BOTH, DECODE, DISK, PREFILL, Engine, EngineStatus, LayerGroup, Model
from kvmesh_controller.dispatch import Dispatcher
from kvmesh_controller.routing import PENDING_S
from support.members import keys_of
from support.pictures import Picture

TOKENS = list(range(8 * 256))


def model(world=1, *groups):
    return Model(name="m", weights="w", chunk_tokens=256, world=world, groups=groups or [LayerGroup(block_tokens=16)])


def engine(name, layout=None, ranks=(0,), tokens=0, **fields):
    described = Engine(**{"id": name, "role": BOTH, "url": f"http://{name}", **fields})
    return EngineStatus(engine=described, model=layout or model(), ranks=ranks, tokens=tokens)


class Rig(Picture):
    def __init__(self, *names):
        super().__init__()
        self.now, self.prefetches = 0.0, []
        self._dispatcher = Dispatcher(lambda: self.now, lambda node, what: self.prefetches.append((node.name, what)))
        for name in names:
            self.node(name, engine(name))

    def route(self, **fields):
        request = RouteRequest(**{"model": "m", "tokens": TOKENS, "dry_run": True, **fields})
        return self._dispatcher.route(self.cluster, request).engines

    def order(self, **fields):
        return [one.status.engine.id for one in self.route(**fields)]

    def chunks(self, **fields):
        """Each engine's host, disk and peer chunks."""
        return {
            one.status.engine.id: (one.host_tokens // 256, one.disk_tokens // 256, one.peer_tokens // 256)
            for one in self.route(**fields)
        }


def test_engines_are_ranked_by_where_the_prefix_lies():
    rig, keys = Rig("peer", "disk", "host"), keys_of(TOKENS, model())
    rig.hold("host", keys[:6])
    rig.hold("disk", keys[:2])
    rig.hold("disk", keys[2:6], DISK)
    rig.hold("peer", keys[7:])
    assert rig.order() == ["host", "disk", "peer"]
    assert rig.order(limit=1) == ["host"]
    assert rig.chunks() == {"host": (6, 0, 0), "disk": (2, 4, 0), "peer": (0, 0, 6)}
    assert set(rig.chunks(salt="acme").values()) == set(rig.chunks(media=True).values()) == {(0, 0, 0)}


def test_hashes_serve_any_engine_whose_chunks_they_divide():
    rig = Rig("a")
    rig.hold("a", keys_of(TOKENS, model()))
    for sampled, cached in ((256, 8), (64, 8), (512, 0), (100, 0)):
        hashes = hash_tokens(TOKENS, sampled).hashes
        assert rig.chunks(tokens=[], hashes=hashes, chunk_tokens=sampled) == {"a": (cached, 0, 0)}


def test_a_routed_request_draws_its_like_until_it_should_have_been_stored():
    rig = Rig("a", "b", "c")
    assert not any(one.pending_tokens for one in [*rig.route(), *rig.route()])
    chosen = rig.order(dry_run=False)[0]
    best = rig.route(tokens=[*TOKENS, 1, 2, 3])[0]
    assert (best.status.engine.id, best.pending_tokens) == (chosen, len(TOKENS))
    assert rig.order(tokens=TOKENS[::-1])[-1] == chosen
    rig.now += PENDING_S + 1
    assert not any(one.pending_tokens for one in rig.route())


@pytest.mark.parametrize("engines", [2, 8])
@pytest.mark.parametrize("shared_chunks", [8, 128])
def test_one_hot_prefix_does_not_pile_onto_one_engine(engines, shared_chunks):
    rig, shared, served = Rig(*map(str, range(engines))), list(range(256 * shared_chunks)), Counter()
    hashes, keys = hash_tokens(shared, 256).hashes, keys_of(shared, model())
    for _ in range(400):
        served[chosen := rig.order(tokens=[], hashes=hashes, chunk_tokens=256, dry_run=False)[0]] += 1
        rig.hold(chosen, keys)
        rig.now += 0.05
    assert max(served.values()) <= 1.2 * 400 / engines


def test_a_prefix_that_has_been_evicted_everywhere_goes_back_to_the_engine_that_had_it():
    rig = Rig("a", "b", "c")
    rig.route(tokens=TOKENS[::-1], dry_run=False)
    chosen = rig.order(dry_run=False)[0]
    rig.now += 600
    best = rig.route()[0]
    assert (best.status.engine.id, best.host_tokens, best.pending_tokens) == (chosen, 0, 0)


def test_reported_load_counts():
    rig = Rig("idle")
    rig.node("busy", engine("busy", tokens=50_000))
    assert rig.order(media=True) == ["idle", "busy"]


def test_the_chosen_node_is_warmed_once_and_only_if_it_lacks_the_prefix_in_memory():
    rig, keys = Rig("a"), keys_of(TOKENS, model(), salt="acme")
    rig.node("store")
    rig.hold("store", keys[:5])
    rig.route(salt="acme")
    assert not rig.prefetches
    rig.route(salt="acme", dry_run=False)
    rig.route(salt="acme", dry_run=False)
    [(node, prefix)] = rig.prefetches
    assert (node, prefix.model, prefix.tenant) == ("a", model(), tenant_of("acme"))
    assert prefix.hashes == b"".join(key[16:] for key in keys[:5])
    rig.hold("a", keys[:5])
    rig.now += PENDING_S + 1
    rig.route(salt="acme", dry_run=False)
    assert len(rig.prefetches) == 1


def test_an_adapter_goes_to_the_engines_that_have_it_under_its_fingerprint():
    rig = Rig("plain")
    rig.node("old", engine("old", adapters={"sql": "v1"}))
    rig.node("new", engine("new", adapters={"sql": "v2"}))
    rig.hold("old", keys_of(TOKENS, model(), adapter="v1"))
    assert rig.chunks(model="sql") == {"old": (8, 0, 0), "new": (0, 0, 0)}
    rig.node("old", engine("old"))
    rig.drop("new")
    with pytest.raises(NotFound, match="no model 'sql'; it has 'm'"):
        rig.route(model="sql")


def test_roles_filter_and_an_engine_without_an_address_comes_last():
    rig = Rig("both")
    rig.node("n", engine("prefill", role=PREFILL), engine("decode", role=DECODE, url=""))
    rig.hold("n", keys_of(TOKENS, model()))
    assert rig.order(role=PREFILL) == ["prefill", "both"]
    assert rig.order(role=DECODE) == ["both", "decode"]
    assert len(rig.order(model="")) == 3


def test_an_engine_across_nodes_is_one_engine_and_each_rank_counts_at_its_own_node():
    rig, layout = Rig(), model(2)
    rig.node("b", engine("e", layout, ranks=[1], url=""))
    rig.node("a", engine("e", layout, ranks=[0], tokens=7))
    rig.hold("a", keys_of(TOKENS, layout, 0))
    rig.hold("b", keys_of(TOKENS, layout, 1)[:3])
    rig.hold("a", keys_of(TOKENS, layout, 1)[:5])
    [only] = rig.route(dry_run=False)
    assert (only.node, only.status.engine.url, only.status.ranks, only.status.tokens) == ("a", "http://e", [0, 1], 7)
    assert rig.chunks() == {"e": (3, 0, 2)}
    assert sorted(node for node, _ in rig.prefetches) == ["a", "b"]
    rig.node("b", engine("e", layout, ranks=[1], url="", role=DECODE))
    rig.node("a", engine("e", layout, ranks=[0], tokens=8))
    assert rig.order(role=PREFILL) == []


def test_a_hybrid_model_hits_only_where_every_group_can_serve():
    groups = [LayerGroup(block_tokens=16), LayerGroup(block_tokens=16, window_tokens=512)]
    rig, layout = Rig(), model(1, *groups, LayerGroup(block_tokens=256, state=True))
    rig.node("a", engine("a", layout))
    full, window, state = (keys_of(TOKENS, layout, group) for group in range(3))
    rig.hold("a", [*full[:7], *window[2:4], *window[5:], state[3], state[5], state[7]])
    rig.hold("a", window[:1], DISK)
    assert rig.chunks() == {"a": (4, 0, 0)}
    rig.hold("a", window[4:5], DISK)
    assert rig.chunks() == {"a": (5, 1, 0)}
