"""A caller's request: what the gateway reads from it, and what it changes."""

import json
from dataclasses import dataclass
from typing import Any, Self

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.limits import check_name

Json = dict[str, Any]

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking")


@dataclass(frozen=True)
class Prompt:
    """Whatever the gateway does not need, it leaves for the engine to check."""

    body: Json
    chat: bool

    @classmethod
    def parse(cls, data: bytearray, chat: bool, salt: str | None) -> Self:
        """`salt`, if given, replaces the caller's own."""
        try:
            body = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"the body is not JSON: {error}") from None
        if not isinstance(body, dict):
            raise InvalidRequest("the body must be a JSON object")
        # With these a caller could have KV sent to, or taken from, any address.
        for fields in (body, body.get("vllm_xargs")):
            if isinstance(fields, dict):
                fields.pop("kv_transfer_params", None)
        if salt is not None:
            body["cache_salt"] = salt
        prompt = cls(body, chat)
        check_name("model", prompt.model)
        check_name("cache_salt", prompt.salt)
        return prompt

    @property
    def model(self) -> str:
        return self.body.get("model") or ""

    @property
    def salt(self) -> str:
        return self.body.get("cache_salt") or ""

    @property
    def texts(self) -> list[Any]:
        """A completion's prompts, each a string or a list of tokens."""
        prompt = self.body.get("prompt")
        return prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]

    @property
    def is_batch(self) -> bool:
        return not self.chat and len(self.texts) > 1

    @property
    def has_media(self) -> bool:
        if not self.chat:
            return self.body.get("prompt_embeds") is not None
        parts = (part for message in _objects(self.body.get("messages")) for part in _objects(message.get("content")))
        return any(part.get("type") not in _TEXT_PARTS for part in parts)

    def for_prefill(self, destination: str) -> Json:
        """The request that computes this prompt's KV and sends it to a node."""
        dropped = ("stream_options", "min_tokens", "max_completion_tokens", "n")
        body = {name: value for name, value in self.body.items() if name not in dropped}
        hand_off = {"do_remote_decode": True, "kvmesh_destination": destination}
        return body | {"max_tokens": 1, "stream": False, "kv_transfer_params": hand_off}


def _objects(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
