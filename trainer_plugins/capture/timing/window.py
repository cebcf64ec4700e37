"""The timed steps: starts and stops recordings, and marks the tracker's scopes in them.

On a CPU each step has its own recording, so that only one step is ever held, and later steps can record less. On an
accelerator stopping means synchronizing, so the steps share one, or else all but the first do.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import get_ident

from trainer_plugins.attribution.events import OP, Events, Span, Stretch
from trainer_plugins.capture import native, private
from trainer_plugins.capture.holdings.inventory import Inventory
from trainer_plugins.capture.owners.tracker import Scope, Tracker
from trainer_plugins.capture.timing import cupti
from trainer_plugins.capture.timing.budget import OPS_PER_NODE, StepSize
from trainer_plugins.capture.timing.planner import Counted, Planner
from trainer_plugins.capture.timing.recording import Detail, Recording
from trainer_plugins.capture.timing.timings import Timings
from trainer_plugins.options import Options
from trainer_plugins.report.folding import fold_names
from trainer_plugins.report.format import COMMUNICATION, DATA, OPTIMIZER, UNKNOWN, Owner

_OPTIMIZER_OPS_PER_PARAMETER = 9
_NEGLIGIBLE = 0.02
ANOTHER_PROFILER = "another profiler is running. Stop it, or set window=0"
SCOPE_STAYS_OPEN = "a scope of torch's own stays open from one step to the next"
_OTHER_GRAPH = "its backward pass differed from that of the step before it"
_NO_LAUNCHES = "the device's tracer did not say who launched its work"
_CUT_SHORT = "the device's tracer filled its buffers and stopped. Lower window or memory_limit"


@dataclass
class _Step:
    """What is known of a timed step, until the next begins. `spoiled` says why its times cannot be used."""

    first_sequence: int = 0
    spoiled: str | None = None
    has_memory: bool = True
    overflowed: bool = False
    running_since: int = 0
    wall_ns: int = 0
    # After the step: the functions that have fetched, and those whose batch a module has since run on.
    fetchers: set[object] = field(default_factory=set)
    used_fetchers: set[object] = field(default_factory=set)
    evaluated: bool = False

    def stop_clock(self) -> None:
        if self.running_since:
            self.wall_ns += time.perf_counter_ns() - self.running_since
        self.running_since = 0


class Window:
    """A `Listener` for the timed steps. `problem` says why it ended early, if it did.

    `has_repeated` says that every step so far has run the counted step's layers, shapes and graph.
    """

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
        on_device = inventory.device.type != "cpu"
        may_split = on_device and len(inventory.devices) == 1 and not cupti.detaches_at_every_stop()
        self.planner = Planner(options, counted, shares_recording=on_device, may_split=may_split)
        self.timings = Timings(check, export=options.export_trace)
        self.notes: list[str] = []
        self.problem: str | None = None
        self.shapes = True
        self.has_recorded = False
        self.has_repeated = True
        self.recording: Recording | None = None
        self._abandoned: Recording | None = None
        self._index, self._step = 0, _Step()
        if counted is not None:
            self._replan(counted.size)

    @property
    def is_done(self) -> bool:
        return self.problem is not None or self._index >= self.planner.plan.steps

    def _replan(self, size: StepSize) -> None:
        plan = self.planner.replan(size, self._index)
        if not plan.steps:
            self.problem = plan.note
        elif plan.note:
            self.notes.append(plan.note)

    # Steps

    def begin_step(self) -> None:
        self._step = _Step(private.next_sequence())
        if self.problem:
            return
        if self.recording is None:
            if self.planner.detail.has_ops:  # Later steps would have launches in their fetch that this one lacks.
                self.planner.splits = False
            if native.another_profiler_is_active():
                self.problem = ANOTHER_PROFILER
                return
            self._start()
        self.resume()

    def await_step(self) -> None:
        """A window that is split records each step from the end of the one before, so that all have their fetch."""
        if self.planner.splits and self.recording is None and not (self.is_done or native.another_profiler_is_active()):
            self._start()

    def _start(self) -> None:
        """Only at the edge of a step, where none of its ops is running."""
        counted, self.has_recorded = self.planner.counted, True
        self.recording = Recording(self.inventory, self.planner.detail, shapes=self.shapes)
        self.recording.start(all_threads=bool(counted and counted.facts.backward_on_own_thread))

    def resume(self) -> None:
        if self.recording is not None:
            if self._step.wall_ns:  # What was queued during a pause would hold up the rest of the step.
                self.recording.synchronize()
            self._step.running_since = time.perf_counter_ns()
            if not self.recording.skipping_from:
                self.recording.open_part(self._index, self.tracker.stack()[-1].layer)

    def pause(self) -> None:
        """Inside a step the recording goes on, deaf, so that its open scopes and its graph keep their owners."""
        if not self.tracker.in_step:
            self._stop_and_read()
        elif self.recording is not None:
            self._step.has_memory = False
            self._step.stop_clock()
            self.recording.close_part()
            self.recording.listen(False)

    def end_step(self) -> None:
        facts, step, planner, timings = self.tracker.facts, self._step, self.planner, self.timings
        step.stop_clock()
        self._free_abandoned()
        self.has_repeated &= planner.repeats_counted_step(facts) and planner.repeats_counted_graph(facts)
        if facts.compiled_something:
            step.spoiled = "torch.compile compiled something during it"
        elif not planner.detail.has_ops and not planner.repeats_counted_step(facts):
            step.spoiled = "its shapes differed from those of the steps before it"
        elif not planner.detail.has_ops and timings.margins is None and not planner.repeats_counted_graph(facts):
            step.spoiled = _OTHER_GRAPH
        is_whole = not step.spoiled and (step.has_memory or not planner.detail.has_ops)
        if planner.splits and planner.detail.has_ops and self.recording is not None:
            # Emptying a queue that holds work would move the next step's waits.
            self.recording.close_part()
            planner.splits = self.recording.device_catches_up(_NEGLIGIBLE * step.wall_ns)
        ends_recording = planner.ends_recording(facts, is_whole=is_whole)
        if (recording := self.recording) is not None:
            recording.sample(self._index, facts.backward_passes, skip=False)
            recording.listen(True)
            if ends_recording or self._index + 1 >= planner.plan.steps:
                recording.drain()
                self._stop_and_read()
            else:
                recording.close_part()
        self._index += 1
        if step.overflowed:
            self._learn_size()
        elif step.spoiled:
            if step.spoiled is not self.problem:
                self.notes.append(f"One step was left out of the window: {step.spoiled}.")
        elif self.problem is None or (timings.unfed and step.wall_ns):
            if not planner.repeats_counted_step(facts):
                timings.fill_outlines(planner.op_times)
            timings.kept[self._index - 1] = step.wall_ns
            if not planner.detail.has_ops:
                timings.outlined.add(self._index - 1)
            elif planner.repeats_counted_step(facts):
                planner.op_times = {}  # This step has timed the same ops in their place.
        if self.recording is None:
            timings.feed(with_memory=step.has_memory)
        has_memory = bool(timings.memory) and not step.spoiled
        if planner.detail is Detail.ALLOCATIONS and has_memory:
            planner.check_op_times(timings.totals.steps[self._index - 1].host)
        if self.recording is None:
            planner.choose_detail(facts, has_memory=has_memory, compiled=self.tracker.saw_compiled_code)

    def _learn_size(self) -> None:
        """A step outgrew the limit unannounced. Try once more, with a plan made from its size."""
        if self.planner.plan.skipped:
            self.problem = "the steps outgrew memory_limit"
            return
        optimizer_ops = _OPTIMIZER_OPS_PER_PARAMETER * sum(1 for _ in self.inventory.parameters())
        ops = max((private.next_sequence() - self._step.first_sequence) * OPS_PER_NODE, self.planner.room * 1.01)
        self._replan(StepSize(ops + optimizer_ops, optimizer_ops, self.tracker.facts.alike_passes))

    def abandon_step(self, *, keep_memory: bool) -> Owner | None:
        """End a step that did not finish. Its allocations may be what the user needs, with its last autograd node."""
        if private.in_op():
            self._abandon("the capture ended inside an op")
            self._abandoned = None  # No step's end will come to say that freeing it is safe.
        self.timings.margins = None  # They are those of a whole graph.
        self._stop_and_read()
        if not keep_memory:
            return None
        self._step.has_memory = False
        return self.timings.take_memory_of_failed(self._index)

    def finish(self) -> None:
        self._stop_and_read()
        timings = self.timings
        timings.feed(with_memory=self._step.has_memory)
        timings.fill_outlines(self.planner.op_times)
        if layers := timings.unlike_layers():
            self.has_repeated = False
            self.notes.append(
                f"The kernels of {fold_names([layer or 'the model' for layer in layers])} differed in number or length "
                "between the timed steps. Shapes, FLOPs and memory are known only for the first."
            )

    # Ending a recording

    def give_way(self) -> None:
        """Another profiler is starting, and would be emptied by ours."""
        self.problem = ANOTHER_PROFILER
        if self.tracker.in_step or get_ident() != self.tracker.main_thread:
            self._abandon("another profiler started during it")
        else:
            self._stop_and_read()

    def release_tensors(self) -> None:
        """`swap_tensors` refuses a tensor whose shape a recording holds, so shapes are not recorded from here on."""
        self.shapes, recording = False, self.recording
        if recording is not None and recording.shapes and get_ident() == recording.thread and not private.in_op():
            self._step.spoiled = "it swapped tensors, which torch allows only once their recording has stopped"
            self._stop_and_read()

    def _abandon(self, reason: str) -> None:
        """Give up the recording in the middle of a step, and with it the earlier steps that it holds."""
        self._step.spoiled = reason
        if (recording := self.recording) is not None:
            self.recording, self._abandoned = None, recording
            self.timings.lose({part.step for part in recording.parts})
        if self._abandoned is not None:
            self._abandoned.abandon()

    def _free_abandoned(self) -> None:
        abandoned, self._abandoned = self._abandoned, None
        if abandoned is not None:
            abandoned.free()

    def stop(self, *, in_forked_child: bool = False) -> None:
        """Stop the profiler, and read nothing."""
        self._free_abandoned()
        recording, self.recording = self.recording, None
        if recording is not None:
            recording.stop_in_forked_child() if in_forked_child else recording.stop()

    def before_fork(self) -> None:
        if not self.tracker.in_step:
            self._stop_and_read()

    def _stop_and_read(self) -> None:
        if (recording := self.recording) is None:
            return
        recording.close_part()
        self.stop()
        if (reader := self.timings.read(recording, op_sequences=self.tracker.facts.higher_order)) is None:
            self._step.spoiled = self._step.spoiled or (_NO_LAUNCHES if self.planner.splits else _OTHER_GRAPH)
            self.timings.lose({part.step for part in recording.parts})
            self.planner.splits = False
            return
        # Without ops there is no telling which of two threads' nodes the time between them belongs to.
        if recording.detail.has_ops and (len(reader.backward_threads) > 1 or not reader.events.device_work):
            self.planner.splits = False
        self.tracker.saw_compiled_code |= reader.has_compiled_code
        if reader.last_scope_end > recording.stopped_at:
            self.problem = SCOPE_STAYS_OPEN
        if (cut := recording.whole_until) is not None:
            self.timings.lose({part.step for part in recording.parts if part.end.start > cut})
            self.problem = self._step.spoiled = _CUT_SHORT

    # Listener

    def enter(self, scope: Scope) -> None:
        recording = self.recording
        if recording is not None and self.planner.plan.skipped:
            self._sample(recording, scope.phase)
        if recording is None or recording.part is None:
            if scope.phase != DATA or self.tracker.stack()[-1].phase == DATA:
                return
            self._fetch_begins(getattr(scope.key, "function", None))
            if recording is None or not recording.listening:
                scope.marker = time.time_ns()
                return
            recording.open_part(self._index, UNKNOWN)
        sequence = private.next_sequence()
        if self.planner.size is None and recording.ops(sequence) > self.planner.room and not private.in_backward():
            self._step.overflowed = True
            self._abandon("it outgrew memory_limit")
            return
        span = Span(scope.kind, scope.name, 0, 0, 0, sequence, None, scope.layer, scope.phase)
        span.shares = scope.shares
        if scope.kind == OP and scope.phase == COMMUNICATION:
            span.layer = None  # A wait belongs to the node or the label around it, which only the recording knows.
        scope.marker = recording, recording.open(span)

    def exit(self, scope: Scope, error: BaseException | None) -> None:
        if type(scope.marker) is int:
            # An evaluation ends with the fetch that finds its loader empty.
            if not (self._step.evaluated and isinstance(error, StopIteration)):
                self.timings.fetches.append(Stretch(scope.marker, time.time_ns(), self._index))
        elif scope.marker is not None:
            recording, index = scope.marker
            recording.markers[index].end_sequence = private.next_sequence()
            recording.close(index)
            if isinstance(error, private.StopRecomputation):
                recording.stopped_early.add(index)
            if not self.tracker.in_step and len(self.tracker.stack()) == 2 and self.recording is not None:
                self.recording.close_part()
        if self.planner.plan.skipped and self.recording is not None and not self.tracker.paused:
            self._sample(self.recording, self.tracker.stack()[-2].phase)

    def _sample(self, recording: Recording, phase: str) -> None:
        """Leave out the micro-batches that the plan skips, but never the optimizer."""
        done = self.tracker.facts.backward_passes
        recording.sample(self._index, done, skip=done in self.planner.plan.skipped and phase != OPTIMIZER)

    def model_ran_unwatched(self) -> None:
        """Its ops are no part of a step. It may be preparing the next step's batch, or evaluating."""
        if not self.tracker.in_step:
            if not self.tracker.paused:
                self._step.evaluated = True
                self._step.used_fetchers |= self._step.fetchers
            self._stop_and_read()
        elif self.recording is not None:
            # A deaf recording still collects allocations and kernels.
            self.recording.unheard_calls += 1
            if self.recording.unheard_calls > self.planner.room and not private.in_backward():
                self._abandon("an evaluation in the middle of it outgrew memory_limit")

    def _fetch_begins(self, fetcher: object) -> None:
        """If a module ran on what this function last fetched, that was evaluation and not the next step's batch."""
        self._step.fetchers.add(fetcher)
        if fetcher in self._step.used_fetchers:
            self._step.used_fetchers.clear()
            self.timings.forget_fetches(self._index)

    def label_ends(self, handle: object, end: Callable[[], None]) -> bool:
        return (recording := self.recording or self._abandoned) is not None and recording.label_ends(handle, end)
