"""gRPC channels to nodes, controllers and etcd."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import grpc

from kvmesh_api.addresses import is_loopback, split_address
from kvmesh_api.errors import InvalidRequest
from kvmesh_api.limits import MAX_MESSAGE_BYTES
from kvmesh_api.tls import Credentials, Identity, load_credentials, name_of

_Response = TypeVar("_Response")

ANSWERED = "kvmesh-answered"
"""A trailer that tells a server's own error from a failure to reach it."""

MESSAGE_OPTIONS: list[tuple[str, int | str]] = [
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
]
_OPTIONS = [
    *MESSAGE_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]
_NETWORK_OPTIONS = [
    *_OPTIONS,
    # Despite its name, this is how long an attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", 3000),
    ("grpc.keepalive_timeout_ms", 2000),
    ("grpc.http2.ping_timeout_ms", 2000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.service_config_disable_resolution", 1),
]
_PREFERENCE = {grpc.ChannelConnectivity.READY: 0, grpc.ChannelConnectivity.TRANSIENT_FAILURE: 2}


class Dialer:
    """Reaches any one of several equal servers. `expect` is their role; None verifies each by its address, for etcd.

    It keeps a connection to each, so that a failure costs only the calls that were under way.
    """

    def __init__(self, addresses: Sequence[str], tls: Path | None, expect: Identity | None) -> None:
        check_dialable(addresses, tls)
        self._addresses, self._tls, self._expect = tuple(addresses), tls, expect
        self._credentials: Credentials | None = None
        self._channels: list[grpc.aio.Channel] = []
        self._retired: list[grpc.aio.Channel] = []
        self._closing: asyncio.Future[list[None]] | None = None
        self._current = 0

    def channel(self) -> grpc.aio.Channel:
        """The channel to use now: the last one while it stays connected. Ask again for each call."""
        credentials = load_credentials(self._tls) if self._tls else None
        if not self._channels or credentials is not self._credentials:
            self._dial(credentials)
        if len(self._channels) > 1:
            ranks = [_PREFERENCE.get(channel.get_state(try_to_connect=True), 1) for channel in self._channels]
            if ranks[self._current] > min(ranks):
                self._current = ranks.index(min(ranks))
        return self._channels[self._current]

    async def call(self, send: Callable[[grpc.aio.Channel], Awaitable[_Response]]) -> _Response:
        """Make a call that is safe to repeat. If its server turns out to be down, the others are tried."""
        tried = [self.channel()]
        while True:
            try:
                return await send(tried[-1])
            except grpc.aio.AioRpcError as error:
                if error.code() != grpc.StatusCode.UNAVAILABLE or (channel := self.channel()) in tried:
                    raise
                tried.append(channel)

    async def close(self) -> None:
        channels, self._channels, self._retired = self._channels + self._retired, [], []
        await asyncio.gather(*(channel.close() for channel in channels))

    def _dial(self, credentials: Credentials | None) -> None:
        # Streams on the outgoing channels may run on until the renewal after this one.
        self._closing = asyncio.gather(*(channel.close() for channel in self._retired))
        self._retired, self._credentials = self._channels, credentials
        options = _options(credentials, self._expect)
        self._channels = [
            grpc.aio.secure_channel(_target(address), _for_grpc(credentials), options)
            if credentials
            else grpc.aio.insecure_channel(_target(address), options)
            for address in self._addresses
        ]


def socket_channel(path: str | os.PathLike[str]) -> grpc.Channel:
    """A blocking channel to a node's Unix socket, which shares no connection with another channel."""
    # By default the path would be the authority, and not every path is a valid one.
    return grpc.insecure_channel(socket_target(path), [*_OPTIONS, ("grpc.default_authority", "localhost")])


def socket_target(path: str | os.PathLike[str]) -> str:
    return "unix:" + quote(os.fsencode(os.path.abspath(path)))


def network_channel(address: str, tls: Path | None, expect: Identity) -> grpc.Channel:
    """A blocking channel to one server."""
    check_dialable([address], tls)
    if not tls:
        return grpc.insecure_channel(_target(address), _options(None, expect))
    credentials = load_credentials(tls)
    return grpc.secure_channel(_target(address), _for_grpc(credentials), _options(credentials, expect))


def check_dialable(addresses: Sequence[str], tls: Path | None) -> None:
    if not addresses:
        raise InvalidRequest("there is no address to connect to; give HOST:PORT")
    for address in addresses:
        if not is_loopback(split_address(address)[0]) and not tls:
            raise InvalidRequest(
                f"{address} is not on loopback, so it needs mutual TLS; give a certificate directory "
                "(--tls, or --etcd-tls for etcd), which `kvmesh certs` can issue"
            )
    if tls:
        load_credentials(tls)


def _target(address: str) -> str:
    # With no scheme, a host named "unix" would be taken for one.
    return f"dns:///{address}"


def _options(credentials: Credentials | None, expect: Identity | None) -> list[tuple[str, int | str]]:
    if expect is None:
        # etcd hangs up on pings that are under 5 s apart, or outside a call.
        return [*_NETWORK_OPTIONS, ("grpc.keepalive_time_ms", 6000)]
    options = [*_NETWORK_OPTIONS, ("grpc.keepalive_time_ms", 2000), ("grpc.keepalive_permit_without_calls", 1)]
    return [*options, ("grpc.default_authority", name_of(expect))] if credentials else options


def _for_grpc(credentials: Credentials) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(credentials.ca, credentials.key, credentials.certificate)
