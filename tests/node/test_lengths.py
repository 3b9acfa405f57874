from hypothesis import given, settings
from hypothesis import strategies as st

from kvmesh_node.paths.lengths import servable_lengths

NAMESPACE = st.tuples(st.lists(st.sampled_from([0, 2, 2, 3]), min_size=9, max_size=9), st.none() | st.integers(1, 4))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(NAMESPACE, min_size=1, max_size=3))
def test_a_length_is_servable_when_each_namespace_has_what_it_needs(namespaces):
    expected = [
        length
        for length in range(1, 10)
        if all(all(row[max(0, length - (needed or length)) : length]) for row, needed in namespaces)
    ]
    rows, trailing = zip(*namespaces, strict=True)
    assert list(servable_lengths([bytes(row) for row in rows], trailing)) == expected
