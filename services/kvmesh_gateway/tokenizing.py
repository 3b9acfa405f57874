"""A request's tokens, as its engine will see them.

They come from an engine's own /tokenize. A copy of the tokenizer here would miss the engine's chat template
flags, its treatment of tools and content parts, and the models that it renders with code.
"""

import contextlib

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.hashes import Tokens, as_tokens
from kvmesh_gateway import metrics
from kvmesh_gateway.engines import EngineFailed, Engines
from kvmesh_gateway.headers import Headers
from kvmesh_gateway.prompt import Json, Prompt

_DEADLINE_S = 2.0
_SLOWEST_BYTES_PER_S = 200_000
_CHAT_FIELDS = ("messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message")


async def tokens_of(prompt: Prompt, size_bytes: int, engines: Engines, url: str, headers: Headers) -> Tokens:
    """Empty if they cannot be had. The request then goes by load, and its engine reports any mistake in it."""
    tokens = None if prompt.chat else prompt.texts[0]
    with contextlib.suppress(EngineFailed, InvalidRequest):
        if prompt.chat or isinstance(tokens, str):
            timeout_s = _DEADLINE_S + size_bytes / _SLOWEST_BYTES_PER_S
            with metrics.STEP_SECONDS.labels("tokenize").time():
                tokens = (await engines.ask(url, "/tokenize", _question(prompt), headers, timeout_s)).get("tokens")
        if isinstance(tokens, list):
            return as_tokens(tokens)
    return []


def _question(prompt: Prompt) -> Json:
    body = prompt.body
    fields = ("model", "add_special_tokens", *(_CHAT_FIELDS if prompt.chat else ()))
    question = {name: body[name] for name in fields if body.get(name) is not None}
    if not prompt.chat:
        return question | {"prompt": prompt.texts[0]}
    # /tokenize lacks these two fields, which the chat endpoint hands to the template in this way.
    given = body.get("chat_template_kwargs")
    variables = dict(given) if isinstance(given, dict) else {}
    variables |= {name: body[name] for name in ("documents", "reasoning_effort") if body.get(name) is not None}
    if body.get("reasoning_effort") is not None:
        variables.setdefault("enable_thinking", body["reasoning_effort"] != "none")
    return question | {"chat_template_kwargs": variables} if variables else question
