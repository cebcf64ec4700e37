"""Describes an op's arguments: first as a cheap hashable key, and later, once per key, as plain data."""

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from trainer_plugins.attribution.events import Args, TensorArg, is_contiguous
from trainer_plugins.capture import private

_SCALARS = {int, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
_STRIDED = torch.strided


def keys_of(values: Iterable[Any]) -> tuple[Hashable, ...]:
    """Keys hold no tensor. A dense tensor's starts with its `torch.Size`, any other compound key with a type."""
    keys: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in _SCALARS:
            keys.append(value)
        elif kind is list and _SCALARS.issuperset(map(type, value)):
            keys.append((list, *value))
        elif kind is float or kind is bool:  # 1, 1.0 and True are equal, but give results of different types.
            keys.append((kind, value))
        elif kind is Tensor or issubclass(kind, Tensor):
            if value.layout is _STRIDED and not value.is_nested:
                keys.append((value.shape, value.dtype, value.stride(), value.is_cpu))
            else:
                keys.append((dict, *_irregular(value).items()))
        elif isinstance(value, list | tuple):
            keys.append((list, *keys_of(value)))
        else:
            keys.append(str(value) if isinstance(value, complex) else f"<{type(value).__name__}>")
    return tuple(keys)


def dense_places(keys: tuple[Any, ...]) -> list[int] | None:
    """Which keys are dense tensors'. None if there may be other tensors, such as those in a list."""
    compound = [(place, key) for place, key in enumerate(keys) if type(key) is tuple]
    if any(key[0] is dict or (key[0] is list and tuple in map(type, key)) for _, key in compound):
        return None
    return [place for place, key in compound if type(key[0]) is not type]


def with_requires_grad(keys: tuple[Any, ...], values: Iterable[Any]) -> tuple[Hashable, ...]:
    """For an op whose cost depends on which inputs need a gradient, and that has no mask to say so."""
    return tuple(
        (*key, value.requires_grad) if isinstance(value, torch.Tensor) and key[0] is not dict else key
        for key, value in zip(keys, values, strict=True)
    )


def _name(value: object) -> str:
    return str(value).removeprefix("torch.")


def _irregular(tensor: torch.Tensor) -> dict[str, Hashable]:
    if not tensor.is_nested:
        described = {"shape": (list, *tensor.shape), "dtype": _name(tensor.dtype), "layout": _name(tensor.layout)}
        return (
            {**described, "nnz": private.stored_elements(tensor)} if "sparse" in _name(tensor.layout) else {**described}
        )
    sizes = []
    for dim in range(tensor.dim()):
        try:
            sizes.append(size if type(size := tensor.size(dim)) is int else None)
        except RuntimeError:  # A ragged dimension has no size.
            sizes.append(None)
    return {"shape": (list, *sizes), "dtype": _name(tensor.dtype), "layout": "nested", "numel": tensor.numel()}


def describe(key: Any, on_cpu: bool) -> Any:
    """The stored form of a key. `on_cpu` says whether the training device is the CPU."""
    if not isinstance(key, tuple):
        return key if key is None or isinstance(key, int | float | str) else _name(key)
    if key[0] is float or key[0] is bool:
        return key[1]
    if key[0] is list:
        return [describe(item, on_cpu) for item in key[1:]]
    if key[0] is dict:
        return {name: describe(item, on_cpu) for name, item in key[1:]}
    shape, dtype, stride, is_cpu, *requires_grad = key
    tensor: dict[str, Any] = {"shape": [int(size) for size in shape], "dtype": _name(dtype)}
    if not is_contiguous(shape, stride):
        tensor["stride"] = [int(step) for step in stride]
    if requires_grad:
        tensor["requires_grad"] = requires_grad[0]
    if is_cpu and not on_cpu:
        tensor["device"] = "cpu"
    return tensor


def as_traced(described: Iterable[Any]) -> Args:
    """Stored arguments as the profiler gives them. It has no floats, which would set every step's Adam apart."""

    def traced(value: Any) -> Hashable:
        if isinstance(value, dict):
            stride = value.get("stride")
            return TensorArg(tuple(value["shape"]), value["dtype"], stride and tuple(stride))
        return as_traced(value) if isinstance(value, list | tuple) else None if type(value) is float else value

    return tuple(map(traced, described))


def has_complex(keys: Iterable[Any]) -> bool:
    return any(
        isinstance(key, tuple) and (has_complex(key[1:]) if key[0] is list else getattr(key[1], "is_complex", False))
        for key in keys
    )


def named_inputs(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], on_cpu: bool) -> dict[str, Any]:
    """Argument keys by schema name, with defaults filled in."""
    if private.is_higher_order(op):
        names = ["query", "key", "value"] if "flex_attention" in op.__name__ else []
        names += [f"arg{index}" for index in range(len(names), len(args))]
        return {name: describe(key, on_cpu) for name, key in (dict(zip(names, args, strict=False)) | kwargs).items()}
    inputs = {}
    for index, argument in enumerate(private.schema_of(op).arguments):
        if index < len(args):
            key = args[index]
        elif argument.name in kwargs:
            key = kwargs[argument.name]
        else:
            key = keys_of([_default(argument)])[0]
        inputs[argument.name] = describe(key, on_cpu)
    return inputs


_ENUMS: dict[str, dict[int, object]] = {
    "MemoryFormat": {0: torch.contiguous_format, 1: torch.preserve_format},
    "ScalarType": {4: torch.int64},
    "Layout": {0: torch.strided},
}


def _default(argument: Any) -> object:
    """A schema gives the default of an enum as its number."""
    value = argument.default_value
    for kind, members in _ENUMS.items():
        if type(value) is int and kind in str(argument.real_type):
            return members.get(value, value)
    return value


def output_keys(result: Any) -> tuple[Hashable, ...]:
    """A key for each return. A scalar comes from a tensor's contents, as `.item()`'s does, and is never stored."""

    def without_scalars(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [without_scalars(item) for item in value]
        return value if isinstance(value, torch.Tensor) else None

    return keys_of(without_scalars(result if isinstance(result, tuple) else (result,)))
