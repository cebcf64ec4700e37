"""The counted step: a dispatch mode that records every op with its arguments and its owner."""

import os
from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter
from threading import get_ident
from time import perf_counter_ns
from typing import Any

import torch

from trainer_plugins import signals
from trainer_plugins.attribution.assemble import Draft
from trainer_plugins.attribution.communication import OpenLabels
from trainer_plugins.attribution.events import AMBIENT, LAYER, Args
from trainer_plugins.attribution.sweep import OpTimes
from trainer_plugins.capture import native, private
from trainer_plugins.capture.counting import guards, signatures
from trainer_plugins.capture.counting.calls import Call, Op, Row
from trainer_plugins.capture.counting.counters import Counters
from trainer_plugins.capture.counting.gradients import Differentiated
from trainer_plugins.capture.counting.masks import Masks
from trainer_plugins.capture.counting.rounding import inexact_ops
from trainer_plugins.capture.counting.signatures import keys_of
from trainer_plugins.capture.counting.storages import StorageLog
from trainer_plugins.capture.counting.survivors import Survivors
from trainer_plugins.capture.holdings.inventory import Inventory
from trainer_plugins.capture.native import is_recording
from trainer_plugins.capture.owners import sources
from trainer_plugins.capture.owners.nodes import Maker, NodeMakers, ThreadNodes
from trainer_plugins.capture.owners.tracker import Scope, Tracker
from trainer_plugins.capture.patches import Patches, strand
from trainer_plugins.capture.private import active_fake_mode, current_graph_task, current_node, next_sequence
from trainer_plugins.report.format import BACKWARD, COMMUNICATION, FORWARD, OPTIMIZER, Owner

_source = attrgetter("source")


class _Mode(private.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, dispatch: Callable[..., Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dispatch = dispatch

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Without this, one step under the mode would leave compiled code running eagerly for good."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """The handler is hidden from Dynamo below, which costs less than the wrapper that torch would add."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.dispatch(func, types, args, kwargs)


private.hide_from_dynamo(_Mode.__torch_dispatch__, callees_too=True)
signals.shield(_Mode.__torch_dispatch__)
signals.shield(private.MODE_RULE_LOOKUP)


def _unrecorded(run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The user's profiler has seen this op on its way into the mode, and must not see it again."""
    native.record_ops(False)
    try:
        return run(*args, **kwargs)
    finally:
        native.record_ops(True)


def _pass_on(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    return _unrecorded(func, args, kwargs or {}) if is_recording() else func(*args, **kwargs or {})


class CountedStep:
    """Records one step. Its bookkeeping never raises: a fault goes to the tracker, and ops pass through."""

    def __init__(self, tracker: Tracker, inventory: Inventory, counters: Counters | None) -> None:
        self.tracker = tracker
        self.inventory = inventory
        self.counters = counters
        self.mode = _Mode(self._dispatch)
        self.shield = guards.GuardShield(self.mode)
        self.nodes = NodeMakers(tracker.stack())
        self.survivors = Survivors()
        self.storages = StorageLog(inventory, self.survivors)
        self.masks, self.differentiated = Masks(), Differentiated()
        self.total_ops = 0
        self.last_owner: Owner | None = None
        self._ops: dict[int, Op] = {}
        self._rows: list[Row] = []
        self._rows_of: dict[Owner, dict[Call, Row]] = defaultdict(dict)
        self._fake_mode = active_fake_mode()
        self._labels = OpenLabels(tracker.names.layers)
        self._patches = Patches()
        self._stopped = True
        self._lifted = self._lingers = False
        self._blocks = 0

    def start(self) -> None:
        self._patches.wrap((torch.Tensor, "__new__"), self._outside_mode)
        self._patches.wrap((torch.UntypedStorage, "resize_"), self._following_size)
        self._lifted = True
        self.resume()

    def resume(self) -> None:
        self._stopped = self._lingers = False
        self.nodes.main.next = next_sequence()
        if self._lifted:
            self._lifted, self._blocks = False, private.restoring_blocks()
            private.insert_mode(self.mode)
        self.shield.start()
        if self.counters is not None:
            self.counters.charge(None)

    def pause(self) -> None:
        if not self._stopped:
            self._stopped = True
            self.shield.stop()
            # A mode that cannot be removed here lets ops pass.
            self._lingers = private.restoring_blocks() > self._blocks
            # Inside another mode's or a subclass's handler, torch has lifted the mode itself and will put it back.
            self._lifted = not self._lingers and private.remove_mode(self.mode)

    def _take_off(self) -> bool:
        is_safe = private.restoring_blocks() <= self._blocks and not private.in_backward()
        return is_safe and private.remove_mode(self.mode)

    def stop(self) -> None:
        self._patches.undo()
        self.pause()
        if not self._take_off() and self._lingers:
            strand(self._take_off)
        # In a ring with the mode, all that was counted would wait for a full collection, and bring one on.
        self._lingers, self.mode.dispatch = False, _pass_on

    def check_mode(self) -> None:
        """A backward pass gives a mode its key back, so this is checked as each scope opens, and at the end."""
        if self._blocks and not self._stopped and private.modes_lost_their_key():
            raise RuntimeError(
                "counting began inside a compiled function or inference_mode, and ended with it. "
                "Begin each step outside, or set count=False"
            )

    def note_survivors(self) -> None:
        self.survivors.step_ends(self.nodes.main.makers, self._rows)

    def _outside_mode(self, new: Callable[..., Any]) -> Callable[..., Any]:
        """A mode hands each result to Python as a `Tensor`, and torch cannot then make it one of a subclass."""

        def construct(kind: type, *args: Any, **kwargs: Any) -> Any:
            lifted = kind is not torch.Tensor and private.remove_mode(self.mode)
            try:
                return new(kind, *args, **kwargs)
            finally:
                if lifted:
                    private.insert_mode(self.mode)

        private.hide_from_dynamo(construct, callees_too=True)
        signals.shield(construct)
        return construct

    def _following_size(self, resize: Callable[..., Any]) -> Callable[..., Any]:
        """Resizing a storage is no op, so the mode does not see it."""

        def resized(storage: torch.UntypedStorage, size: int) -> Any:
            before, result = storage.nbytes(), resize(storage, size)
            try:
                if size != before and self.tracker.is_watching():
                    owner, _ = self._owner(self._here())
                    if self._labels.communicating:
                        owner = self._labels.layer or owner[0], COMMUNICATION
                    self.storages.resized(storage, owner, self.total_ops)
            except Exception as error:
                self.tracker.fail(error)
            return result

        private.hide_from_dynamo(resized, callees_too=True)
        signals.shield(resized)
        return resized

    def enter(self, scope: Scope) -> None:
        self.check_mode()
        self._settle()
        if scope.ends_micro_batch:
            self.storages.backward_starts()
        elif scope.kind == LAYER and isinstance(scope.key, torch.nn.Module):
            self.masks.enter(scope, scope.key)
            self.differentiated.enter(scope.layer, scope.key)

    def exit(self, scope: Scope, error: BaseException | None) -> None:
        self._settle()
        self.masks.exit(scope)
        if scope.ends_micro_batch:
            self.storages.backward_ends()

    def model_ran_unwatched(self) -> None:
        pass

    def _settle(self) -> None:
        """Before the owner changes, give it the nodes that no op has claimed, such as a custom function's."""
        here, upto = self._here(), next_sequence()
        if upto != here.next or self.counters is not None:
            owner, maker = self._owner(here)
            here.claim(upto, maker or (owner[0], sources.running_line()))
            if self.counters is not None:
                self.counters.charge(owner)

    def _here(self) -> ThreadNodes:
        if (here := self.nodes.threads.get(get_ident())) is None:
            here = self.nodes.threads[get_ident()] = ThreadNodes(self.tracker.stack())
        return here

    def _owner(self, here: ThreadNodes) -> tuple[Owner, Maker | None]:
        """Who is running, and the node's maker if that is who."""
        top = here.stack[-1]
        node = current_node()
        if node is not None and top.task != current_graph_task():
            maker = self.nodes.maker_of(node, here)
            return (maker[0], BACKWARD), maker
        if top.phase != AMBIENT:
            return (top.layer, top.phase), top.source and (top.layer, top.source)
        # An autograd thread has no scopes of its own while it runs the callbacks that end a pass.
        return (top.layer, self.tracker.ambient if here is self.nodes.main else BACKWARD), None

    def _dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Runs for every op, so its usual path makes as few calls as it can."""
        tracker, counters, kwargs = self.tracker, self.counters, kwargs or {}
        # Sharding propagation and compilers run ops on fake tensors of their own.
        if self._stopped or tracker.paused or tracker.compiling or active_fake_mode() is not self._fake_mode:
            return _pass_on(func, types, args, kwargs)
        if types and any(map(private.dispatches_itself, types)):
            return NotImplemented
        try:
            op = self._ops.get(id(func)) or self._ops.setdefault(id(func), Op(func))
            if (run := self._instead(op, args) if op.is_unusual else None) is None:
                here = self.nodes.threads.get(get_ident()) or self._here()
                if here.stack[-1].phase == AMBIENT and here is self.nodes.main:
                    tracker.loop_does_work(made_node=next_sequence() != here.next)
                owner, maker = self._owner(here)
                if counters is not None:
                    counters.charge(owner)
                if op.communicates or self._labels.communicating:
                    owner = self._labels.layer or owner[0], COMMUNICATION
                if (upto := next_sequence()) != here.next:
                    here.claim(upto, maker := maker or (owner[0], sources.running_line()))
                elsewhere = here is not self.nodes.main
                if elsewhere:
                    maker = here.before_op(maker or (owner[0], sources.running_line()))
                key = keys_of((*args, *kwargs, *kwargs.values()) if kwargs else args)
                if op.needs_requires_grad:
                    key = signatures.with_requires_grad(key, args)
                call = op.calls.get(key) or op.calls.setdefault(key, Call(op, key, len(args)))
                self.last_owner = owner
                if counters is not None:
                    counters.charge(None)
        except Exception as error:
            tracker.fail(error)
            run = func
        if run is not None:
            return run(*args, **kwargs)

        began = perf_counter_ns()
        if call.needs_keys:
            with private.as_without_mode(func):
                result = _unrecorded(func, args, kwargs) if is_recording() else func(*args, **kwargs)
        elif is_recording():
            result = _unrecorded(op.run, args, kwargs)
        else:
            result = op.run(*args, **kwargs)
        ended = perf_counter_ns()

        try:
            if counters is not None:
                counters.charge(owner)
            if call.outputs is None or op.varies:
                call = call.with_outputs(result)
            if (row := (rows := self._rows_of[owner]).get(call)) is None:
                row = rows[call] = Row(owner, call, maker[1] if maker else sources.running_line())
                self._rows.append(row)
            row.count += 1
            row.ns += ended - began
            self.total_ops += 1
            if self.storages.growth.input_shape is None:
                self.storages.read(args, owner)
            if op.allocates:
                source = maker[1] if maker else row.source if row.count == 1 else sources.running_line()
                self.storages.add(result, row, source, self.total_ops, args)
            elif op.writes and owner[1] == FORWARD:
                self.storages.written(args)
            if elsewhere and maker is not None:
                here.after_op(result, maker)
            if counters is not None:
                counters.charge(None)
        except Exception as error:
            tracker.fail(error)
        return result

    def _instead(self, op: Op, args: Any) -> Callable[..., Any] | None:
        """How to run an op that is not recorded: it does no work, or is made of other ops, which are."""
        func: Any = op.func
        if not op.is_work:
            self._labels.follow(op.name, args)
            if op.name.startswith("aten.") and is_recording():
                return lambda *args, **kwargs: _unrecorded(op.run, args, kwargs)
            return op.run  # type: ignore[no-any-return]
        if op.composite:
            # These arrive whole under `inference_mode`, and from tensor subclasses.
            tensor = next((arg for arg in args if isinstance(arg, torch.Tensor)), None)
            if tensor is not None and private.has_own_kernel(func, tensor):
                return None

            def decompose(*args: Any, **kwargs: Any) -> Any:
                with private.as_without_mode(func), private.mode_active(self.mode):
                    return private.call_composite(func, args, kwargs)

            return decompose

        def watched(branch: Callable[..., Any]) -> Callable[..., Any]:
            def run(*args: Any, **kwargs: Any) -> Any:
                with private.mode_active(self.mode):
                    return branch(*args, **kwargs)

            return run

        return lambda *args, **kwargs: func(*(watched(arg) if callable(arg) else arg for arg in args), **kwargs)

    @property
    def optimizer_ops(self) -> int:
        return sum(row.count for row in self._rows if row.owner[1] == OPTIMIZER)

    @property
    def is_regular(self) -> bool:
        """Whether the layers' input shapes settle what every op does, and no op waits for another rank."""
        return not any(op.varies or op.communicates for op in self._ops.values() if op.calls)

    def op_times(self) -> OpTimes:
        """The host's time inside each op, under the name and arguments that the profiler would give it."""
        times: OpTimes = {}
        named: dict[Call, tuple[str, Args]] = {}
        for row in self._rows:
            if (call := row.call) not in named:
                named[call] = call.op.name.rpartition(".")[0], signatures.as_traced(call.inputs(True).values())
            calls, ns = times.get(key := row.owner + named[call], (0, 0))
            times[key] = calls + row.count, ns + row.ns
        return times

    def add_to(self, draft: Draft) -> None:
        on_cpu, directory = self.inventory.device.type == "cpu", os.getcwd()
        indices: dict[Call, int] = {}
        lines = {line: sources.label(line, directory) for line in dict.fromkeys(map(_source, self._rows)) if line}
        for row in self._rows:
            if (index := indices.get(call := row.call)) is None:
                outputs = [signatures.describe(key, on_cpu) for key in call.outputs or ()]
                index = indices[call] = draft.add_signature(call.op.name, call.inputs(on_cpu), outputs)
            draft.add_op(row.owner, index, row.count, row.source and lines[row.source])
        draft.data.context.padding = list(self.masks.padding())
        self.differentiated.add_to(draft, self.inventory)
        draft.data.context.loss_lines = [label for line, label in lines.items() if sources.is_in_loss(line)]
        if self.shield.was_needed:
            draft.data.notes.append(guards.NOTE)
        if inexact := inexact_ops(draft.data):
            draft.data.notes.append(
                f"torch picks another formula for {', '.join(inexact)} while ops are counted, so the last bits of this "
                "step may differ from a run without the profiler. Set count=False if you need exact bits."
            )
