"""Reads one rank's collectives out of its op and timing rows."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from trainer_plugins.report import tables
from trainer_plugins.report.format import COMMUNICATION, ReportData, Signature
from trainer_plugins.report.rank_format import CollectiveStat
from trainer_plugins.report.signatures import tensor_bytes

UNNAMED = "(unnamed)"

# One collective is spelled `c10d.allreduce_`, `_c10d_functional.all_reduce`, `gloo:all_reduce` and
# `ncclDevKernel_AllReduce_Sum`. A name that contains another comes first.
_SPELLINGS = {
    "reduce_scatter": "reducescatter",
    "all_reduce": "allreduce",
    "all_gather": "allgather",
    "all_to_all": "alltoall",
    "broadcast": "broadcast",
    "barrier": "barrier",
    "send_recv": "sendrecv|batchp2p",
    "send": "send",
    "recv": "recv",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
}


def collective_kind(name: str) -> str | None:
    """The collective that an op, a label or a kernel stands for."""
    spelling = name.partition("(")[0].replace("_", "").lower()
    return next((kind for kind, pattern in _SPELLINGS.items() if re.search(pattern, spelling)), None)


def _tensor_bytes(value: Any) -> float:
    if isinstance(value, list):
        return sum(map(_tensor_bytes, value))
    if not (isinstance(value, dict) and "shape" in value):
        return 0
    if not value.get("dtype"):
        return math.nan
    return tensor_bytes(value)


def _buffer_bytes(signature: Signature) -> float:
    """The size of a collective's whole buffer: what an all-gather fills, and what a reduce-scatter starts from."""
    sizes = [_tensor_bytes(value) for value in (*signature.inputs.values(), *signature.outputs)]
    if signature.op.startswith("_c10d_functional."):  # These return new tensors, one output each.
        sizes.append(_tensor_bytes(signature.outputs))
    return math.nan if not any(sizes) or any(map(math.isnan, sizes)) else max(sizes)


@dataclass
class _Totals:
    calls: float = 0
    bytes: float = 0
    wait_us: float = 0.0


def local_collectives(data: ReportData) -> list[CollectiveStat]:
    """Waits add up to each layer's own `communication` time. What no row names is `(unnamed)`."""
    found: dict[tuple[str, str], _Totals] = defaultdict(_Totals)
    for call in data.ops or data.timings:
        signature = data.signatures[call.signature]
        # A label or a kernel is a second name for a call that an op has already made.
        if call.phase == COMMUNICATION and "." in signature.op and (kind := collective_kind(signature.op)):
            totals = found[call.layer, kind]
            totals.calls += call.count
            totals.bytes += 0 if kind == "barrier" else call.count * _buffer_bytes(signature)

    metric = tables.time_metric(data)
    timed = metric not in data.unmeasured
    named: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for row in data.timings:
        if row.phase == COMMUNICATION and (time := getattr(row, metric)):
            kernels = (data.kernel_names[index] for index in row.kernel_names)
            kinds = map(collective_kind, (data.signatures[row.signature].op, *kernels))
            named[row.layer][next(filter(None, kinds), UNNAMED)] += time
    for cell in data.cells:
        if cell.phase == COMMUNICATION and (time := cell.values.get(metric)):
            # Rows can come from fewer steps than their cell, so they only say how to divide its time.
            shares = named[cell.layer] or {UNNAMED: 1.0}
            for name, share in shares.items():
                found[cell.layer, name].wait_us += time * share / sum(shares.values())

    seen_calls = any(totals.calls for totals in found.values())
    place = {layer.name: index for index, layer in enumerate(data.layers)}
    return [
        CollectiveStat(
            layer,
            kind,
            totals.calls if seen_calls else None,
            totals.bytes if seen_calls and not math.isnan(totals.bytes) else None,
            totals.wait_us if timed else None,
            totals.wait_us if timed else None,
            data.context.rank if timed else None,
        )
        for (layer, kind), totals in sorted(found.items(), key=lambda item: (place[item[0][0]], item[0][1]))
    ]
