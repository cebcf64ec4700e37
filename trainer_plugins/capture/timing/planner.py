"""Decides how many steps are timed, which micro-batches, and in how much detail."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from trainer_plugins.attribution.sweep import OpTimes
from trainer_plugins.capture.owners.tracker import StepFacts
from trainer_plugins.capture.timing.budget import BYTES_PER_OP, Plan, StepSize, plan_window
from trainer_plugins.capture.timing.recording import Detail
from trainer_plugins.options import Options
from trainer_plugins.report.format import Owner

# Below this many ops a step, recording everything in every step costs too little to be worth saving.
SMALL_STEP = 1000
# The counted step was disturbed, or warmed up, if layers with this share of a step had ops far longer than themselves.
DISTURBED_SHARE = 0.05
# An op that Python calls, with caches that our bookkeeping has just used, may take this much longer in any case.
_CALL_NS = 20_000


class Counted(NamedTuple):
    """What the counted step says about the steps to come. It has `op_times` if those may well run the same ops."""

    size: StepSize
    facts: StepFacts
    is_regular: bool
    op_times: Callable[[], OpTimes] | None = None


class Planner:
    """`room` is the memory limit, in ops. `op_times` are the counted step's, while they stand for the outlines' ops.

    Recording ops is most of a window's cost, and cannot be limited to some layers: autograd switches it back on for
    each node. So steps that repeat the counted one are only outlined, and that step has timed every op of every layer.

    Steps that share a recording, as on an accelerator, can be split once. The first then records which op launches
    each kernel, and the others only the kernels. `splits` says that this is still the plan.
    """

    def __init__(
        self, options: Options, counted: Counted | None, *, shares_recording: bool, may_split: bool = False
    ) -> None:
        self.splits = may_split
        self.counted = counted
        self.shares_recording = shares_recording
        self.room = options.memory_limit / BYTES_PER_OP
        self.size: StepSize | None = None
        self.plan = Plan(options.window)
        self.detail = Detail.MEMORY
        self.op_times: OpTimes = {}
        self._options, self._doubts_op_times = options, False
        self._alike = True

    def replan(self, size: StepSize, steps_done: int) -> Plan:
        """Returns the plan for the steps that are left."""
        options = self._options
        plan = plan_window(size, options.window, options.memory_limit, steps_add_up=self.shares_recording)
        self.size, self.plan = size, Plan(steps_done + plan.steps, plan.skipped)
        # Allocations cannot be left out along with ops.
        self.detail = Detail.OPS if plan.skipped else Detail.MEMORY
        counted = self.counted
        if not (counted and counted.op_times and self._may_save() and self._may_outline(counted.facts)):
            self.splits = False
        elif self.shares_recording:
            # Only two steps in one recording show how far the host runs ahead of the device.
            self.splits &= plan.steps > 2
        elif plan.steps > 1:
            self.detail, self.op_times = Detail.ALLOCATIONS, counted.op_times()
        return plan

    def _may_save(self) -> bool:
        is_large = self.counted is not None and self.counted.size.ops >= SMALL_STEP
        return is_large and not (self.plan.skipped or self._options.export_trace)

    def _may_outline(self, facts: StepFacts) -> bool:
        is_regular = self.counted is not None and self.counted.is_regular
        return is_regular and not (facts.higher_order or facts.backward_on_own_thread)

    def repeats_counted_graph(self, facts: StepFacts) -> bool:
        return self.counted is not None and (facts.nodes, facts.hooks) == (self.counted.facts.nodes, 0)

    def check_op_times(self, own_ns: Mapping[Owner, float]) -> None:
        """Hold them against each layer's own time in a timed step."""
        in_ops: dict[Owner, int] = defaultdict(int)
        for key, (calls, ns) in self.op_times.items():
            in_ops[key[:2]] += ns - calls * _CALL_NS
        # Ops are scaled down to fit their layer, so a hiccup can misplace no more than that layer's time.
        excess = sum(min(own, max(0, in_ops[owner] - 2 * own)) for owner, own in own_ns.items())
        self._doubts_op_times = excess > DISTURBED_SHARE * sum(own_ns.values())

    def repeats_counted_step(self, facts: StepFacts) -> bool:
        return self.counted is not None and facts.outline == self.counted.facts.outline

    def ends_recording(self, facts: StepFacts, *, is_whole: bool) -> bool:
        """Whether the next step needs another recording. `is_whole` says that nothing disturbed this one."""
        if not self.shares_recording:
            return True
        self.splits &= is_whole and self.repeats_counted_step(facts) and self.repeats_counted_graph(facts)
        return self.splits == self.detail.has_ops

    def choose_detail(self, facts: StepFacts, *, has_memory: bool, compiled: bool) -> None:
        """While the steps repeat the counted one, the next need not record again what they agree on."""
        self._alike = self._alike and self.repeats_counted_step(facts)
        if not self._may_save():
            return
        if self.shares_recording:
            self.splits &= has_memory and not compiled
            self.detail = Detail.OUTLINE if self.splits else Detail.MEMORY
        elif not (has_memory and self._alike):
            self.detail = Detail.MEMORY
        elif compiled or not self._may_outline(facts) or (self.op_times and self._doubts_op_times):
            self.detail = Detail.OPS
        else:
            self.detail = Detail.OUTLINE
