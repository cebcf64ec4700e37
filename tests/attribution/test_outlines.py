"""Nodes and launches of a step without ops, on made-up events."""

from copy import copy
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer_plugins.attribution.events import BACKWARD_CALL, LAYER, NODE, Span
from trainer_plugins.attribution.outlines import Launchers, Margins, telling, widened


def node(start, end, sequence):
    return Span(NODE, "AccumulateGrad" if sequence is None else "Node", 0, start, end, sequence or -1)


def layer(first, end):
    """One that made the nodes with these numbers."""
    return Span(LAYER, "", 0, 0, 1, first, end_sequence=end)


def backward(start, end):
    return Span(BACKWARD_CALL, "", 0, start, end)


def times(spans):
    return [(span.start, span.end) for span in spans]


def test_one_layers_nodes_become_one_that_lasts_until_the_next_layers():
    nodes = [node(10, 12, 4), node(14, 15, None), node(16, 18, 3), node(25, 27, 2), node(30, 31, 1)]
    assert times(widened(nodes, [layer(1, 3), layer(3, 5), backward(5, 40)], None)) == [(10, 25), (25, 31)]


def test_no_node_reaches_into_the_next_pass_or_joins_one_of_a_pass_inside_it():
    nodes = [node(10, 30, 2), node(15, 16, 2), node(18, 19, 1), node(32, 33, 1), node(60, 61, 1)]
    markers = [layer(1, 3), backward(5, 40), backward(14, 20), backward(50, 70)]
    assert times(widened(nodes, markers, None)) == [(10, 33), (15, 19), (60, 61)]


def test_the_last_node_of_each_pass_is_telling():
    nodes = [node(10, 11, 3), node(12, 13, 2), node(14, 15, 1), node(60, 61, 3), node(62, 63, 2), node(64, 65, 1)]
    assert telling(nodes, widened(nodes, [layer(1, 4), backward(5, 40), backward(50, 70)], None)) == [0, 2, 3, 5]


def test_margins_share_out_the_time_between_two_nodes_as_it_was():
    margins = [Margins(0, 2, 1), Margins(2, 3, 4)]
    nodes = [node(10, 20, 2), node(26, 30, 1)]
    assert times(widened(nodes, [layer(1, 3), backward(0, 32)], margins)) == [(8, 21), (23, 32)]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 5), st.integers(1, 5), st.booleans()), min_size=1), st.sets(st.integers(1, 99))
)
def test_joining_nodes_changes_no_instants_owner(drawn, firsts):
    edges = list(accumulate(length for gap, own, _ in drawn for length in (gap, own)))
    numbers = [None if adds and index else 100 - index for index, (_, _, adds) in enumerate(drawn)]
    nodes = list(map(node, edges[::2], edges[1::2], numbers))
    markers = [backward(0, edges[-1] + 1), *(layer(first, first) for first in firsts)]

    def owner_at(spans, instant):
        number = [span.sequence for span in spans if span.start <= instant and span.name == "Node"][-1]
        return max((first for first in firsts if first <= number), default=0)

    joined = widened(copies := list(map(copy, nodes)), markers, None)
    assert widened([copy(nodes[place]) for place in telling(copies, joined)], markers, None) == joined
    assert [span.end for span in joined] == [*(span.start for span in joined[1:]), edges[-1]]
    assert all(owner_at(joined, at) == owner_at(nodes, at) for at in range(edges[0], edges[-1]))


def test_launches_get_the_ops_of_the_last_recorded_step_in_order_and_anew_in_each_step():
    launchers = Launchers()
    for step, key, op in [(0, "a", "old"), (1, "a", "first"), (1, "b", None), (1, "a", "second")]:
        launchers.note(step, key, op)
    for step in (2, 3):
        assert [launchers.take(step, key) for key in "aab"] == ["first", "second", None]
        for key in "ac":
            with pytest.raises(LookupError):
                launchers.take(step, key)
