import random

import pytest

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.sizes import format_size, parse_size
from support.fuzzing import mutated_texts


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [
        ("8GiB", 8 << 30),
        ("8Gi", 8 << 30),
        ("8 GB", 8 * 10**9),
        ("1.5g", 3 << 29),
        (" 256mib\n", 256 << 20),
        (".5K", 512),
        ("4096", 4096),
        ("10 B", 10),
        ("0", 0),
        ("1.1TB", 1_100_000_000_000),
        ("9223372036854775807", 2**63 - 1),
    ],
)
def test_sizes_read_as_people_write_them(text, size_bytes):
    assert parse_size(text) == size_bytes


@pytest.mark.parametrize("text", ["", "GiB", "-1G", "1,5g", "1.5", "1e9", "nan", "8 G B", "8iB", "\uff18G", "9999PiB"])
def test_what_is_not_surely_a_size_is_refused(text):
    with pytest.raises(InvalidRequest, match="size"):
        parse_size(text)


def test_a_formatted_size_reads_back_within_its_rounding():
    assert [format_size(size) for size in (0, 1023, 1536, (1 << 30) - 1)] == ["0 B", "1023 B", "1.5 KiB", "1 GiB"]
    rng = random.Random(1)
    for size in (rng.getrandbits(rng.randrange(1, 62)) for _ in range(2000)):
        assert parse_size(format_size(size)) == pytest.approx(size, rel=0.05)


def test_fuzzed_text_is_a_size_or_a_short_error():
    for text in mutated_texts(["8GiB", "1.5g", "8 GB", "4096"], seed=2):
        try:
            assert 0 <= parse_size(text) < 2**63
        except InvalidRequest as error:
            assert len(str(error)) < 1200 and str(error).isprintable()
