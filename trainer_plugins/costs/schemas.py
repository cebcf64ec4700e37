"""What the dispatcher knows about an op. Every private torch API that pricing needs is called here."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

_BACKENDS = ("CPU", "CUDA", "XPU", "MPS", "CompositeExplicitAutograd")


@dataclass(frozen=True, slots=True)
class Argument:
    name: str
    type: str
    """The schema's type without `Optional`: `Tensor`, `List[Tensor]`, `ScalarType`, `number`..."""
    optional: bool
    keyword: bool
    written: bool
    out: bool
    has_default: bool
    default: Any


@dataclass(frozen=True, slots=True)
class Schema:
    name: str
    op: Any
    arguments: tuple[Argument, ...]
    returns: int
    aliased_returns: frozenset[int]
    """Positions of the returns that are an input, changed in place or viewed. `out=` results are not among them."""
    is_view: bool


def packet_name(op: str) -> str:
    """`aten.mm` for `aten.mm.default`, and for `aten.mm` itself."""
    return ".".join(op.split(".", 2)[:2])


def name_of(op: object) -> str | None:
    """The dotted name of one of torch's op objects."""
    if isinstance(op, CustomOpDef):
        return packet_name(str(op._opoverload))
    if isinstance(op, HigherOrderOperator):
        return f"higher_order.{op.name()}"
    return str(op) if isinstance(op, (OpOverload, OpOverloadPacket)) else None


def find_op(name: str) -> Any:
    """The overload, packet or higher-order op of that name, or None if this process has not defined it."""
    parts = name.split(".")
    # torch.ops makes a lasting namespace of any name it is asked for, so a kernel's or a marker's must not reach it.
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        return None
    found: Any = torch.ops
    try:
        for part in parts:
            found = getattr(found, part)
    except (AttributeError, RuntimeError):
        return None
    return found if isinstance(found, (OpOverload, OpOverloadPacket, HigherOrderOperator)) else None


def find_schema(name: str) -> Schema | None:
    # Other libraries can define an op later, or define it again, so only aten's answers keep.
    return _aten_schema(name) if name.startswith("aten.") else _read_schema(name)


def overloads(packet: str) -> list[str]:
    """Full names of the overloads that the dispatcher serves, which leaves out TorchScript's `aten.add.int`."""
    found = find_op(packet)
    if not isinstance(found, OpOverloadPacket):
        return []
    names = [f"{packet}.{overload}" for overload in found.overloads()]
    return [name for name in names if torch._C._dispatch_has_kernel(_qualified(name))]


def aten_packets() -> set[str]:
    names = torch._C._dispatch_get_all_op_names()
    return {packet_name(name.replace("::", ".")) for name in names if name.startswith("aten::")}


def has_kernel(name: str, key: str) -> bool:
    qualified = _qualified(name)
    return torch._C._dispatch_has_kernel(qualified) and torch._C._dispatch_has_kernel_for_dispatch_key(qualified, key)


def decomposes(name: str) -> bool:
    """Whether this overload turns into other ops above dispatch modes. A backend's own kernel prevents that."""
    if name.startswith("profiler."):
        # torch 2.9 registers these as composite, yet modes see them.
        return False
    return has_kernel(name, "CompositeImplicitAutograd") and not any(has_kernel(name, key) for key in _BACKENDS)


@cache
def is_composite(op: str) -> bool:
    """Whether an op, named without its overload, normally decomposes before a `TorchDispatchMode` sees it."""
    names = overloads(packet_name(op))
    whole = [name for name in names if not decomposes(name)]
    # aten.linear.out has a kernel of its own, but models call the functional form.
    return len(whole) < len(names) and all(map(_takes_out, whole))


def torch_flop_formula(packet: str) -> Callable[..., Any] | None:
    """What `register_flop_formula` holds for this op. Nobody can have called it unless its module is imported."""
    module = sys.modules.get("torch.utils.flop_counter")
    if module is None:
        return None
    formula: Callable[..., Any] | None = module.flop_registry.get(find_op(packet))
    return formula


def _takes_out(name: str) -> bool:
    schema = find_schema(name)
    return schema is not None and any(argument.out for argument in schema.arguments)


def _qualified(name: str) -> str:
    return name.replace(".", "::", 1).removesuffix(".default")


def _read_schema(name: str) -> Schema | None:
    op = find_op(name)
    if not isinstance(op, OpOverload):
        return None
    arguments = tuple(map(_read_argument, op._schema.arguments))
    aliases = [result.alias_info for result in op._schema.returns]
    aliased = frozenset(position for position, alias in enumerate(aliases) if alias is not None)
    views = bool(aliases) and all(alias is not None and not alias.is_write for alias in aliases)
    return Schema(
        name=name,
        op=op,
        arguments=arguments,
        returns=len(aliases),
        aliased_returns=frozenset() if any(argument.out for argument in arguments) else aliased,
        is_view=views or torch.Tag.inplace_view in op.tags,
    )


_aten_schema = cache(_read_schema)


def _read_argument(argument: Any) -> Argument:
    kind = str(argument.real_type)
    optional = kind.startswith("Optional[")
    written = argument.alias_info is not None and argument.alias_info.is_write
    return Argument(
        name=argument.name,
        type=(kind[len("Optional[") : -1] if optional else kind).replace("Optional[Tensor]", "Tensor"),
        optional=optional,
        keyword=argument.kwarg_only,
        written=written,
        out=written and argument.kwarg_only,
        has_default=argument.has_default_value(),
        default=argument.default_value,
    )
