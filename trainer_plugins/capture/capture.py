"""One capture: a counted step, then a window of timed steps."""

import atexit
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from threading import get_ident
from typing import TYPE_CHECKING, Any

import torch

from trainer_plugins import signals
from trainer_plugins.capture import private
from trainer_plugins.capture.counting.counted import CountedStep
from trainer_plugins.capture.counting.counters import Counters
from trainer_plugins.capture.holdings import zero
from trainer_plugins.capture.holdings.allocator import shortage_in
from trainer_plugins.capture.holdings.inventory import Holding, Inventory
from trainer_plugins.capture.owners import hooks, passes, wrappers
from trainer_plugins.capture.owners.names import StepNames
from trainer_plugins.capture.owners.nodes import walk_graph
from trainer_plugins.capture.owners.tracker import Tracker
from trainer_plugins.capture.patches import remove_stranded
from trainer_plugins.capture.settings import of_loader
from trainer_plugins.capture.timing import cupti
from trainer_plugins.capture.timing.budget import StepSize
from trainer_plugins.capture.timing.planner import Counted
from trainer_plugins.capture.timing.window import ANOTHER_PROFILER, SCOPE_STAYS_OPEN, Window
from trainer_plugins.options import Options
from trainer_plugins.report.format import BACKWARD, OUTSIDE, Owner, StepBatch
from trainer_plugins.report.shortage import Shortage

if TYPE_CHECKING:
    from trainer_plugins.capture.compiled.kernels import CompiledCode


def cannot_start_now() -> bool:
    """A CUDA graph that is being recorded allows no synchronization, and one process holds one capture."""
    busy = hooks.current() is not None or private.in_backward()
    return busy or (torch.cuda.is_available() and torch.cuda.is_current_stream_capturing())


class Capture:
    """Installed from `open` until `remove`. The profiler tells it where steps begin and end."""

    def __init__(self, model: torch.nn.Module, options: Options) -> None:
        self.options = options
        self.step = 0
        self.expects_repeats = False
        self.steps_begun = 0
        self.steps_ns: list[int] = []
        self.batches: list[StepBatch | None] = []
        self.own_ns = 0
        self.notes: list[str] = []
        self.loader_settings: dict[str, Any] = {}
        self.names = StepNames(model)
        self.tracker = Tracker(self.names)
        self.inventory = Inventory(self.names)
        self.counted: CountedStep | None = None
        self.window: Window | None = None
        self.compiled: CompiledCode | None = None
        self._counting = False
        self.counters: Counters | None = None
        self._undo = ExitStack()
        self.untimed = "window=0"
        self.calls: dict[Owner, int] | None = None
        self.micro_batches: int | None = None
        self.overflow_flags: list[tuple[int, torch.Tensor]] = []
        self.complete = True
        self._swaps_tensors = False
        self.out_of_memory: Owner | None = None
        self.shortage: Shortage | None = None

    def open(self, watches: Sequence[wrappers.Watch], *, inside_compiled: bool) -> None:
        # A profiler that is still running at exit crashes the interpreter.
        atexit.register(self.remove)
        self._undo.callback(atexit.unregister, self.remove)
        signals.keepers.add(self)
        self._undo.callback(signals.keepers.discard, self)
        hooks.install(self, self._undo)
        self.names.on_other = self._other_model_runs
        self._undo.callback(setattr, self.names, "on_other", None)
        wrappers.install([*watches, *zero.watches(self.names), *passes.watches(self.names.model)], self._undo)
        self._undo.callback(self._stop_instruments)
        if inside_compiled:
            from trainer_plugins.capture.compiled.kernels import CompiledCode

            self.compiled = CompiledCode(self.tracker)
            self.compiled.install(self._undo)
        if not self.options.count:
            self._open_window(None)

    @signals.uninterrupted
    def remove(self) -> None:
        """Take everything out of torch. Safe to call at any point, and more than once."""
        self.tracker.listener, self.tracker.in_step = None, False
        self._undo.close()

    def _stop_instruments(self) -> None:
        with ExitStack() as stack:
            if self.window is not None:
                stack.callback(self.window.stop)
            stack.callback(self._stop_counting)

    def _stop_counting(self) -> None:
        self._counting = False
        if self.counted is not None:
            self.counted.stop()
            self.counted.storages.close()
        if self.counters is not None:
            self.counters.close()

    def _open_window(self, counted: Counted | None) -> None:
        if not self.options.window:
            return
        if self.inventory.device.type == "meta" or private.active_fake_mode() is not None:
            self.untimed = "the model has no data, so nothing really ran"
            return
        check = self.compiled.check if self.compiled else None
        self.tracker.listener = self.window = Window(self.tracker, self.inventory, self.options, counted, check)
        self.window.shapes = not self._swaps_tensors

    @property
    def is_done(self) -> bool:
        return self.steps_begun > 0 and not self._counting and (self.window is None or self.window.is_done)

    @property
    def leaves_scope_open(self) -> bool:
        """Whether a recording that started now would be running when a scope of this capture's ends."""
        return self.window is not None and self.window.problem is SCOPE_STAYS_OPEN

    # Steps

    def begin_step(self, step: int) -> None:
        self._raise_fault()
        if not self.steps_begun:
            self.step = step
        self.steps_begun += 1
        self.tracker.paused = False
        self.tracker.begin_step()
        if self.compiled is not None:
            self.compiled.begin_step()
        if self.options.count and self.counted is None:
            self.counters = Counters() if self.options.counters else None
            self.tracker.listener = self.counted = CountedStep(self.tracker, self.inventory, self.counters)
            self._counting = True
            self.counted.start()
        elif self.window is not None:
            remove_stranded()  # The counted step's mode, if that step ended where it could not be removed.
            self.window.begin_step()

    def end_step(self, micro_batches: int | None) -> None:
        self._raise_fault()
        facts = self.tracker.facts
        facts.end(self.batches[-1] if self.batches else None)
        if self.calls is None:
            self.calls, self.micro_batches = facts.calls, micro_batches or max(1, facts.backward_passes)
        if self._counting:
            assert self.counted is not None
            self.counted.check_mode()
            self._stop_counting()
            self.counted.note_survivors()
            self.tracker.in_step, self.tracker.listener = False, None
            size = StepSize(self.counted.total_ops, self.counted.optimizer_ops, facts.alike_passes)
            # Only a recording of ops shows compiled code, or where a hook between two autograd nodes begins.
            is_usual = self.expects_repeats and not (facts.hooks or self.inventory.state_was_made)
            op_times = self.counted.op_times if is_usual and not private.has_compiled() else None
            self._open_window(Counted(size, facts, self.counted.is_regular, op_times))
        elif self.window is not None:
            self.window.end_step()
        self.tracker.in_step = False
        if self.window is not None and not self.tracker.paused:
            self.window.await_step()

    def _raise_fault(self) -> None:
        if (fault := self.tracker.fault) is None:
            return
        if signals.raised(fault):  # The user has had this one.
            raise RuntimeError(f"a signal handler raised {type(fault).__name__} inside it")
        raise fault

    def pause(self) -> None:
        if self.tracker.paused:
            return
        self.tracker.paused = True
        if self._counting and self.counted is not None:
            self.counted.pause()
        elif self.window is not None:
            self.window.pause()

    def resume(self) -> None:
        if not self.tracker.paused or self.tracker.fault is not None:
            return
        self.tracker.paused = False
        if self._counting and self.counted is not None:
            self.counted.resume()
        elif self.window is not None and self.tracker.in_step:
            self.window.resume()

    def cut_short(self, cause: BaseException | str) -> None:
        """End the capture before its last step has finished, keeping what is sound."""
        self._raise_fault()
        tracker, in_step = self.tracker, self.tracker.in_step
        out_of_memory = isinstance(cause, BaseException) and shortage_in(cause) is not None and in_step
        reason = cause if isinstance(cause, str) else f"training raised {type(cause).__name__}"
        node = None
        if self._counting:
            assert self.counted is not None
            self._stop_counting()
            self.calls, node = tracker.facts.calls, self.counted.last_owner
            self.notes.append(f"The counted step was cut short because {reason}, so its numbers cover only part of it.")
        else:
            if self.window is not None and in_step:
                node = self.window.abandon_step(keep_memory=out_of_memory)
            elif self.window is not None:
                self.window.pause()  # The steps so far may still be in a running recording.
            timed = len(self.window.timings.kept) if self.window else 0
            self.notes.append(
                f"The capture was cut short after {timed} of {self.options.window} timed steps because {reason}."
            )
        self.complete, self.untimed = False, f"the capture was cut short because {reason}"
        if out_of_memory:
            running = tracker.failed_owner(cause)
            self.out_of_memory = node if node and running == (OUTSIDE, BACKWARD) else running

    # What the hooks report

    def optimizer_steps(self, optimizer: torch.optim.Optimizer) -> None:
        if self.inventory.add_optimizer(optimizer):
            self._add_existing(self.inventory.optimizer_state(optimizer))

    def _other_model_runs(self) -> None:
        if self.steps_begun == 1:  # One that is first met later was made during the capture.
            self._add_existing(self.inventory.weights())

    def _add_existing(self, holdings: Iterator[Holding]) -> None:
        if self._counting and self.counted is not None:
            self.counted.storages.add_existing(holdings)
        elif self.window is not None and self.window.recording is not None:
            self.window.recording.add_existing(holdings)

    def optimizer_stepped(self, optimizer: torch.optim.Optimizer) -> None:
        self.inventory.optimizer_stepped(optimizer)

    def scaler_updates(self, scaler: object) -> None:
        """The flags are read when the capture ends, since reading one waits for the device."""
        self.overflow_flags += [(self.steps_begun - 1, flag) for flag in private.overflow_flags(scaler)]

    def backward_begins(self, roots: Iterable[Any], stack: ExitStack) -> None:
        tracker, counted = self.tracker, self.counted if self._counting else None
        if not tracker.is_watching():
            if not self._reaches_model(roots):
                return
            # The user runs this step's backward pass on a thread of their own, where no mode of ours is active.
            tracker.facts.backward_on_own_thread = True
            tracker.backward_threads.add(get_ident())
            stack.callback(tracker.backward_threads.discard, get_ident())
            if counted is not None:
                stack.enter_context(private.mode_active(counted.mode))
        if self.steps_begun == 1 and private.current_graph_task() == private.NO_GRAPH_TASK:
            stack.callback(hooks.safely, lambda _: self.inventory.note_gradients())
        if counted is not None:
            stack.enter_context(counted.shield.counting())
            counted.nodes.begin_backward(roots)
            stack.callback(hooks.safely, lambda _: counted.nodes.end_backward())

    def _reaches_model(self, roots: Iterable[Any]) -> bool:
        parameters = {id(parameter) for _, parameter in self.names.tensors()}
        return any(id(getattr(node, "variable", None)) in parameters for node in walk_graph(roots))

    def another_profiler_starts(self) -> None:
        if self.window is not None:
            self.window.give_way()

    def loader_fetches(self, iterator: object) -> None:
        if not (self.loader_settings or self.tracker.paused) and get_ident() == self.tracker.main_thread:
            self.loader_settings = of_loader(iterator)

    def tensors_swap(self) -> None:
        self._swaps_tensors = True
        if self.window is not None:
            self.window.release_tensors()

    def label_opened(self, handle: object, name: str) -> None:
        if self.window is not None and self.window.recording is not None:
            self.window.recording.label_opened(handle, name, watched=self.tracker.is_watching())

    def label_ends(self, handle: object, end: Callable[[], None]) -> bool:
        return self.window is not None and self.window.label_ends(handle, end)

    def detach_tracer(self) -> None:
        """Call after `remove`, when training goes on and no capture is about to follow."""
        if self.window is not None and self.window.has_recorded and self.window.problem is not ANOTHER_PROFILER:
            cupti.detach(self.inventory.device)


def _before_fork() -> None:
    capture = hooks.current()
    if isinstance(capture, Capture) and capture.window is not None and get_ident() == capture.tracker.main_thread:
        window = capture.window
        hooks.safely(lambda _: window.before_fork())


def _in_forked_child() -> None:
    """A DataLoader worker would otherwise keep our hooks, and keep profiling, for life."""
    capture = hooks.current()
    if isinstance(capture, Capture):
        if capture.window is not None:
            window = capture.window
            if get_ident() == capture.tracker.main_thread:
                hooks.safely(lambda _: window.stop(in_forked_child=True))
            capture.window = None
        with suppress(Exception):
            capture.remove()


signals.shield(_before_fork)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_forked_child)
