"""One run of the PyTorch profiler, with the markers that the capture puts in it."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from enum import Enum
from functools import partial
from operator import methodcaller
from threading import get_ident
from time import perf_counter_ns, sleep, time_ns
from typing import Any

import torch

from trainer_plugins import signals
from trainer_plugins.attribution.events import LAUNCH, NOTE, SCOPE, Allocation, Events, Span, Stretch
from trainer_plugins.attribution.memory import Block
from trainer_plugins.attribution.outlines import Margins
from trainer_plugins.capture import native, private
from trainer_plugins.capture.holdings.inventory import Holding, Inventory
from trainer_plugins.capture.timing.budget import OPS_PER_NODE
from trainer_plugins.capture.timing.kineto import FREED, MARKER, Earlier, Reader
from trainer_plugins.report.format import OUTSIDE

_POLL_S = 1e-4
_ENTER = methodcaller("__enter__")


class _Watch(weakref.ref[torch.UntypedStorage]):
    """A reference that can be a key once it is dead."""

    __slots__ = ("address",)
    __hash__ = object.__hash__
    address: int


class Detail(Enum):
    """How much a recording holds, from the dearest to the cheapest. The last two are outlines."""

    MEMORY = "ops with their shapes, and allocations"
    OPS = "ops with their shapes"
    ALLOCATIONS = "layers, autograd nodes and allocations"
    OUTLINE = "layers and autograd nodes"

    @property
    def has_ops(self) -> bool:
        return self in (Detail.MEMORY, Detail.OPS)

    @property
    def has_memory(self) -> bool:
        return self in (Detail.MEMORY, Detail.ALLOCATIONS)


@dataclass
class Part:
    """A stretch of a step, between two ticks whose times are known only once the recording is read."""

    start: Span
    end: Span
    step: int
    weight: int = 1


def _marking(name: str) -> Callable[[object], object]:
    return partial(next, map(_ENTER, map(native.Marker, (name,))))


def synchronize(device: torch.device) -> None:
    if device.type != "cpu" and (wait := getattr(getattr(torch, device.type, None), "synchronize", None)):
        wait() if device.type == "mps" else wait(device)


class Recording:
    """Start it, mark it, stop it, read it. See `native` for when it may stop.

    In an outline, markers would be most of the cost. So there they only read the clock that the profiler reports in.
    """

    def __init__(self, inventory: Inventory, detail: Detail, *, shapes: bool) -> None:
        self.inventory = inventory
        self.detail = detail
        self.shapes = shapes and detail.has_ops
        self.running = False
        self.listening = True
        self.markers: list[Span] = []
        self.stopped_early: set[int] = set()
        self.parts: list[Part] = []
        self.part: tuple[Span, int] | None = None
        self.skipping_from = self.unheard_calls = 0
        self.existing: dict[int, Block] = {}
        self._afterwards = ExitStack()
        self.thread = get_ident()
        self.waited_ns = self.stopped_at = 0
        self.whole_until: int | None = None
        self._clocked = not detail.has_ops
        self._on_device = inventory.device.type != "cpu"
        self._all_threads, self._traced = False, True
        self._first_sequence = private.next_sequence()
        self._samples: list[Part] = []
        self._labels: dict[int, int | None] = {}
        self._open: dict[int, object] = {}
        self._ticks: set[int] = set()
        self._watched: list[_Watch] = []
        self._freed: defaultdict[_Watch, int] = defaultdict(time_ns)
        self._probed: Span | None = None
        self._draining: Span | None = None
        self._gave_up = False
        self._result: Any = None
        self._release: Callable[[], None] | None = None

    def start(self, *, all_threads: bool) -> None:
        device, memory = self.inventory.device, self.detail.has_memory
        self.add_existing(self.inventory.everything())
        self.synchronize()
        with ExitStack() as quiet:
            if memory:
                # Other threads, such as gloo's, free memory at any moment from the start to the stop.
                quiet.enter_context(native.warnings_off())
            ops = not self._clocked
            native.start_profiler(device, ops=ops, shapes=self.shapes, memory=memory, all_threads=all_threads)
            self.running, self._all_threads, self._afterwards = True, all_threads, quiet.pop_all()
        if self._on_device:
            # If this call is in the trace and the drain's is not, the tracer stopped on the way.
            self.synchronize()
            self._probed = self.tick()

    def synchronize(self) -> None:
        began = perf_counter_ns()
        for device in self.inventory.devices:
            synchronize(device)
        self.waited_ns += perf_counter_ns() - began

    def add_existing(self, holdings: Iterator[Holding]) -> None:
        if not self.detail.has_memory:
            return
        # The CPU's allocator does not report freeing what it handed out before the profiler started.
        watches, note_time = not self._on_device, self._freed.__getitem__
        for storage, block in self.inventory.storages(holdings):
            if block.size and self.existing.setdefault(address := storage.data_ptr(), block) is block and watches:
                # Neither callback runs any Python, in which a signal handler's exception would be lost.
                watch = _Watch(storage, note_time if self._clocked else _marking(f"{FREED}{address}"))
                watch.address = address
                self._watched.append(watch)

    def open(self, span: Span) -> int:
        index = len(self.markers)
        self.markers.append(span)
        if self._on_device:
            span.thread = get_ident()
        if self._clocked:
            self._open[index], span.start = None, time_ns()
        else:
            self._open[index] = native.open_marker(f"{MARKER}{index}")
        return index

    def close(self, index: int) -> None:
        if self._open.pop(index, True) is None:
            self.markers[index].end = time_ns()

    def tick(self) -> Span:
        span = Span(NOTE, "", 0, 0, 0)
        index = self.open(span)
        self.close(index)
        self._ticks.add(index)
        return span

    def ops(self, sequence: int) -> float:
        """About how many ops it holds, once autograd's counter is at `sequence`."""
        return (sequence - self._first_sequence) * OPS_PER_NODE + len(self.markers)

    def open_part(self, step: int, layer: str) -> None:
        """`layer` makes the autograd nodes that come next."""
        self.listen(True)
        self.part = self.tick(), step
        self.close(self.open(Span(SCOPE, "", 0, 0, 0, private.next_sequence(), layer=layer)))

    def close_part(self) -> None:
        if self.part is not None:
            self.parts.append(Part(self.part[0], self.tick(), self.part[1]))
        self.part = None

    def sample(self, step: int, done: int, *, skip: bool) -> None:
        """Skip what follows the first `done` micro-batches, or stop skipping. The first stands for those skipped."""
        if skip and not self.skipping_from:
            self.close_part()
            self.listen(False)
            self._samples = self._samples or [part for part in self.parts if part.step == step]
            self.skipping_from = done
        elif self.skipping_from and not skip:
            for part in self._samples:
                part.weight += done - self.skipping_from
            self.skipping_from = 0
            self.open_part(step, OUTSIDE)

    def label_opened(self, handle: object, name: str, *, watched: bool) -> None:
        marked = watched and self.part is not None and not self._clocked
        self._labels[id(handle)] = self.open(Span(NOTE, name, 0, 0, 0)) if marked else None

    def label_ends(self, handle: object, end: Callable[[], None]) -> bool:
        """A scope from before the recording may be a stopped profiler's, so its `end` waits until this one stops."""
        if id(handle) in self._labels:
            if (index := self._labels.pop(id(handle))) is not None:
                self.close(index)
            return False
        if waits := self.running and (get_ident() == self.thread or private.in_backward()):
            self._afterwards.callback(end)
        return waits

    def listen(self, listening: bool) -> None:
        """Ops can be left out for a while. Scopes that are open stay open."""
        if listening != self.listening:
            self.listening = listening
            native.record_ops(listening)

    def device_catches_up(self, within_ns: float) -> bool:
        """Whether the device has done all that is queued after so long at most. If not, its queue is left as it is."""
        deadline = perf_counter_ns() + within_ns
        try:
            (event := torch.Event(self.inventory.device)).record(
                torch.accelerator.current_stream(self.inventory.device)
            )
            while not (is_done := event.query()) and perf_counter_ns() < deadline:
                sleep(_POLL_S)
        except RuntimeError as error:  # Not every device has events.
            signals.pass_on(error)
            return False
        return is_done

    def drain(self) -> None:
        """Wait for the device, which is part of the step's time but is no sync of the user's."""
        if self._on_device and self._draining is None:
            self.listen(True)
            self._draining = self.tick()
            self.synchronize()

    def stop(self) -> None:
        """On the thread that started it, outside any op or backward pass."""
        if not self.running:
            return
        self.running = False
        with self._afterwards, ExitStack() as whatever_fails:
            whatever_fails.callback(self._stop_profiler)
            whatever_fails.callback(self._close_markers)
            self.drain()

    def _close_markers(self) -> None:
        self._watched.clear()
        self.listen(True)
        for index in sorted(self._open, reverse=True):
            self.close(index)

    def _stop_profiler(self) -> None:
        self.stopped_at = time_ns()
        self._gave_up = self._on_device and native.stopped_by_itself()
        self._result = native.stop_profiler()

    def abandon(self) -> None:
        """Give the recording up at any instant, on any thread. `free` finishes that when the step has ended."""
        if not self.running:
            return
        if self._all_threads:
            self.stop()  # No thread holds this kind, and only another of its kind could reach its buffers.
            return
        # From here on, what kineto traces is another profiler's. Each device's backward thread can come here.
        is_traced, self._traced = self._traced and native.is_announced(), False
        native.announce_stop()
        if get_ident() != self.thread and not private.in_backward():
            return
        self._close_markers()
        if private.in_backward():
            native.hide_in_backward()
        else:
            self.running, self._release = False, native.set_aside()
            self._afterwards.close()
        if is_traced and not native.is_recording():
            native.end_tracing(self.inventory.device)

    def free(self) -> None:
        """Let go of an abandoned recording."""
        if self.running:
            self.running = False
            with self._afterwards:
                self._close_markers()
                native.drop_profiler()
        elif (release := self._release) is not None:
            self._release = None
            release()

    def stop_in_forked_child(self) -> None:
        if not self._on_device:
            self.stop()
            self._result = None
        else:  # The device's driver does not work in a child.
            native.announce_stop()
            self.free()

    def read(self, *, op_sequences: bool, margins: list[Margins] | None, earlier: Earlier) -> Reader | None:
        """The events, but for their stretches. None if an outline does not match `margins`."""
        result, self._result = self._result, None
        reader = Reader(self.markers, self.stopped_early, self.inventory.device, op_sequences, self.shapes, earlier)
        if not self._clocked:
            reader.read(result)
        elif not reader.read_outline(result, margins):
            return None
        events = reader.events
        events.has_ops = not self._clocked
        if self._freed:
            # Two clocks cannot order a free and the reuse of its address. The reuse shows the free in any case.
            reused = {each.address: each.time for each in reversed(events.allocations)}
            frees = (Allocation(time, 0, watch.address, 0) for watch, time in self._freed.items())
            events.allocations += [free for free in frees if free.time < reused.get(free.address, 2**63)]
        if self.parts:
            events.thread = self.parts[0].start.thread
        if (draining := self._draining) is not None:
            self.whole_until = self._cut(events, draining)
            events.spans = [span for span in events.spans if span.kind != LAUNCH or span.start < draining.start]
        events.spans += [span for index, span in enumerate(self.markers) if span.end and index not in self._ticks]
        return reader

    def _cut(self, events: Events, draining: Span) -> int | None:
        """If the device's trace ends early, the time of the last launch whose work it has."""
        calls = [span for span in events.spans if span.kind == LAUNCH]
        heard_first = self._probed is not None and any(call.start < self._probed.start for call in calls)
        if not self._gave_up and (not heard_first or any(call.start >= draining.start for call in calls)):
            return None
        done = {work.correlation for work in events.device_work}
        return max((call.start for call in calls if call.correlation in done), default=0)

    def add_stretches(self, events: Events, steps: list[int]) -> None:
        # Where the device's work was recorded, that says how long the step waits for it, and the drain need not.
        last = self._draining.start if self._draining and events.device_work else 2**63
        events.stretches = [
            Stretch(part.start.end, max(part.start.end, min(part.end.start, last)), part.step, part.weight)
            for part in self.parts
            if part.step in steps
        ]
