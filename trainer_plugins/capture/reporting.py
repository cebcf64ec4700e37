"""Makes the report of a capture that has ended."""

import ctypes
import statistics
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, repeat

import torch

from trainer_plugins import __version__
from trainer_plugins.attribution.assemble import Draft
from trainer_plugins.attribution.memory import replay
from trainer_plugins.capture import private
from trainer_plugins.capture.capture import Capture
from trainer_plugins.capture.scaling import scaling_of
from trainer_plugins.capture.timing.baseline import StepTime, plain_ns, usual_ns
from trainer_plugins.capture.timing.budget import BYTES_PER_OP
from trainer_plugins.capture.timing.devices import Devices
from trainer_plugins.capture.timing.window import Window
from trainer_plugins.report import batches, units
from trainer_plugins.report.format import COUNTED_METRICS, COUNTER_METRICS, FORWARD, ReportData

_LIBRARIES = ("torch", "lightning", "pytorch_lightning", "transformers", "accelerate")
_TRIM_ABOVE_BYTES = 200e6
_UNEVEN = 0.25


def report(capture: Capture, plain: Sequence[StepTime]) -> ReportData:
    """Call after `remove`. `plain` are the uncaptured steps just before."""
    data = ReportData(step=capture.step)
    if capture.window is not None:
        capture.window.finish()
    _describe(capture, data)
    draft = Draft(data)
    draft.add_calls(capture.calls or {})
    if capture.counted is not None:
        capture.counted.add_to(draft)
    else:
        draft.leave_unmeasured(COUNTED_METRICS, "count=False, so no step was counted")
    _add_batches(capture, data)
    _add_times(capture, draft, plain)
    _add_memory(capture, draft)
    _add_counters(capture, draft)
    _add_notes(capture, data)
    (capture.window.timings.devices if capture.window else Devices()).describe(data, capture.inventory.devices)
    draft.finish(capture.names.layers.values())
    if capture.out_of_memory is not None:
        if capture.window is None or capture.window.timings.memory_is_of_failed:
            _name_holders(data)
        elif data.memory.peak_bytes is not None:
            data.notes[0] += " The memory shown is that of an earlier step, which fitted."
    return data


def _describe(capture: Capture, data: ReportData) -> None:
    context, device = data.context, capture.inventory.device
    context.created, context.device, context.complete = time.time(), device.type, capture.complete
    context.micro_batches, context.peak_flops = capture.micro_batches, capture.options.peak_flops
    context.other_models = capture.names.other_models
    context.optimizers = capture.inventory.optimizer_types
    context.compiled = capture.tracker.saw_compiled_code
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    context.versions = {"trainer_plugins": __version__} | {name: str(v) for name, v in loaded.items() if v}
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        context.rank = torch.distributed.get_rank()
    backend = getattr(torch, device.type, None)
    if hasattr(backend, "get_device_properties") and private.active_fake_mode() is None:
        properties = backend.get_device_properties(device)  # type: ignore[union-attr]
        context.device_name, data.memory.capacity_bytes = properties.name, properties.total_memory
    if device.type == "cuda":
        context.tf32 = private.matmuls_use_tf32()


def _add_batches(capture: Capture, data: ReportData) -> None:
    context, seen = data.context, dict(enumerate(capture.batches))
    first_timed = int(capture.counted is not None)
    context.counted_batch = context.memory_batch = seen.get(0) if first_timed else None
    if capture.window is not None:
        timings = capture.window.timings
        context.timed_batches = [seen.get(first_timed + index) for index in timings.kept]
        if timings.memory:
            fullest = max(timings.memory, key=lambda use: use.peak_bytes)
            context.memory_batch = seen.get(first_timed + fullest.peak_step)


def _add_times(capture: Capture, draft: Draft, plain: Sequence[StepTime]) -> None:
    window, data = capture.window, draft.data
    # On an accelerator the host's clock times only the launches, unless timed steps say how long the work takes.
    kept = window.timings.kept.values() if window else ()
    if plain and (capture.inventory.device.type == "cpu" or kept):
        timed = list(map(StepTime, kept, data.context.timed_batches))
        if _work_comes_and_goes(window):
            data.notes.append("The overhead is not known, because some layers ran in only some of the timed steps.")
        elif (usual := plain_ns(timed or _steps(capture)[:1] or [StepTime(0, None)], plain)) is not None:
            data.context.plain_step_us = usual / 1000
        elif timed:
            why = "had batches of other sizes" if any(step.batch for step in plain) else "were not given their batches"
            data.notes.append(f"The overhead is not known, because the steps before the capture {why}.")
    if window is not None:
        _add_window(window, draft)
        if window.problem is not None:
            what = "The window ended early" if window.timings.kept else f"Step {capture.step} was not timed"
            data.notes.append(f"{what}: {window.problem}.")
    if window is None or not window.timings.kept:
        spoiled = window is not None and capture.complete and "no timed step could be used; see the notes"
        draft.leave_untimed((window and window.problem) or spoiled or capture.untimed)
    elif data.context.plain_step_us:
        # The host's clock misses the wait for the device where that falls between steps.
        busy_us = data.device_time.busy_us if data.device_time else 0
        data.context.plain_step_us = max(data.context.plain_step_us, busy_us)
        timed_us = max(statistics.fmean(window.timings.kept.values()) / 1000, busy_us)
        data.context.overhead = timed_us / data.context.plain_step_us


def _work_comes_and_goes(window: Window | None) -> bool:
    """Whether the timed steps differ in more than their batches, as when every other one generates."""
    steps = [window.timings.totals.steps[step].host for step in window.timings.kept] if window else []
    everywhere = set.intersection(*map(set, steps)) if steps else set()
    times = [(owner, ns) for step in steps for owner, ns in step.items() if owner[1] == FORWARD]
    return sum(ns for owner, ns in times if owner not in everywhere) > _UNEVEN * sum(ns for _, ns in times)


def _steps(capture: Capture) -> list[StepTime]:
    return list(map(StepTime, capture.steps_ns, chain(capture.batches, repeat(None))))


def _add_window(window: Window, draft: Draft) -> None:
    draft.data.notes += dict.fromkeys(window.notes)
    if kept := window.timings.kept:
        draft.add_times(window.timings.totals, list(kept), window.timings.outlined & kept.keys())
        if not window.shapes:
            reason = "training swaps tensors, which torch does not allow while their shapes are recorded"
            draft.leave_unmeasured(("timed_flops", "timed_bytes"), reason)
    if (size := window.planner.size) is None or size.ops * BYTES_PER_OP > _TRIM_ABOVE_BYTES:
        # glibc keeps the profiler's many small blocks resident after they are freed.
        with suppress(OSError, AttributeError):
            ctypes.CDLL("libc.so.6").malloc_trim(0)


def _add_memory(capture: Capture, draft: Draft) -> None:
    inventory, data = capture.inventory, draft.data
    if capture.window is not None and capture.window.timings.memory:
        for use in capture.window.timings.memory:
            inventory.share_out(use.at_peak)
        draft.add_memory(capture.window.timings.memory, capture.window.timings.totals)
        fullest = max(capture.window.timings.memory, key=lambda use: use.peak_bytes)
        data.memory.scaling = scaling_of(capture, data, fullest)
    elif capture.counted is not None:
        use = replay(capture.counted.storages.log())
        inventory.share_out(use.at_peak)
        draft.add_memory([use])
        data.memory.scaling = scaling_of(capture, data, use)
        if data.context.compiled:
            data.notes.append("Memory leaves out what compiled code allocates, which only a timed step sees.")
    else:
        draft.leave_without_memory("no step was counted, and none was timed whole")
    inventory.note_gradients()
    frozen, untrained = inventory.bytes_by_layer(inventory.parameters(frozen=True)), _untrained(capture)
    for layer, size in inventory.bytes_by_layer(inventory.parameters()).items():
        row = draft.memory_row(layer)
        row.param_bytes, row.frozen_bytes = size, size if layer in untrained else min(size, frozen[layer])
    for layer, size in inventory.gradient_bytes.items():
        draft.memory_row(layer).grad_bytes = size
    inventory.note_optimizer_state()
    for layer, size in inventory.optimizer_bytes.items():
        draft.memory_row(layer).optimizer_bytes = size
    data.context.zero_stage = None if inventory.zero is None else inventory.zero.stage
    if offloaded := inventory.offloaded_bytes():
        kept = " and ".join(f"{units.size(size)} of {kind.replace('_', ' ')}" for kind, size in offloaded.items())
        data.notes.append(f"Memory is that of {inventory.device}, and leaves out {kept} kept on the CPU.")
    if unmapped := inventory.unmapped():
        reason = "the parameters are flattened or partitioned, as under FSDP1 or DeepSpeed"
        draft.leave_unmeasured(unmapped, reason)
        data.notes.append(f"{', '.join(unmapped)} cannot be mapped to layers: {reason}.")
    if inventory.has_packed_weights():
        data.notes.append("Weights that quantization has packed are left out of param_bytes and the peak.")
    if not inventory.optimizer_types:
        draft.leave_unmeasured(["optimizer_bytes"], "no optimizer stepped during the capture")


def _untrained(capture: Capture) -> set[str]:
    """The layers of other models that got no gradient. A reference or an average often still asks for them."""
    trained = +capture.inventory.gradient_bytes
    others = list(capture.names.each_model())[1:] if trained and capture.complete else []
    return {layer for names in others if trained.keys().isdisjoint(names.layers) for layer in names.layers}


def _add_counters(capture: Capture, draft: Draft) -> None:
    if not capture.options.counters:
        return
    draft.data.extra_metrics += COUNTER_METRICS
    if capture.counters is None:
        draft.leave_unmeasured((*COUNTER_METRICS, "ipc"), "counters are read in the counted step; count=False")
        return
    draft.data.unmeasured.update(capture.counters.unmeasured)
    for owner, values in capture.counters.totals().items():
        draft.cell(owner).values.update(values)


def _add_notes(capture: Capture, data: ReportData) -> None:
    if capture.out_of_memory is not None:
        layer, phase = capture.out_of_memory
        data.notes.insert(0, f"The step ran out of memory in {layer or 'the model'} ({phase}).")
    data.notes += capture.notes
    for step in sorted({capture.step + index for index, flag in capture.overflow_flags if flag.item()}):
        data.notes.append(
            f"The gradient scaler skipped the optimizer in step {step}, so that step does less than a usual one."
        )
    if capture.tracker.saw_other_threads:
        data.notes.append("Layers also ran on other threads, as under nn.DataParallel. That work is left out.")
    if capture.compiled is not None:
        data.notes += capture.compiled.notes()
    elif data.context.compiled:
        advice = "Set inside_compiled=True to see the layers inside."
        if capture.options.inside_compiled:
            advice = f"inside_compiled does not work with torch {torch.__version__}."
        data.notes.append(f"Compiled code is charged to the module that was compiled, or that called it. {advice}")


def _name_holders(data: ReportData) -> None:
    """Add to the note on running out of memory who held it."""
    held = sorted(((sum(row.at_peak.values()), row.layer) for row in data.memory.rows), reverse=True)[:3]
    if holders := ", ".join(f"{layer or 'the model'} ({units.size(size)})" for size, layer in held if size):
        data.notes[0] += f" At the peak of {units.size(data.memory.peak_bytes)} the largest holders were {holders}."


def slowed_ns(capture: Capture, data: ReportData, plain: Sequence[StepTime]) -> int:
    """How much longer the captured steps took than usual ones of their size."""
    steps, busy_ns = _steps(capture), data.device_time.busy_us * 1000 if data.device_time else 0
    if _work_comes_and_goes(capture.window):  # Any step may have been of the longest kind.
        usual = [max(busy_ns, *(step.ns for step in plain or steps[1:]))] * len(steps)
    elif steps and batches.differ(step.batch for step in (*steps, *plain)):
        usual = usual_ns(steps, plain, busy_ns)
    else:
        one = (data.context.plain_step_us or 0) * 1000 or min(capture.steps_ns[1:], default=0)
        usual = [max(one, busy_ns)] * len(steps)
    return round(sum(max(0, step.ns - ns) for step, ns in zip(steps, usual, strict=True)))


def cost_us(capture: Capture, slowed: int) -> float:
    """All the time that the capture added to training, where its steps were `slowed` by that many nanoseconds."""
    # While we waited for the device it did the steps' own work.
    own_ns = max(0, capture.own_ns - (capture.window.timings.waited_ns if capture.window else 0))
    return (own_ns + slowed) / 1000
