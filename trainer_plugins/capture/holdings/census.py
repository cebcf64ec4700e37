"""Who holds a device's memory at this instant. It reads sizes and addresses only, and keeps nothing."""

import gc
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, compress, starmap
from types import FrameType
from typing import Any, TypeVar

import torch
from msgspec.structs import astuple
from torch import nn

from trainer_plugins.capture import private
from trainer_plugins.capture.holdings import holders
from trainer_plugins.capture.holdings.inventory import Inventory
from trainer_plugins.capture.holdings.saved import saved_by_layer
from trainer_plugins.capture.owners.names import LayerNames
from trainer_plugins.capture.owners.nodes import walk_graph
from trainer_plugins.report.collector import collector_paused
from trainer_plugins.report.folding import fold_names, pattern
from trainer_plugins.report.format import BACKWARD, FORWARD, MODEL, RECOMPUTE
from trainer_plugins.report.shortage import (
    ACTIVATIONS,
    GRADIENTS,
    OPTIMIZER_STATE,
    OTHER_MODEL,
    OTHER_TENSORS,
    PARAMETERS,
    Holder,
    Shortage,
)

# The whole census gets this long, and each of its stages a share of what is left, or of the least.
_PATIENCE_S, _LEAST_S = 1.2, 0.15
# Of each kind. The smaller ones are stored as one, with no name.
_MOST_HOLDERS = 8
# Once this share of the memory has its holders, the search for more ends.
_NAMED = 0.999
Frames = list[tuple[FrameType, str | None]]
_T = TypeVar("_T")


class _Clock:
    def __init__(self) -> None:
        self._end, self.ran_out = time.monotonic() + _PATIENCE_S, False

    def after(self, share: float) -> float:
        return (now := time.monotonic()) + share * max(_LEAST_S, self._end - now)

    def within(self, share: float, items: Iterable[_T]) -> Iterator[_T]:
        deadline = self.after(share)
        for item in items:
            if time.monotonic() > deadline:
                self.ran_out = True
                return
            yield item


class _Ledger:
    """Each storage counts once, for the first holder that is given it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.total = device, 0
        self.seen: set[int] = set()
        self._counted: set[int] = set()
        self._sizes: dict[tuple[str, str | None], list[tuple[int, tuple[int, ...]]]] = defaultdict(list)

    def uncounted(self, tensor: torch.Tensor) -> dict[int, int]:
        storages = holders.storages(tensor).items()
        return {
            key: each.nbytes() for key, each in storages if key not in self._counted and each.device == self._device
        }

    def add(self, kind: str, name: str | None, tensor: torch.Tensor) -> dict[int, int]:
        """Returns the storages that were new."""
        self.seen.add(id(tensor))
        if sizes := self.uncounted(tensor):
            self._counted.update(sizes)
            self.total += sum(sizes.values())
            self._sizes[kind, name].append((sum(sizes.values()), _shape(tensor)))
        return sizes

    def has(self, kind: str, name: str) -> bool:
        return (kind, name) in self._sizes

    def holders(self) -> list[Holder]:
        """Copies of a block are one holder."""
        groups: dict[tuple[str, str | None], list[str | None]] = defaultdict(list)
        for kind, name in self._sizes:
            groups[kind, pattern(name) if name and kind == ACTIVATIONS else name].append(name)
        kept: dict[str, list[Holder]] = defaultdict(list)
        for (kind, _), names in groups.items():
            sizes = [size for name in names for size in self._sizes[kind, name]]
            name = fold_names(list(map(str, names))) if names[1:] else names[0]
            kept[kind].append(Holder(kind, name, sum(size for size, _ in sizes), len(sizes), max(sizes)[1]))
        for kind, found in kept.items():
            found.sort(key=lambda holder: -holder.bytes)
            if rest := found[_MOST_HOLDERS:]:
                size, tensors = sum(each.bytes for each in rest), sum(each.tensors for each in rest)
                found[_MOST_HOLDERS:] = [Holder(kind, None, size, tensors, rest[0].shape)]
        return [holder for found in kept.values() for holder in found]


@collector_paused()
@private.unseen()
def count(
    shortage: Shortage, names: LayerNames, known: Mapping[str, nn.Module], device: torch.device, frames: Frames
) -> None:
    """`known` names other models. `frames` are the error's, innermost first, each with the layer that it ran in."""
    clock, ledger, model = _Clock(), _Ledger(device), names.modules[0][1]
    tensors, optimizers, modules = _alive(model, [frame for frame, _ in frames], clock)
    layers = _count_weights(shortage, names, optimizers, ledger)
    for name, other in _other_models(known, modules, names, frames):
        for _, tensor in (*other.tensors(), *other.tensors(buffers=True)):
            ledger.add(OTHER_MODEL, name, tensor)
    tensors = [tensor for tensor in tensors if id(tensor) not in ledger.seen]
    _count_activations(shortage, layers, ledger, tensors, frames, clock)
    if shortage.phase == FORWARD and shortage.layer == MODEL:  # Its own code runs before, between and after its layers.
        reached = [place for place, layer in enumerate(names.layers, 1) if ledger.has(ACTIVATIONS, layer)]
        shortage.depth = max(reached, default=1) / len(names.layers)
    _count_the_rest(model, ledger, tensors, [frame for frame, _ in frames], clock)
    shortage.holders = ledger.holders()
    if clock.ran_out:
        shortage.unknown["holders"] = "there were too many tensors to go through at once"
    elif not private.SHOWS_SAVED and shortage.phase in (FORWARD, BACKWARD, RECOMPUTE):
        shortage.unknown["holders"] = "this version of torch does not show what a graph has saved"
        if not shortage.on_host and (rest := (shortage.allocated_bytes or 0) - ledger.total) > 0:
            shortage.holders.append(Holder(ACTIVATIONS, None, rest))


def _alive(
    model: nn.Module, frames: list[FrameType], clock: _Clock
) -> tuple[list[torch.Tensor], list[torch.optim.Optimizer], list[nn.Module]]:
    """By type, since `isinstance` would wake any lazy proxy. An object whose constructor failed is left out."""
    bases = (torch.Tensor, torch.optim.Optimizer, nn.Module)
    objects = _instances([kind for base in bases for kind in _subclasses(base)])
    if gc.get_freeze_count():  # The collector does not list what `gc.freeze()` has set aside.
        walk = holders.held(model, frames, libraries=False, deadline=clock.after(0.2), also=bases)
        objects = list({id(each): each for each in chain(objects, (value for _, value in walk))}.values())
    tensors, optimizers, modules = ([each for each in objects if issubclass(type(each), base)] for base in bases)
    optimizers = [each for each in optimizers if {"state", "param_groups"} <= vars(each).keys()]
    return (
        tensors,
        optimizers,
        [each for each in modules if {"_modules", "_parameters", "_buffers"} <= vars(each).keys()],
    )


def _instances(kinds: list[type]) -> list[Any]:
    """All objects are listed, sifted and let go within one call into C, so no other thread runs meanwhile.

    One that was building a tuple would get a `SystemError` for our reference to it.
    """
    box: list[list[Any]] = []
    is_wanted = map(set(map(id, kinds)).__contains__, map(id, map(type, chain.from_iterable(box))))
    listing, clearing = map(box.append, starmap(gc.get_objects, [()])), map(list.clear, box)
    return list(chain(listing, compress(chain.from_iterable(box), is_wanted), clearing))[1:-1]


def _subclasses(kind: type) -> list[type]:
    children: list[type] = type.__subclasses__(kind)
    return [kind, *(each for child in children for each in _subclasses(child))]


def _count_weights(
    shortage: Shortage, names: LayerNames, optimizers: list[torch.optim.Optimizer], ledger: _Ledger
) -> dict[int, str]:
    """With their gradients and optimizer state. Returns the layer of each weight's storage."""
    inventory, trained = Inventory(names), set()
    layers: dict[int, str] = {}
    for optimizer in optimizers:
        inventory.add_optimizer(optimizer)
    for layer, kind, tensor, _ in map(astuple, inventory.everything()):
        sizes = ledger.add(kind if kind in (GRADIENTS, OPTIMIZER_STATE) else PARAMETERS, None, tensor)
        if kind == PARAMETERS:
            layers |= dict.fromkeys(sizes, layer)
            trained.add(id(tensor))
            shortage.trainable_bytes += sum(sizes.values()) * tensor.requires_grad
    ours = (
        each for each in optimizers if any(id(p) in trained for group in each.param_groups for p in group["params"])
    )
    # A trainer's wrapper has the real one as an attribute.
    shortage.optimizers = sorted(
        {type(each).__name__ for each in ours if not {"optimizer", "_optimizer"} & vars(each).keys()}
    )
    return layers


def variables(frames: Iterable[FrameType]) -> dict[int, str]:
    """What the running code calls each of its objects, by id. The last frame's name wins."""
    spaces = (space for frame in frames for space in (frame.f_globals, holders.locals_of(frame)))
    return {id(value): name for space in spaces for name, value in list(space.items()) if name != "self"}


def _other_models(
    known: Mapping[str, nn.Module],
    modules: list[nn.Module],
    names: LayerNames,
    frames: Frames,
) -> list[tuple[str, LayerNames]]:
    """One that no trainer has named goes by a variable of the running code, or else by its class."""
    inner = {id(child) for module in modules for child in module._modules.values()}
    roots = {id(each): each for each in modules if id(each) not in inner and not names.holds(each)}
    roots = {key: each for key, each in roots.items() if not any(map(names.holds, each.modules()))}
    called = variables(frame for frame, _ in frames if roots)
    unnamed = ((called.get(key, type(each).__name__), each) for key, each in roots.items())
    return [(name, LayerNames(other)) for name, other in (*known.items(), *unnamed)]


def _count_activations(
    shortage: Shortage,
    layers: dict[int, str],
    ledger: _Ledger,
    tensors: list[torch.Tensor],
    frames: Frames,
    clock: _Clock,
) -> None:
    """What the graphs have saved, and what the running layers have at hand."""

    def layer_of(tensor: torch.Tensor) -> str | None:
        return next((layers[key] for key in holders.storages(tensor) if key in layers), None)

    values = (
        (layer, each) for frame, layer in frames if layer is not None for each in holders.locals_of(frame).values()
    )
    at_hand = [(layer, value) for layer, value in values if issubclass(type(value), torch.Tensor)]
    running = [tensor for _, tensor in at_hand if _has_graph(tensor)]
    shortage.has_graph = bool(running)
    outputs = list(map(private.graph_carrier, [*running, *filter(_has_graph, clock.within(0.05, tensors))]))
    # The walk begins with the newest, since a leak may have left more graphs than there is time for.
    outputs.sort(key=lambda output: private.node_sequence(output.grad_fn))
    nodes = list(clock.within(0.12, walk_graph(outputs)))
    for layer, tensor in chain(clock.within(0.6, saved_by_layer(nodes, layer_of, shortage.layer)), at_hand):
        ledger.add(ACTIVATIONS, layer, tensor)


def _count_the_rest(
    model: nn.Module, ledger: _Ledger, tensors: list[torch.Tensor], frames: list[FrameType], clock: _Clock
) -> None:
    # Of a long container only some items are read. Those that look like them are taken to be its others.
    alike: dict[object, str] = {}
    sizes = (ledger.uncounted(tensor).items() for tensor in clock.within(0.1, tensors))
    enough = _NAMED * (ledger.total + sum(dict(chain.from_iterable(sizes)).values()))
    for holder, value in holders.held(model, frames, deadline=clock.after(0.6)):
        if issubclass(type(value), torch.Tensor):
            ledger.add(OTHER_TENSORS, holder.name, value)
            if holder.share > 1:
                alike.setdefault(_look(value), holder.name)
        elif ledger.total >= enough and not clock.ran_out and holder.name.startswith("the global"):
            break
    for tensor in clock.within(1, tensors):
        name = alike.get(_look(tensor))
        ledger.add(ACTIVATIONS if name is None and _has_graph(tensor) else OTHER_TENSORS, name, tensor)


def _has_graph(tensor: torch.Tensor) -> bool:
    node = private.graph_carrier(tensor).grad_fn
    return node is not None and type(node) is not private.AccumulateGrad


def _shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested else tuple(size if type(size) is int else 0 for size in tensor.shape)


def _look(tensor: torch.Tensor) -> object:
    return tensor.dtype, tensor.dim(), tensor.requires_grad
