"""A small paged-attention engine on `kvmesh.blocks`, for Llama-like models.

With a node running (`kvmesh node`): python examples/paged_engine.py

One engine prefills a prompt and hands it off. Another forks it into samples, swaps them out and in, and decodes them.
"""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import kvmesh
from kvmesh.blocks import Allocator, Sequence

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_TOKENS = 16


class Engine:
    def __init__(self, model: Any, client: kvmesh.Client, blocks: int = 64) -> None:
        self.model = model
        config = model.config
        shape = (2, blocks, BLOCK_TOKENS, config.num_key_value_heads, config.head_dim)
        self.kv = [torch.zeros(shape, dtype=model.dtype, device=model.device) for _ in model.model.layers]
        swap_space = [torch.zeros(shape, dtype=model.dtype) for _ in self.kv]
        self.allocator = Allocator(self.kv, swap_space, block_tokens=BLOCK_TOKENS, block_axis=1)
        self.allocator.attach(client, model=config.model_type, weights=kvmesh.fingerprint(model))

    @torch.no_grad()
    def step(self, sequence: Sequence) -> torch.Tensor:
        """Compute the tokens that have no KV yet, and return the next token's logits."""
        self.allocator.drain_copies()
        decoder, device = self.model.model, self.model.device
        positions = torch.arange(len(sequence), device=device)
        new = positions[sequence.computed_tokens :]
        visible = new[:, None] >= positions
        slots = sequence.pending_slots()

        hidden = decoder.embed_tokens(torch.tensor([sequence.tokens[sequence.computed_tokens :]], device=device))
        cos, sin = decoder.rotary_emb(hidden, new[None])
        for layer, kv in zip(decoder.layers, self.kv, strict=True):
            attention, normed = layer.self_attn, layer.input_layernorm(hidden)
            projections = attention.q_proj, attention.k_proj, attention.v_proj
            q, k, v = (project(normed).unflatten(-1, (-1, attention.head_dim)) for project in projections)
            q, k = apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim=2)

            kv.flatten(1, 2)[:, slots] = torch.cat([k, v])
            k, v = kv[:, sequence.block_ids].flatten(1, 2)[:, None, : len(sequence)].transpose(2, 3)
            mixed = scaled_dot_product_attention(q.transpose(1, 2), k, v, visible, enable_gqa=True)

            hidden = hidden + attention.o_proj(mixed.transpose(1, 2).flatten(2))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        self.allocator.mark_computed(sequence)
        return self.model.lm_head(decoder.norm(hidden[0, -1]))

    def prefill(self, prompt: list[int], samples: int) -> tuple[str | None, list[int]]:
        """Return a ticket for the prompt's KV, and the likeliest first tokens."""
        sequence = self.allocator.allocate(prompt)
        first_tokens = self.step(sequence).topk(samples).indices.tolist()
        ticket = self.allocator.publish(sequence)
        self.allocator.free(sequence)
        return ticket.result(), first_tokens

    def decode(self, prompt: list[int], ticket: str | None, first_tokens: list[int], length: int) -> list[list[int]]:
        """Continue the prompt greedily from each first token. If the ticket was lost, `step` computes the prompt."""
        parent = self.allocator.allocate(prompt, ticket=ticket)
        samples = [self.allocator.fork(parent) for _ in first_tokens]
        self.allocator.free(parent)
        for sample, token in zip(samples, first_tokens, strict=True):
            self.allocator.append(sample, [token])

        for made in range(1, length):
            if made == length // 2:  # as a scheduler would, to make room for something urgent
                self.allocator.swap(samples, "cpu")
                self.allocator.swap(samples, "gpu")
            for sample in samples:
                self.allocator.append(sample, [int(self.step(sample).argmax())])
        self.allocator.free(*samples)
        return [list(sample.tokens[len(prompt) :]) for sample in samples]


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    text = "The lighthouse keeper climbed the stairs every night for forty years, until one evening she saw"
    prompt = tokenizer.encode(text)

    with kvmesh.connect() as client:
        prefiller, decoder = Engine(model, client), Engine(model, client)
        ticket, first_tokens = prefiller.prefill(prompt, samples=3)
        samples = decoder.decode(prompt, ticket, first_tokens, length=16)

    print(f"{text}...")
    for sample in samples:
        print(f"  {tokenizer.decode(sample)!r}")
    print(f"The decoder was handed {decoder.allocator.hit_rate:.0%} of the prompt's KV.")


if __name__ == "__main__":
    main()
