"""The counted step: a dispatch mode that records every op with its arguments and its owner."""

import os
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch

from trainer_plugins.attribution.assemble import Draft
from trainer_plugins.attribution.communication import OpenLabels, is_communication_op
from trainer_plugins.attribution.events import AMBIENT
from trainer_plugins.capture import private, signatures, sources
from trainer_plugins.capture.counters import Counters
from trainer_plugins.capture.inventory import Inventory
from trainer_plugins.capture.nodes import Maker, NodeMakers, ThreadNodes
from trainer_plugins.capture.rounding import rounds_differently
from trainer_plugins.capture.storages import StorageLog
from trainer_plugins.capture.tracker import Scope, Tracker
from trainer_plugins.costs import needs_requires_grad
from trainer_plugins.report.format import BACKWARD, COMMUNICATION, FORWARD, OPTIMIZER, Owner

# Under a mode autograd calls `detach` on what it saves, which it does not do otherwise.
_NOT_WORK = ("profiler.", "prim.", "aten.detach.", "aten.sym_", "aten.is_contiguous.", "aten.dim.")
_BRANCHING = ("cond", "while_loop", "map_impl", "scan", "invoke_subgraph")


class _Op:
    """What the mode needs to know of an operator, worked out once."""

    __slots__ = (
        "allocates",
        "branches",
        "communicates",
        "composite",
        "foreign",
        "func",
        "is_work",
        "name",
        "needs_requires_grad",
        "varies",
    )

    def __init__(self, func: Any) -> None:
        self.func = func
        higher_order = private.is_higher_order(func)
        self.name = f"higher_order.{func.__name__}" if higher_order else str(func)
        self.is_work = not self.name.startswith(_NOT_WORK)
        self.communicates = is_communication_op(self.name)
        self.needs_requires_grad = needs_requires_grad(self.name)
        self.composite = not higher_order and private.is_composite(func)
        self.branches = higher_order and func.__name__ in _BRANCHING
        self.foreign = not (higher_order or self.communicates or self.name.startswith("aten."))
        # Whether equal arguments can give outputs of different shapes.
        self.varies = higher_order or self.foreign or torch.Tag.dynamic_output_shape in func.tags
        self.allocates = higher_order or (
            self.name != "aten._unsafe_view.default"
            and any(returned.alias_info is None for returned in private.schema_of(func).returns)
        )


class _Call:
    """One op with one set of arguments."""

    __slots__ = ("args", "kwargs", "needs_keys", "op", "outputs", "variants")

    def __init__(self, op: _Op, args: tuple[Hashable, ...], kwargs: dict[str, Hashable]) -> None:
        self.op = op
        self.args = args
        self.kwargs = kwargs
        self.outputs: tuple[Hashable, ...] | None = None
        self.variants: dict[Hashable, _Call] = {}
        self.needs_keys = op.foreign or signatures.has_complex(args)

    def with_outputs(self, result: Any) -> "_Call":
        outputs = signatures.output_keys(result)
        if self.outputs is None:
            self.outputs = outputs
        if outputs == self.outputs:
            return self
        if outputs not in self.variants:
            self.variants[outputs] = _Call(self.op, self.args, self.kwargs).with_outputs(result)
        return self.variants[outputs]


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
        return self.dispatch(func, types, args, kwargs or {})


private.hide_from_dynamo(_Mode.__torch_dispatch__, callees_too=True)


class CountedStep:
    """Records one step. Its bookkeeping never raises: a fault goes to the tracker, and ops pass through."""

    def __init__(self, tracker: Tracker, inventory: Inventory, counters: Counters | None) -> None:
        self.tracker = tracker
        self.inventory = inventory
        self.counters = counters
        self.mode = _Mode(self._dispatch)
        self.nodes = NodeMakers()
        self.storages = StorageLog(inventory)
        self.total_ops = 0
        self.last_owner: Owner | None = None
        self._ops: dict[int, _Op] = {}
        self._calls: dict[Hashable, _Call] = {}
        self._rows: dict[tuple[str, str, _Call], list[Any]] = {}
        self._fake_mode = private.active_fake_mode()
        self._labels = OpenLabels(tracker.names.layers)
        self._stopped = True

    def start(self) -> None:
        self._stopped = False
        self.nodes.main.next = private.next_sequence()
        private.insert_mode(self.mode)
        if self.counters is not None:
            self.counters.charge(None)

    def stop(self) -> None:
        if not self._stopped:
            self._stopped = True
            private.remove_mode(self.mode)

    def enter(self, scope: Scope) -> None:
        self._settle()
        if scope.ends_micro_batch:
            self.storages.backward_starts()

    def exit(self, scope: Scope, error: BaseException | None) -> None:
        self._settle()
        if scope.ends_micro_batch:
            self.storages.backward_ends()

    def model_ran_between_steps(self) -> None:
        pass

    def _settle(self) -> None:
        """Before the owner changes, give it the nodes that no op has claimed, such as a custom function's."""
        here, upto = self.nodes.here(), private.next_sequence()
        if upto != here.next or self.counters is not None:
            layer, phase, maker = self._owner(here)
            here.claim(upto, maker or (layer, sources.running_line()))
            if self.counters is not None:
                self.counters.charge((layer, phase))

    def _owner(self, here: ThreadNodes) -> tuple[str, str, Maker | None]:
        """The running layer and phase, and the node's maker if that is who is running."""
        top = self.tracker.stack()[-1]
        node = private.current_node()
        if node is not None and top.task != private.current_graph_task():
            maker = self.nodes.maker_of(node, here)
            return maker[0], BACKWARD, maker
        if top.phase != AMBIENT:
            return top.layer, top.phase, top.source and (top.layer, top.source)
        # An autograd thread has no scopes of its own while it runs the callbacks that end a pass.
        return top.layer, self.tracker.ambient if here is self.nodes.main else BACKWARD, None

    def _dispatch(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        tracker = self.tracker
        # Sharding propagation and compilers run ops on fake tensors of their own.
        if self._stopped or tracker.paused or tracker.compiling or private.active_fake_mode() is not self._fake_mode:
            return func(*args, **kwargs)
        if types and any(map(private.dispatches_itself, types)):
            return NotImplemented
        run = None
        try:
            if (op := self._ops.get(id(func))) is None:
                op = self._ops[id(func)] = _Op(func)
            if op.composite or op.branches:
                run = self._opened(op, args)
            if run is None and op.is_work:
                call, layer, phase, maker = self._before(op, args, kwargs)
            elif not op.is_work:
                self._labels.follow(op.name, args)
                run = func
        except Exception as error:
            tracker.fail(error)
            run = func
        if run is not None:
            return run(*args, **kwargs)
        if call.needs_keys:
            with private.as_without_mode(func):
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        try:
            self._after(call, layer, phase, maker, result)
        except Exception as error:
            tracker.fail(error)
        return result

    def _opened(self, op: _Op, args: Any) -> Callable[..., Any] | None:
        """A way to run an op that is made of other ops, so that those are the ones recorded."""
        func = op.func
        if op.composite:
            # These arrive whole under `inference_mode`, and from tensor subclasses.
            tensor = next((arg for arg in args if isinstance(arg, torch.Tensor)), None)
            if not op.is_work or (tensor is not None and private.has_own_kernel(func, tensor)):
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

    def _before(self, op: _Op, args: Any, kwargs: Any) -> tuple[_Call, str, str, Maker | None]:
        tracker, here = self.tracker, self.nodes.here()
        if here.unstamped:
            here.stamp()
        if tracker.forward_is_next and tracker.stack()[-1].phase == AMBIENT:
            tracker.ambient = FORWARD
        layer, phase, maker = self._owner(here)
        if self.counters is not None:
            self.counters.charge((layer, phase))
        if self._labels.communicating or op.communicates:
            layer, phase = self._labels.layer or layer, COMMUNICATION
        upto = private.next_sequence()
        if upto != here.next:
            maker = maker or (layer, sources.running_line())
            here.claim(upto, maker)
        elif here is not self.nodes.main and not here.makers and torch.is_grad_enabled():
            # A thread's first op has used its number before we first see the thread.
            here.makers[upto - 1] = maker = maker or (layer, sources.running_line())
        keys = signatures.keys_of(args)
        if op.needs_requires_grad:
            keys = signatures.with_requires_grad(keys, args)
        key = (op, keys, *kwargs, *signatures.keys_of(kwargs.values())) if kwargs else (op, keys)
        if (call := self._calls.get(key)) is None:
            call = self._calls[key] = _Call(op, keys, dict(zip(kwargs, key[2 + len(kwargs) :], strict=True)))
        self.last_owner = layer, phase
        if self.counters is not None:
            self.counters.charge(None)
        return call, layer, phase, maker

    def _after(self, call: _Call, layer: str, phase: str, maker: Maker | None, result: Any) -> None:
        if self.counters is not None:
            self.counters.charge((layer, phase))
        op = call.op
        if call.outputs is None or op.varies:
            call = call.with_outputs(result)
        if (row := self._rows.get((layer, phase, call))) is None:
            self._rows[layer, phase, call] = [1, maker[1] if maker else sources.running_line()]
        else:
            row[0] += 1
        self.total_ops += 1
        if op.allocates:
            self.storages.add(result, (layer, phase), self.total_ops)
        nodes = self.nodes
        if len(nodes.threads) > 1 and maker and torch.is_grad_enabled() and (here := nodes.here()) is not nodes.main:
            outputs = result if isinstance(result, tuple | list) else (result,)
            here.unstamped += [(weakref.ref(out), maker) for out in outputs if isinstance(out, torch.Tensor)]
        if self.counters is not None:
            self.counters.charge(None)

    @property
    def optimizer_ops(self) -> int:
        return sum(row[0] for (_, phase, _), row in self._rows.items() if phase == OPTIMIZER)

    @property
    def is_regular(self) -> bool:
        """Whether the layers' input shapes settle what every op does, and no op waits for another rank."""
        return not any(op.varies or op.communicates for op in {call.op for _, _, call in self._rows})

    def add_to(self, draft: Draft) -> None:
        on_cpu, directory = self.inventory.device.type == "cpu", os.getcwd()
        indices: dict[_Call, int] = {}
        for (layer, phase, call), (count, source) in self._rows.items():
            if (index := indices.get(call)) is None:
                inputs = signatures.named_inputs(call.op.func, call.args, call.kwargs, on_cpu)
                outputs = [signatures.describe(key, on_cpu) for key in call.outputs or ()]
                index = indices[call] = draft.add_signature(call.op.name, inputs, outputs)
            draft.add_op((layer, phase), index, count, source and sources.label(source, directory))
        if inexact := sorted({call.op.name for call in indices if rounds_differently(call.op.name)}):
            draft.data.notes.append(
                f"torch picks another formula for {', '.join(inexact)} while ops are counted, so the last bits of this "
                "step may differ from a run without the profiler. Set count=False if you need exact bits."
            )
