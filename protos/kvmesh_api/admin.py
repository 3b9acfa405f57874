"""The admin calls, from Python."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from kvmesh_api.addresses import parse_addresses
from kvmesh_api.channels import ANSWERED, check_dialable, network_channel, socket_channel
from kvmesh_api.errors import InvalidRequest, Unavailable, from_rpc
from kvmesh_api.limits import MAX_TTL_S, check_name
from kvmesh_api.sockets import companion_of, default_socket
from kvmesh_api.tls import Identity
from kvmesh_api.v1 import admin_pb2 as pb
from kvmesh_api.v1 import controller_pb2, model_pb2

if TYPE_CHECKING:
    from kvmesh_api.hashes import Tokens

_Response = TypeVar("_Response", bound=Message)
_CALLS = {
    call.name: call
    for service in (*pb.DESCRIPTOR.services_by_name.values(), *controller_pb2.DESCRIPTOR.services_by_name.values())
    for call in service.methods
}


class Admin:
    """Talks to a node by its `socket` or its `address`, or to a cluster by any of its `controller` addresses.

    Each method returns the response message of admin.proto or controller.proto. Tiers and roles go by name, in either
    case. `timeout` is the seconds that a call may take.
    """

    def __init__(
        self,
        socket: str | os.PathLike[str] | None = None,
        *,
        controller: str | Sequence[str] | None = None,
        address: str | None = None,
        tls: str | os.PathLike[str] | None = None,
        timeout: float = 60.0,
    ) -> None:
        if not 0 < timeout <= MAX_TTL_S:
            raise InvalidRequest(f"timeout is {timeout}; give more than 0 and up to {MAX_TTL_S:.0f} seconds")
        # An empty address is refused below. Falling back to this machine's node could clear the wrong one.
        remote = None if socket else controller if address is None else address
        self.socket = Path(socket or default_socket()) if remote is None else None
        self.party: Identity = "node" if self.socket or address is not None else "controller"
        self.tls = Path(tls) if tls else None
        self.timeout = timeout
        self.targets = [str(self.socket)]
        if self.socket:
            companion_of(self.socket.absolute())  # Refuses a path that no node could have.
        elif remote is not None:
            self.targets = list(parse_addresses(remote if isinstance(remote, str) else ",".join(remote)))
            check_dialable(self.targets, self.tls)
        self._channels: dict[str, grpc.Channel] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._channels:
            self._channels.popitem()[1].close()

    def status(self, *, nodes: Iterable[str] = ()) -> pb.StatusResponse:
        return self._call("Status", pb.StatusResponse, nodes=_many(nodes))

    def clear(self, *, tiers: Iterable[str] = (), model: str = "", all_nodes: bool = False) -> pb.ChangeResponse:
        chosen = [_member(model_pb2.Tier, tier, but="PEER") for tier in _many(tiers)]
        return self._call("Clear", pb.ChangeResponse, tiers=chosen, model=model, all_nodes=all_nodes)

    def delete(
        self,
        model: str = "",
        tokens: "Tokens | None" = None,
        *,
        salt: str | None = None,
        adapter: str = "",
        all_nodes: bool = False,
    ) -> pb.ChangeResponse:
        """Remove the chunks that match all that is given."""
        prefix = _prefix(model, tokens, salt, adapter)
        if tokens is not None and not prefix["tokens"]:
            raise InvalidRequest("the prefix has no tokens; to delete a whole model, give no prefix at all")
        return self._call("Delete", pb.ChangeResponse, **prefix, all_nodes=all_nodes)

    def pin(
        self,
        model: str,
        tokens: "Tokens",
        *,
        salt: str = "",
        adapter: str = "",
        ttl: float = 0,
        nodes: Iterable[str] = (),
    ) -> pb.ChangeResponse:
        """Keep a prefix in host memory for `ttl` seconds; 0 means an hour."""
        prefix = _prefix(model, tokens, salt, adapter)
        return self._call("Pin", pb.ChangeResponse, **prefix, ttl_seconds=ttl, nodes=_many(nodes))

    def unpin(
        self, model: str, tokens: "Tokens", *, salt: str = "", adapter: str = "", nodes: Iterable[str] = ()
    ) -> pb.ChangeResponse:
        return self._call("Unpin", pb.ChangeResponse, **_prefix(model, tokens, salt, adapter), nodes=_many(nodes))

    def prefetch(
        self,
        model: str,
        tokens: "Tokens",
        *,
        salt: str = "",
        adapter: str = "",
        world_size: int = 0,
        source: str | None = None,
        target: str | None = None,
        nodes: Iterable[str] = (),
    ) -> pb.PrefetchResponse:
        """Start a job, which `prefetch_status` follows."""
        return self._call(
            "Prefetch",
            pb.PrefetchResponse,
            **_prefix(model, tokens, salt, adapter),
            world_size=world_size,
            source=_member(model_pb2.Tier, source),
            target=_member(model_pb2.Tier, target),
            nodes=_many(nodes),
        )

    def prefetch_status(self, job_id: str) -> pb.PrefetchStatusResponse:
        return self._call("PrefetchStatus", pb.PrefetchStatusResponse, job_id=job_id)

    def store_probe(self, start: int, end: int, *, seed: int = 0) -> pb.ProbeResponse:
        return self._call("StoreProbe", pb.ProbeResponse, start=start, end=end, seed=seed)

    def retrieve_probe(self, start: int, end: int, *, seed: int = 0) -> pb.ProbeResponse:
        return self._call("RetrieveProbe", pb.ProbeResponse, start=start, end=end, seed=seed)

    def engine_info(self, engine: str = "") -> pb.EngineInfoResponse:
        return self._call("EngineInfo", pb.EngineInfoResponse, engine=engine)

    def checksum(
        self,
        slots: str,
        *,
        engine: str = "",
        rank: int | None = None,
        chunk_slots: int = 0,
        per_layer: bool = False,
        group: str = "",
    ) -> pb.ChecksumResponse:
        shard = {"engine": engine, "rank": rank, "group": group}
        return self._call(
            "Checksum", pb.ChecksumResponse, slots=slots, chunk_slots=chunk_slots, per_layer=per_layer, **shard
        )

    def record_slots(self, enabled: bool | None = None) -> pb.RecordSlotsResponse:
        """Switch the logging of slots, or with no argument read the switch."""
        return self._call("RecordSlots", pb.RecordSlotsResponse, enabled=enabled)

    def link(self, peers: Iterable[str], *, timeout: float = 0) -> pb.LinkResponse:
        return self._call("Link", pb.LinkResponse, peers=_many(peers), timeout_seconds=timeout)

    def check_link(self, peers: Iterable[str], *, timeout: float = 0) -> pb.LinkResponse:
        return self._call("CheckLink", pb.LinkResponse, peers=_many(peers), timeout_seconds=timeout)

    def unlink(self, peers: Iterable[str], *, timeout: float = 0, force: bool = False) -> pb.LinkResponse:
        return self._call("Unlink", pb.LinkResponse, peers=_many(peers), timeout_seconds=timeout, force=force)

    def switch_role(self, engine: str, role: str) -> pb.SwitchRoleResponse:
        return self._call("SwitchRole", pb.SwitchRoleResponse, engine=engine, role=_member(model_pb2.Role, role))

    def locate(
        self, model: str, tokens: "Tokens", *, salt: str = "", adapter: str = ""
    ) -> controller_pb2.LocateResponse:
        return self._call("Locate", controller_pb2.LocateResponse, **_prefix(model, tokens, salt, adapter))

    def route(
        self,
        model: str = "",
        tokens: "Tokens | None" = None,
        *,
        salt: str = "",
        role: str | None = None,
        dry_run: bool = True,
    ) -> controller_pb2.RouteResponse:
        """Rank a model's engines. With `dry_run=False` the request is counted, and a prefetch may start."""
        fields = _prefix(model, tokens, salt, None)
        return self._call(
            "Route", controller_pb2.RouteResponse, **fields, role=_member(model_pb2.Role, role), dry_run=dry_run
        )

    def _call(self, name: str, response: type[_Response], /, **fields: Any) -> _Response:
        call = _CALLS[name]
        try:
            request = GetMessageClass(call.input_type)(**fields).SerializeToString()
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"an argument of {name} does not fit: {error}") from None
        timeout_s = self.timeout + min(max(0, fields.get("timeout_seconds") or 0), MAX_TTL_S)
        path, reasons = f"/{call.containing_service.full_name}/{name}", []
        for target in self.targets:
            send: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel(target).unary_unary(path)
            try:
                reply = send(request, timeout=timeout_s)
            except grpc.RpcError as error:
                self._raise_if_answered(name, error)
                # A channel that has failed would refuse calls until its next attempt to reconnect.
                self._channels.pop(target, None)
                reasons.append(f"{target} ({_reason(error, timeout_s)})")
            else:
                self.targets = [target, *(other for other in self.targets if other != target)]
                return response.FromString(reply)
        advice = "start one with `kvmesh node`, or give its socket" if self.socket else "check the address and --tls"
        raise Unavailable(f"no {self.party} answers at {' or '.join(reasons)}; {advice}")

    def _raise_if_answered(self, name: str, error: grpc.RpcError) -> None:
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            other = "a controller" if self.party == "node" else "one node, by its socket or address"
            raise InvalidRequest(f"a {self.party} does not answer {name}; ask {other}") from None
        silent = error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
        if not silent or any(trailer.key == ANSWERED for trailer in error.trailing_metadata() or ()):
            raise from_rpc(error) from None

    def _channel(self, target: str) -> grpc.Channel:
        if not (channel := self._channels.get(target)):
            channel = socket_channel(target) if self.socket else network_channel(target, self.tls, self.party)
            self._channels[target] = channel
        return channel


def _reason(error: grpc.RpcError, timeout_s: float) -> str:
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return f"no reply in {timeout_s:g} s"
    return (error.details() or "").rpartition(": ")[2]


def _prefix(model: str, tokens: "Tokens | None", salt: str | None, adapter: str | None) -> dict[str, Any]:
    names = {"model": model, "salt": salt, "adapter": adapter}
    names = {what: name for what, name in names.items() if name is not None}
    for what, name in names.items():
        check_name(what, name)
    if tokens is None:
        return {**names, "tokens": []}
    # NumPy takes longer to import than most admin commands take to run.
    from kvmesh_api.hashes import as_tokens

    return {**names, "tokens": as_tokens(tokens).tolist()}


def _many(values: Iterable[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(values)


def _member(enum: Any, name: str | int | None, but: str = "") -> int | None:
    if not isinstance(name, str):
        return name
    names = [each for each in enum.keys()[1:] if each != but]
    if name.upper() not in names:
        raise InvalidRequest(
            f"the {enum.DESCRIPTOR.name.lower()} cannot be {name!r}; choose {', '.join(names).lower()}"
        )
    return int(enum.Value(name.upper()))
