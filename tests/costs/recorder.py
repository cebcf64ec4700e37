"""A small dispatch mode that stores calls as a report does, so these tests need nothing else of the project."""

from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from trainer_plugins.costs import needs_requires_grad, price


def tensor(*shape, dtype="float32", **more):
    return {"shape": list(shape), "dtype": dtype, **more}


def stored(value, with_requires_grad=False):
    if isinstance(value, torch.Tensor):
        result = tensor(*value.shape, dtype=stored(value.dtype))
        if stored(value.layout).startswith("sparse"):
            result |= {"layout": stored(value.layout), "nnz": value._nnz()}
        elif value.layout == torch.strided and not value.is_contiguous():
            result["stride"] = list(value.stride())
        if with_requires_grad:
            result["requires_grad"] = value.requires_grad
        return result
    if isinstance(value, (list, tuple)):
        return [stored(item) for item in value]
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    return str(value).removeprefix("torch.")


@dataclass
class Call:
    op: str
    inputs: dict
    outputs: list

    @property
    def packet(self):
        return self.op.rpartition(".")[0]

    @property
    def values(self):
        return price(self.op, self.inputs, self.outputs).values


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        schema, kwargs = op._schema, kwargs or {}
        given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
        inputs = {
            argument.name: stored(given.get(argument.name, argument.default_value), needs_requires_grad(str(op)))
            for argument in schema.arguments
        }
        result = op(*args, **kwargs)
        results = result if len(schema.returns) > 1 else [result][: len(schema.returns)]
        outputs = [stored(item) if isinstance(item, (torch.Tensor, list)) else None for item in results]
        self.calls.append(Call(str(op), inputs, outputs))
        return result


def record(function, *args, **kwargs):
    with Recorder() as recorder:
        function(*args, **kwargs)
    return recorder.calls


def flops(function, *args, **kwargs):
    counts = [(call.op, call.values["flops"]) for call in record(function, *args, **kwargs)]
    assert not [op for op, count in counts if count is None]
    return sum(count for _, count in counts)


def forward_and_backward(function, *args, **kwargs):
    results = []
    forward = flops(lambda: results.append(function(*args, **kwargs)))
    result = results[0][0] if isinstance(results[0], tuple) else results[0]
    return forward, flops(result.backward, torch.ones_like(result))
