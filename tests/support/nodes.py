"""Reading a running node's state."""

import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from kvmesh_api.v1.model_pb2 import HOST
from support.waiting import until


def status(node):
    with node.admin() as admin:
        return admin.status().nodes[0]


def tier(node, kind=HOST):
    return next(one for one in status(node).tiers if one.tier == kind)


def metric(server, name, **labels):
    """The sum of the samples that have this name and these labels."""
    with urllib.request.urlopen(f"http://{server.metrics}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    assert samples, f"there is no metric {name}"
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def at_rest(*nodes, timeout_s=20):
    """Wait until nothing is leased or held, and check that every byte is accounted for."""
    for node in nodes:
        until(lambda node=node: not ((now := status(node)).leases or now.holds), timeout_s)
        host = tier(node)
        assert (host.writing_bytes, host.doomed_bytes, host.quarantined_bytes) == (0, 0, 0)
        assert host.free_bytes + host.cached_bytes == host.capacity_bytes
        assert "Traceback" not in node.output()


def ucx_started(node, *others):
    """Wait until these nodes can use UCX. On a busy machine their first transfers would go by TCP."""
    addresses = [other.address for other in others]
    with node.admin() as admin:
        until(lambda: {peer.transport for peer in admin.link(addresses).peers} == {"ucx"}, 60)
        admin.unlink(addresses)
