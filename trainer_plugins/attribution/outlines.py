"""Makes up for what a step that recorded no ops lacks: where its autograd nodes end, and which op made each launch."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise, repeat
from typing import Generic, NamedTuple, TypeVar

from trainer_plugins.attribution.events import ACCUMULATE_GRAD, BACKWARD_CALL, NO_SEQUENCE, Span

_Op = TypeVar("_Op")
_NEVER = 2**63


class Margins(NamedTuple):
    """Nanoseconds around a node's own event: since the node before it, and its hooks and accumulation on each side."""

    idle: int
    before: int
    after: int


def boundaries(markers: Sequence[Span]) -> list[int]:
    """The autograd numbers, in order, from which another layer may have made the nodes."""
    return sorted({*(span.sequence for span in markers), *(span.end_sequence for span in markers)} - {NO_SEQUENCE})


def widened(nodes: Sequence[Span], markers: Sequence[Span], margins: Sequence[Margins] | None) -> list[Span]:
    """Nodes that take in the time between them, from those of one thread in the order of their starts.

    An outline lacks the events that wrap each node, so that time is shared out as the `margins` of a full recording
    were. With no margins it goes to the earlier node, whose outputs the engine adds up then, which is right if none has
    hooks. Nodes in a row that were made between the same two `markers` have one owner, and then become one.
    """
    passes = (span for span in markers if span.kind == BACKWARD_CALL)
    # No node reaches across the beginning or the end of a backward pass.
    edges = [0, *sorted(time for span in passes for time in (span.start, span.end)), _NEVER]
    numbers = [-_NEVER, *boundaries(markers), _NEVER]
    found: list[Span] = []
    # For the last node at each depth: its span, its own end, its margin after that, and the numbers that join it.
    open_: list[tuple[Span, int, int, range]] = []
    for node, (idle, before, after) in zip(nodes, margins or repeat((0, 0, 0)), strict=False):
        began, ended, previous = node.start, node.end, None
        while open_ and open_[-1][1] <= began:
            previous, previous_end, previous_after, alike = open_.pop()
        floor = edges[bisect_right(edges, began) - 1]
        if previous is None or previous_end < floor:
            share = min(1.0, (began - floor) / before) if before > 0 else 0.0
        elif margins is not None:
            share = min(1.0, (began - previous_end) / usual) if (usual := previous_after + idle + before) > 0 else 0.0
            previous.end = previous_end + int(previous_after * share)
        elif (node.sequence in alike and node.origin == previous.origin) or node.name.endswith(ACCUMULATE_GRAD):
            previous.end = ended
            open_.append((previous, ended, 0, alike))
            continue
        else:
            share, previous.end = 0.0, began
        node.start, node.end = began - int(before * share), min(ended + after, edges[bisect_left(edges, ended)])
        place = bisect_right(numbers, node.sequence)
        alike = range(0) if node.name.endswith(ACCUMULATE_GRAD) else range(numbers[place - 1], numbers[place])
        found.append(node)
        open_.append((node, ended, after, alike))
    return found


def telling(nodes: Sequence[Span], joined: Sequence[Span]) -> list[int]:
    """The places of the `nodes` that would alone give what `widened` has `joined` them into."""
    places = {id(node): place for place, node in enumerate(nodes)}
    found = {places[id(node)] for node in joined} | {len(nodes) - 1 for _ in nodes[-1:]}
    # Where no node follows at once, a pass has ended.
    return sorted(found | {places[id(later)] - 1 for node, later in pairwise(joined) if node.end != later.start})


class Launchers(Generic[_Op]):
    """The op behind each launch of the last step that recorded ops. Launches with equal keys keep their order."""

    def __init__(self) -> None:
        self._ops: dict[Hashable, list[_Op]] = {}
        self._left: dict[Hashable, Iterator[_Op]] = {}
        self._step: int | None = None

    def note(self, step: int, key: Hashable, op: _Op) -> None:
        if step != self._step:
            self._step, self._ops = step, defaultdict(list)
        self._ops[key].append(op)

    def take(self, step: int, key: Hashable) -> _Op:
        """Raises `LookupError` for a launch that the other step did not have."""
        if step != self._step:
            self._step, self._left = step, {key: iter(ops) for key, ops in self._ops.items()}
        for op in self._left[key]:
            return op
        raise LookupError(key)
