"""A node seldom collects old garbage, since that stalls a large index. So a request must leave no reference cycle."""

import os
import signal

import kvmesh
from support.nodes import at_rest, status
from support.pages import Pages, prompt
from support.waiting import until

COUNTING_GARBAGE = """
import gc, signal, sys
def report(*_):
    gc.collect()
    ours = {type(one).__qualname__ for one in gc.garbage if type(one).__module__.startswith("kvmesh_node")}
    print("garbage:", sorted(ours), file=sys.stderr, flush=True)
gc.set_debug(gc.DEBUG_SAVEALL)
signal.signal(signal.SIGUSR1, report)
"""


def test_no_request_leaves_its_state_to_the_garbage_collector(cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(COUNTING_GARBAGE)
    options = {"controllers": [cluster.controller()], "host_memory": "8MiB", "env": {"PYTHONPATH": str(tmp_path)}}
    nodes = [cluster.node("--disk", tmp_path / name, "--disk-size", "16MiB", **options) for name in "ab"]
    until(lambda: all(status(node).controller == "connected" for node in nodes))
    pages, tokens, handed = Pages(), prompt(1024), prompt(700)
    with kvmesh.connect(nodes[0].socket) as near, kvmesh.connect(nodes[1].socket) as far, nodes[1].admin() as admin:
        here, there = pages.register(near), pages.register(far)
        assert pages.store(here, tokens) == 1024
        for tiers in [], ["host"]:
            until(lambda: pages.load(there, tokens) == 1024)
            admin.clear(tiers=tiers)
        assert admin.pin("model", tokens).chunks == admin.unpin("model", tokens).chunks == 4
        ticket = here.publish(handed, pages.compute(handed), destination=far.node_address).result()
        assert there.pull(ticket, handed, pages.take(700)).result() == 700
        assert not admin.check_link([near.node_address]).peers[0].error
        at_rest(*nodes)
        for node in nodes:
            os.kill(node.pid, signal.SIGUSR1)
            until(lambda node=node: status(node) and "garbage:" in node.output())
        assert [node.output().partition("garbage:")[2].splitlines()[0] for node in nodes] == [" []", " []"]
