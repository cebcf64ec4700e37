"""Tells communication, and the waits for it, from a layer's own work."""

from bisect import bisect_right
from collections.abc import Iterable

from trainer_plugins.attribution.events import NOTE, Span

_NAMESPACES = ("c10d.", "_c10d_functional.", "c10d_functional.", "_c10d_functional_autograd.", "_dtensor.", "symm_mem.")
_BACKENDS = ("gloo:", "nccl:", "xccl:", "ucc:", "mpi:")
_LABELS = (*_BACKENDS, "FSDP::all_gather", "FSDP::post_backward_reduce", "record_param_comms")
# A backend stamps the end of a collective about when it wakes the waiter, sometimes just after.
_WAKE_UP_NS = 2_000_000


def is_communication_op(op: str) -> bool:
    return op.startswith(_NAMESPACES)


def is_communication_note(name: str) -> bool:
    return name.startswith(_LABELS)


class Waits:
    """Finds waits that no event labels: a thread runs no op, and goes on just as a collective ends."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self._collectives = sorted(
            (span.end, span.start, span.name) for span in spans if span.kind == NOTE and span.name.startswith(_BACKENDS)
        )
        self._ends = [end for end, _, _ in self._collectives]

    def __bool__(self) -> bool:
        return bool(self._ends)

    def within(self, start: int, end: int) -> tuple[str, int] | None:
        """The collective that a gap with no op waited for, and for how many nanoseconds."""
        index = bisect_right(self._ends, end + min(_WAKE_UP_NS, (end - start) // 4)) - 1
        if index < 0:
            return None
        finished, began, name = self._collectives[index]
        waited = min(finished, end) - max(began, start)
        if waited <= 0 or end - finished > max(_WAKE_UP_NS, waited // 4):
            return None
        return name, waited
