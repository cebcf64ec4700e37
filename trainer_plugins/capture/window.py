"""The timed steps: starts and stops recordings, marks scopes in them, and feeds what they hold to attribution.

On a CPU each step has its own recording, so that only one step is ever held, and later steps can record less. On an
accelerator stopping means synchronizing, so the steps share one.
"""

import ctypes
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from torch.optim import Optimizer

from trainer_plugins.attribution.assemble import Draft
from trainer_plugins.attribution.events import SCOPE, Events, Span, Stretch
from trainer_plugins.attribution.memory import MemoryUse, replay
from trainer_plugins.attribution.sweep import Attribution
from trainer_plugins.capture import private
from trainer_plugins.capture.budget import BYTES_PER_OP, OPS_PER_NODE, Plan, StepSize, plan_window
from trainer_plugins.capture.inventory import Inventory
from trainer_plugins.capture.kineto import Margins
from trainer_plugins.capture.recording import Detail, Part, Recording
from trainer_plugins.capture.tracker import Scope, StepFacts, Tracker
from trainer_plugins.costs import is_composite
from trainer_plugins.options import Options
from trainer_plugins.report.format import DATA, OPTIMIZER, OUTSIDE, UNKNOWN, Owner

# Below this many ops a step, recording everything in every step costs too little to be worth saving.
SMALL_STEP = 1000
_OPTIMIZER_OPS_PER_PARAMETER = 9
_TRIM_ABOVE_BYTES = 200e6
ANOTHER_PROFILER = "another profiler is running. Stop it, or set window=0"


class Counted(NamedTuple):
    """What the counted step says about the steps to come."""

    size: StepSize
    facts: StepFacts
    is_regular: bool


class Window:
    """A `Listener` for the timed steps. `problem` says why it ended early, if it did."""

    def __init__(
        self,
        tracker: Tracker,
        inventory: Inventory,
        options: Options,
        counted: Counted | None,
        check: Callable[[Events], None] | None,
    ) -> None:
        self.tracker = tracker
        self.inventory = inventory
        self.options = options
        self.counted = counted
        self.check = check
        self.totals = Attribution(is_composite, live=True)
        self.kept: list[int] = []
        self.outlined: set[int] = set()
        self.wall_ns: list[int] = []
        self.memory: list[MemoryUse] = []
        self.recordings: list[Events] = []
        self.notes: list[str] = []
        self.problem: str | None = None
        self.failed_node: Owner | None = None
        self._shares_recording = inventory.device.type != "cpu"
        self._size = counted.size if counted else None
        self._plan = Plan(options.window)
        self._step = 0
        self._detail = Detail.MEMORY
        self._margins: list[Margins] = []
        self._recording: Recording | None = None
        self._read: list[tuple[Recording, Events]] = []
        self._fetches: list[Stretch] = []
        self._fetch_start = self._step_start = self._step_wall = 0
        self._stretch_start: Span | None = None
        self._spoiled: str | None = None
        self._broken = self._overflowed = self._evaluated = False
        self._fetchers: set[object] = set()
        self._used_fetchers: set[object] = set()
        self._first_sequence = self._recorded_from = self._skipped_from = 0
        self._first_parts: list[Part] = []
        if self._size is not None:
            self._replan(self._size)

    @property
    def is_done(self) -> bool:
        return self.problem is not None or self._step >= self._plan.steps

    def _replan(self, size: StepSize) -> None:
        options = self.options
        plan = plan_window(size, options.window, options.memory_limit, steps_add_up=self._shares_recording)
        if not plan.steps:
            self.problem = plan.note
        elif plan.note:
            self.notes.append(plan.note)
        self._size, self._plan = size, Plan(self._step + plan.steps, plan.skipped)
        # Allocations cannot be left out along with ops.
        self._detail = Detail.OPS if plan.skipped else Detail.MEMORY

    # Steps

    def begin_step(self) -> None:
        self._spoiled, self._broken, self._overflowed, self._step_wall = None, False, False, 0
        self._first_sequence, self._first_parts, self._evaluated = private.next_sequence(), [], False
        self._fetchers, self._used_fetchers = set(), set()
        self.resume()

    def resume(self) -> None:
        if self._spoiled or self.problem:
            return
        if self._recording is None:
            if private.another_profiler_is_active():
                self.problem = ANOTHER_PROFILER
                return
            self._recording = Recording(self.inventory, self._detail)
            self._recording.start(all_threads=bool(self.counted and self.counted.facts.backward_on_own_thread))
            self._recorded_from = private.next_sequence()
        self._step_start = time.perf_counter_ns()
        self._open_stretch(OUTSIDE)

    def pause(self) -> None:
        self._broken |= self.tracker.in_step
        self._stop(drain=True)

    def end_step(self) -> None:
        facts, step = self.tracker.facts, self._step
        self._step_wall += time.perf_counter_ns() - self._step_start
        if facts.compiled_something:
            self._spoiled = "torch.compile compiled something during it"
        elif self._detail is Detail.OUTLINE and self.counted and facts.outline != self.counted.facts.outline:
            self._spoiled = "its shapes differed from those of the steps before it"
        if self._recording is not None:
            self._sample(finished=True)
            if not self._shares_recording or step + 1 >= self._plan.steps:
                self._stop(drain=True)
            else:
                self._close_stretch()
        self._step += 1
        if self._overflowed:
            self._learn_size(facts)
        elif self._spoiled:
            self.notes.append(f"One step was left out of the window: {self._spoiled}.")
        elif self.problem is None or self._read:
            self.kept.append(step)
            self.wall_ns.append(self._step_wall)
            if self._detail is Detail.OUTLINE:
                self.outlined.add(step)
        if self._recording is None:
            self._feed()
        self._choose_detail(facts)

    def _choose_detail(self, facts: StepFacts) -> None:
        """Once a step has repeated the counted one, the next need not record again what they agree on."""
        counted = self.counted
        if self._plan.skipped or self._shares_recording or counted is None or counted.size.ops < SMALL_STEP:
            return
        repeats = self.memory and not self._spoiled and facts.outline == counted.facts.outline
        if not repeats or self.options.export_trace:
            self._detail = Detail.MEMORY
        elif (
            not counted.is_regular
            or self.tracker.saw_compiled_code
            or facts.higher_order
            or facts.backward_on_own_thread
        ):
            self._detail = Detail.OPS
        else:
            self._detail = Detail.OUTLINE

    def _learn_size(self, facts: StepFacts) -> None:
        """A step outgrew the limit unannounced. Try once more, with a plan made from its size."""
        if self._plan.skipped:
            self.problem = "the steps outgrew memory_limit"
            return
        optimizer_ops = _OPTIMIZER_OPS_PER_PARAMETER * sum(1 for _ in self.inventory.parameters())
        ops = max((private.next_sequence() - self._first_sequence) * OPS_PER_NODE, self._room * 1.01)
        self._replan(StepSize(ops + optimizer_ops, optimizer_ops, facts.alike_passes))

    def abandon_step(self, *, keep_memory: bool) -> None:
        """End a step that did not finish. Its times are dropped; its allocations may be what the user needs."""
        self._stop(drain=False)
        if keep_memory and self._read and self._read[-1][0].detail is Detail.MEMORY:
            recording, events = self._read[-1]
            recording.add_stretches(events, [*self.kept, self._step])
            scratch = Attribution(is_composite, live=True)
            if (log := scratch.feed(events)) is not None:
                log.existing = recording.existing
                self.memory = [replay(log)]
            self.failed_node = scratch.last_node
            self._broken = True

    def give_way(self) -> None:
        """Another profiler is starting, and would be emptied by ours."""
        if self.tracker.in_step:
            self._spoiled = "another profiler started during it"
        self.problem = ANOTHER_PROFILER
        self._stop(drain=False)

    def stop(self) -> None:
        """Stop the profiler, and read nothing."""
        recording, self._recording = self._recording, None
        if recording is not None:
            recording.stop()

    def before_fork(self) -> None:
        if not self.tracker.in_step:
            self._stop(drain=False)

    def stop_in_forked_child(self) -> None:
        recording, self._recording = self._recording, None
        if recording is not None:
            recording.stop_in_forked_child()

    # Recordings

    def _open_stretch(self, layer: str) -> None:
        assert self._recording is not None
        self._stretch_start = self._recording.tick()
        self._mark_sequence(layer)

    def _mark_sequence(self, layer: str) -> None:
        assert self._recording is not None
        self._recording.close(self._recording.open(Span(SCOPE, "", 0, 0, 0, private.next_sequence(), layer=layer)))

    def _close_stretch(self) -> None:
        if self._recording is not None and self._stretch_start is not None:
            part = Part(self._stretch_start, self._recording.tick(), self._step)
            self._recording.parts.append(part)
            if not self._skipped_from:
                self._first_parts.append(part)
        self._stretch_start = None

    def _stop(self, *, drain: bool) -> None:
        if (recording := self._recording) is None:
            return
        if drain:
            recording.drain()
        if self._stretch_start is not None and self.tracker.paused:
            self._step_wall += time.perf_counter_ns() - self._step_start
        self._close_stretch()
        self.stop()
        if self._overflowed:
            return
        reader = recording.read(op_sequences=self.tracker.facts.higher_order, margins=self._margins)
        if reader is None:
            self._spoiled = self._spoiled or "its backward pass differed from that of the step before it"
            return
        if recording.detail is not Detail.OUTLINE:
            self._margins = reader.margins
        self.tracker.saw_compiled_code |= reader.has_compiled_code
        self._read.append((recording, reader.events))
        if reader.last_scope_end > recording.end.start and self._step + 1 < self._plan.steps:
            # torch would write the scope's end into the buffers of the recording that has just been freed.
            self.problem = "a record_function scope stays open from one step to the next"

    def _feed(self) -> None:
        read, self._read = self._read, []
        fetches = [fetch for fetch in self._fetches if fetch.step in self.kept]
        self._fetches = []
        for fetch in fetches:
            span = Span(SCOPE, DATA, 0, fetch.start, fetch.end, layer=OUTSIDE, phase=DATA)
            self._feed_one(Events(thread=0, stretches=[fetch], spans=[span]), None)
        for recording, events in read:
            recording.add_stretches(events, self.kept)
            if events.stretches:
                if self.check is not None:
                    self.check(events)
                self._feed_one(events, None if self._broken else recording)

    def _feed_one(self, events: Events, whole: Recording | None) -> None:
        log = self.totals.feed(events)
        if whole is not None and log is not None:
            log.existing = whole.existing
            self.memory.append(replay(log))
        if self.options.export_trace:
            self.recordings.append(events)

    def optimizer_found(self, optimizer: Optimizer) -> None:
        if self._recording is not None:
            self._recording.add_existing(self.inventory.optimizer_state(optimizer))

    # Listener

    @property
    def _room(self) -> float:
        return self.options.memory_limit / BYTES_PER_OP

    def enter(self, scope: Scope) -> None:
        recording = self._recording
        if recording is not None and self._plan.skipped:
            self._sample(phase=scope.phase)
        if self._stretch_start is None:
            if scope.phase != DATA or self.tracker.stack()[-1].phase == DATA:
                return
            self._fetch_begins(getattr(scope.key, "function", None))
            if recording is None or not recording.listening:
                self._fetch_start, scope.marker = time.time_ns(), DATA
                return
            self._open_stretch(UNKNOWN)
        assert recording is not None
        sequence = private.next_sequence()
        if self._size is None and self._outgrows(recording, sequence):
            return
        span = Span(scope.kind, scope.name, 0, 0, 0, sequence, None, scope.layer, scope.phase)
        span.shares = scope.shares
        scope.marker = recording, recording.open(span)

    def _outgrows(self, recording: Recording, sequence: int) -> bool:
        if (sequence - self._recorded_from) * OPS_PER_NODE + len(recording.markers) <= self._room:
            return False
        self._overflowed, self._spoiled = True, "it outgrew memory_limit"
        self._stop(drain=False)
        return True

    def exit(self, scope: Scope, error: BaseException | None) -> None:
        if scope.marker is DATA:
            # An evaluation ends with the fetch that finds its loader empty.
            if not (self._evaluated and isinstance(error, StopIteration)):
                self._fetches.append(Stretch(self._fetch_start, time.time_ns(), self._step))
        elif scope.marker is not None:
            recording, index = scope.marker
            recording.markers[index].end_sequence = private.next_sequence()
            recording.close(index)
            if isinstance(error, private.StopRecomputation):
                recording.stopped_early.add(index)
            if not self.tracker.in_step and len(self.tracker.stack()) == 2:
                self._close_stretch()
        if self._plan.skipped and self._recording is not None:
            self._sample(phase=self.tracker.stack()[-2].phase)

    def _sample(self, *, phase: str = "", finished: bool = False) -> None:
        """Leave out the micro-batches that the plan skips, but never the optimizer."""
        recording, done = self._recording, self.tracker.facts.backward_passes
        assert recording is not None
        skip = done in self._plan.skipped and phase != OPTIMIZER and not finished
        if skip and recording.listening:
            self._close_stretch()
            recording.listen(False)
            self._skipped_from = done
        elif not skip and not recording.listening:
            recording.listen(True)
            for part in self._first_parts:
                part.weight += done - self._skipped_from
            self._open_stretch(OUTSIDE)

    def model_ran_between_steps(self) -> None:
        """Its ops are no part of a step. It may be preparing the next step's batch, or evaluating."""
        self._evaluated = True
        self._used_fetchers |= self._fetchers
        self._stop(drain=False)

    def _fetch_begins(self, fetcher: object) -> None:
        """If a module ran on what this function last fetched, that was evaluation and not the next step's batch."""
        self._fetchers.add(fetcher)
        if fetcher not in self._used_fetchers:
            return
        self._used_fetchers.clear()
        self._fetches = [fetch for fetch in self._fetches if fetch.step < self._step]
        for recording, _ in self._read:
            recording.parts = [part for part in recording.parts if part.step < self._step]

    # Results

    def finish(self) -> None:
        self._stop(drain=False)
        self._feed()

    def add_to(self, draft: Draft) -> None:
        draft.data.notes += dict.fromkeys(self.notes)
        if self.kept:
            draft.add_times(self.totals, self.kept, self.outlined)
        if self._size is None or self._size.ops * BYTES_PER_OP > _TRIM_ABOVE_BYTES:
            _return_free_memory()


def _return_free_memory() -> None:
    """glibc keeps the profiler's many small blocks resident after they are freed."""
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)
