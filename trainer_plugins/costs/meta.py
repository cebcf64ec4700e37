"""Turns stored arguments back into torch objects, with tensors on the meta device, and results into stored form."""

from math import prod
from typing import Any

import torch

from trainer_plugins.costs.schemas import Schema
from trainer_plugins.costs.tensors import Inputs, Tensor, is_tensor, torch_dtype

_QUANTIZED = ("qint", "quint")


def restore_inputs(schema: Schema | None, inputs: Inputs) -> dict[str, Any]:
    if schema is None:
        types = {name: "ScalarType" for name in inputs if name.endswith("dtype")}
    else:
        types = {argument.name: argument.type for argument in schema.arguments}
    return {name: restore(value, types.get(name, "")) for name, value in inputs.items()}


def restore(value: Any, schema_type: str = "") -> Any:
    if is_tensor(value):
        return _meta_tensor(value)
    if isinstance(value, (list, tuple)):
        return [restore(item, schema_type) for item in value]
    return _from_text(value, schema_type) if isinstance(value, str) else value


def split_arguments(schema: Schema, inputs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Arguments by name, as the dispatcher passes them: positional unless the schema says keyword."""
    args = [inputs.get(argument.name, argument.default) for argument in schema.arguments if not argument.keyword]
    kwargs = {argument.name: inputs.get(argument.name) for argument in schema.arguments if argument.keyword}
    return args, kwargs


def describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
    return [describe(item) for item in value] if isinstance(value, (list, tuple)) else None


def _from_text(text: str, schema_type: str) -> Any:
    try:
        if schema_type in ("ScalarType", "Layout", "MemoryFormat"):
            return vars(torch)[text]
        if schema_type == "Device":
            return torch.device(text)
        return complex(text) if schema_type in ("number", "complex", "Tensor") else text
    except (KeyError, RuntimeError, ValueError):
        return text


def _meta_tensor(tensor: Tensor) -> torch.Tensor:
    """Always dense: a sparse tensor keeps its shape, and a nested one becomes its rows laid end to end."""
    shape, dtype = tensor["shape"], torch_dtype(tensor["dtype"]) or torch.float32
    if (tensor["dtype"] or "").startswith(_QUANTIZED):
        dtype = torch.int32 if dtype.itemsize == 4 else torch.int8
    if None in shape:
        regular = shape[len(shape) - shape[::-1].index(None) :]
        shape = [tensor["numel"] // max(prod(regular), 1), *regular]
    elif tensor.get("stride"):
        return torch.empty_strided(shape, tensor["stride"], dtype=dtype, device="meta")
    return torch.empty(shape, dtype=dtype, device="meta")
