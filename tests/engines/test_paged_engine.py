import runpy
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvmesh
from kvmesh_cli.local import LocalCluster

example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "paged_engine.py"))


@pytest.fixture(scope="module")
def nodes():
    torch.set_num_threads(1)  # on a busy machine, more threads spin and take ten times as long
    with LocalCluster() as cluster:
        controller = cluster.controller()
        yield [cluster.node(controllers=[controller]) for _ in range(2)]


def test_forked_swapped_and_handed_off_samples_equal_those_of_transformers(nodes):
    model = AutoModelForCausalLM.from_pretrained(example["MODEL"], dtype=torch.float32)
    text = "Ports that the ship called at, in order: " + "Lisbon, Osaka, Bergen, Mombasa, " * 24 + "and finally"
    prompt = AutoTokenizer.from_pretrained(example["MODEL"]).encode(text)
    assert len(prompt) > 256 and len(prompt) % example["BLOCK_TOKENS"]

    with kvmesh.connect(nodes[0].socket) as one, kvmesh.connect(nodes[1].socket) as other:
        prefiller, decoder = example["Engine"](model, one), example["Engine"](model, other)
        ticket, first_tokens = prefiller.prefill(prompt, samples=3)
        samples = decoder.decode(prompt, ticket, first_tokens, length=8)
        assert decoder.allocator.hit_rate == 1
        assert decoder.allocator.free_blocks() == decoder.allocator.total_blocks()
        assert decoder.decode(prompt, None, first_tokens[:1], length=8) == samples[:1]

    with torch.no_grad():
        assert first_tokens == model(torch.tensor([prompt])).logits[0, -1].topk(3).indices.tolist()
    starts = torch.tensor([[*prompt, token] for token in first_tokens])
    expected = model.generate(starts, max_new_tokens=7, do_sample=False, eos_token_id=None)
    assert samples == expected[:, len(prompt) :].tolist()


def test_it_runs_as_a_program(nodes, monkeypatch, capsys):
    monkeypatch.setenv("KVMESH_SOCKET", str(nodes[0].socket))
    example["main"]()
    assert "handed 100% of the prompt's KV" in capsys.readouterr().out
