"""Splits a model into the blocks that a rank × block heatmap compares."""

from collections import defaultdict, deque
from collections.abc import Sequence

from trainer_plugins.report.format import MODEL, Layer
from trainer_plugins.report.layer_order import number_of

# Each rank stores two numbers a block. This leaves room for the deepest language models, of about 130 blocks.
MAX_BLOCKS = 160


def blocks_of(layers: Sequence[Layer]) -> dict[str, str]:
    """The block that each layer counts in.

    A layer gives way to its children if it leads to a numbered list, or is most of the model. Only the tree decides,
    never a time, so that ranks with the same model choose the same blocks without asking each other.
    """
    children: dict[str | None, list[Layer]] = defaultdict(list)
    for layer in layers:
        children[layer.parent].append(layer)
    size: dict[str, int] = {}
    leads_to_list: dict[str, bool] = {}
    for layer in reversed(layers):
        inner = children[layer.name]
        size[layer.name] = 1 + sum(size[child.name] for child in inner)
        leads_to_list[layer.name] = any(number_of(child) is not None or leads_to_list[child.name] for child in inner)

    blocks = {layer.name for layer in children[None]}
    pending = deque(children[None])
    while pending:
        layer = pending.popleft()
        inner = children[layer.name]
        is_most = 2 * size[layer.name] > size.get(MODEL, len(layers))
        divides = is_most or (leads_to_list[layer.name] and number_of(layer) is None)
        if inner and divides and len(blocks) + len(inner) <= MAX_BLOCKS:
            if layer.parent is not None:
                blocks.remove(layer.name)
            blocks.update(child.name for child in inner)
            pending += inner

    block_of: dict[str, str] = {}
    for layer in layers:
        block_of[layer.name] = layer.name if layer.parent is None or layer.name in blocks else block_of[layer.parent]
    return block_of
