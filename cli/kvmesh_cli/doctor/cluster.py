"""Checks of what nodes and the controller say about themselves."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from kvmesh_api.keys import model_digest, model_fields
from kvmesh_api.v1.admin_pb2 import ControllerStatus, NodeStatus, StatusResponse
from kvmesh_api.v1.model_pb2 import Model, Tier
from kvmesh_cli.doctor.finding import Finding
from kvmesh_cli.output import count, label

_HOW_TO_AGREE = {
    "weights": "load the same checkpoint, with the same quantization",
    "variant": "use the same settings that change the KV, such as RoPE scaling",
    "dtype": "use the same KV cache dtype",
    "layout": "use the same engine, attention backend and block size",
    "chunk_tokens": "use the same chunk size",
    "world": "use the same tensor-parallel and pipeline-parallel sizes",
    "groups": "use the same block size and layer groups",
}


def check_status(status: StatusResponse) -> Iterator[Finding]:
    answered = [node for node in status.nodes if not node.error]
    if status.HasField("controller"):
        yield _check_controller(status.controller)
    else:
        yield from map(_check_membership, answered)
    for node in status.nodes:
        yield from _check_node(node)
    yield from _check_engines(answered)


def _check_controller(controller: ControllerStatus) -> Finding:
    if not controller.store_reachable:
        fix = "check that etcd has a quorum, and the controller's --etcd and --etcd-tls"
        return Finding("controller", "fail", "it cannot reach etcd, so placement is going stale", fix)
    if not controller.nodes:
        return Finding("controller", "fail", "no node has joined", "start nodes with --controller and this address")
    return Finding("controller", "ok", f"it tracks {count(controller.nodes, 'node')} in {controller.store}")


def _check_membership(node: NodeStatus) -> Finding:
    if node.controller == "disconnected":
        fix = "check that one runs at the node's --controller, with a certificate from the node's CA"
        return Finding("controller", "fail", f"{node.name} reaches no controller, so it finds nothing on peers", fix)
    alone = node.controller == "none"
    return Finding("controller", "ok", f"{node.name} {'runs alone, without one' if alone else 'is connected'}")


def _check_node(node: NodeStatus) -> Iterator[Finding]:
    if node.error:
        fix = "read its log, and check that its --advertise address can be reached"
        yield Finding("node", "fail", f"{node.name} does not answer: {node.error}", fix)
        return
    yield Finding("node", "ok", f"{node.name} answers (version {node.version}, transport {node.transport})")
    if node.transport == "tcp":
        fix = "for RDMA, install 'kvmesh[ucx]' and start the node with --fabric IFACE, naming a trusted network"
        yield Finding("ucx", "warn", f"{node.name} moves KV over TCP", fix)
    for tier in (tier for tier in node.tiers if tier.error):
        fix = "repair the device or free space on it; the other tiers go on meanwhile"
        yield Finding("tiers", "fail", f"{node.name}'s {label(Tier, tier.tier)} tier: {tier.error}", fix)
    for peer in (peer for peer in node.peers if not peer.healthy):
        fix = f"run `kvmesh link check {peer.address}` there; both --listen and --data-port must be open"
        yield Finding("peers", "warn", f"{node.name}'s last exchange with {peer.address} failed", fix)


def _check_engines(nodes: Sequence[NodeStatus]) -> Iterator[Finding]:
    """Compare each model's engines with each other, and with what is cached under its name."""
    engines = [(f"engine {each.engine.id}", each.model) for node in nodes for each in node.engines]
    cached = [(f"the KV on {node.name}", each.model) for node in nodes for each in node.models if each.host_chunks]
    if not engines:
        fix = "if one should be, check its connector's settings and that it can see the node's socket"
        yield Finding("engines", "warn", "no engine is attached", fix)
    kinds: dict[str, dict[bytes, tuple[str, Model]]] = defaultdict(dict)
    for who, model in engines + cached:
        kinds[model.name].setdefault(model_digest(model), (who, model))
    for name in dict.fromkeys(model.name for _, model in engines):
        first, *others = kinds[name].values()
        for other in others:
            yield _difference(first, other, both_run=other in engines)
        if not others:
            yield Finding("engines", "ok", f"all that serve {name} can share KV")


def _difference(first: tuple[str, Model], second: tuple[str, Model], both_run: bool) -> Finding:
    ours, theirs = model_fields(first[1]), model_fields(second[1])
    fields = [field for field in ours if ours[field] != theirs[field]]
    values = "; ".join(f"{field} is {ours[field]!r} and {theirs[field]!r}" for field in fields)
    detail = f"{first[0]} and {second[0]} cannot share {first[1].name}: {values}"
    if not both_run:
        return Finding("engines", "warn", detail, "nothing, if the engine was changed on purpose: the old KV ages out")
    return Finding("engines", "fail", detail, "; ".join(_HOW_TO_AGREE.get(field, field) for field in fields))
