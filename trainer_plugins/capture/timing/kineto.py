"""Reads the profiler's raw results into event records. Building torch's `FunctionEvent`s would cost tens of steps."""

import re
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from trainer_plugins.attribution.events import (
    ACCUMULATE_GRAD,
    LAUNCH,
    NO_SEQUENCE,
    NODE,
    NODE_PREFIX,
    NOTE,
    OP,
    PYTHON_DISPATCH,
    Allocation,
    Args,
    DeviceWork,
    Events,
    Span,
    TensorArg,
    is_contiguous,
)
from trainer_plugins.attribution.outlines import Margins, boundaries, telling, widened
from trainer_plugins.capture import native
from trainer_plugins.costs import is_composite
from trainer_plugins.report.format import RECOMPUTE

MARKER = "trainer_plugins#"
FREED = "trainer_plugins-freed#"
_MEMORY = "[memory]"
_CPU = torch.device("cpu")
_FILL = "aten::zeros"
_RUNTIME_CALL = re.compile(r"(cuda|cu|hip|ur|ze|xpu|mtia)[A-Z]\w*$")
# Ops that a non-reentrant checkpoint's early stop interrupts only after they ran, since they save their output.
_SAVE_OUTPUT = ("softmax", "sigmoid", "tanh", "exp", "relu", "sqrt", "reciprocal")
# Ops whose FLOPs depend on lists of numbers or flags, such as a stride or which gradients are wanted.
_NEEDS_LISTS = re.compile(r"aten::.*(conv(?!ert)|rnn|linear_backward|matmul_backward|trilinear)")
# What an event's name alone says of it.
_MARKER, _NODE_EVENT, _LEAF, _LEAF_WITH_LISTS, _COMPOSITE, _NOTE, _FREE, _IGNORED = range(8)


@dataclass
class Earlier:
    """What a window's recordings so far have told.

    An outline has no ops to give the profiler's number for each thread, by Python's and by the device tracer's. Of an
    outline's so many `nodes`, only the `telling` ones began or ended an owner's turn: their places and names. That
    holds for a step whose layers had the same `turns` at making nodes.
    """

    by_ident: dict[int, int] = field(default_factory=dict)
    by_tracer: dict[int, int] = field(default_factory=dict)
    nodes: int = 0
    turns: list[int] = field(default_factory=list)
    telling: dict[int, str] = field(default_factory=dict)


class Reader:
    """Reads one recording.

    `markers` are the spans that the capture opened, whose thread and times are filled in here. `stopped_early` are
    those of recomputations that ended by an exception.
    """

    def __init__(
        self,
        markers: list[Span],
        stopped_early: set[int],
        device: torch.device,
        op_sequences: bool,
        shapes: bool = True,
        earlier: Earlier | None = None,
    ) -> None:
        self._earlier = earlier or Earlier()
        self.events = Events(thread=0)
        self.margins: list[Margins] = []
        self.has_compiled_code = False
        self.last_scope_end = 0
        self.peaks: dict[int, int] = {}
        self._markers = markers
        self._stopped_early = stopped_early
        self._recomputes = any(span.phase == RECOMPUTE for span in markers)
        self._device = device
        self._on_cpu = device.type == "cpu"
        self._op_sequences = op_sequences
        self._shapes = shapes
        self._names: dict[str, tuple[int, str]] = {}
        self._args: dict[Hashable, tuple[Args, bool]] = {}
        self._wrapper_op = "", 0
        self._nodes: dict[int, Span] = {}
        self._lacking_lists: dict[int, tuple[str, Span]] = {}
        self._last_op: Any = None
        self._last_node_end = 0

    def read(self, result: Any) -> None:
        self._read(result.experimental_event_tree())
        threads = self.backward_threads | {span.thread for span in self._markers if span.end}
        # Making the flat list takes as long as reading the tree.
        needs_flat = not self._on_cpu or len(threads) > 1
        flat = result.events() if needs_flat or self._lacking_lists else []
        if needs_flat:
            self._read_flat(flat)
        if self._lacking_lists:
            self._add_lists(flat)

    @property
    def backward_threads(self) -> set[int]:
        return {span.thread for span in self._nodes.values()}

    def _classify(self, name: str) -> tuple[int, str]:
        if name.startswith(NODE_PREFIX):
            known = _NODE_EVENT, name[len(NODE_PREFIX) :]
        elif name.startswith("["):
            known = _IGNORED, name
        elif "::" in name and " " not in name and not name.startswith(("FSDP::", "torch::", "torch.", "autograd::")):
            op = name.replace("::", ".")
            known = _COMPOSITE if is_composite(op) else _LEAF_WITH_LISTS if _NEEDS_LISTS.match(name) else _LEAF, op
        elif name.startswith(MARKER):
            return _MARKER, name
        elif name.startswith(FREED):
            return _FREE, name
        else:
            known = _NOTE, name
        self.has_compiled_code |= name.startswith(("Torch-Compiled Region", "CompiledFunction"))
        self._names[name] = known
        return known

    def _read(self, events: list[Any]) -> None:
        names = self._names
        for event in events:
            if (name := event.name) == _MEMORY:
                self._allocation(event)
                continue
            if not self._on_cpu and event.tag == native.KINETO_EVENT:
                # Launches and device work are read from the flat list. But the tree nests under these events whatever
                # the host begins during them.
                self._read(event.children)
                continue
            kind, label = names.get(name) or self._classify(name)
            if kind == _COMPOSITE:
                self._read(event.children)
            elif kind == _MARKER:
                self._marker(event, name)
            elif kind == _FREE:
                address = int(name[len(FREED) :])
                self.events.allocations.append(Allocation(event.start_time_ns, event.start_tid, address, 0))
            elif kind == _IGNORED:
                continue
            elif kind == _LEAF:
                self._op(event, name, label)
            elif kind == _LEAF_WITH_LISTS:
                self._lacking_lists[event.correlation_id] = name, self._op(event, name, label)
            elif kind == _NODE_EVENT:
                self._node(event, label)
            else:
                self._note(event, label)

    def _op(self, event: Any, name: str, label: str) -> Span:
        fields, children, outer = event.extra_fields, event.children, self._wrapper_op
        inputs = fields.inputs
        if outer[0] == name:
            # A `torch.func` transform passes the op on with the wrapped arguments still in front of the real ones.
            inputs = inputs[-outer[1] :]
        key = _keys(inputs)
        args, on_wrappers = self._args.get(key) or self._args.setdefault(key, (_records(key), _has_wrapper(key)))
        span = Span(OP, label, event.start_tid, event.start_time_ns, event.end_time_ns)
        if self._shapes:
            span.args = args
        if self._op_sequences:
            span.sequence = fields.sequence_number
        self.events.spans.append(span)
        self._last_op = event, span
        if on_wrappers and name.startswith("aten::") and _passes_on(children):
            # Under `vmap` this op has the shapes of one sample, and those inside it do the work.
            span.kind, self._wrapper_op = NOTE, (name, len(inputs))
            self._read(children)
            self._wrapper_op = outer
        elif self._recomputes and children and all(map(_is_detach_under_mode, children)):
            # Under a mode, an op that runs shows again inside itself. A selective checkpoint had this one cached.
            span.kind = NOTE
        elif children:
            self._look_inside(children, name)
        return span

    def _look_inside(self, events: list[Any], op: str) -> None:
        """What an op calls is part of it. Only allocations matter there, and signs that it hands its work on."""
        for index, event in enumerate(events):
            name = event.name
            if name == _MEMORY:
                self._allocation(event)
            elif name == op or name in PYTHON_DISPATCH:
                self._read(events[index:])
                return
            elif not name.startswith("aten::"):
                self._read([event])
            elif children := event.children:
                self._look_inside(children, "")

    def _allocation(self, event: Any) -> None:
        fields, total = event.extra_fields, None
        device = fields.device
        if not self._on_cpu and device != _CPU and (device == self._device or device.type == self._device.type):
            total, index = fields.total_allocated, device.index
            self.peaks[index] = max(self.peaks.get(index, 0), total)
        if device == self._device:
            allocation = Allocation(event.start_time_ns, event.start_tid, fields.ptr, fields.alloc_size, total)
            self.events.allocations.append(allocation)

    def _marker(self, event: Any, name: str) -> None:
        index = int(name[len(MARKER) :])
        marker = self._markers[index]
        self._earlier.by_ident[marker.thread] = thread = event.start_tid
        marker.thread, marker.start, marker.end = thread, event.start_time_ns, event.end_time_ns
        self._read(event.children)
        if index in self._stopped_early and self._last_op is not None:
            # The profiler records the op that the early stop kept from running.
            last, span = self._last_op
            ran = any(child.name not in ("aten::detach", "detach") for child in last.children)
            if span.start >= event.start_time_ns and not ran and not any(part in span.name for part in _SAVE_OUTPUT):
                span.kind = NOTE

    def _node(self, event: Any, name: str) -> None:
        start, end, children = event.start_time_ns, event.end_time_ns, event.children
        span = Span(NODE, name, event.start_tid, start, end)
        self.events.spans.append(span)
        for index, own in enumerate(children):
            if own.name == name:
                # The outer event lacks the number and the maker's thread if a hook ran an op before the node.
                span.sequence = own.extra_fields.sequence_number
                self._nodes[own.correlation_id] = span
                idle = max(0, start - self._last_node_end)
                self.margins.append(Margins(idle, own.start_time_ns - start, end - own.end_time_ns))
                children[index : index + 1] = own.children
                break
        self._read(children)
        self._last_node_end = end

    def _note(self, event: Any, name: str) -> None:
        start, end = event.start_time_ns, event.end_time_ns
        # A scope that was still open is given the recording's end, or in older versions no end.
        self.last_scope_end = max(self.last_scope_end, end if end >= start else 2**63)
        self.events.spans.append(Span(NOTE, name, event.start_tid, start, max(start, end)))
        self._read(event.children)

    def _read_flat(self, events: list[Any], outlined: list[Span] | None = None) -> None:
        """Only the flat list has device work, launches, and the thread that made each node.

        The nodes of a recording without ops are added to `outlined`.
        """
        threads: dict[int, int] = {}
        tracers, launches = self._earlier.by_tracer, []
        for event in events:
            if (name := event.name())[:1] == "[":  # an allocation, or one that failed
                continue
            correlation = event.correlation_id()
            if name.startswith(("aten::", NODE_PREFIX, MARKER)):
                threads[correlation] = tracers[event.device_resource_id()] = event.start_thread_id()
            elif _RUNTIME_CALL.match(name) and event.device_type() == native.HOST:
                launches.append((event, name, correlation))
            elif event.device_type() != native.HOST:
                if not event.is_user_annotation():
                    stream, index = event.device_resource_id(), event.device_index()
                    work = DeviceWork(name, event.start_ns(), event.end_ns(), correlation, stream, index)
                    self.events.device_work.append(work)
            elif event.linked_correlation_id():
                launches.append((event, name, correlation))
            elif outlined is not None:
                if event.scope() == native.NODE_SCOPE:
                    node = Span(NODE, name, event.start_thread_id(), event.start_ns(), event.end_ns())
                    node.sequence, node.origin = event.sequence_nr(), event.fwd_thread_id()
                    outlined.append(node)
            else:
                # The driver's own events have no thread, and ids that clash with those of ops.
                if "::" in name:
                    threads[correlation] = tracers[event.device_resource_id()] = event.start_thread_id()
                if correlation in self._nodes and name == self._nodes[correlation].name:
                    self._nodes[correlation].origin = event.fwd_thread_id()
        for event, _, _ in launches if threads else ():
            if (linked := event.linked_correlation_id()) and linked in threads:
                tracers[event.device_resource_id()] = threads[linked]
        for event, name, correlation in launches:
            # The device's tracer hears every thread. One that ran no op of the step is the user's, or pins memory.
            if (thread := tracers.get(event.device_resource_id())) is not None:
                span = Span(LAUNCH, name, thread, event.start_ns(), event.end_ns(), correlation=correlation)
                self.events.spans.append(span)

    def _add_lists(self, events: list[Any]) -> None:
        """The tree shows a list of numbers as None."""
        for event in events:
            name, span = self._lacking_lists.get(event.correlation_id(), (None, None))
            if span is not None and span.args and event.name() == name:
                values = event.concrete_inputs()[-len(span.args) :]
                if len(values) == len(span.args):
                    pairs = zip(span.args, values, strict=True)
                    span.args = tuple(tuple(new) if old is None and type(new) is list else old for old, new in pairs)

    def read_outline(self, result: Any, margins: list[Margins] | None) -> bool:
        """Read a recording without ops. False if it lacks the nodes that `margins` came from, or all launches."""
        events, nodes, earlier = self.events, list[Span](), self._earlier
        numbers = boundaries(self._markers)
        turns = [number - numbers[0] for number in numbers]
        if self._on_cpu:
            tree = result.experimental_event_tree()
            is_alike = margins is None and (len(tree), turns) == (earlier.nodes, earlier.turns)
            if is_alike and all(tree[place].name == name for place, name in earlier.telling.items()):
                self._outline(list(map(tree.__getitem__, earlier.telling)), nodes)
            else:
                self._outline(tree, nodes)
        else:
            self._read_flat(result.events(), nodes)
            nodes.sort(key=lambda node: (node.start, -node.end))
            for marker in self._markers:
                marker.thread = self._earlier.by_ident.get(marker.thread, marker.thread)
        if (margins is not None and len(margins) != len(nodes)) or (events.device_work and not events.spans):
            return False
        events.spans += (joined := widened(nodes, self._markers, margins))
        if margins is None and not earlier.nodes:
            earlier.nodes, earlier.turns = len(nodes), turns
            earlier.telling = {place: nodes[place].name for place in telling(nodes, joined)}
        return True

    def _outline(self, events: list[Any], nodes: list[Span]) -> None:
        for event in events:
            if (name := event.name) == _MEMORY:
                if (fields := event.extra_fields).device == _CPU:
                    self.events.allocations.append(Allocation(event.start_time_ns, 0, fields.ptr, fields.alloc_size))
            elif name[0] != "[":  # That would be an allocation that failed.
                sequence = NO_SEQUENCE if name.endswith(ACCUMULATE_GRAD) else event.extra_fields.sequence_number
                nodes.append(Span(NODE, name, 0, event.start_time_ns, event.end_time_ns, sequence))
                if children := event.children:
                    self._outline(children, nodes)


def _keys(inputs: list[Any]) -> tuple[Hashable, ...]:
    """Floats are left out: they are no part of a shape, and some move every step, as Adam's do."""
    keys: list[Hashable] = []
    for value in inputs:
        kind = type(value)
        if kind is native.TensorMetadata:
            is_wrapper = value.storage_data_ptr is None and value.layout is torch.strided and 0 not in value.sizes
            keys.append((value.dtype, tuple(value.sizes), tuple(value.strides), is_wrapper))
        elif kind is list:
            keys.append((None, *_keys(value)))
        else:
            keys.append(value if kind is int or kind is bool or kind is str else None)
    return tuple(keys)


def _has_wrapper(keys: tuple[Any, ...]) -> bool:
    """Whether any tensor has elements but no memory of its own."""
    return any(type(key) is tuple and (_has_wrapper(key[1:]) if key[0] is None else key[3]) for key in keys)


def _is_detach_under_mode(event: Any) -> bool:
    """torch 2.9 has no event for a dispatch mode. The sign of one is that `detach` calls itself."""
    return event.name == "aten::detach" and any(inner.children for inner in event.children if inner.name == "detach")


def _passes_on(children: list[Any]) -> bool:
    """A zero tangent has no memory either, but its op fills one in and then does the work itself."""
    return next((name for child in children if (name := child.name).startswith("aten::")), _FILL) != _FILL


def _records(keys: tuple[Any, ...]) -> Args:
    def record(key: Any) -> Hashable:
        if type(key) is not tuple:
            return key  # type: ignore[no-any-return]
        if key[0] is None:
            return _records(key[1:])
        dtype, shape, stride, _ = key
        return TensorArg(shape, str(dtype).removeprefix("torch."), None if is_contiguous(shape, stride) else stride)

    return tuple(map(record, keys))
