"""The connector's settings, from `kv_connector_extra_config`."""

import os
from dataclasses import dataclass
from typing import Any, Literal, Self

from vllm.config import VllmConfig

import kvmesh

_TYPES: dict[str, tuple[type, ...]] = {
    "socket": (str,),
    "role": (str,),
    "engine_id": (str,),
    "engine_url": (str,),
    "chunk_tokens": (int,),
    "hand_off_ttl": (int, float),
}
_ROLES = {"kv_both": "both", "kv_producer": "prefill", "kv_consumer": "decode"}


@dataclass(frozen=True)
class Settings:
    role: Literal["both", "prefill", "decode"]
    engine_id: str
    engine_url: str
    socket: str | None = None
    chunk_tokens: int | None = None
    hand_off_ttl: float = 60

    @classmethod
    def of(cls, config: VllmConfig) -> Self:
        """Read the settings, and correct those of vLLM's under which a cache would harm requests."""
        transfer = config.kv_transfer_config
        given = transfer.kv_connector_extra_config
        given.setdefault("role", _ROLES[transfer.kv_role])
        given.setdefault("engine_url", os.environ.get("KVMESH_ENGINE_URL", ""))
        _check(given)
        # vLLM reads these two after it has made the connector. By default it fails a request whose load failed,
        # and only for a consumer does it keep a load out of blocks that a queued step still writes.
        transfer.kv_load_failure_policy = "recompute"
        transfer.kv_role = "kv_both"
        return cls(**{**given, "engine_id": _engine_id(config, given.get("engine_id"))})


def _check(given: dict[str, Any]) -> None:
    for name, value in given.items():
        if name not in _TYPES:
            raise kvmesh.InvalidRequest(f"kvmesh has no setting {name!r}; its settings are {', '.join(_TYPES)}")
        if type(value) not in _TYPES[name] or not (isinstance(value, str) or value > 0):
            kind = "a string" if str in _TYPES[name] else "a positive number"
            raise kvmesh.InvalidRequest(f"the kvmesh setting {name} is {value!r}; it must be {kind}")
    if given["role"] not in _ROLES.values():
        raise kvmesh.InvalidRequest(f"the kvmesh setting role is {given['role']!r}; give prefill, decode or both")


def _engine_id(config: VllmConfig, given: str | None) -> str:
    if not given:
        return str(config.kv_transfer_config.engine_id)
    # Data-parallel engines share their settings, but each has its own blocks and load.
    index = config.parallel_config.data_parallel_index
    return f"{given}_dp{index}" if index else given
