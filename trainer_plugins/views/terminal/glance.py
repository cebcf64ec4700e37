"""The step at a glance: a few labelled facts, and what was not measured."""

import math
import statistics
from collections.abc import Iterable, Iterator

import msgspec

from trainer_plugins.analysis import batch_size, efficiency
from trainer_plugins.report import batches, metrics, units
from trainer_plugins.report.folding import number_ranges
from trainer_plugins.report.format import HOLDER_KINDS, MODEL, OUTSIDE, PHASES, ROOTS
from trainer_plugins.report.layer_tree import LayerTree
from trainer_plugins.report.stored import StoredReport
from trainer_plugins.report.tables import Row, Values, add_values, frozen_bytes, memory_totals, step_totals
from trainer_plugins.views.selection import MODEL_LABEL, layers_below

AT_LEAST = "≥"

_HOLDER_WORDS = {
    "optimizer_state": "optimizer state",
    "backward": "backward's temporaries",
    "buffers": "communication buffers",
}
_LISTED_OPS = 8
_SAME_WORK = 0.05


def title(report: StoredReport) -> str:
    context = report.context
    model = next((layer.type for layer in report.data.layers if layer.name == MODEL), "")
    parts = [
        {"live": f"Step {report.step}", "estimate": "Estimate"}.get(context.source, f"Step {report.step}, imported"),
        model if model != "model" else "",
        context.device_name or context.device if context.source != "estimate" else "",
        f"{report.world_size:,} ranks" if report.world_size > 1 else "",
        f"{context.micro_batches} micro-batches" if (context.micro_batches or 1) > 1 else "",
        "compiled" if context.compiled else "",
        "" if context.complete else "incomplete",
    ]
    return " · ".join(filter(None, parts))


def facts(report: StoredReport, memory_budget: int | None = None) -> list[tuple[str, str]]:
    """Labels and their text. A fact that does not apply, such as device time on a CPU, is left out."""
    found = {
        "Time": _time(report),
        "Batch": _batch(report),
        "Device": _device(report),
        "Work": _work(report),
        "Memory": _memory(report, memory_budget),
        "Fits": _fits(report, memory_budget),
        "State": _state(report),
        "Models": _other_models(report),
        "Ranks": _ranks(report),
        "Traffic": _collectives(report),
        "Overhead": _overhead(report),
    }
    return [(label, text) for label, parts in found.items() if (text := "; ".join(parts))]


def phase_totals(report: StoredReport, layers: Iterable[str] | None = None) -> dict[str, Row]:
    """Each phase's totals in the step, or in some layers."""
    inside = None if layers is None else layers_below(report.data, layers)
    cells = [cell for cell in report.data.cells if inside is None or cell.layer in inside]
    part, present = msgspec.structs.replace(report.data, cells=cells), {cell.phase for cell in cells}
    return {phase: step_totals(part, phase) for phase in PHASES if phase in present}


def caveats(report: StoredReport) -> list[str]:
    """The report's own notes, then why there are lower bounds and dashes."""
    found = []
    if ops := report.uncounted_ops:
        more = f" and {len(ops) - _LISTED_OPS} more" if len(ops) > _LISTED_OPS else ""
        found.append(
            f"{AT_LEAST} marks a lower bound. Uncounted ops, which have no exact FLOP formula: "
            f"{', '.join(ops[:_LISTED_OPS])}{more}."
        )
    by_reason: dict[str, list[str]] = {}
    for metric, reason in report.unmeasured.items():
        by_reason.setdefault(reason.rstrip("."), []).append(metric)
    found += [f"Not measured ({', '.join(names)}): {reason}." for reason, names in by_reason.items()]
    return [*report.notes, *found]


def flops_metric(report: StoredReport) -> str:
    """Counted FLOPs, or those of the timed steps where the counted step is missing or does not stand for them."""
    if "timed_flops" in report.unmeasured:
        return "flops"
    return "timed_flops" if "flops" in report.unmeasured or _counted_is_unlike(report) else "flops"


def _counted_is_unlike(report: StoredReport) -> bool:
    """A step can also do other work on a like batch, as when it generates or skips layers."""
    context = report.context
    if "flops" in report.unmeasured or not report.timed_steps:
        return False
    if context.counted_batch is not None and batches.differ([context.counted_batch, *context.timed_batches]):
        return True
    cells = report.data.cells
    counted, timed = (sum(cell.values.get(name) or 0 for cell in cells) for name in ("flops", "timed_flops"))
    return bool(timed) and not report.uncounted_ops and not math.isclose(counted, timed, rel_tol=_SAME_WORK)


def _time(report: StoredReport) -> Iterator[str]:
    if report.step_us is None:
        yield f"{units.DASH} (no step was timed)"
        return
    spread = "" if report.spread_us is None else f" ± {units.duration(report.spread_us)}"
    steps = "1 timed step" if report.timed_steps == 1 else f"{report.timed_steps} timed steps"
    yield f"{units.duration(report.step_us)}{spread} a step, from {steps}"


def _batch(report: StoredReport) -> Iterator[str]:
    context, each = report.context, " on each rank" if report.world_size > 1 else ""
    if not batches.differ(batches.all_of(context)):
        if text := batches.describe(filter(None, batches.all_of(context))):
            yield text
    else:
        if text := batches.describe(context.timed_batches):
            yield f"{'times and FLOPs' if flops_metric(report) == 'timed_flops' else 'times'} are from {text}"
        for figures, batch in (("ops are", context.counted_batch), ("the peak is", context.memory_batch)):
            if batch is not None:
                yield f"{figures} from step {batch.step}, {batches.describe([batch])}"
    if (rate := report.tokens_per_s) is not None:
        yield f"{units.count(rate)} tokens/s{each}"


def _device(report: StoredReport) -> Iterator[str]:
    if (time := report.device_time) is None:
        return
    whole = time.busy_us + time.idle_us
    # A trace can hold device work that was queued before its steps began.
    span = "" if math.isclose(whole, report.step_us or 0, rel_tol=0.05) else f" of {units.duration(whole)}"
    share = f" ({units.percent(time.busy_us / whole)}{span})" if whole else ""
    yield f"busy {units.duration(time.busy_us)}{share}, idle {units.duration(time.idle_us)}"
    if time.exposed_communication_us:
        yield f"{units.duration(time.exposed_communication_us)} of communication not hidden behind compute"
    for name, total in report.totals().items():
        if total and (remark := metrics.describe(name).remark):
            yield remark.format(units.metric(name, total))


def _work(report: StoredReport) -> Iterator[str]:
    totals = report.totals()
    bound = AT_LEAST if totals["uncounted"] else ""
    flops = totals[flops_metric(report)]
    amount = f"{units.DASH} FLOP" if flops is None else bound + units.flops(flops)
    ops = "" if totals["ops"] is None else f" in {units.count(totals['ops'])} ops"
    if totals["flops"] is not None and flops_metric(report) != "flops":
        yield f"{amount} a timed step (the counted step did {bound}{units.flops(totals['flops'])}{ops})"
    else:
        yield amount + ops
    if report.flops_per_s:
        yield ("" if efficiency.why_rates_are_high(report.data) else bound) + units.flop_rate(report.flops_per_s)
        bound = "" if efficiency.why_mfu_is_high(report.data) else bound
        mfu = efficiency.mfu(report.data)
        yield f"MFU {units.DASH} (peak_flops is not known)" if mfu is None else f"MFU {bound}{units.percent(mfu)}"
        if mfu is not None and mfu > 1 and report.context.peak_flops:
            yield f"check peak_flops, which is only {units.flop_rate(report.context.peak_flops)}"


def _memory(report: StoredReport, budget: int | None) -> Iterator[str]:
    memory = report.data.memory
    peak = f"peak {units.size(report.peak_bytes)}"
    if report.peak_bytes is None:
        peak += " (see the notes)"
    else:
        if budget and report.peak_bytes > budget:
            peak += f" ({units.size(report.peak_bytes - budget)} over the budget of {units.size(budget)})"
        elif room := budget or memory.capacity_bytes:
            peak += f" of {units.size(room)}"
        peak += f" on rank {report.peak_rank}" if report.world_size > 1 else ""
        if memory.peak_owner:
            layer, phase = memory.peak_owner
            peak += f", in {phase}" + ("" if layer == OUTSIDE else f" of {layer or MODEL_LABEL}")
    kinds = {kind: sum(row.at_peak.get(kind, 0) for row in memory.rows) for kind in HOLDER_KINDS}
    held = [
        f"{_HOLDER_WORDS.get(kind, kind)} {units.size(size)}"
        for kind, size in sorted(kinds.items(), key=lambda item: -item[1])
        if size and size >= 0.005 * sum(kinds.values())
    ]
    yield f"{peak}: {', '.join(held)}" if held else peak


def _fits(report: StoredReport, budget: int | None) -> Iterator[str]:
    if budget:
        yield batch_size.fit(report.data, budget)["text"]


def _state(report: StoredReport) -> Iterator[str]:
    words = {"param_bytes": "parameters", "grad_bytes": "gradients", "optimizer_bytes": "optimizer state"}
    sizes = memory_totals(report.data)
    if any(sizes[name] for name in words):
        parts = [f"{word} {units.size(sizes[name])}" for name, word in words.items()]
        if frozen := sum(frozen_bytes(report.data).get(root, 0) for root in ROOTS):
            parts[0] += f" ({_trainable(sizes['param_bytes'] or 0, frozen)})"
        yield ", ".join(parts)


def _trainable(size: float, frozen: float) -> str:
    if 0 < frozen < size:
        return f"{units.size(size - frozen)} trainable, {units.size(frozen)} frozen"
    return "frozen" if frozen else "trainable"


def _other_models(report: StoredReport) -> Iterator[str]:
    """Whose parameters those of the line before are, where the step has several models."""
    data = report.data
    if not data.context.other_models or "param_bytes" in data.unmeasured:
        return
    sizes = LayerTree(data.layers).totals({row.layer: row.param_bytes for row in data.memory.rows})
    frozen = frozen_bytes(data)
    for name in filter(sizes.get, (MODEL, *data.context.other_models)):
        remark = f" ({_trainable(sizes[name], frozen[name])})" if frozen else ""
        yield f"{name or MODEL_LABEL} {units.size(sizes[name])}{remark}"


def _ranks(report: StoredReport) -> Iterator[str]:
    summaries = report.data.ranks.summaries if report.data.ranks else []
    work = {summary.rank: summary.work_us for summary in summaries if summary.work_us is not None}
    if len(work) > 1:
        slowest = max(work, key=work.__getitem__)
        usual = units.duration(statistics.median(us for rank, us in work.items() if rank != slowest))
        others = f"a median of {usual} on the others" if len(work) > 2 else f"{usual} on the other"
        yield f"slowest is rank {slowest}, with {units.duration(work[slowest])} of its own work against {others}"
    if missing := report.missing_ranks:
        listed = number_ranges(missing)
        listed = listed if len(listed) <= 60 else listed[:60].rpartition(",")[0] + ",…"
        yield f"missing {'ranks' if len(missing) > 1 else 'rank'} {listed} ({len(missing)} of {report.world_size})"


def _collectives(report: StoredReport) -> Iterator[str]:
    kinds: dict[str, Values] = {}
    for row in report.collectives():
        add_values(kinds.setdefault(row["collective"], {}), {name: row[name] for name in ("calls", "bytes", "wait_us")})
    for kind, sums in sorted(kinds.items(), key=lambda item: -(item[1]["wait_us"] or 0)):
        calls = f" ×{units.count(sums['calls'])}" if sums["calls"] else ""
        amounts = [units.metric(name, sums[name]) for name in ("bytes", "wait_us") if sums[name]]
        yield f"{kind}{calls}" + (f": {' in '.join(amounts)}" if amounts else "")


def _overhead(report: StoredReport) -> Iterator[str]:
    context = report.context
    like = " of their size" if batches.differ(batches.all_of(context)) else ""
    if context.overhead is not None:
        yield f"timed steps took {context.overhead:.2f}× a plain step{like} ({units.duration(context.plain_step_us)})"
    elif report.timed_steps and context.source == "live":
        yield f"{units.DASH} (no plain step{like} to compare with)"
    if context.cost_us is not None and context.source == "live":
        yield f"the capture cost {units.duration(context.cost_us)}"
    if any(row.from_counted_step for row in report.data.timings):
        yield "op times are from the counted step"
    elif any(context.outlined):
        what = "ops' host times" if report.device_time else "op times"
        yield f"{what} are from {context.outlined.count(False)} of the {len(context.outlined)} timed steps"
