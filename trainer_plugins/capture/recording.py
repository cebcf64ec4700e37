"""One run of the PyTorch profiler, with the markers that the capture puts in it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum
from threading import get_ident
from time import perf_counter_ns
from typing import Any, NamedTuple

import torch

from trainer_plugins.attribution.events import LAUNCH, LAYER, NOTE, Allocation, Events, Span, Stretch
from trainer_plugins.attribution.memory import Block
from trainer_plugins.capture import private
from trainer_plugins.capture.inventory import Holding, Inventory, StorageWatch
from trainer_plugins.capture.kineto import MARKER, Margins, Reader


class Detail(Enum):
    """How much a recording holds. Each level costs about three times less than the one before it."""

    MEMORY = "ops with their shapes, and allocations"
    OPS = "ops with their shapes"
    OUTLINE = "layers and autograd nodes"


@dataclass
class Part:
    """A stretch of a step, between two ticks whose times are known only once the recording is read."""

    start: Span
    end: Span
    step: int
    weight: int = 1


class _Anchor(NamedTuple):
    """A tick, with the host's clock just before and after it."""

    tick: Span
    before: int
    after: int

    @property
    def profiler_time(self) -> int:
        return (self.tick.start + self.tick.end) // 2

    @property
    def host_time(self) -> int:
        return (self.before + self.after) // 2


@contextmanager
def _environment(**defaults: str) -> Iterator[None]:
    missing = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(missing)
    try:
        yield
    finally:
        for name in missing:
            os.environ.pop(name, None)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu" and (wait := getattr(getattr(torch, device.type, None), "synchronize", None)):
        wait() if device.type == "mps" else wait(device)


class Recording:
    """Start it, mark it, stop it, read it.

    In an outline, the layers' markers would be most of the cost. So there a layer only reads the host's clock, and two
    anchors convert its times to the profiler's, to about a microsecond.
    """

    def __init__(self, inventory: Inventory, detail: Detail) -> None:
        self.inventory = inventory
        self.detail = detail
        self.running = False
        self.end = Span(NOTE, "", 0, 0, 0)
        self.listening = True
        self.markers: list[Span] = []
        self.stopped_early: set[int] = set()
        self.parts: list[Part] = []
        self.existing: dict[int, Block] = {}
        self._open: dict[int, Any] = {}
        self._ticks: set[int] = set()
        self._frees: list[tuple[Span, int]] = []
        self._watch = StorageWatch(lambda address: self._frees.append((self.tick(), address)))
        self._draining: Span | None = None
        self._result: Any = None
        self._quiet = ExitStack()
        self._anchors: list[_Anchor] = []
        self._clocked: list[Span] = []
        self._clocked_thread: int | None = None

    def start(self, *, all_threads: bool) -> None:
        device, memory = self.inventory.device, self.detail is Detail.MEMORY
        self.add_existing(self.inventory.everything())
        synchronize(device)
        with _environment(KINETO_LOG_LEVEL="6"), ExitStack() as quiet:
            if memory:
                # Other threads, such as gloo's, free memory at any moment from the start to the stop.
                quiet.enter_context(private.native_warnings_off())
            private.start_profiler(
                ops=self.detail is not Detail.OUTLINE,
                memory=memory,
                all_threads=all_threads,
                activity=private.device_activity(device.type),
            )
            self._quiet = quiet.pop_all()
        self.running = True
        if self.detail is Detail.OUTLINE:
            self._anchor()
            self._clocked_thread = get_ident()

    def _anchor(self) -> None:
        tries = [(perf_counter_ns(), self.tick(), perf_counter_ns()) for _ in range(5)]
        before, tick, after = min(tries, key=lambda times: times[2] - times[0])
        self._anchors.append(_Anchor(tick, before, after))

    def _convert_clocked(self) -> None:
        first, last = self._anchors
        host, profiler = first.host_time, first.profiler_time
        rate = (last.profiler_time - profiler) / (last.host_time - host)
        for span in self._clocked:
            span.thread = first.tick.thread
            span.start, span.end = profiler + int((span.start - host) * rate), profiler + int((span.end - host) * rate)

    def add_existing(self, holdings: Iterator[Holding]) -> None:
        if self.detail is not Detail.MEMORY:
            return
        for storage, block in self.inventory.storages(holdings):
            if block.size and self.existing.setdefault(address := storage.data_ptr(), block) is block:  # noqa: SIM102
                # The CPU's allocator does not report freeing what it handed out before the profiler started.
                if self.inventory.device.type == "cpu":
                    self._watch.add(storage, address)

    def open(self, span: Span) -> int:
        index = len(self.markers)
        self.markers.append(span)
        if span.kind == LAYER and get_ident() == self._clocked_thread:
            self._clocked.append(span)
            self._open[index], span.start = span, perf_counter_ns()
        else:
            self._open[index] = private.open_marker(f"{MARKER}{index}")
        return index

    def close(self, index: int) -> None:
        handle = self._open.pop(index, None)
        if type(handle) is Span:
            handle.end = perf_counter_ns()
        elif handle is not None:
            private.close_marker(handle)

    def tick(self) -> Span:
        span = Span(NOTE, "", 0, 0, 0)
        index = self.open(span)
        self.close(index)
        self._ticks.add(index)
        return span

    def listen(self, listening: bool) -> None:
        """Ops can be left out for a while. Scopes that are open stay open."""
        if listening != self.listening:
            self.listening = listening
            private.record_ops(listening)

    def drain(self) -> None:
        """Wait for the device, which is part of the step's time but is no sync of the user's."""
        if self.inventory.device.type != "cpu" and self._draining is None:
            self.listen(True)
            self._draining = self.tick()
            synchronize(self.inventory.device)

    def stop(self) -> None:
        if not self.running:
            return
        self.running = False
        self._watch.clear()
        with self._quiet, ExitStack() as whatever_fails:
            whatever_fails.callback(self._stop_profiler)
            whatever_fails.callback(self._close_markers)
            self.drain()

    def _close_markers(self) -> None:
        """A marker that closed after the stop would write into the profiler's freed buffers."""
        self.listen(True)
        for index in sorted(self._open, reverse=True):
            self.close(index)
        if self._clocked_thread is not None:
            self._anchor()
        self.end = self.tick()

    def _stop_profiler(self) -> None:
        with _environment(**_teardown(self.inventory.device)):
            self._result = private.stop_profiler()

    def stop_in_forked_child(self) -> None:
        if self.running and self.inventory.device.type != "cpu":
            self.running = False
            private.deafen_profiler()
        self.stop()
        self._result = None

    def read(self, *, op_sequences: bool, margins: list[Margins]) -> Reader | None:
        """The events, but for their stretches. None if an outline does not match `margins`."""
        result, self._result = self._result, None
        reader = Reader(self.markers, self.stopped_early, self.inventory.device, op_sequences)
        if self.detail is not Detail.OUTLINE:
            reader.read(result)
        elif reader.read_outline(result, margins):
            self._convert_clocked()
        else:
            return None
        events = reader.events
        events.has_ops = self.detail is not Detail.OUTLINE
        if self.parts:
            events.thread = self.parts[0].start.thread
        if (draining := self._draining) is not None:
            events.spans = [span for span in events.spans if span.kind != LAUNCH or span.start < draining.start]
        events.spans += [span for index, span in enumerate(self.markers) if span.end and index not in self._ticks]
        events.allocations += [Allocation(at.start, at.thread, address, 0) for at, address in self._frees if at.end]
        return reader

    def add_stretches(self, events: Events, steps: list[int]) -> None:
        events.stretches = [
            Stretch(part.start.end, part.end.start, part.step, part.weight) for part in self.parts if part.step in steps
        ]


def _teardown(device: torch.device) -> dict[str, str]:
    """CUPTI slows every later launch unless it is detached. Detaching it can crash CUDA graphs, so they keep it."""
    if device.type != "cuda" or private.uses_cuda_graphs():
        return {}
    return {"TEARDOWN_CUPTI": "1"}
