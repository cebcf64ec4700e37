"""Ops whose last bits can change under any dispatch mode, because torch then picks another formula.

`make opinfo` finds them: it compares every sample of torch's own test database with and without the counted step.
"""

from trainer_plugins.report.format import OPTIMIZER, OpRow, ReportData

_OPS = (
    "aten.prod.",
    "aten.cumprod.",
    "aten.masked_fill.Tensor",
    "aten.masked_fill_.Tensor",
    "aten._linalg_svd.",
    "aten._linalg_eigh.",
    "aten.linalg_eig.",
    "aten.linalg_lstsq.",
)
_LOSSES = ("aten.nll_loss_forward.", "aten.nll_loss2d_forward.")
_GATHER = "aten.gather.default"


def _is_exact(row: OpRow, data: ReportData) -> bool:
    """Only the backward of these differs, and an optimizer's ops have none."""
    return row.phase == OPTIMIZER and "linalg" not in data.signatures[row.signature].op


def inexact_ops(data: ReportData) -> list[str]:
    """Those that the counted step ran."""
    suspects = {index for index, call in enumerate(data.signatures) if call.op.startswith((*_OPS, *_LOSSES, _GATHER))}
    rows = (row for row in data.ops if row.signature in suspects and not _is_exact(row, data))
    calls = [(row.layer, data.signatures[row.signature]) for row in rows]
    found = {call.op for _, call in calls if call.op.startswith(_OPS)}
    # With label smoothing, a weighted cross entropy gathers its targets' weights, where it would select them.
    losses = {(layer, str(call.inputs["weight"])) for layer, call in calls if call.op.startswith(_LOSSES)}
    if any(call.op == _GATHER and (layer, str(call.inputs["self"])) in losses for layer, call in calls):
        found.add("cross_entropy with weight and label_smoothing")
    return sorted(found)
