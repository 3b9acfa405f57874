import json
import random
import tracemalloc

import pytest

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.limits import MAX_TOKENS
from kvmesh_api.slots import format_slots, parse_slots
from support.fuzzing import mutated_texts


def test_ranges_include_both_ends_and_runs_are_echoed_as_ranges():
    slots = parse_slots("1,2,3, [9, 12] ,17")
    assert slots.tolist() == [1, 2, 3, 9, 10, 11, 12, 17]
    assert format_slots(slots) == "[1,3],[9,12],17"


def test_order_and_repeats_survive_a_round_trip():
    rng = random.Random(3)
    for _ in range(300):
        slots = [rng.randrange(8) for _ in range(rng.randrange(1, 30))]
        assert parse_slots(format_slots(slots)).tolist() == slots


@pytest.mark.parametrize("text", ["", " ", "1,", ",1", "1 2", "-1", "1-4", "[1]", "[1,2,3]", "[4,1]", "1.0", "9" * 19])
def test_a_list_that_cannot_be_read_is_refused(text):
    with pytest.raises(InvalidRequest, match="slot"):
        parse_slots(text)


@pytest.mark.parametrize("kind", ["range", "list"])
def test_too_many_slots_are_refused_before_they_are_built(kind):
    text = f"0,[1,{MAX_TOKENS}]" if kind == "range" else "1," * MAX_TOKENS + "1"
    tracemalloc.start()
    try:
        with pytest.raises(InvalidRequest, match=str(MAX_TOKENS)):
            parse_slots(text)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_fuzzed_text_reads_as_json_would_read_it_or_is_refused():
    accepted = 0
    for text in mutated_texts(["1,2,3,[9,12],17", "[0,255]", "7"], seed=4):
        try:
            slots = parse_slots(text).tolist()
        except InvalidRequest as error:
            assert len(str(error)) < 400 and str(error).isprintable()
            continue
        try:
            items = [[item, item] if isinstance(item, int) else item for item in json.loads(f"[{text}]")]
        except ValueError:  # JSON has no leading zeros.
            continue
        assert slots == [slot for first, last in items for slot in range(first, last + 1)]
        accepted += 1
    assert accepted > 100
