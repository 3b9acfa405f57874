"""Whatever changes a chunk's bytes must change its key."""

import pytest
import torch

import kvmesh
from support.pages import prompt

CHANGES = {
    "model": {"model": "other"},
    "weights": {"weights": "other"},
    "variant": {"variant": "rope=2"},
    "dtype": {"dtype": torch.float16},
    "shape": {"shape": (2, 32, 16, 8, 4)},
    "memory order": {"transposed": True},
    "layer count": {"names": ["l.0"]},
    "other layers": {"names": ["l.2", "l.3"]},
    "shard": {"shard": (1, 2)},
    "chunk size": {"chunk_tokens": 128},
    "window": {"groups": [kvmesh.Group("", ["l.0", "l.1"], window_tokens=64)]},
    "salt": {"naming": {"salt": "other"}},
    "adapter": {"naming": {"adapter": "other"}},
    "adapter named as the salt": {"naming": {"salt": "lora", "adapter": "acme"}},
    "media": {"naming": {"media": [kvmesh.Media(3, "a" * 63 + "b")]}},
    "media offset": {"naming": {"media": [kvmesh.Media(4, "a" * 64)]}},
    "early token": {"first_token": 1},
}
NAMING = {"salt": "acme", "adapter": "lora", "media": [kvmesh.Media(3, "a" * 64)]}


def registered(
    client, dtype=torch.bfloat16, shape=(2, 32, 16, 4, 8), names=("l.0", "l.1"), transposed=False, **options
):
    tensors = {name: torch.randn(shape).to(dtype) for name in names}
    if transposed:
        tensors = {name: one.transpose(2, 3).contiguous().transpose(2, 3) for name, one in tensors.items()}
    return tensors, client.register(
        tensors, **{"model": "keys", "weights": "w"} | options, block_tokens=16, block_axis=1
    )


@pytest.mark.parametrize("change", CHANGES)
def test_one_change_is_a_miss(client, change):
    tokens, options = [0, *prompt(511)], dict(CHANGES[change])
    assert registered(client)[1].store(tokens, range(32), **NAMING).result() == 512
    naming, first_token = NAMING | options.pop("naming", {}), options.pop("first_token", 0)
    assert registered(client, **options)[1].lookup([first_token, *tokens[1:]], **naming).tokens == 0
    with registered(client)[1].lookup(tokens, **NAMING) as unchanged:
        assert unchanged.tokens == 512


def test_the_order_of_a_dict_does_not_matter_and_a_list_shares_with_it(client):
    names, tokens = [f"layers.{i}.attn" for i in range(11)], prompt(256)
    source = [torch.randn(2, 16, 16, 4) for _ in names]
    client.register(source, model="keys", weights="w", block_tokens=16, block_axis=1).store(tokens, range(16)).result()
    target, cache = registered(client, torch.float32, (2, 16, 16, 4), sorted(names, reverse=True))
    with cache.lookup(tokens) as hit:
        assert cache.retrieve(hit, range(16)).result() == 256
    assert all(torch.equal(target[name], one) for name, one in zip(names, source, strict=True))


def test_one_layout_cannot_stand_for_two_sets_of_tensors(client):
    registered(client, layout="declared")
    with pytest.raises(kvmesh.InvalidRequest, match=r"already stands for .*bfloat16.* not .*float16"):
        registered(client, torch.float16, layout="declared")
