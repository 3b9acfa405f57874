"""An engine's handle on the node of its machine."""

import atexit
import math
import os
from collections.abc import Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Self

from kvmesh.cache import Cache
from kvmesh.link.keeper import Keeper
from kvmesh.pages.groups import BlockAxis, Tensors, TokenAxis, paged_groups
from kvmesh.spec import Engine, Group, describe_groups, describe_model, engine_of, seconds, shortened, whole
from kvmesh.view import CacheView
from kvmesh_api.errors import Error, InvalidRequest
from kvmesh_api.keys import check_model
from kvmesh_api.limits import LOOKUP_DEADLINE_S, MAX_SHARDS
from kvmesh_api.sockets import companion_of, default_socket
from kvmesh_api.v1.model_pb2 import Model

_open_keepers: set[Keeper] = set()


def connect(
    socket: str | os.PathLike[str] | None = None, *, timeout: float | None = 5.0, required: bool = True
) -> "Client":
    """Attach to a node. With `required=False`, return at once and attach whenever one appears."""
    if not isinstance(socket, str | os.PathLike | None):
        raise InvalidRequest(f"socket must be a path, not {type(socket).__name__}")
    timeout = _checked_timeout(timeout)
    client = Client(Path(socket) if socket else default_socket())
    if required and not client.wait_attached(timeout):
        client.close()
        raise client._keeper.failure
    return client


class Client:
    """Made by `connect`. It outlives its node: calls miss while there is none, and it attaches again by itself."""

    def __init__(self, socket: Path) -> None:
        companion_of(socket.absolute())
        self._keeper = Keeper(socket.absolute())
        _open_keepers.add(self._keeper)

    @property
    def attached(self) -> bool:
        return self._keeper.attachment is not None

    @property
    def node_address(self) -> str:
        """Where peers reach this client's node. Empty if they cannot."""
        attachment = self._keeper.attachment
        return attachment.hello.address if attachment else ""

    def wait_attached(self, timeout: float | None = None) -> bool:
        self._keeper.check_open()
        return self._keeper.wait_attached(_checked_timeout(timeout))

    def counters(self) -> dict[str, int]:
        return self._keeper.counters()

    def register(
        self,
        tensors: Tensors,
        *,
        model: str,
        weights: str,
        block_tokens: int,
        block_axis: BlockAxis = 0,
        token_axis: TokenAxis = "auto",
        chunk_tokens: int | None = None,
        variant: str = "",
        shard: tuple[int, int] = (0, 1),
        groups: Sequence[Group] | None = None,
        layout: str | None = None,
        engine: Engine | str | None = None,
    ) -> Cache:
        """Describe one shard's paged KV: a list of tensors, or a dict of them by layer name."""
        self._keeper.check_open()
        if not isinstance(shard, tuple | list) or len(shard) != 2:
            raise InvalidRequest(f"shard is {shard!r}; give (rank, world)")
        world = whole("the number of shards", shard[1], 1, MAX_SHARDS)
        rank = whole("the shard's rank", shard[0], 0, world - 1)
        paged = paged_groups(tensors, groups, describe_groups(groups, block_tokens), block_axis, token_axis)
        spec = describe_model(
            model=model,
            weights=weights,
            variant=variant,
            dtype="+".join(dict.fromkeys(group.planes.dtype for group in paged)) if layout is None else "",
            layout=shortened(" | ".join(group.signature for group in paged)) if layout is None else layout,
            block_tokens=block_tokens,
            chunk_tokens=chunk_tokens,
            world=world,
            groups=groups,
        )
        cache = Cache(self._keeper, spec, engine_of(engine), rank, paged)
        verdict: Future[Error | None] = Future()
        if self._keeper.register(cache, verdict):
            wait([verdict], LOOKUP_DEADLINE_S)
        if not verdict.cancel() and (error := verdict.result()):
            cache.close()
            raise InvalidRequest(str(error))
        return cache

    def open(
        self,
        spec: Model | None = None,
        *,
        model: str = "",
        weights: str = "",
        block_tokens: int = 0,
        layout: str = "",
        world: int = 1,
        chunk_tokens: int | None = None,
        variant: str = "",
        groups: Sequence[Group] | None = None,
        engine: Engine | str | None = None,
    ) -> CacheView:
        """Look up without tensors. Give a registered cache's `spec`, or what its ranks gave `register`."""
        self._keeper.check_open()
        if spec is None:
            spec = describe_model(
                model=model,
                weights=weights,
                variant=variant,
                dtype="",
                layout=layout,
                block_tokens=block_tokens,
                chunk_tokens=chunk_tokens,
                world=world,
                groups=groups,
            )
        elif not isinstance(spec, Model):
            raise InvalidRequest(f"open takes a registered cache's spec, or keyword arguments, not {spec!r}")
        check_model(spec)
        view = CacheView(self._keeper, spec, engine_of(engine))
        self._keeper.register(view)
        return view

    def close(self) -> None:
        """Wait for the copies that have started, and end all else as misses. Harmless twice."""
        self._keeper.close()
        _open_keepers.discard(self._keeper)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _checked_timeout(timeout: float | None) -> float | None:
    return None if timeout in (None, math.inf) else seconds("timeout", timeout)


@atexit.register
def _close_all() -> None:
    for keeper in _open_keepers.copy():
        keeper.close()


def _disown_all() -> None:
    for keeper in _open_keepers:
        keeper.disown()


os.register_at_fork(after_in_child=_disown_all)
