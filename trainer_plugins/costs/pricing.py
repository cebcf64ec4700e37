"""Prices one call of an op: the user's functions first, then the built-in rules."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainer_plugins.costs import meta, registry, schemas
from trainer_plugins.costs.flops import FORMULAS, count_flops
from trainer_plugins.costs.tensors import Inputs, Outputs
from trainer_plugins.costs.traffic import count_bytes

Number = int | float

_LARGEST, _LARGEST_EXACT = 1e300, 2**53


@dataclass(frozen=True, slots=True)
class Price:
    values: dict[str, Number | None]
    """`flops`, `bytes`, and each custom metric registered for the op. None means unknown."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class AbsentOp:
    """Stands in for an op whose library is not imported, as when a report is priced on another machine."""

    name: str

    def __str__(self) -> str:
        return self.name


def price(op: str, inputs: Inputs, outputs: Outputs) -> Price:
    """The cost of one call of an overload such as `"aten.mm.default"`, from stored arguments. Never raises."""
    schema = schemas.find_schema(op)
    values: dict[str, Number | None] = {"flops": None, "bytes": None}
    notes = []
    entries = registry.entries_for(op)
    for metric, entry in entries.items():
        values[metric], problem = _call_user(entry.function, metric, op, schema, inputs, outputs)
        if problem:
            notes.append(entry.notes.setdefault(op, _note(entry.function, metric, op, problem)))
    if "flops" not in entries:
        values["flops"], note = _flops(op, schema, inputs, outputs)
        notes += [note] if note else []
    if "bytes" not in entries:
        values["bytes"] = _or_unknown(count_bytes, op, schema, inputs, outputs)
    return Price(values, tuple(notes))


def price_quietly(
    metric: str, op: str, schema: schemas.Schema | None, inputs: Inputs, outputs: Outputs
) -> Number | None:
    """`flops` or `bytes` alone, with no note: arguments from a trace are incomplete, which is no fault of a formula."""
    if entry := registry.entries_for(op).get(metric):
        return _call_user(entry.function, metric, op, schema, inputs, outputs)[0]
    if metric == "flops":
        return _flops(op, schema, inputs, outputs)[0]
    return _or_unknown(count_bytes, op, schema, inputs, outputs)


def _or_unknown(rule: Callable[..., int | None], *args: Any) -> int | None:
    # Rules index and multiply freely, so a missing argument or a ragged dimension arrives as any kind of exception.
    try:
        return rule(*args)
    except Exception:
        return None


def _flops(op: str, schema: schemas.Schema | None, inputs: Inputs, outputs: Outputs) -> tuple[Number | None, str]:
    packet = schemas.packet_name(op)
    formula = None if packet in FORMULAS or schema is None else schemas.torch_flop_formula(packet)
    if formula is None or schema is None:
        return _or_unknown(count_flops, packet, inputs, outputs), ""

    def adapted(_: Any, named: dict[str, Any], results: list[Any]) -> Any:
        args, kwargs = meta.split_arguments(schema, named)
        # The dispatcher leaves out trailing arguments that have their default value, and formulas rely on that.
        while args and _is_default(args[-1], schema.arguments[len(args) - 1]):
            args.pop()
        kwargs = {a.name: kwargs[a.name] for a in schema.arguments if a.keyword and not _is_default(kwargs[a.name], a)}
        return formula(*args, **kwargs, out_val=results[0] if len(results) == 1 else tuple(results))

    value, problem = _call_user(adapted, "flops", op, schema, inputs, outputs)
    return value, _note(formula, "flops", op, "given to register_flop_formula failed") if problem else ""


def _is_default(value: Any, argument: schemas.Argument) -> bool:
    return argument.has_default and type(value) is type(argument.default) and value == argument.default


def _call_user(
    function: registry.CostFunction,
    metric: str,
    op: str,
    schema: schemas.Schema | None,
    inputs: Inputs,
    outputs: Outputs,
) -> tuple[Number | None, str]:
    """The function's value, or None and what went wrong."""
    try:
        target = schema.op if schema else schemas.find_op(op) or AbsentOp(op)
        value = function(target, meta.restore_inputs(schema, inputs), meta.restore(outputs))
    except (Exception, SystemExit) as error:
        return None, " ".join(f"raised {type(error).__name__}: {error}".split())[:300].rstrip(".: ")
    if value is None:
        return None, ""
    if not isinstance(value, numbers.Real):
        return None, f"returned a {type(value).__name__}, not a number"
    number = int(value) if isinstance(value, numbers.Integral) else float(value)
    if not abs(number) < _LARGEST or (number < 0 and metric in registry.BUILT_IN_METRICS):
        return None, f"returned {number}"
    # Sums of costs must fit the 64-bit integers that ranks exchange.
    return float(number) if abs(number) > _LARGEST_EXACT else number, ""


def failure_lead(metric: str, op: str) -> str:
    """How the note about a failed function begins."""
    return f"{metric} is missing for {op}: "


def _note(function: Callable[..., Any], metric: str, op: str, problem: str) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    return f"{failure_lead(metric, op)}the cost function {name} {problem}. Fix it, then call Report.recost()."
