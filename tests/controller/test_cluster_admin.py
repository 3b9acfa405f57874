"""A controller without etcd, two real nodes, and an engine beside each."""

import contextlib
from types import SimpleNamespace

import pytest

import kvmesh
from kvmesh_api.v1.admin_pb2 import PrefetchStatusResponse
from kvmesh_api.v1.model_pb2 import BOTH, DECODE
from kvmesh_cli.local import LocalCluster
from support.members import Members
from support.nodes import metric, tier
from support.pages import Pages, prompt
from support.waiting import until


@pytest.fixture(scope="module")
def running():
    with LocalCluster() as local, contextlib.ExitStack() as stack:
        controller = local.controller()
        flags = ("--transport", "tcp")
        nodes = [local.node(*flags, name=name, controllers=[controller], host_memory="32MiB") for name in "ab"]
        clients = [stack.enter_context(kvmesh.connect(node.socket, timeout=20)) for node in nodes]
        admin = stack.enter_context(controller.admin())
        until(lambda: admin.status().controller.nodes == 2)
        yield SimpleNamespace(controller=controller, nodes=nodes, clients=clients, admin=admin)
        assert "Traceback" not in controller.output()


@pytest.fixture
def rig(running, request):
    """A model of the test's own, which only node a has seen, with a prompt of four chunks stored there."""
    running.admin.clear(all_nodes=True)
    pages, tokens, model = Pages(), prompt(1024), request.node.name
    cache = pages.register(running.clients[0], model=model, engine=f"{model}-a")
    assert pages.store(cache, tokens) == 1024
    rig = SimpleNamespace(**vars(running), model=model, tokens=tokens)
    until(lambda: model in {one.status.model.name for one in rig.admin.route().engines} and holders(rig) == {"a"})
    yield rig
    cache.close()


def holders(rig):
    return {one.node for one in rig.admin.locate(rig.model, rig.tokens).holdings if all(one.tiers)}


def chunks_by_node(response):
    return {result.node: result.error or result.chunks for result in response.nodes}


def test_a_prefetch_warms_a_node_that_has_never_seen_the_model(rig):
    job = rig.admin.prefetch(rig.model, rig.tokens)
    assert job.chunks == 4
    until(lambda: rig.admin.prefetch_status(job.job_id).state == PrefetchStatusResponse.COMPLETED)
    done = rig.admin.prefetch_status(job.job_id)
    assert (done.found_keys, done.total_keys, chunks_by_node(done)) == (8, 8, {"a": 4, "b": 4})
    until(lambda: holders(rig) == {"a", "b"})

    assert chunks_by_node(rig.admin.pin(rig.model, rig.tokens, nodes=["b"])) == {"b": 4}
    assert chunks_by_node(rig.admin.unpin(rig.model, rig.tokens)) == {"a": 0, "b": 4}
    assert rig.admin.delete(rig.model, all_nodes=True).chunks == 8
    until(lambda: rig.admin.status().controller.placements == 0)


@pytest.mark.parametrize("call", ["prefetch", "pin"])
@pytest.mark.parametrize("earlier_weights", [[], ["earlier"]], ids=["new", "outdated"])
def test_a_node_with_no_engine_gets_the_layout_that_is_in_use(rig, call, earlier_weights):
    for weights in earlier_weights:
        with Pages().register(rig.clients[1], model=rig.model, weights=weights):
            until(lambda: len(rig.admin.route(rig.model).engines) == 2)
        until(lambda: len(rig.admin.route(rig.model).engines) == 1)
    assert chunks_by_node(getattr(rig.admin, call)(rig.model, rig.tokens, nodes=["b"])) == {"b": 4}
    until(lambda: holders(rig) == {"a", "b"})


def test_a_node_with_an_engine_gets_only_that_engines_layout(rig):
    with Pages().register(rig.clients[1], model=rig.model, weights="other"):
        until(lambda: len(rig.admin.route(rig.model).engines) == 2)
        assert chunks_by_node(rig.admin.pin(rig.model, rig.tokens)) == {"a": 4, "b": 0}


def test_a_job_can_be_read_at_a_replica_that_did_not_start_it(rig):
    with Members() as members:
        silent = members.add("c,@", [rig.controller], address="")
        until(lambda: silent.reporter.connected)
        job = rig.admin.prefetch(rig.model, rig.tokens, nodes=["a", "c,@"])
    rig.controller.kill()
    rig.controller.start()
    until(lambda: metric(rig.controller, "kvmesh_controller_nodes") == 2)
    with rig.controller.admin() as admin:
        until(lambda: admin.prefetch_status(job.job_id).state == PrefetchStatusResponse.COMPLETED)
        results = chunks_by_node(admin.prefetch_status(job.job_id))
    assert results == {"a": 4, "c,@": "the prefetch did not start there"}


def test_mistakes_are_errors_of_the_call_and_change_nothing(rig):
    admin = rig.admin
    assert admin.prefetch(rig.model, [1, 2]).job_id == ""
    for error, text, call in [
        (kvmesh.InvalidRequest, "--all-nodes", admin.clear),
        (kvmesh.InvalidRequest, "--all-nodes", lambda: admin.delete(rig.model)),
        (kvmesh.InvalidRequest, "ttl", lambda: admin.pin(rig.model, rig.tokens, ttl=-1, nodes=["a"])),
        (kvmesh.InvalidRequest, "one node", admin.engine_info),
        (kvmesh.NotFound, "no node 'c'", lambda: admin.status(nodes=["c"])),
        (kvmesh.NotFound, "no job", lambda: admin.prefetch_status("nothing")),
        (kvmesh.NotFound, "no job", lambda: admin.prefetch_status("expired@a,@b,1@gone")),
        (kvmesh.NotFound, "no engine", lambda: admin.switch_role("nothing", "decode")),
        (kvmesh.Unavailable, rig.model, lambda: admin.prefetch("unknown", rig.tokens)),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert tier(rig.nodes[0]).chunks == 4


def test_a_node_that_does_not_answer_costs_only_its_own_result(rig):
    with Members() as members:
        silent = members.add("c", [rig.controller], address="")
        until(lambda: silent.reporter.connected)
        assert [(one.name, bool(one.error)) for one in rig.admin.status().nodes] == [("a", 0), ("b", 0), ("c", 1)]
        results = chunks_by_node(rig.admin.clear(all_nodes=True))
    assert results == {"a": 4, "b": 0, "c": "the node has no address; start it with --listen"}


def test_routing_follows_a_switch_at_once_and_warms_the_chosen_node(rig):
    cache = Pages().register(rig.clients[1], model=rig.model, engine="second")
    until(lambda: [one.node for one in rig.admin.route(rig.model, rig.tokens).engines] == ["a", "b"])
    switch = rig.admin.switch_role(f"{rig.model}-a", "decode")
    assert (switch.previous, switch.role) == (BOTH, DECODE)
    [chosen] = rig.admin.route(rig.model, rig.tokens, role="prefill", dry_run=False).engines
    assert (chosen.node, chosen.peer_tokens) == ("b", 1024)
    until(lambda: holders(rig) == {"a", "b"})
    until(lambda: metric(rig.controller, "kvmesh_controller_prefetches_total", outcome="started") == 1)
    cache.close()
