import json

import pytest

from kvmesh_api.errors import InvalidRequest
from kvmesh_cli.replay.trace import read_trace
from support import traffic
from support.cli import cli
from support.fuzzing import mutated_texts

LINES = [
    '{"timestamp": 0, "input_length": 1600, "output_length": 5, "hash_ids": [0, 1, 2, 3]}',
    '{"timestamp": 10, "input_length": 2048, "output_length": 5, "hash_ids": [0, 1, 2, 4]}',
    '{"timestamp": 20, "input_length": 100, "output_length": 5, "hash_ids": [5]}',
    '{"timestamp": 30, "input_length": 1024, "output_length": 5, "hash_ids": [0, 6]}',
]


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (path := tmp_path / "trace.jsonl").write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return save


@pytest.mark.parametrize("policy", ["density", "lru"])
@pytest.mark.parametrize(("capacity", "hits"), [(1, 2), (2, 3), (100, 4)])
def test_a_request_hits_its_leading_whole_chunks(saved, policy, capacity, hits):
    result = cli("replay", saved("\n".join(LINES)), "--capacity-chunks", capacity, "--policy", policy, "--json").json
    assert (result["hit_chunks"], result["asked_chunks"], result["hit_rate"]) == (hits, 9, hits / 9)


def test_an_id_after_another_prefix_is_another_chunk(saved):
    path = saved('{"hash_ids": ["a", "b"]}\n{"hash_ids": ["b", "a"]}\n{"hash_ids": ["a", "a"]}')
    assert cli("replay", path, "--capacity-chunks", 10, "--json").json["hit_chunks"] == 1


def test_several_capacities_are_plotted(saved):
    lines = cli("replay", saved("\n".join(LINES)), "--capacity-chunks", "100,1", "--capacity-chunks", 2).text
    rows = [line.split() for line in lines.splitlines()[-4:]]
    assert [row[:2] for row in rows] == [["1", "22.2%"], ["2", "33.3%"], ["100", "44.4%"], ["unlimited", "44.4%"]]
    assert len(rows[0][2]) < len(rows[1][2]) < len(rows[2][2])


def test_routing_by_prefix_beats_round_robin_and_spreads_the_load(saved):
    path = saved("\n".join(json.dumps({"hash_ids": ids}) for ids in traffic.generate("chat", 1200)))
    routed, in_turn = (
        cli("replay", path, "--capacity-chunks", 2000, "--nodes", 4, "--routing", routing, "--json").json
        for routing in ("prefix", "round-robin")
    )
    assert routed["hit_rate"] > 1.3 * in_turn["hit_rate"] and routed["busiest_by_chunks"] < 1.2


@pytest.mark.parametrize("form", ["\ufeff{}\n", "\n \n{}\n\n\n"])
@pytest.mark.parametrize("separator", ["\r\n", "\r", "\n\n", " \t\n"])
def test_files_as_people_save_them_read_the_same(saved, form, separator):
    clean = read_trace(saved("\n".join(LINES)), 512)
    assert read_trace(saved(form.format(separator.join(LINES))), 512) == clean


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"hash_ids": [1, 2', "one JSON object a line"),
        ("[1, 2]", 'a list "hash_ids"'),
        ('{"hash_ids": [1.5]}', "integers or strings"),
        ('{"hash_ids": [], "timestamp": NaN}', '"timestamp" is nan'),
        ('{"hash_ids": [], "input_length": -1}', '"input_length" is -1'),
        pytest.param("[" * 100_000, "recursion", id="deep"),
        pytest.param(" " * (17 << 20), "longer than the limit", id="long"),
        pytest.param(json.dumps({"hash_ids": [0] * 300_000}), "more than the limit", id="many"),
    ],
)
def test_a_bad_line_is_named(saved, line, message):
    error = cli("replay", saved(f"{LINES[0]}\n\n{line}\n"), "--capacity-chunks", 4).error
    assert "line 3" in error and message in error


@pytest.mark.parametrize("capacity", ["0", "-1", "1.5", "8GiB", "", "8,544", "9" * 5000], ids=lambda text: text[:8])
def test_a_bad_capacity_is_refused(saved, capacity):
    assert "--capacity-chunks" in cli("replay", saved(LINES[0]), f"--capacity-chunks={capacity}").error


def test_a_missing_or_empty_trace_is_refused(saved, tmp_path):
    assert "cannot read" in cli("replay", tmp_path / "absent").error
    assert "no requests" in cli("replay", saved("\n")).error


def test_a_damaged_trace_is_read_or_refused(saved):
    refused = 0
    for text in mutated_texts(["\n".join(LINES)], seed=0, count=1000):
        try:
            read_trace(saved(text.encode(errors="surrogateescape")), 512)
        except InvalidRequest as error:
            assert str(error).startswith("line ")
            refused += 1
    assert 0 < refused < 1000
