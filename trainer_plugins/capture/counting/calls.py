"""What the counted step keeps of each operator, of each set of its arguments, and of each owner's calls with those."""

from collections.abc import Hashable
from typing import Any

import torch
from msgspec import Struct

from trainer_plugins.attribution.communication import is_communication_op
from trainer_plugins.capture import private
from trainer_plugins.capture.counting import signatures
from trainer_plugins.capture.owners import sources
from trainer_plugins.costs import needs_requires_grad
from trainer_plugins.report.format import Owner

# Under a mode autograd calls `detach` on what it saves, which it does not do otherwise.
_NOT_WORK = ("profiler.", "prim.", "aten.detach.", "aten.sym_", "aten.is_contiguous.", "aten.dim.")
_UNTAGGED_DYNAMIC_SHAPE = ("sparse", "coalesce", "nested", "_pack_padded_sequence")
_BRANCHING = ("cond", "while_loop", "map_impl", "scan", "invoke_subgraph")


class Op:
    """What the mode needs to know of an operator, worked out once."""

    def __init__(self, func: Any) -> None:
        higher_order = private.is_higher_order(func)
        self.func = func
        self.run = func if higher_order else private.without_wrapper(func)
        self.name = f"higher_order.{func.__name__}" if higher_order else str(func)
        self.calls: dict[Hashable, Call] = {}
        self.is_work = not self.name.startswith(_NOT_WORK)
        self.composite = not higher_order and private.is_composite(func)
        self.is_unusual = self.composite or not self.is_work or (higher_order and func.__name__ in _BRANCHING)
        self.communicates = is_communication_op(self.name)
        self.needs_requires_grad = needs_requires_grad(self.name)
        self.foreign = not (higher_order or self.communicates or self.name.startswith("aten."))
        # Whether equal arguments can give outputs of different shapes.
        self.varies = higher_order or self.foreign or torch.Tag.dynamic_output_shape in func.tags
        self.varies |= any(part in self.name for part in _UNTAGGED_DYNAMIC_SHAPE)
        self.writes = "_." in self.name
        self.allocates = higher_order or (
            self.name != "aten._unsafe_view.default"
            and any(returned.alias_info is None for returned in private.schema_of(func).returns)
        )


class Call:
    """One op with one set of arguments. `key` has `positional` arguments, then the others' names, then their values.

    `dense` has the places of the positional tensors. It is None if one is in a list, or is not dense.
    """

    def __init__(self, op: Op, key: tuple[Any, ...], positional: int) -> None:
        self.op = op
        self.key = key
        self.positional = positional
        self.outputs: tuple[Hashable, ...] | None = None
        self.variants: dict[Hashable, Call] = {}
        self.dense = signatures.dense_places(key[:positional])
        self.needs_keys = op.foreign or signatures.has_complex(key)

    def with_outputs(self, result: Any) -> "Call":
        outputs = signatures.output_keys(result)
        if self.outputs is None:
            self.outputs = outputs
        if outputs == self.outputs:
            return self
        if outputs not in self.variants:
            self.variants[outputs] = Call(self.op, self.key, self.positional).with_outputs(result)
        return self.variants[outputs]

    def inputs(self, on_cpu: bool) -> dict[str, Any]:
        args, rest = self.key[: self.positional], self.key[self.positional :]
        kwargs = dict(zip(rest, rest[len(rest) // 2 :], strict=False))
        return signatures.named_inputs(self.op.func, args, kwargs, on_cpu)


class Row(Struct, gc=False):
    """Thousands of these would bring on a full collection."""

    owner: Owner
    call: Call
    source: sources.Source | None
    count: int = 0
    ns: int = 0
