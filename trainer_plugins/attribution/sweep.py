"""Walks a recording in time order, and gives every instant, op, kernel and allocation one owner."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from heapq import heappop, heappush
from itertools import count

from msgspec import Struct
from msgspec.structs import replace

from trainer_plugins.attribution import device, timeline
from trainer_plugins.attribution.communication import is_communication_note, is_communication_op
from trainer_plugins.attribution.events import (
    ACCUMULATE_GRAD,
    AMBIENT,
    BACKWARD_CALL,
    COMPILED_FORWARD,
    LAUNCH,
    LAYER,
    NODE,
    NOTE,
    OP,
    PYTHON_DISPATCH,
    Allocation,
    Args,
    DeviceWork,
    Events,
    IsComposite,
    Share,
    Span,
    Stretch,
)
from trainer_plugins.attribution.memory import MemoryLog
from trainer_plugins.attribution.origins import Origins
from trainer_plugins.attribution.outlines import Launchers
from trainer_plugins.attribution.waits import with_waits
from trainer_plugins.report.format import (
    BACKWARD,
    COMMUNICATION,
    DATA,
    DEVICE_WAIT,
    FORWARD,
    OPTIMIZER,
    OTHER,
    OUTSIDE,
    RECOMPUTE,
    UNKNOWN,
    Owner,
)

NO_LAUNCH = "(no launch)"
"""The op of device work whose launch was not recorded."""

SEPARATE_STEPS = 200
"""Of a long trace's steps, so many are kept apart. That is plenty for a spread, and bounds the memory."""

_UNSAMPLED = (DATA, OPTIMIZER)

RowKey = tuple[str, str, str, Args | None]
"""Layer, phase, op and arguments."""

OpTimes = dict[RowKey, tuple[int, int]]
"""How often each ran in one step, and for how many nanoseconds in all."""


class RowTotals(Struct, eq=False, gc=False):
    """Sums for one op row, in nanoseconds. `bypassed` marks what is no op, such as a kernel that none launched.

    `launches` are its calls of the device in steps that recorded ops, and `later_launches` those in the others.
    """

    count: float = 0
    host: float = 0
    device: int = 0
    sync: int = 0
    kernels: int = 0
    launches: int = 0
    later_launches: int = 0
    kernel_names: dict[str, int] | None = None
    bypassed: bool = False


class StepTotals:
    """Sums for one timed step, in nanoseconds. `hidden` is the part of `host` during which the device worked."""

    def __init__(self) -> None:
        self.duration = 0
        self.host: dict[Owner, float] = defaultdict(int)
        self.hidden: dict[Owner, float] = defaultdict(int)
        self.device: dict[Owner, float] = defaultdict(int)
        self.sync: dict[Owner, float] = defaultdict(int)
        self.kernels: dict[Owner, float] = defaultdict(int)
        self.calls: dict[Owner, int] = defaultdict(int)


class Attribution:
    """Totals over any number of recordings.

    In a `live` window, work between steps is not the step's, and neither is a graph that an earlier step made. An
    imported trace keeps all its device work. A kernel that several layers share is charged to a stand-in layer, which
    `shared` maps to their shares.
    """

    def __init__(self, is_composite: IsComposite, *, live: bool = False) -> None:
        self.is_composite = is_composite
        self.live = live
        self.steps: dict[int, StepTotals] = defaultdict(StepTotals)
        self.later_steps = StepTotals()
        self.rows: dict[RowKey, RowTotals] = defaultdict(RowTotals)
        self.shared: dict[str, tuple[Share, ...]] = {}
        self.has_device_work = False
        self.busy = self.exposed_communication = 0
        self.last_node: Owner | None = None
        self.has_counted_step = False
        self.launchers = Launchers[RowTotals | None]()
        # The `other` time that came before an op began the forward phase, in the last step that has ops.
        self.lead_in: float | None = None

    def feed(self, events: Events) -> MemoryLog | None:
        """Add a recording. Returns its allocations with their owners, if it has any."""
        events.allocations.sort(key=lambda allocation: allocation.time)
        events.spans.sort(key=lambda span: (span.start, -span.end))
        # The device's tracer goes on through the micro-batches that are left out, so their length and work are known.
        stretches = [*events.stretches, *timeline.left_out(events.stretches if events.device_work else ())]
        fetched = 0 if self.has_device_work else sum(step.duration for step in self.steps.values())
        sweep = _Sweep(self, events.thread, stretches)
        unsampled = (span for span in events.spans if span.phase in _UNSAMPLED)
        sweep.host_weight_limits = timeline.host_weight_limits(stretches, unsampled)
        charged = sweep.add(events)
        log = sweep.finish()
        if charged:
            self._add_device_time(sweep, sorted(charged, key=lambda work: work.start), fetched)
        return log

    def add_counted_step(self, op_times: OpTimes, steps: int) -> None:
        """Take the counted step's ops for those of so many steps that recorded none."""
        self.has_counted_step = True
        for key, (calls, ns) in op_times.items():
            row = self.rows[key]
            row.count, row.host = row.count + calls * steps, row.host + ns * steps

    def scale_ops(self, factor: float) -> None:
        """Let the ops so far also stand for those of like steps that recorded none. What those launched is known."""
        for row in self.rows.values():
            if not row.bypassed:
                own = 1 + row.later_launches / row.launches if row.launches else factor
                row.count, row.host = row.count * own, (row.host - row.sync) * own + row.sync

    def feed_in_pieces(
        self, thread: int, stretches: list[Stretch], pieces: Iterable[Events], work: Iterable[DeviceWork]
    ) -> MemoryLog | None:
        """`feed` for a recording too large to hold.

        `pieces` have its spans and allocations in order, and each has the device work that its spans launched.
        `work` is all the device work, by its start.
        """
        self.steps.update(dict.fromkeys((stretch.step for stretch in stretches[SEPARATE_STEPS:]), self.later_steps))
        sweep = _Sweep(self, thread, stretches)
        charged = sum(len(sweep.add(piece)) for piece in pieces)
        log = sweep.finish()
        if charged:
            self._add_device_time(sweep, work)
        return log

    def _add_device_time(self, sweep: "_Sweep", work: Iterable[DeviceWork], fetched: int = 0) -> None:
        """Whatever the host does while a step's work outlasts it, the step is waiting for the device.

        `fetched` is the time that the first step took before the recording began.
        """
        use = timeline.device_use(work, sweep.finished)
        if self.live and sweep.finished:
            # A window opens on an empty queue and closes on one. Left alone, the end of its last step would have run
            # behind the next step's fetch, as far as the step before it did.
            hidden = min(timeline.overlap_with_next_step(sweep.finished), fetched + use.lead_in)
            use.waits[sweep.step] = max(0, use.waits[sweep.step] - hidden)
            timeline.spread_last_wait(use.waits, sweep.finished, hidden)
        self.has_device_work = True
        self.busy += use.busy
        self.exposed_communication += use.exposed_communication
        for number, wait in (use.waits + +sweep.unexplained).items():
            step, row = self.steps[number], self.rows[OUTSIDE, OTHER, DEVICE_WAIT, None]
            step.duration += wait
            step.host[OUTSIDE, OTHER] += wait
            step.hidden[OUTSIDE, OTHER] += wait
            step.sync[OUTSIDE, OTHER] += wait
            row.count, row.host, row.sync, row.bypassed = row.count + 1, row.host + wait, row.sync + wait, True

    def stand_in(self, shares: tuple[Share, ...]) -> str:
        name = "\0" + repr(shares)
        self.shared[name] = shares
        return name


class _Frame(Struct, eq=False, gc=False):
    """An open span. `row` is the op that it is, or is part of."""

    span: Span | None
    layer: str
    phase: str
    in_layer: bool
    in_node: bool
    row: RowTotals | None = None
    host: int = 0
    weight: int = 0
    syncing: bool = False


class _Launch(Struct, gc=False):
    owner: Owner
    row: RowTotals | None
    step: int
    weight: int
    stretch: Stretch | None = None


def _weight(stretch: Stretch | None, phase: str) -> int:
    """How many times an event counts. Fetches and the optimizer are never sampled."""
    if stretch is None:
        return 0
    return 1 if phase in _UNSAMPLED else stretch.weight


class _Sweep:
    def __init__(self, totals: Attribution, thread: int, stretches: list[Stretch]) -> None:
        self.totals = totals
        self.thread = thread
        self.memory = MemoryLog("allocator")
        self.origins = Origins()
        self.main = [_Frame(None, OUTSIDE, AMBIENT, False, False)]
        self.stacks = {thread: self.main}
        self.backward_stacks: list[list[_Frame]] = []
        self.owners: dict[Owner, Owner] = {}
        self.previous_node: dict[int, str] = {}
        self.launches: dict[int | None, _Launch] = {}
        self.blocking_copies: set[int] = set()
        self.last_work: dict[int | None, DeviceWork] = {}
        self.work: list[DeviceWork] = []
        self.busy = timeline.Cover(())
        self.now = self.queued_until = -(2**63)
        self.host_weight_limits: dict[int, float] = {}
        # For each step, the time of the micro-batches that were left out, less what scaling up gave to an owner.
        self.unexplained = Counter[int]()
        self.stretch: Stretch | None = None
        self.step = -1
        self.step_totals = StepTotals()
        self.ambient = OTHER
        self.forward_is_next, self.has_ops = not totals.live, True
        self.allocations: list[Allocation] = []
        self.next_allocation = 0
        # Ends of open spans, and edges of stretches. Of equal times the later entry, the inner span, comes first.
        self.due: list[tuple[int, int, list[_Frame] | None, _Frame | Stretch | None]] = []
        self.order = count(0, -1)
        self.stretches = sorted(stretches, key=lambda stretch: stretch.start)
        self.finished = {stretch: stretch.end for stretch in self.stretches}
        for index, stretch in enumerate(self.stretches):
            heappush(self.due, (stretch.start, 2 * index + 1, None, stretch))
            heappush(self.due, (stretch.end, 2 * index + 2, None, None))
            self.totals.steps[stretch.step]

    def add(self, events: Events) -> list[DeviceWork]:
        """Go on through some spans and allocations, which are in order. Returns the device work that counted."""
        self.allocations, self.next_allocation = self.allocations[self.next_allocation :] + events.allocations, 0
        if self.allocations and not len(self.memory) and (first := self.allocations[0]).total is not None:
            self.memory.allocator_bytes = first.total - first.size
        self.blocking_copies, self.has_ops = device.blocking_copies(events.device_work), events.has_ops
        self.last_work = {work.correlation: work for work in sorted(events.device_work, key=lambda work: work.end)}
        unfinished = (work for work in self.work if work.end > self.now)
        self.work = sorted((*unfinished, *events.device_work), key=lambda work: work.start)
        self.busy = timeline.Cover(self.work)
        openers: dict[int, Callable[[Span, _Frame], _Frame | None]] = {
            OP: self._open_op,
            NODE: self._open_node,
            LAYER: self._open_layer,
            NOTE: self._open_note,
            LAUNCH: self._open_launch,
            BACKWARD_CALL: self._open_backward_call,
        }
        stacks, due, order, advance = self.stacks, self.due, self.order, self._advance
        for span in with_waits(events):
            advance(span.start)
            if (stack := stacks.get(span.thread)) is None:
                stack = stacks[span.thread] = [_Frame(None, OUTSIDE, OTHER, False, False)]
            top = stack[-1]
            frame = openers.get(span.kind, self._open_scope)(span, top)
            if span.sequence >= 0 and span.kind != NODE:
                self.origins.mark(span.thread, span.sequence, (frame or top).layer, span.start)
            if frame is not None:
                if stack is not self.main and not top.in_node and frame.phase == BACKWARD:
                    self.backward_stacks.append(stack)
                stack.append(frame)
                heappush(due, ((frame.span or span).end, next(order), stack, frame))
        charged = self._charge_device(events.device_work)
        self.launches.clear()
        return charged

    def finish(self) -> MemoryLog | None:
        ends = [*(entry[0] for entry in self.due), *(last.time + 1 for last in self.allocations[-1:])]
        self._advance(max([self.now, *ends]))
        return self.memory if len(self.memory) else None

    def _phase(self, frame: _Frame) -> str:
        return self.ambient if frame.phase == AMBIENT else frame.phase

    def _advance(self, time: int) -> None:
        due = self.due
        while due and due[0][0] <= time:
            at, _, stack, item = heappop(due)
            self._charge(at)
            if isinstance(item, _Frame):
                assert stack is not None
                self._close(stack, item)
            else:
                self._enter_stretch(item)
        self._charge(time)

    def _charge(self, time: int) -> None:
        """Give the time up to `time`, and the allocations in it, to whoever is running."""
        allocations = self.allocations
        if self.next_allocation < len(allocations) and allocations[self.next_allocation].time < time:
            self._charge_allocations(time)
        start, stretch = self.now, self.stretch
        if time <= start:
            return
        self.now = time
        if stretch is None:
            return
        frame = (self.backward_stacks[-1] if self.backward_stacks else self.main)[-1]
        phase, totals = frame.phase, self.step_totals
        if phase == AMBIENT:
            phase = self.ambient
        elapsed = time - start
        if stretch.weight != 1:
            weight = _weight(stretch, phase)
            elapsed = int(elapsed * min(weight, self.host_weight_limits.get(stretch.step, weight)))
            self.unexplained[stretch.step] += time - start - elapsed
        totals.duration += elapsed
        if frame.row is not None:
            frame.host += elapsed
        totals.host[frame.layer, phase] += elapsed
        if self.work:
            totals.hidden[frame.layer, phase] += elapsed * (1 - self.busy.uncovered(start, time) / (time - start))
        if frame.syncing:
            totals.sync[frame.layer, phase] += elapsed
            if frame.row is not None:
                frame.row.sync += elapsed

    def _charge_allocations(self, time: int) -> None:
        allocations, index = self.allocations, self.next_allocation
        while index < len(allocations) and (allocation := allocations[index]).time < time:
            frame = self.stacks.get(allocation.thread, self.main)[-1]
            if not self.has_ops and self.forward_is_next and frame.phase == AMBIENT and allocation.size > 0:
                self._op_allocates(allocation.time)
            owner = (frame.layer, self._phase(frame))
            owner = self.owners.setdefault(owner, owner)
            self.memory.add(allocation.time, allocation.address, allocation.size, owner, allocation.total)
            index += 1
        self.next_allocation = index

    def _op_allocates(self, time: int) -> None:
        """In a step without ops, this is the only sign of one that runs before the model."""
        if self.ambient != FORWARD and self.stretch is not None:
            self.step_totals.duration += time - self.now
            self.step_totals.host[OUTSIDE, OTHER] += time - self.now
            self.now, self.ambient, self.totals.lead_in = time, FORWARD, self.step_totals.host[OUTSIDE, OTHER]

    def _enter_stretch(self, stretch: Stretch | None) -> None:
        self.stretch = stretch
        if stretch is None or stretch.step == self.step:
            return
        self.step, self.step_totals = stretch.step, self.totals.steps[stretch.step]
        self.ambient, self.forward_is_next = OTHER, True
        self.memory.begin_step(stretch.start)
        if self.totals.live:
            self.origins = Origins()

    def _close(self, stack: list[_Frame], frame: _Frame) -> None:
        if stack[-1] is frame:
            stack.pop()
        else:
            stack.remove(frame)
        span = frame.span
        assert span is not None
        if frame.row is not None:
            frame.row.host += frame.host
        if span.kind == OP:
            return
        if span.kind == NODE:
            self.previous_node[span.thread] = frame.layer
        elif span.kind == BACKWARD_CALL and not (frame.in_layer or frame.in_node):
            self.memory.backward_ends.append(len(self.memory))
        if span.end_sequence >= 0:
            self.origins.mark(span.thread, span.end_sequence, stack[-1].layer, span.end)
        if len(stack) == 1 or (stack is not self.main and not stack[-1].in_node and frame.phase == BACKWARD):
            self.backward_stacks = [other for other in self.backward_stacks if other is not stack]

    def _open_op(self, span: Span, top: _Frame) -> _Frame | None:
        name = span.name
        communicates = is_communication_op(name)
        if top.row is not None:
            assert top.span is not None
            if name == top.span.name:
                self._unwrap(top)
            elif not communicates or top.phase == COMMUNICATION:
                return None
        if not communicates and self.totals.is_composite(name):
            return None
        layer = top.layer if span.layer is None else span.layer
        if span.shares is not None:
            layer = self.totals.stand_in(span.shares)
        if top.phase == AMBIENT and self.forward_is_next:
            self._begin_forward(by_op=True)
        phase = COMMUNICATION if communicates else span.phase or self._phase(top)
        frame = _Frame(span, layer, phase, top.in_layer, top.in_node)
        if weight := _weight(self.stretch, phase):
            frame.row = self.totals.rows[layer, phase, name, span.args]
            if top.in_node or top is not self.stacks[span.thread][0] or span.thread == self.thread:
                frame.weight = weight
                frame.row.count += weight
        elif not self.totals.live or phase == DATA:
            frame.row = self.totals.rows[layer, phase, name, span.args]
        return frame

    def _begin_forward(self, *, by_op: bool = False) -> None:
        """A step without ops cannot show one that ran before the model, so it follows the last step that could."""
        if self.ambient == FORWARD:
            return
        self.ambient = FORWARD
        if not self.forward_is_next:
            return
        host, lead_in = self.step_totals.host, self.totals.lead_in
        if self.has_ops:
            self.totals.lead_in = host[OUTSIDE, OTHER] if by_op else None
        elif lead_in is not None and host[OUTSIDE, OTHER] > lead_in:
            host[OUTSIDE, FORWARD] += host[OUTSIDE, OTHER] - lead_in
            host[OUTSIDE, OTHER] = lead_in

    def _unwrap(self, frame: _Frame) -> None:
        """An op turned out to hand its work to other ops, as a tensor subclass's does. Those get the rows."""
        assert frame.row is not None
        frame.row.count -= frame.weight
        frame.row, frame.host = None, 0

    def _open_note(self, span: Span, top: _Frame) -> _Frame | None:
        if span.name in PYTHON_DISPATCH and top.row is not None and top.phase != COMMUNICATION:
            self._unwrap(top)
        if span.name == COMPILED_FORWARD and top.phase == AMBIENT:
            self._begin_forward(by_op=True)
        if top.row is None and is_communication_note(span.name):
            return _Frame(span, top.layer, COMMUNICATION, top.in_layer, top.in_node)
        return None

    def _open_node(self, span: Span, top: _Frame) -> _Frame:
        if span.layer is not None:
            layer = span.layer
        elif span.name.endswith(ACCUMULATE_GRAD):
            layer = self.previous_node.get(span.thread, UNKNOWN)
        else:
            layer = self.origins.layer_of(span.sequence, span.origin, self.thread)
        span.layer = layer
        self.totals.last_node = (layer, BACKWARD)
        return _Frame(span, layer, BACKWARD, top.in_layer, True)

    def _open_layer(self, span: Span, top: _Frame) -> _Frame:
        layer = top.layer if span.layer is None else span.layer
        phase = span.phase or (RECOMPUTE if top.in_node else DATA if top.phase == DATA else FORWARD)
        if phase == FORWARD:
            self._begin_forward()
        self.step_totals.calls[layer, phase] += _weight(self.stretch, phase)
        return _Frame(span, layer, phase, True, top.in_node)

    def _open_scope(self, span: Span, top: _Frame) -> _Frame:
        if span.phase == FORWARD:
            self._begin_forward()
        layer = top.layer if span.layer is None else span.layer
        return _Frame(span, layer, span.phase or top.phase, top.in_layer, top.in_node)

    def _open_backward_call(self, span: Span, top: _Frame) -> _Frame:
        if not (top.in_layer or top.in_node):
            self.ambient, self.forward_is_next = OTHER, False
            self.memory.backward_starts.append(len(self.memory))
        return _Frame(span, top.layer if span.layer is None else span.layer, BACKWARD, top.in_layer, top.in_node)

    def _open_launch(self, span: Span, top: _Frame) -> _Frame | None:
        work, row = self.last_work.get(span.correlation), top.row
        blocks = device.is_sync(span.name) or span.correlation in self.blocking_copies
        if work is not None and not self.has_ops and top.phase == AMBIENT and self.forward_is_next:
            self._begin_forward()
        phase = self._phase(top)
        if self.totals.live and self.stretch is not None and (work is not None or blocks):
            row = self._launcher((top.layer, phase, span.name if work is None else work.name), row)
        if span.correlation is not None:
            weight, step = _weight(self.stretch, phase), max(self.step, 0)
            if self.stretch is None and not self.totals.live:
                weight = 1
            self.launches[span.correlation] = _Launch((top.layer, phase), row, step, weight, self.stretch)
            if work is not None and work.end > self.queued_until:
                self.queued_until = work.end
        if device.is_free(span.name) and self.queued_until > span.start:
            span = replace(span, end=min(span.end, self.queued_until))
        elif not blocks:
            return None
        frame = _Frame(span, top.layer, top.phase, top.in_layer, top.in_node)
        frame.row, frame.syncing = row, True
        return frame

    def _launcher(self, key: tuple[str, str, str], running: RowTotals | None) -> RowTotals | None:
        """The op that queues this work, or waits. In a step without ops it is the one that did in the step before."""
        totals = self.totals
        if self.has_ops:
            totals.launchers.note(self.step, key, running)
            if running is not None:
                running.launches += 1
            return running
        try:
            row = totals.launchers.take(self.step, key)
        except LookupError:
            row = totals.rows[key[0], key[1], device.short_name(key[2]), None]
            row.count, row.bypassed = row.count + 1, True
        if row is not None:
            row.later_launches += 1
        return row

    def _unknown_launch(self, work: DeviceWork) -> _Launch:
        index = bisect_right(self.stretches, work.start, key=lambda stretch: stretch.start) - 1
        phase = COMMUNICATION if device.is_collective(work.name) else OTHER
        row = self.totals.rows[UNKNOWN, phase, NO_LAUNCH, None]
        row.count += 1
        row.bypassed = True
        return _Launch((UNKNOWN, phase), row, self.stretches[max(index, 0)].step if self.stretches else 0, 1)

    def _charge_device(self, device_work: list[DeviceWork]) -> list[DeviceWork]:
        totals, charged = self.totals, []
        for work in device_work:
            launch = self.launches.get(work.correlation) or self._unknown_launch(work)
            if launch.stretch is not None:
                self.finished[launch.stretch] = max(self.finished[launch.stretch], work.end)
            if launch.weight or launch.stretch is not None:
                charged.append(work)
            if not launch.weight:
                continue
            owner, row = launch.owner, launch.row
            if owner[1] != COMMUNICATION and device.is_collective(work.name):
                owner, row = (owner[0], COMMUNICATION), None
            if row is None:
                row = totals.rows[owner[0], owner[1], device.short_name(work.name), None]
                row.count += launch.weight
                row.bypassed = True
            duration = (work.end - work.start) * launch.weight
            step = totals.steps[launch.step]
            step.device[owner] += duration
            step.kernels[owner] += launch.weight
            row.device += duration
            row.kernels += launch.weight
            if row.kernel_names is None:
                row.kernel_names = defaultdict(int)
            row.kernel_names[work.name] += duration
        return charged
