"""Reads one rank's collectives out of its op and timing rows."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from trainer_plugins.report import tables
from trainer_plugins.report.format import COMMUNICATION, ReportData, Signature
from trainer_plugins.report.rank_format import CollectiveStat
from trainer_plugins.report.signatures import tensor_bytes, tensors

OTHER = "(other)"
"""Communication that is no collective by name: copies into and out of buffers, and waits that no event explains."""

_FUNCTIONAL = ("_c10d_functional", "c10d_functional.", "_dtensor.")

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
    if signature.op.startswith(_FUNCTIONAL):  # Their outputs are parts of one result.
        sizes.append(_tensor_bytes(signature.outputs))
    return math.nan if not any(sizes) or any(map(math.isnan, sizes)) else max(sizes)


def _first_tensor(values: Iterable[Any]) -> Hashable:
    return next(((*tensor["shape"], tensor["dtype"]) for tensor in tensors(list(values))), None)


def _awaited_kinds(data: ReportData) -> dict[Hashable, str | None]:
    """A `wait_tensor` names only its tensor. This has, by shape, the one kind of collective that returns such."""
    kinds: dict[Hashable, str | None] = {}
    for signature in data.signatures:
        if signature.op.startswith(_FUNCTIONAL) and (kind := collective_kind(signature.op)):
            # Timed signatures have no outputs, but an all-reduce returns what it takes.
            result = _first_tensor(signature.outputs or (signature.inputs.values() if kind == "all_reduce" else ()))
            kinds[result] = kind if kinds.get(result, kind) == kind else None
    return kinds


@dataclass
class _Totals:
    calls: float = 0
    bytes: float = 0
    wait_us: float = 0.0


def local_collectives(data: ReportData) -> list[CollectiveStat]:
    """Waits add up to each layer's own `communication` time. What no row names is `(other)`."""
    found: dict[tuple[str, str], _Totals] = defaultdict(_Totals)
    for call in data.ops or data.timings:
        signature = data.signatures[call.signature]
        # Labels, kernels and FSDP's copies are further names for a call that one of these ops makes.
        if signature.op.startswith(("c10d.", *_FUNCTIONAL)) and (kind := collective_kind(signature.op)):
            totals = found[call.layer, kind]
            totals.calls += call.count
            totals.bytes += 0 if kind == "barrier" else call.count * _buffer_bytes(signature)

    metric = tables.time_metric(data)
    timed, awaited = metric not in data.unmeasured, _awaited_kinds(data)
    named: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for row in data.timings:
        if row.phase == COMMUNICATION and (time := getattr(row, metric)):
            kernels = (data.kernel_names[index] for index in row.kernel_names)
            signature = data.signatures[row.signature]
            kinds = [collective_kind(name) for name in (signature.op, *kernels)]
            if signature.op.endswith(".wait_tensor"):
                kinds.append(awaited.get(_first_tensor(signature.inputs.values())))
            named[row.layer][next(filter(None, kinds), OTHER)] += time
    for cell in data.cells:
        if cell.phase == COMMUNICATION and (time := cell.values.get(metric)):
            # Rows can come from fewer steps than their cell, so they only say how to divide its time.
            shares = named[cell.layer] or {OTHER: 1.0}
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
