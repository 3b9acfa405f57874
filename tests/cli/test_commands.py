"""Each admin command, against a real controller and two real nodes."""

import json
import os
import pty
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest

import kvmesh
from kvmesh_cli.local import LocalCluster
from support.cli import COMMAND, TOKEN_LIST, TOKENS, cached_tokens, clean_environment, cli, engine, store
from support.waiting import until

PREFIX = ("--model", "llama", "--tokens", TOKEN_LIST)


@pytest.fixture(scope="module")
def servers():
    with LocalCluster() as cluster:
        controller = cluster.controller()
        common = {"controllers": [controller], "host_memory": "32MiB", "wait": False}
        a, b = (cluster.node("--transport", "tcp", name=name, **common) for name in "ab")
        a.wait_ready()
        b.wait_ready()
        until(lambda: len(controller.admin().status().nodes) == 2)
        yield SimpleNamespace(cluster=cluster, controller=controller, a=a, b=b)


@pytest.fixture
def mesh(servers):
    """The servers, with an engine on node a that has stored one prompt."""
    with servers.controller.admin() as admin:
        admin.clear(all_nodes=True)
        until(lambda: not admin.status().controller.placements and not any(n.engines for n in admin.status().nodes))
        with engine(servers.a, engine=kvmesh.Engine("engine-0", url="http://127.0.0.1:1")) as cache:
            store(cache)
            until(lambda: admin.status().controller.placements == 3)
            yield SimpleNamespace(
                **vars(servers),
                cache=cache,
                on_a=("--socket", servers.a.socket),
                on_b=("--socket", servers.b.socket),
                on_all=("--controller", servers.controller.address),
            )


def host_chunks(where):
    (node,) = cli("status", *where, "--json").json["nodes"]
    return next(tier["chunks"] for tier in node["tiers"] if tier["tier"] == "host")


def rows(text):
    return [line.split() for line in text.splitlines()]


def findings(outcome, check):
    return [finding for finding in json.loads(outcome.out)["findings"] if finding["check"] == check]


def test_status_shows_nodes_tiers_models_and_engines(mesh):
    table = rows(cli("status", *mesh.on_all).text)
    starts = [row[:4] for row in table]
    assert ["Controller:", "2", "nodes,", "3"] in starts
    assert ["b", mesh.b.address, "tcp", "connected"] in starts
    assert ["a", "host", "3", "48"] in starts
    assert ["a", "engine-0", "both", "llama"] in starts
    assert [node["name"] for node in cli("status", *mesh.on_all, "--node", "b", "--json").json["nodes"]] == ["b"]
    assert host_chunks(("--address", mesh.a.address)) == 3


def test_a_hostile_name_is_printed_as_text(mesh):
    name = "[bold]x[/]\x1b[2J\nforged"
    with engine(mesh.b, name, engine=name):
        for command in (["status"], ["engine", "info"], ["doctor"]):
            text = cli(*command, *mesh.on_b).text
            assert r"[bold]x[/]\x1b[2J\nforged" in text and "\x1b" not in text
        assert cli("engine", "info", *mesh.on_b, "--json").json["shards"][0]["model"]["name"] == name


def test_the_socket_wins_unless_only_the_controller_was_typed(mesh):
    both = {"KVMESH_SOCKET": mesh.a.socket, "KVMESH_CONTROLLER": mesh.controller.address}
    assert len(cli("status", "--json", **both).json["nodes"]) == 1
    assert len(cli("status", "--json", *mesh.on_a, *mesh.on_all).json["nodes"]) == 1
    assert len(cli("status", "--json", *mesh.on_all, **both).json["nodes"]) == 2
    assert cli("locate", *PREFIX, "--json", **both).json["holdings"]


def test_a_dead_controller_in_the_list_is_passed_over(mesh):
    addresses = f"{mesh.cluster.free_address()},{mesh.controller.address}"
    assert cli("status", "--controller", addresses, "--json").json["controller"]["nodes"] == 2


def test_a_cluster_wide_removal_must_be_typed(mesh):
    variables = {"KVMESH_SOCKET": "", "KVMESH_CONTROLLER": mesh.controller.address, "KVMESH_ALL_NODES": 1}
    assert "--all-nodes" in cli("clear", **variables).error
    assert "--all-nodes" in cli("delete", "--model", "llama", **variables).error
    assert "needs --controller" in cli("clear", "--all-nodes", *mesh.on_a).error
    assert host_chunks(mesh.on_a) == 3
    table = rows(cli("clear", "--all-nodes", **variables).text)
    assert table[1:] == [["a", "3", "-"], ["b", "0", "-"], ["Removed", "3", "chunks."]]


def test_clear_and_delete_remove_only_what_was_named(mesh):
    store(mesh.cache, salt="acme")
    assert cli("clear", "--model", "other", *mesh.on_a).text == "Removed 0 chunks.\n"
    assert cli("delete", "--salt", "acme", *mesh.on_a).text == "Removed 3 chunks.\n"
    assert (cached_tokens(mesh.cache), cached_tokens(mesh.cache, salt="acme")) == (768, 0)
    assert cli("delete", *PREFIX, *mesh.on_a, "--json").json["chunks"] == 3
    store(mesh.cache)
    assert cli("clear", "--tier", "host", "--model", "llama", *mesh.on_a).text == "Removed 3 chunks.\n"


def test_pin_and_unpin(mesh):
    assert "send it to an engine first" in cli("pin", *PREFIX, "--salt", "other", *mesh.on_a).error
    assert cli("pin", *PREFIX, "--ttl", 60, *mesh.on_a).text == "Pinned 3 chunks.\n"
    assert cli("status", *mesh.on_a, "--json").json["nodes"][0]["pinned_bytes"] == 48 << 10
    assert cli("unpin", *PREFIX, *mesh.on_all, "--node", "a").text == "Unpinned 3 chunks.\n"
    assert cli("status", *mesh.on_a, "--json").json["nodes"][0]["pinned_bytes"] == 0


def test_prefetch_brings_a_prefix_from_a_peer(mesh):
    job = cli("prefetch", *PREFIX, *mesh.on_all, "--node", "b", "--no-wait").text.strip()
    assert cli("prefetch", "--job", job, *mesh.on_all).text == "Found 3 of 3 keys.\n"
    assert host_chunks(mesh.on_b) == 3
    assert "fills no chunk" in cli("prefetch", "--model", "llama", "--tokens", "1,2", *mesh.on_a).text
    assert "llama" in cli("prefetch", "--model", "other", "--tokens", TOKEN_LIST, *mesh.on_a).error
    assert "nope" in cli("prefetch", "--job", "nope", *mesh.on_a).error


def test_prefetch_reads_standard_input_and_draws_a_bar_on_a_terminal(mesh):
    screen, terminal = pty.openpty()
    command = [*COMMAND, "prefetch", "--model", "llama", "--tokens-file", "-", "--json"]
    environment = clean_environment(KVMESH_SOCKET=mesh.a.socket, TERM="xterm")
    output = subprocess.check_output(command, input=str(TOKENS), text=True, stderr=terminal, env=environment)
    os.close(terminal)
    assert json.loads(output)["found_keys"] == 3 and b"3/3" in os.read(screen, 1 << 16)
    os.close(screen)


def test_text_is_tokenized_with_the_models_tokenizer(mesh, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({f"w{token}": token for token in range(2000)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "prompt.txt").write_bytes("".join(f"w{token}\r\n" for token in TOKENS).encode("utf-8-sig"))
    command = ("prefetch", "--model", "llama", "--text-file", tmp_path / "prompt.txt", *mesh.on_a, "--tokenizer")
    assert cli(*command, tmp_path, HF_HUB_OFFLINE=1).text == "Found 3 of 3 keys.\n"
    assert "--tokenizer" in cli(*command, tmp_path / "missing", HF_HUB_OFFLINE=1).error


def test_locate_and_route(mesh):
    assert rows(cli("locate", *PREFIX, *mesh.on_all).text)[1:] == [
        ["a", mesh.a.address, "w1", "0/1", "-", "3", "0", "768"]
    ]
    assert "No node" in cli("locate", *PREFIX, "--salt", "other", *mesh.on_all).text
    best = until(lambda: rows(cli("route", *PREFIX, *mesh.on_all).text)[1:])[0]
    assert (best[0], best[2], best[5]) == ("engine-0", "a", "768")


def test_a_probe_stored_on_one_node_is_verified_on_another(mesh):
    assert "only 0 of the range's 512" in cli("probe", "retrieve", "--end", 600, *mesh.on_b).error
    assert cli("probe", "store", "--end", 600, *mesh.on_a).text.startswith("Stored 512 tokens (2 MiB)")
    until(lambda: mesh.controller.admin().status().controller.placements == 5)
    assert "Verified 512 tokens (2 MiB) from peer" in cli("probe", "retrieve", "--end", 600, *mesh.on_b).text
    assert "one node" in cli("probe", "store", *mesh.on_all).error


def test_links_give_a_result_for_each_peer(mesh):
    nobody = mesh.cluster.free_address()
    assert rows(cli("link", "connect", mesh.b.address, *mesh.on_a).text)[1][:2] == [mesh.b.address, "tcp"]
    assert [peer["linked"] for peer in cli("status", *mesh.on_a, "--json").json["nodes"][0]["peers"]] == [True]
    checked = cli("link", "check", mesh.b.address, nobody, "--wait", 10, "--json", *mesh.on_a)
    good, bad = json.loads(checked.out)["peers"]
    assert good["size_bytes"] and not good["error"] and bad["error"] and nobody in checked.error
    assert cli("link", "disconnect", mesh.b.address, nobody, "--force", *mesh.on_a).text.count(" ok") == 2


def test_checksums_prove_that_loaded_blocks_equal_stored_ones(mesh):
    def checksums(slots):
        return cli("engine", "checksum", slots, "--chunk-slots", 256, *mesh.on_a, "--json").json["checksums"]

    assert len(checksums("[0,767]")) == 3 and checksums("[0,767]") != checksums("[1024,1791]")
    with mesh.cache.lookup(TOKENS) as hit:
        mesh.cache.retrieve(hit, range(64, 114)).result()
    assert checksums("[0,767]") == checksums("[1024,1791]")
    text = cli("engine", "checksum", "1,2,3,17", "--per-layer", *mesh.on_a).text
    assert text.startswith("Slots [1,3],17\n") and "layer.1" in text
    assert "2047" in cli("engine", "checksum", "2048", *mesh.on_a).error


def test_engine_info_slots_and_role(mesh):
    assert "layer.1  [2, 128, 16, 2, 4]  float16  cpu" in cli("engine", "info", *mesh.on_a).text
    switches = [cli("engine", "record-slots", *value, *mesh.on_a).text for value in ([], ["on"], [], ["off"])]
    assert [text.split()[-1] for text in switches] == ["off.", "on.", "on.", "off."]
    assert cli("engine", "role", "engine-0", "decode", *mesh.on_a).text == "engine-0: both -> decode\n"
    until(lambda: mesh.cache.engine.role == "decode")


def test_doctor_passes_a_healthy_node_and_leaves_nothing_behind(mesh):
    outcome = cli("doctor", *mesh.on_a, "--json")
    passed = {finding["check"] for finding in outcome.json["findings"] if finding["result"] == "ok"}
    assert passed >= {"sockets", "ucx", "certificates", "controller", "node", "engines", "round trip"}
    assert findings(outcome, "memlock") and host_chunks(mesh.on_a) == 3


def test_doctor_names_the_field_that_keeps_two_engines_apart(mesh):
    with engine(mesh.b, engine="engine-1", dtype=np.float32):
        outcome = cli("doctor", *mesh.on_all, "--json")
    (finding,) = findings(outcome, "engines")
    assert "engines" in outcome.error and "KV cache dtype" in finding["fix"]
    assert "engine-0 and engine engine-1 cannot share llama: dtype is 'float16' and 'float32'" in finding["detail"]
    assert [each["result"] for each in findings(outcome, "round trip")] == ["ok", "ok"]


def test_a_frozen_node_is_an_error_and_the_watcher_carries_on(mesh):
    command = [*COMMAND, "status", "--watch", "--json", "--interval", "0.05", "--timeout", "1", *map(str, mesh.on_b)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=clean_environment()) as watcher:
        frames = map(json.loads, watcher.stdout)
        try:
            assert next(frame for frame in frames if "nodes" in frame)["nodes"][0]["name"] == "b"
            mesh.b.freeze()
            assert "no reply in 1 s" in next(frame for frame in frames if "error" in frame)["error"]
            mesh.b.thaw()
            assert next(frame for frame in frames if "nodes" in frame)
        finally:
            mesh.b.thaw()
            watcher.kill()


def test_the_watcher_waits_for_a_node_that_has_left_the_cluster(mesh, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("kvmesh_cli.status.time", SimpleNamespace(sleep=interrupt))
    outcome = cli("status", "--watch", "--json", "--node", "restarting", *mesh.on_all)
    assert outcome.status == 130 and "no node 'restarting'" in json.loads(outcome.out)["error"]


def test_a_silent_node_fails_the_command_but_not_the_other_nodes(mesh):
    mesh.b.freeze()
    try:
        outcome = cli("clear", "--all-nodes", "--timeout", 3, *mesh.on_all)
    finally:
        mesh.b.thaw()
    assert "node b failed" in outcome.error and ["a", "3", "-"] in rows(outcome.out)


def test_doctor_finds_a_node_without_its_controller_and_a_weak_certificate(cluster, tmp_path):
    node = cluster.node("--transport", "tcp", controllers=[cluster.free_address()], host_memory="16MiB")
    cli("certs", tmp_path / "pki", "--days", 3)
    (tmp_path / "pki/admin/tls.key").chmod(0o644)
    outcome = cli("doctor", "--socket", node.socket, "--tls", tmp_path / "pki/admin")
    assert outcome.error == "error: 1 check failed: controller\n"
    for expected in ("reaches no controller", "expires on", "fix: chmod", "moves KV over TCP", "no engine is attached"):
        assert expected in outcome.out
