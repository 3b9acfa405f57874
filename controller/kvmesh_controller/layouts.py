"""Which of a model's layouts an operator's prefix stands for on each node."""

from collections.abc import Sequence
from typing import TypeVar

from kvmesh_api.keys import model_digest
from kvmesh_api.v1.admin_pb2 import PinRequest, PrefetchRequest
from kvmesh_controller.cluster import Cluster, Node

_Request = TypeVar("_Request", PinRequest, PrefetchRequest)


def with_layouts(
    cluster: Cluster, nodes: Sequence[Node], request: _Request, world: int = 0
) -> list[tuple[Node, _Request]]:
    """Name those of the engines beside a node, or else those of any engine, or else all that nodes remember.

    What the node itself remembers will not do: it may be new, or know the model only from before its weights changed.
    """
    known = {model_digest(model): model for model in cluster.layouts(request.model) if world in (0, model.world)}
    if request.layouts or not known:
        return [(node, request) for node in nodes]
    beside: dict[str, set[bytes]] = {}
    for engine in cluster.engines.serving(request.model):
        for name in engine.reports if engine.layout in known else ():
            beside.setdefault(name, set()).add(engine.layout)
    anywhere = set[bytes]().union(*beside.values()) or known.keys()
    chosen = [frozenset(beside.get(node.name, anywhere)) for node in nodes]
    requests = {digests: type(request)(layouts=[known[one] for one in sorted(digests)]) for digests in set(chosen)}
    for told in requests.values():
        told.MergeFrom(request)
    return [(node, requests[digests]) for node, digests in zip(nodes, chosen, strict=True)]
