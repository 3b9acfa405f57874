import pytest

import kvmesh
from support.nodes import at_rest, status, tier
from support.pages import Pages, prompt
from support.waiting import until


@pytest.fixture
def pages():
    return Pages(512, layers=4, words=4)


@pytest.fixture
def engines(sides, pages):
    return pages.register(sides[0].client), pages.register(sides[1].client)


@pytest.mark.parametrize("length", [1, 100, 512, 1000])
def test_the_whole_prompt_arrives_and_its_whole_chunks_stay_as_cache(sides, pages, engines, length):
    (prefill, decode), tokens = engines, prompt(length)
    ticket = prefill.publish(tokens, pages.compute(tokens, salt="s"), salt="s").result()
    ids = pages.take(length + 64)
    assert len(ticket) < 100
    assert decode.pull(ticket, tokens, ids, salt="s").result() == pages.valid(tokens, ids, "s") == length
    assert pages.untouched(ids[-4:])
    at_rest(sides[0].node, sides[1].node, timeout_s=4)
    assert tier(sides[0].node).chunks == tier(sides[1].node).chunks == length // 256


def test_it_outlasts_churn_and_the_prefill_engine(sides, pages, engines):
    (prefill, decode), tokens = engines, prompt(1000)
    ticket = prefill.publish(tokens, pages.compute(tokens)).result()
    assert all(pages.store(prefill, prompt(8192)) for _ in range(20))
    sides[0].client.close()
    assert decode.pull(ticket, tokens, ids := pages.take(1000)).result() == pages.valid(tokens, ids) == 1000


def test_a_pull_waits_for_its_publish_on_the_same_node_or_another(pages, engines):
    for decode in engines:
        tokens, ids = prompt(300), pages.take(300)
        pull = decode.pull(ticket := engines[0].ticket(tokens), tokens, ids)
        decode.lookup(tokens)
        assert engines[0].publish(tokens, pages.compute(tokens), ticket=ticket).result() == ticket
        assert pull.result() == pages.valid(tokens, ids) == 300


def test_chunks_travel_during_prefill_and_only_once(sides, pages, engines):
    (prefill, decode), tokens, there = engines, prompt(1100), sides[1].client.node_address
    ids = pages.compute(tokens)
    decode.store(tokens[:256], ids).result()
    before = sum(peer.received_bytes for peer in status(sides[1].node).peers)
    for done in 512, 1024:
        prefill.store(tokens[:done], ids, destination=there).result()
        until(lambda done=done: tier(sides[1].node).chunks == done // 256)
    ticket = prefill.publish(tokens, ids, destination=there).result()
    assert decode.pull(ticket, tokens, ids := pages.take(1100)).result() == pages.valid(tokens, ids) == 1100
    assert sum(peer.received_bytes for peer in status(sides[1].node).peers) - before == 4 * 65536


@pytest.mark.parametrize("length", [512, 600])
def test_chunks_that_have_travelled_are_copied_before_the_publish(sides, pages, engines, length):
    (prefill, decode), tokens = engines, prompt(length)
    pages.store(decode, tokens)
    pull = decode.pull(ticket := prefill.ticket(tokens), tokens, ids := pages.take(length))
    until(lambda: pages.valid(tokens, ids) == 512)
    assert prefill.publish(tokens, pages.compute(tokens), ticket=ticket).result() == ticket
    assert pull.result() == pages.valid(tokens, ids) == length
    at_rest(sides[0].node, sides[1].node, timeout_s=4)


def test_layers_can_be_pulled_a_range_at_a_time(sides, pages, engines):
    (prefill, decode), tokens = engines, prompt(300)
    ticket, ids = prefill.publish(tokens, pages.compute(tokens)).result(), pages.take(300)
    assert (
        decode.pull(ticket, tokens, ids, layers=range(1, 3)).result() == pages.valid(tokens, ids, layers=[1, 2]) == 300
    )
    assert pages.untouched(ids, layers=[0, 3])
    assert decode.pull(ticket, tokens, ids, layers=range(3, 4)).result() == 300
    decode.drop(ticket)
    sides[1].client.close()
    at_rest(sides[0].node, timeout_s=4)


@pytest.mark.parametrize("end", ["dropped", "expired", "never published"])
def test_a_lost_ticket_loads_only_ordinary_cache(sides, pages, engines, end):
    (prefill, decode), tokens = engines, prompt(600)
    ids, ticket = pages.compute(tokens), prefill.ticket(tokens)
    if end != "never published":
        prefill.publish(tokens, ids, ticket=ticket, ttl=0.5 if end == "expired" else 60).result()
    if end == "dropped":
        prefill.drop(ticket)
    at_rest(sides[0].node)
    loaded = decode.pull(ticket, tokens, ids := pages.take(600)).result(10)
    assert loaded == pages.valid(tokens, ids) == (0 if end == "never published" else 512)


def test_a_publish_after_its_drop_or_past_the_cap_fails_and_keeps_nothing(sides, engines):
    pages, prefill = Pages(2400, layers=4, words=4), engines[0]
    prefill.drop(ticket := prefill.ticket(tokens := prompt(300)))
    assert prefill.publish(tokens, range(19), ticket=ticket).result() is None
    assert pages.register(sides[0].client).publish(prompt(140 * 256), range(2400)).result() is None
    at_rest(sides[0].node, timeout_s=4)


def test_lookups_that_are_never_released_leave_room_for_a_hand_off(sides, pages, engines):
    for _ in range(5):
        pages.store(engines[0], tokens := prompt(8192))
        engines[0].lookup(tokens)
    ticket = pages.register(sides[0].client).publish(tokens := prompt(300), pages.compute(tokens)).result()
    assert engines[1].pull(ticket, tokens, pages.take(300)).result() == 300


def test_a_ticket_that_was_made_without_a_node_still_ends(sides, pages, engines, tmp_path):
    with kvmesh.connect(tmp_path / "none", required=False) as alone:
        ticket = alone.open(engines[0].spec).ticket(tokens := prompt(300))
    engines[0].publish(tokens, pages.compute(tokens), ticket=ticket).result()
    assert engines[0].pull(ticket, tokens, pages.take(300)).result() == 300
    at_rest(sides[0].node, timeout_s=4)


def test_a_ticket_fits_only_its_prompt(pages, engines):
    (prefill, decode), tokens = engines, prompt(300)
    ticket = prefill.ticket(tokens)
    assert ticket != prefill.ticket(tokens)
    for other, naming in ([*tokens[:-1], tokens[-1] + 1], {}), (tokens[:299], {}), (tokens, {"salt": "s"}):
        with pytest.raises(kvmesh.InvalidRequest, match="another prompt"):
            decode.pull(ticket, other, range(19), **naming)
    for garbage in "", "é", ticket[:10], None, 5:
        with pytest.raises(kvmesh.InvalidRequest, match="not a ticket"):
            decode.pull(garbage, tokens, range(19))


def test_a_role_switch_reaches_the_engine_and_spares_its_hand_offs(sides, pages):
    cache = pages.register(sides[0].client, engine=kvmesh.Engine("switching", role="prefill"))
    ticket = cache.publish(tokens := prompt(300), pages.compute(tokens)).result()
    sides[0].admin.switch_role("switching", "decode")
    until(lambda: cache.engine.role == "decode")
    assert pages.register(sides[1].client).pull(ticket, tokens, pages.take(300)).result() == 300
    cache.update_engine(role="both")
    until(lambda: [one.engine.role for one in status(sides[0].node).engines if one.engine.id == "switching"] == [1])
