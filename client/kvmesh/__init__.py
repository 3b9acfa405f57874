"""kvmesh's client: store an engine's KV in the cluster, and load it again beside any node."""

from kvmesh.cache import Cache
from kvmesh.client import Client, connect
from kvmesh.hit import Hit
from kvmesh.identity import fingerprint
from kvmesh.spec import Engine, Group
from kvmesh.view import CacheView
from kvmesh_api.addresses import split_address
from kvmesh_api.admin import Admin
from kvmesh_api.errors import Error, InvalidRequest, NotFound, Unavailable
from kvmesh_api.hashes import HashChain, Media, Prefix
from kvmesh_api.limits import CHUNK_TOKENS, LEASE_S
from kvmesh_ops.virtual_memory import view as bytes_at

__all__ = [
    "CHUNK_TOKENS",
    "LEASE_S",
    "Admin",
    "Cache",
    "CacheView",
    "Client",
    "Engine",
    "Error",
    "Group",
    "HashChain",
    "Hit",
    "InvalidRequest",
    "Media",
    "NotFound",
    "Prefix",
    "Unavailable",
    "bytes_at",
    "connect",
    "fingerprint",
    "split_address",
]
