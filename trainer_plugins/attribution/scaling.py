"""Splits each level of a memory log into what stays and what grows with the batch, and keeps those that can be a peak.

The counted step knows each tensor's degree, the power of the batch size in its size. A timed step's allocations are
matched to those tensors by owner, size and order. The rest are scratch space, or have another batch's shapes.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from trainer_plugins.attribution.memory import Column, History
from trainer_plugins.report.format import COMMUNICATION, HOLDER_KINDS, OPTIMIZER, OTHER, OUTSIDE, Level, Owner

# An accelerator's allocator rounds a block up to this. CUDA's also leaves a large block whole for the sake of 1 MiB.
_BLOCK_BYTES, _UNSPLIT_BYTES = 512, 2**20
# A kernel's scratch copy of a weight, from 4 bits an element to 64.
_WEIGHT_BITS = (4, 8, 16, 32, 64)
# The levels that are highest at these multiples of the batch are kept. In between, the peak is off by under 1%.
_FACTORS = (0.0, *(2 ** (step / 4) for step in range(-28, 57)))
_GRADIENTS, _STATE = map(HOLDER_KINDS.index, ("gradients", "optimizer_state"))


@dataclass
class Degrees:
    """What the counted step learned.

    `tensors` has the degrees of an owner's tensors of one size, in the order of one pass. `weights` has the numbers of
    elements in a layer's parameters, by which scratch copies of them are known. It is empty if the log is of another
    batch's shapes, whose activations would pass for such copies. `input_bytes` is the data that was on the device
    before the step.
    """

    tensors: dict[Owner, dict[int, list[int]]] = field(default_factory=lambda: defaultdict(dict))
    weights: Mapping[str, Iterable[int]] = field(default_factory=dict)
    input_bytes: int = 0


def scalable_levels(history: History, known: Degrees, device: str) -> tuple[list[Level], list[Level]]:
    """The step's levels, and what they would be in a later micro-batch, which finds all gradients in place."""
    log, freed_at, count = history.log, history.freed_at, len(history.log)
    sizes, degrees = np.asarray(log.sizes), _degrees(history, known, device)
    is_made = sizes > 0
    # Only a level that no allocation follows can be a peak.
    if not len(tops := np.flatnonzero(is_made & np.append(~is_made[1:], True))):
        return ([Level(OUTSIDE, OTHER, history.start_bytes, 0)],) * 2

    def in_use(chosen: Column) -> Column:
        changes = np.append(sizes * chosen, 0)
        np.subtract.at(changes, freed_at[chosen], sizes[chosen])
        return changes[:count].cumsum()

    is_gradient, is_state = (is_made & (history.kinds == kind) for kind in (_GRADIENTS, _STATE))
    # What a loop still holds at the end, such as the last batch and outputs, it held at the start too.
    left_over = int(sizes[(degrees > 0) & (freed_at == count)].sum())
    at_first = min(max(0, history.unexplained_bytes), left_over + known.input_bytes)
    is_stray = ~is_made
    is_stray[freed_at[is_made & (freed_at < count)]] = False
    is_stray[is_stray] = [log.addresses[index] not in log.existing for index in np.flatnonzero(is_stray).tolist()]
    carried = np.maximum(min(at_first, known.input_bytes), at_first + (sizes * is_stray).cumsum())

    born, older_gradients, replaced = (sizes * is_state).cumsum(), np.zeros(count + 1, np.int64), 0
    for address, block in log.existing.items():
        if block.kind == "gradients":
            older_gradients[0] += block.size
            older_gradients[history.existing_freed_at.get(address, count)] -= block.size
        elif block.kind == "optimizer_state" and address in history.existing_freed_at:
            replaced += block.size
    # A first step lacks the optimizer's state until its end, and every later step has it throughout.
    unborn = np.maximum(0, born[-1] - replaced - born)

    gradients = older_gradients[:count].cumsum() + in_use(is_gradient)
    held_first = sum(block.size for block in log.existing.values() if block.kind == "gradients")
    # The gradients that the running owner has just made would come on top of those in place.
    made, added = np.flatnonzero(is_made), sizes * is_gradient
    turns = made[np.append(True, np.diff(history.owners[made]) != 0)]
    turn, so_far = turns[np.searchsorted(turns, tops, "right") - 1], added.cumsum()
    lacking = gradients[is_gradient].max(initial=held_first) - gradients[tops] + so_far[tops] - (so_far - added)[turn]

    owners = [log.owners[index] for index in tops.tolist()]
    linear, pairs = (in_use(degrees == 1) + carried)[tops], in_use(degrees == 2)[tops]
    fixed = (history.levels + unborn)[tops] - linear - pairs
    later = fixed + lacking * np.array([phase != OPTIMIZER for _, phase in owners])
    return _envelope(owners, fixed, linear, pairs), _envelope(owners, later, linear, pairs)


def _degrees(history: History, known: Degrees, device: str) -> Column:
    """Each event's degree, which for a free is 0."""
    log, degrees = history.log, bytearray(len(history.log))
    taken: dict[tuple[Owner, int], int] = {}
    # gloo's threads copy a collective's buffer, outside any layer.
    sent = (sizes for (_, phase), sizes in known.tensors.items() if phase == COMMUNICATION)
    buffers = {size for sizes in sent for size, degrees in sizes.items() if not any(degrees)}
    made, this_pass = np.flatnonzero(np.asarray(log.sizes) > 0), 0
    columns = made, np.searchsorted(log.backward_ends, made, "right"), history.kinds[made], history.freed_at[made]
    for index, passes, kind, freed in zip(*(column.tolist() for column in columns), strict=True):
        if (owner := log.owners[index])[1] == OPTIMIZER:
            continue
        if passes != this_pass:
            this_pass, taken = passes, {}
        size, alike, turn = log.sizes[index], known.tensors.get(owner, {}), 0
        asked = size if size in alike else max((each for each in alike if each < size), default=0)
        if is_matched := asked == size or (asked and size - asked <= _slack(size, device)):
            taken[owner, asked] = (turn := taken.get((owner, asked), 0)) + 1
        if kind == _GRADIENTS:
            continue
        if is_matched and turn < len(alike[asked]):
            degrees[index] = alike[asked][turn]
        elif owner[1] != COMMUNICATION and not (owner[0] == OUTSIDE and size in buffers):
            weights = known.weights.get(owner[0], ()) if freed < len(log) and log.owners[freed] == owner else ()
            copies = (elements * bits // 8 for elements in weights for bits in _WEIGHT_BITS)
            degrees[index] = not (weights and any(0 <= size - copy <= _slack(size, device) for copy in copies))
    return np.frombuffer(degrees, np.int8)


def _slack(size: int, device: str) -> int:
    return 0 if device == "cpu" else _UNSPLIT_BYTES if device == "cuda" and size > _UNSPLIT_BYTES else _BLOCK_BYTES - 1


def _envelope(owners: list[Owner], fixed: Column, linear: Column, pairs: Column) -> list[Level]:
    """Those that are the highest at some batch size, from the smallest batch's on."""
    order = np.lexsort((-pairs, -linear, -fixed))
    parts = np.stack((fixed, linear, pairs))[:, order]
    highest = dict.fromkeys(int((parts[0] + (parts[1] + parts[2] * x) * x).argmax()) for x in _FACTORS)
    return [Level(*owners[order[place]], *parts[:, place].tolist()) for place in highest]
