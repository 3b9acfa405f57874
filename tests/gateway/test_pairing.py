import pytest
from aiohttp import web

from support.waiting import until

PROMPT = "a long prompt " * 50


@pytest.mark.parametrize("roles", [("prefill", "decode"), ("prefill", "both"), ("both", "decode")], ids="-".join)
def test_one_engine_prefills_and_the_other_decodes(site, roles):
    prefiller, decoder = site.start_engines(*roles)
    fields = {"max_tokens": 9, "min_tokens": 5, "n": 2, "stream_options": {}}
    # An engine with both roles may also be chosen to decode, and then needs no partner.
    prompts = (f"{number} {PROMPT}" for number in range(10))
    prompt, cached = next(
        (one, cached) for one in prompts for engine, cached in [site.complete(one, **fields)] if engine is decoder
    )
    assert cached == len(prompt)
    hand_off = {"do_remote_decode": True, "kvmesh_destination": site.nodes[1].address}
    expected = {"model": site.model, "prompt": prompt, "max_tokens": 1, "stream": False, "kv_transfer_params": hand_off}
    assert prefiller.seen[-1].body == expected
    assert fields.items() <= decoder.seen[-1].body.items()


@pytest.mark.parametrize("fault", ["dead", "dies midway", "refuses", "no ticket"])
def test_the_decoder_computes_when_the_prefill_fails(site, fault):
    prefiller, decoder = site.start_engines("prefill", "decode")

    async def fails(request):
        if fault == "dies midway":
            request.transport.close()
        return web.json_response({"kv_transfer_params": None}, status=500 if fault == "refuses" else 200)

    prefiller.behave = fails
    if fault == "dead":
        prefiller.die()
    assert site.complete(PROMPT) == (decoder, 0)
    assert "kv_transfer_params" not in decoder.seen[0].body


def test_routing_follows_a_switch_of_roles(site):
    first, second = site.start_engines("prefill", "decode")
    assert site.complete(PROMPT)[0] is second
    with site.controller.admin() as admin:
        admin.switch_role(second.name, "prefill")
        until(lambda: site.send("/v1/completions", {"prompt": "hello"}).status == 503)
        admin.switch_role(first.name, "decode")
    until(lambda: site.send("/v1/completions", {"prompt": "hello"}).status == 200)
    assert site.complete(f"another {PROMPT}") == (first, len(PROMPT) + 8)
