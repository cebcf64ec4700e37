"""The cost functions that users register, by op and metric."""

import difflib
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from trainer_plugins.costs import schemas

CostFunction = Callable[[Any, dict[str, Any], list[Any]], Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])

BUILT_IN_METRICS = ("flops", "bytes")
_COLUMNS = """
    layer parent type phase calls ops uncounted op count inputs outputs rank source kernels kernel_names fused
    timed_flops timed_bytes host_us device_us sync_us spread_us step_us comm_bytes allocated_bytes retained_bytes
    peak_bytes param_bytes grad_bytes optimizer_bytes at_peak_bytes flops_per_s bytes_per_s mfu cycles instructions ipc
    cache_misses cpu_us page_faults
"""
_RESERVED = frozenset(_COLUMNS.split())
_DECOMPOSES_INTO = {
    "aten.linear": "aten.addmm and aten.mm",
    "aten.matmul": "aten.mm and aten.bmm",
    "aten.einsum": "aten.bmm",
    "aten.bilinear": "aten._trilinear",
    **{f"aten.conv{kind}{dims}d": "aten.convolution" for kind in ("", "_transpose") for dims in "123"},
    "aten.scaled_dot_product_attention": (
        "its kernels, such as aten._scaled_dot_product_flash_attention and "
        "aten._scaled_dot_product_flash_attention_for_cpu"
    ),
    "aten.lstm": "aten._cudnn_rnn and aten.mkldnn_rnn_layer",
    "aten.layer_norm": "aten.native_layer_norm",
    "aten.group_norm": "aten.native_group_norm",
    "aten.batch_norm": "aten.native_batch_norm and aten.cudnn_batch_norm",
    "aten.softmax": "aten._softmax",
    "aten.log_softmax": "aten._log_softmax",
    "aten.dropout": "aten.native_dropout and aten.bernoulli_",
    "aten.cross_entropy_loss": "aten._log_softmax and aten.nll_loss_forward",
    "aten.max_pool2d": "aten.max_pool2d_with_indices",
    "aten.reshape": "aten.view and aten.clone",
    "aten.to": "aten._to_copy",
}


@dataclass(frozen=True)
class Entry:
    function: CostFunction
    notes: dict[str, str] = field(default_factory=dict)
    """The first failure on each op. Later ones repeat it, so that a report lists one sentence and not one per shape."""


_entries: dict[str, dict[str, Entry]] = {}
"""By metric, then by the name of a packet or an overload."""
loaded_files: dict[str, bytes] = {}
"""The source of each file whose functions are in the registry, by path."""


def register_cost(op: Any, name: str = "flops") -> Callable[[_Function], _Function]:
    """Make the decorated `function(op, inputs, outputs)` the source of metric `name` for an op.

    Args:
        op: `"aten.mm"` or `"aten::mm"` for all overloads, `"aten.mm.default"` for one, the matching object from
            `torch.ops`, a `torch.library.custom_op`, or a list of these. An overload wins over its packet.
        name: `"flops"` or `"bytes"` to replace the built-in figure, or a new identifier to add a column.

    The function gets the overload, its arguments by schema name with tensors on the meta device, and a list of its
    outputs. It returns a number, or None for unknown. Registering the same op and name again replaces it.
    """
    _check_metric(name)
    targets = _targets(op)
    for target in targets:
        _warn_if_composite(target)

    def register(function: _Function) -> _Function:
        if not callable(function):
            raise TypeError(f"register_cost decorates a function(op, inputs, outputs), not {function!r}.")
        _entries.setdefault(name, {}).update(dict.fromkeys(targets, Entry(function)))
        return function

    return register


def unregister_cost(op: Any, name: str = "flops") -> None:
    """Undo `register_cost(op, name)`. Does nothing if there was no such call."""
    entries = _entries.get(name, {})
    for target in _targets(op):
        entries.pop(target, None)
    if not entries:
        _entries.pop(name, None)


def checkpoint() -> Callable[[], None]:
    """A function that puts the registry back as it is now."""
    entries = {metric: dict(by_op) for metric, by_op in _entries.items()}
    files = dict(loaded_files)

    def restore() -> None:
        _entries.clear()
        _entries.update(entries)
        loaded_files.clear()
        loaded_files.update(files)

    return restore


@contextmanager
def isolated_registry() -> Iterator[None]:
    """Run a block with an empty registry, and bring the earlier one back afterwards."""
    restore = checkpoint()
    _entries.clear()
    loaded_files.clear()
    try:
        yield
    finally:
        restore()


def custom_metrics() -> list[str]:
    """The metrics that users have added, in the order of their first registration."""
    return [metric for metric in _entries if metric not in BUILT_IN_METRICS]


def overridden(op: str) -> set[str]:
    """The metrics that a user's function supplies for an overload, or for any overload of a packet."""
    by_overload = {metric for metric, by_op in _entries.items() if op in map(schemas.packet_name, by_op)}
    return set(entries_for(op)) | by_overload


def entries_for(op: str) -> dict[str, Entry]:
    if not _entries:
        return {}
    packet = schemas.packet_name(op)
    return {metric: entry for metric, by_op in list(_entries.items()) if (entry := by_op.get(op) or by_op.get(packet))}


def _check_metric(name: object) -> None:
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError(f"A cost's name must be an identifier, such as 'padded_cells', not {name!r}.")
    if name in _RESERVED or name.startswith("self_"):
        raise ValueError(
            f"A cost cannot be named {name!r}: reports use that name for a column of their own. "
            "Choose another, or override 'flops' or 'bytes'."
        )


def _targets(op: object) -> list[str]:
    if isinstance(op, (list, tuple, set, frozenset)):
        if not op:
            raise ValueError("The list of ops is empty. Name at least one, such as 'aten.mm'.")
        return [target for item in op for target in _targets(item)]
    if isinstance(op, str):
        return [_checked_name(op)]
    name = schemas.name_of(op)
    if name is None:
        raise TypeError(
            f"{op!r} is not an op. Pass a name such as 'aten.mm', an op from torch.ops, or a torch.library custom op, "
            "as in @register_cost('aten.mm')."
        )
    return [name]


def _checked_name(text: str) -> str:
    name = text.strip().removeprefix("torch.ops.").replace("::", ".")
    parts = name.split(".")
    if len(parts) not in (2, 3) or not all(part.isidentifier() for part in parts) or parts[0] == "torch":
        raise ValueError(
            f"{text!r} is not an op's name, which is 'library.op' or 'library.op.overload'."
            + _suggestion(f"aten.{parts[-1]}")
        )
    if parts[0] == "aten" and schemas.find_op(name) is None:
        packet = schemas.packet_name(name)
        if known := schemas.overloads(packet):
            raise ValueError(f"{packet} has no overload {parts[-1]!r}. Use {packet}, or one of: {', '.join(known)}.")
        raise ValueError(f"This version of torch has no op {packet}.{_suggestion(packet)}")
    return name


def _suggestion(packet: str) -> str:
    names = [name.removeprefix("aten.") for name in schemas.aten_packets()]
    nearest = difflib.get_close_matches(packet.removeprefix("aten.").lower(), names, n=1)
    return f" Did you mean aten.{nearest[0]}?" if nearest else ""


def _warn_if_composite(target: str) -> None:
    packet = schemas.packet_name(target)
    if schemas.is_composite(packet) if target == packet else schemas.decomposes(target):
        instead = _DECOMPOSES_INTO.get(packet, "the ops that Report.ops() lists for the layer")
        warnings.warn(
            f"{target} turns into other ops before it is counted, so its cost function will not be called. "
            f"Register it for {instead}.",
            stacklevel=3,
        )
