"""How long a step lasts on an accelerator: while the host is in it, or the device has not finished its work."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from heapq import merge
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import NamedTuple

from trainer_plugins.attribution.device import is_collective
from trainer_plugins.attribution.events import DeviceWork, Span, Stretch

_start = attrgetter("start")


class DeviceUse(NamedTuple):
    """Nanoseconds. `waits` has, for each step, the time for which its work outlasted the host's stretches.

    `lead_in` is the time in stretches before the first work began.
    """

    busy: int
    exposed_communication: int
    lead_in: int
    waits: Counter[int]


class Cover:
    """The union of some intervals, which come by their start."""

    def __init__(self, intervals: Iterable[Span | Stretch | DeviceWork]) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []
        self._totals = [0]
        until = -(2**63)
        for interval in intervals:
            if (start := max(interval.start, until)) < interval.end:
                self._starts.append(start)
                self._ends.append(until := interval.end)
                self._totals.append(self._totals[-1] + until - start)

    def before(self, time: int) -> int:
        count = bisect_right(self._starts, time)
        return self._totals[count] - max(0, self._ends[count - 1] - time) if count else 0

    def uncovered(self, start: int, end: int) -> int:
        count = bisect_right(self._starts, end)
        if not count or self._ends[count - 1] <= start:  # The usual case, where the device waits for the host.
            return end - start
        return end - start - (self.before(end) - self.before(start))


def device_use(work: Iterable[DeviceWork], finished: Mapping[Stretch, int]) -> DeviceUse:
    """`finished` has every stretch, in order, with the time by which the device had done all that it queued.

    `work` comes by its start. Any that no stretch queued goes to the step that began last before it.
    """
    host, waits = Cover(finished), Counter[int]()
    pending = [Stretch(stretch.start, end, stretch.step) for stretch, end in finished.items()]
    step = pending[0].step if pending else 0
    busy = computing = 0
    lead_in = None
    busy_until = computing_until = step_until = -(2**63)
    items: Iterable[Stretch | DeviceWork] = merge(pending, work, key=_start)
    for item in items:
        if isinstance(item, Stretch):
            step = item.step
        else:
            lead_in = host.before(item.start) if lead_in is None else lead_in
            busy += max(0, item.end - max(busy_until, item.start))
            busy_until = max(busy_until, item.end)
            if not is_collective(item.name):
                computing += max(0, item.end - max(computing_until, item.start))
                computing_until = max(computing_until, item.end)
        if item.end > step_until:
            waits[step] += host.uncovered(max(step_until, item.start), item.end)
            step_until = item.end
    return DeviceUse(busy, busy - computing, lead_in or 0, waits)


def overlap_with_next_step(finished: Mapping[Stretch, int]) -> int:
    """For how long the host was in the last step while the device still had the work of those before it."""
    last = max(stretch.step for stretch in finished)
    own = [stretch for stretch in finished if stretch.step == last]
    until = max((end for stretch, end in finished.items() if stretch.step < last), default=own[0].start)
    return Cover(own).before(until)


def spread_last_wait(waits: Counter[int], finished: Mapping[Stretch, int], hidden: int) -> None:
    """What is waited for when the host has left its last step goes to the steps in which it gained that lead.

    `hidden` is the part of the lead that has been taken off `waits`.
    """
    starts: dict[int, int] = {}
    ends: dict[int, int] = {}
    for stretch, end in finished.items():
        starts.setdefault(stretch.step, stretch.start)
        ends[stretch.step] = max(end, ends.get(stretch.step, end))
    *earlier, last = starts
    until = max(stretch.end for stretch in finished)
    for step in earlier:
        trailing, until = min(waits[step], max(0, ends[step] - until)), max(until, ends[step])
        waits.update({step: -trailing, last: trailing})
    leads = [ends[step] - starts[following] for step, following in pairwise(starts)]
    # A lead that the host later loses has been waited for inside a step.
    for step, lead in zip(earlier, list(accumulate(reversed(leads), min))[::-1], strict=True):
        share = min(waits[last], max(0, lead - hidden))
        waits.update({step: share, last: -share})
        hidden += share


def left_out(stretches: Iterable[Stretch]) -> list[Stretch]:
    """A stretch of weight 0 for each gap in which a sampled step ran the micro-batches whose ops were not recorded."""
    gaps, sampled = [], set()
    for earlier, later in pairwise(sorted(stretches, key=_start)):
        if earlier.weight > 1:
            sampled.add(earlier.step)
        if later.step == earlier.step and later.step in sampled and earlier.end < later.start:
            gaps.append(Stretch(earlier.end, later.start, later.step, 0))
    return gaps


def host_weight_limits(stretches: Sequence[Stretch], unsampled: Iterable[Span]) -> dict[int, float]:
    """For each step with stretches of weight 0, the most by which its sampled host time can grow to fill them.

    Recording slows the host, so the micro-batches that were left out can take less than the one that stands for them.
    `unsampled` are the spans that count once, by their start.
    """
    gaps, samples = Counter[int](), Counter[int]()
    for stretch in stretches:
        if not stretch.weight:
            gaps[stretch.step] += stretch.end - stretch.start
    once = Cover(unsampled if gaps else ())
    for stretch in stretches:
        if stretch.weight > 1:
            samples[stretch.step] += once.uncovered(stretch.start, stretch.end)
    return {step: 1 + gap / max(samples[step], 1) for step, gap in gaps.items()}
