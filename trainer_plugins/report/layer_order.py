"""The order in which a report lists its layers."""

from collections import defaultdict
from collections.abc import Iterable

from trainer_plugins.report.format import Layer


def number_of(layer: Layer) -> int | None:
    """A layer's number in a `ModuleList` or `Sequential`."""
    last = layer.name.rpartition(".")[2]
    return int(last) if last.isdecimal() else None


def depth_first(layers: Iterable[Layer], *, by_number: bool = False) -> list[Layer]:
    """Each parent, then its children: as they were given, or `by_number` where all of them have one."""
    children = defaultdict(list)
    for layer in layers:
        children[layer.parent].append(layer)
    for siblings in children.values():
        if by_number and all(number_of(layer) is not None for layer in siblings):
            siblings.sort(key=lambda layer: number_of(layer) or 0)
    ordered, pending = [], children[None][::-1]
    while pending:
        ordered.append(pending.pop())
        pending += children[ordered[-1].name][::-1]
    return ordered
