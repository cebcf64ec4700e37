"""Keeps, for each thread, the stack of layers and phases that are running."""

from collections import defaultdict
from collections.abc import Callable
from threading import get_ident
from typing import Any, Protocol

from msgspec import Struct
from torch import Tensor, is_grad_enabled, nn
from torch.utils.hooks import RemovableHandle

from trainer_plugins import signals
from trainer_plugins.attribution.events import AMBIENT, BACKWARD_CALL, LAYER, SCOPE, Share
from trainer_plugins.capture import private
from trainer_plugins.capture.owners.names import StepNames
from trainer_plugins.capture.owners.others import REFERENCE, acts_as_reference
from trainer_plugins.capture.owners.sources import Source, in_compiled_forward
from trainer_plugins.capture.private import NO_GRAPH_TASK, current_graph_task
from trainer_plugins.report.format import BACKWARD, DATA, FORWARD, MODEL, OTHER, OUTSIDE, RECOMPUTE, Owner, StepBatch


class Call(Struct, eq=False):
    """The key of a scope that a wrapped function opened."""

    function: object


class Scope(Struct, eq=False):
    """Something that is running. `key` is what opened it, and `task` the autograd graph task it was opened in."""

    key: object
    kind: int
    name: str
    layer: str
    phase: str
    task: int
    in_layer: bool
    shares: tuple[Share, ...] | None = None
    source: Source | None = None
    marker: Any = None

    @property
    def ends_micro_batch(self) -> bool:
        """Whether this is a backward pass of the training loop, and not one inside a layer or another pass."""
        return self.kind == BACKWARD_CALL and not self.in_layer and self.task == NO_GRAPH_TASK


class Listener(Protocol):
    """An instrument. It hears of a scope before the scope is pushed, and before it is popped."""

    def enter(self, scope: Scope) -> None: ...

    def exit(self, scope: Scope, error: BaseException | None) -> None: ...

    def model_ran_unwatched(self) -> None:
        """A module ran between two steps, or in a pause."""


class StepFacts:
    """What one step was seen to do. Steps with equal `outline`s ran the same layers on the same shapes.

    Once it has ended, it has made `nodes` autograd nodes on its own thread, and registered `hooks` hooks of any kind.
    """

    def __init__(self) -> None:
        self.calls: dict[Owner, int] = defaultdict(int)
        self.outline = 0
        self.backward_passes = 0
        self.outer_layers: dict[int, set[str]] = defaultdict(set)
        self.higher_order = False
        self.backward_on_own_thread = False
        self.compiled_something = False
        self.failure: tuple[tuple[int, type], Owner] | None = None
        self.nodes = self.hooks = 0
        self._began = private.next_sequence(), RemovableHandle.next_id

    def end(self, batch: StepBatch | None) -> None:
        self.outline = hash((self.outline, *map(tuple, batch.shapes.values() if batch else ())))
        self.nodes, self.hooks = private.next_sequence() - self._began[0], RemovableHandle.next_id - self._began[1]

    @property
    def alike_passes(self) -> int:
        """How many micro-batches can stand for each other. A GAN's two passes run different layers, and cannot."""
        kinds = {frozenset(self.outer_layers[index]) for index in range(self.backward_passes)}
        return self.backward_passes if len(kinds) <= 1 else 1


def _mark(error: object) -> tuple[int, type]:
    """Identifies an exception without keeping it, and the tensors in its frames, alive."""
    return id(error), type(error)


class Tracker:
    """Hears from the hooks, and tells the instrument. A fault in either is kept in `fault` and stops both."""

    def __init__(self, names: StepNames) -> None:
        self.names = names
        self.listener: Listener | None = None
        self.on_outer_call: Callable[[int], None] | None = None
        self.fault: Exception | None = None
        self.in_step = False
        self.paused = False
        self.compiling = False
        self.facts = StepFacts()
        self.ambient = OTHER
        self.forward_is_next = True
        self.saw_compiled_code = False
        self.saw_other_threads = False
        self.main_thread = get_ident()
        self.backward_threads: set[int] = set()
        self._stacks: dict[int, list[Scope]] = {}
        self.open_backward_calls = 0

    def begin_step(self) -> None:
        self.main_thread = get_ident()
        self._stacks = {}
        self.facts = StepFacts()
        self.ambient, self.forward_is_next, self.in_step = OTHER, True, True

    def stack(self) -> list[Scope]:
        thread = get_ident()
        if (stack := self._stacks.get(thread)) is None:
            stack = self._stacks[thread] = [Scope(None, SCOPE, AMBIENT, OUTSIDE, AMBIENT, NO_GRAPH_TASK, False)]
        return stack

    def phase_of(self, scope: Scope) -> str:
        return self.ambient if scope.phase == AMBIENT else scope.phase

    def loop_does_work(self, *, made_node: bool) -> None:
        """Work outside any scope begins the step's first forward. A compiled function begins a later one too."""
        if self.ambient != FORWARD and (self.forward_is_next or (made_node and in_compiled_forward())):
            self.ambient = FORWARD

    def fail(self, error: Exception) -> None:
        self.fault = self.fault or error
        self.paused = True
        if signals.raised(error):
            raise error

    def is_watching(self) -> bool:
        """Whether this thread is doing the step's work now: it is the training thread, or runs its backward pass."""
        if self.paused or self.compiling:
            return False
        thread = get_ident()
        if thread == self.main_thread or thread in self.backward_threads:
            return True
        return self.open_backward_calls > 0 and current_graph_task() != NO_GRAPH_TASK

    def enter_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """Runs inside the timed steps for every layer, so its usual path makes as few calls as it can."""
        thread = get_ident()
        if self.paused or self.compiling:
            if self.paused and self.fault is None and thread == self.main_thread and self.listener is not None:
                self.listener.model_ran_unwatched()
            return
        if thread != self.main_thread and not self.is_watching():
            if self.in_step:
                self.saw_other_threads |= self.names.holds(module) or getattr(module, "_is_replica", False)
            return
        stack = self._stacks.get(thread) or self.stack()
        top = stack[-1]
        if not self.in_step:
            if top.phase != DATA and self.listener is not None:
                self.listener.model_ran_unwatched()
            return
        if not top.in_layer and not is_grad_enabled() and acts_as_reference(module) and self.names.holds(module):
            layer = self.names.add_pass(REFERENCE, module)
        else:
            layer = self.names.name_of(module, top.layer)
        facts, task = self.facts, current_graph_task()
        phase = RECOMPUTE if task != NO_GRAPH_TASK else DATA if top.phase == DATA else FORWARD
        # A wrapper and the module in it, or a LightningModule and its own `training_step`, are one call.
        if top.kind != LAYER or top.layer != layer or (top.key is module and layer != MODEL):
            facts.calls[layer, phase] += 1
        if not top.in_layer:
            facts.outer_layers[facts.backward_passes].add(layer)
            if self.on_outer_call is not None and phase == FORWARD and (layer == MODEL or self.names.holds(module)):
                self.on_outer_call(facts.backward_passes)
        if not self.saw_compiled_code and private.is_compiled(module):
            self.saw_compiled_code = True
        shape = args[0].shape if args and type(args[0]) is Tensor and not args[0].is_nested else None
        facts.outline = hash((facts.outline, layer, shape))
        scope = Scope(module, LAYER, layer, layer, phase, task, top.in_layer or layer != MODEL)
        if self.listener is not None:
            self.listener.enter(scope)
        stack.append(scope)
        if phase == FORWARD:
            self.ambient = FORWARD

    def enter(
        self, key: object, kind: int, layer: str | None, phase: str | None, between_steps: bool = False, name: str = ""
    ) -> None:
        """Open a scope that is not a module's."""
        if not self.is_watching() or not (self.in_step or between_steps):
            return
        stack = self.stack()
        top = stack[-1]
        if layer is None:
            layer = top.layer
        if kind == LAYER and (top.kind != LAYER or top.layer != layer):
            self.facts.calls[layer, phase or FORWARD] += 1
        if phase != DATA:
            self.facts.outline = hash((self.facts.outline, phase))
        self.open_backward_calls += kind == BACKWARD_CALL
        phase = phase or top.phase
        name = name or (layer if kind == LAYER else phase)
        self._push(stack, Scope(key, kind, name, layer, phase, current_graph_task(), top.in_layer))

    def enter_kernel(
        self,
        key: object,
        kind: int,
        owner: Owner,
        *,
        name: str,
        shares: tuple[Share, ...] | None,
        source: Source | None,
    ) -> None:
        """Open the scope of one kernel of compiled code."""
        self._push(self.stack(), Scope(key, kind, name, *owner, current_graph_task(), True, shares, source))

    def _push(self, stack: list[Scope], scope: Scope) -> None:
        if self.listener is not None:
            self.listener.enter(scope)
        stack.append(scope)
        if scope.phase == FORWARD:
            self.ambient = FORWARD
        elif scope.phase == BACKWARD and scope.ends_micro_batch:
            self.ambient, self.forward_is_next = OTHER, False

    def exit(self, key: object, result: object = None, error: BaseException | None = None) -> None:
        """Close the scope that `key` opened, with any inside it that an exception left open."""
        stack = self._stacks.get(get_ident())
        if stack is None or self.compiling or (stack[-1].key is not key and not any(s.key is key for s in stack)):
            return
        while True:
            scope = stack[-1]
            if error is not None and (self.facts.failure is None or self.facts.failure[0] != _mark(error)):
                self.facts.failure = _mark(error), (scope.layer, self.phase_of(scope))
            if scope.kind == BACKWARD_CALL:
                self.open_backward_calls -= 1
                self.facts.backward_passes += scope.ends_micro_batch
            if self.listener is not None and self.fault is None:
                self.listener.exit(scope, error)
            stack.pop()
            if scope.key is key:
                break
        if type(result) is Tensor and not result.is_nested:
            self.facts.outline = hash((self.facts.outline, result.shape))

    def failed_owner(self, error: object) -> Owner:
        """Who was running when `error` was raised: the first scope that it left, or else the one still open."""
        if self.facts.failure is not None and self.facts.failure[0] == _mark(error):
            return self.facts.failure[1]
        return self.stack()[-1].layer, self.phase_of(self.stack()[-1])
