"""The memory that a step's models and their optimizers hold, by layer."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate, pairwise

import torch
from msgspec import Struct
from torch import Tensor

from trainer_plugins.attribution.memory import Block
from trainer_plugins.capture import private
from trainer_plugins.capture.holdings import fsdp, quantized, zero
from trainer_plugins.capture.owners.names import LayerNames
from trainer_plugins.capture.private import storage_of
from trainer_plugins.report.format import OUTSIDE


class Holding(Struct, gc=False):
    """A layer's tensor, or its `elements` of a flat one. `kind` is one of `HOLDER_KINDS`."""

    layer: str
    kind: str
    tensor: Tensor
    elements: range | None = None


def training_devices(names: LayerNames) -> list[torch.device]:
    """The accelerators that hold or compute any of the model, else wherever the model is."""
    held = (tensor.device for buffers in (False, True) for _, tensor in names.tensors(buffers=buffers))
    devices = dict.fromkeys((*held, *fsdp.compute_devices(names)))
    first = min(devices, key=lambda device: {"cpu": 1, "meta": 2}.get(device.type, 0), default=torch.device("cpu"))
    return [device for device in devices if device.type == first.type != "cpu"] or [first]


class Inventory:
    """Reads sizes and addresses only, so it launches no op."""

    def __init__(self, names: LayerNames) -> None:
        self.names = names
        self.devices = training_devices(names)
        self.device = self.devices[0]
        self.zero = zero.read_layout(names)
        self.optimizer_types: list[str] = []
        self.gradient_bytes: Counter[str] = Counter()
        self.optimizer_bytes: Counter[str] = Counter()
        self._pooled: dict[int, tuple[str, Counter[str]]] = {}
        self._optimizers: list[weakref.ref[torch.optim.Optimizer]] = []
        self._new_optimizers: dict[int, int] = {}
        self.state_was_made = False

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        """Those that have stepped and are still alive."""
        return [optimizer for reference in self._optimizers if (optimizer := reference()) is not None]

    def add_optimizer(self, optimizer: torch.optim.Optimizer) -> bool:
        """Say whether the optimizer is new to us."""
        new = not any(known is optimizer for known in self.optimizers)
        if new:
            self._optimizers.append(weakref.ref(optimizer))
            self._new_optimizers[id(optimizer)] = len(optimizer.state)
            if type(optimizer).__name__ not in self.optimizer_types:
                self.optimizer_types.append(type(optimizer).__name__)
        return new

    def optimizer_stepped(self, optimizer: torch.optim.Optimizer) -> None:
        """An optimizer may be gone by the end of the capture, so it is also measured after its first step."""
        if id(optimizer) in self._new_optimizers:
            self.state_was_made |= self._new_optimizers.pop(id(optimizer)) != len(optimizer.state)
            self.note_optimizer_state()

    def note_optimizer_state(self) -> None:
        self.optimizer_bytes |= self.bytes_by_layer(self._all_optimizer_state())

    def allocator_bytes(self) -> int | None:
        """What the device's allocator has handed out. The CPU's keeps no such count."""
        measure = getattr(getattr(torch, self.device.type, None), "memory_allocated", None)
        return None if measure is None or private.active_fake_mode() else int(measure(self.device))

    def _tensors(self, *, buffers: bool = False) -> Iterator[tuple[str, torch.nn.Parameter]]:
        return (found for names in self.names.each_model() for found in names.tensors(buffers=buffers))

    def parameters(self, *, frozen: bool = False) -> Iterator[Holding]:
        """Of every model in the step: all of them, or only the `frozen` ones."""
        seen = set()
        for names in self.names.each_model():
            for layer, parameter in names.tensors():
                if id(parameter) not in seen and not (frozen and parameter.requires_grad):
                    seen.add(id(parameter))
                    shard = zero.shard_of(parameter)
                    yield Holding(layer, "parameters", parameter if shard is None else shard)
            yield from (Holding(layer, "parameters", scale) for layer, scale in quantized.scales(names))

    def weights(self) -> Iterator[Holding]:
        yield from self.parameters()
        yield from (Holding(layer, "other", buffer) for layer, buffer in self._tensors(buffers=True))

    def gradients(self) -> Iterator[Holding]:
        leaves = ((layer, parameter) for layer, parameter in self._tensors() if parameter.is_leaf)
        return (Holding(layer, "gradients", grad) for layer, leaf in leaves if (grad := leaf.grad) is not None)

    def _layers(self) -> dict[int, str]:
        return defaultdict(lambda: OUTSIDE, {id(each): layer for layer, each in reversed(list(self._tensors()))})

    def optimizer_state(self, *optimizers: torch.optim.Optimizer) -> Iterator[Holding]:
        layers = self._layers()
        for optimizer in optimizers:
            for parameter, state in optimizer.state.items():
                for tensor in _tensors_in(state):
                    if self.zero is None:
                        yield Holding(layers[id(parameter)], "optimizer_state", tensor)
                    else:
                        yield from self._state_of(parameter, tensor, layers)

    def _state_of(self, trained: Tensor, state: Tensor, layers: dict[int, str]) -> Iterator[Holding]:
        """State that has an element for each of a flat tensor's is cut where that tensor is."""
        if self.zero is not None and trained in self.zero.masters and state.shape == trained.shape:
            for parameter, elements in self.zero.masters[trained]:
                yield Holding(layers[id(parameter)], "optimizer_state", state, elements)
        else:
            yield Holding(layers[id(trained)], "optimizer_state", state)

    def _all_optimizer_state(self) -> Iterator[Holding]:
        """With ZeRO's master copy of the weights, unless that is the parameters' own memory."""
        yield from self.optimizer_state(*self.optimizers)
        if self.zero is not None:
            layers, weights = self._layers(), {storage_of(holding.tensor) for holding in self.parameters()}
            for master in self.zero.masters:
                if storage_of(master) not in weights:
                    yield from self._state_of(master, master, layers)

    def everything(self) -> Iterator[Holding]:
        yield from self.weights()
        yield from self.gradients()
        yield from self._all_optimizer_state()
        if self.zero is not None:
            yield from (Holding(OUTSIDE, kind, buffer) for kind, buffer in self.zero.buffers)
            gathered = ((layer, whole) for layer, whole in self.names.tensors() if zero.shard_of(whole) is not None)
            yield from (Holding(layer, "buffers", whole) for layer, whole in gathered)

    def _sizes(self, holdings: Iterator[Holding], *devices: torch.device) -> Iterator[tuple[Holding, Tensor, int]]:
        """Two tensors over the same memory, as with a weight tied through `.data`, count once."""
        seen = set()
        for holding in holdings:
            for part in private.local_parts(holding.tensor):
                if part.device in devices:
                    size = part.nbytes if holding.elements is None else len(holding.elements) * part.element_size()
                    place = (storage_of(part), part.storage_offset(), holding.elements, size)
                    if place not in seen:
                        seen.add(place)
                        yield holding, part, size

    def bytes_by_layer(self, holdings: Iterator[Holding]) -> Counter[str]:
        sizes: dict[str, int] = defaultdict(int)
        for holding, _, size in self._sizes(holdings, *self.devices):
            sizes[holding.layer] += size
        return Counter(sizes)

    def offloaded_bytes(self) -> Counter[str]:
        """The parameters and optimizer state that an accelerator's run keeps on the host, by kind."""
        sizes: Counter[str] = Counter()
        for holdings in (self.parameters(), self._all_optimizer_state()) if self.device.type != "cpu" else ():
            for holding, part, size in self._sizes(holdings, torch.device("cpu")):
                # Optimizers count their steps on the host in any case.
                if part.dim():
                    sizes[holding.kind] += size
        return +sizes

    def note_gradients(self) -> None:
        """Gradients are gone by the end of a step, so they are measured as each backward pass ends."""
        if self.zero is None:
            self.gradient_bytes |= self.bytes_by_layer(self.gradients())
        else:
            self.gradient_bytes = self._zero_gradients(pooled=False)

    def _zero_gradients(self, *, pooled: bool) -> Counter[str]:
        layers, amounts = self._layers(), Counter[str]()
        for gradient in self.zero.gradients if self.zero else ():
            if gradient.device == self.device:
                amounts[layers[id(gradient.parameter)]] += gradient.pooled if pooled else gradient.size
        return +amounts

    def unmapped(self) -> tuple[str, ...]:
        """The metrics that cannot be split by layer, because a wrapper has flattened or partitioned the parameters."""
        if self.zero is not None:
            return ()
        parameters = [parameter for _, parameter in self.names.tensors()]
        if any(private.is_flattened(parameter) for parameter in parameters):
            return ("param_bytes", "grad_bytes", "optimizer_bytes")
        trained = {id(p) for optimizer in self.optimizers for group in optimizer.param_groups for p in group["params"]}
        trainable = {id(parameter) for parameter in parameters if parameter.requires_grad}
        return ("grad_bytes", "optimizer_bytes") if trained and trainable and not trained & trainable else ()

    def has_packed_weights(self) -> bool:
        return any(private.holds_packed_weights(module) for _, module in self.names.modules)

    def storages(self, holdings: Iterator[Holding]) -> Iterator[tuple[torch.UntypedStorage, Block]]:
        """A flat buffer that several layers share belongs to `(outside)`, until `share_out`."""
        found: dict[int, Holding] = {}
        parts: dict[int, dict[str, int]] = {}
        for holding, part, size in self._sizes(holdings, self.device):
            if (key := storage_of(part)) not in found:
                found[key], parts[key] = Holding(holding.layer, holding.kind, part), {holding.layer: size}
            else:
                parts[key][holding.layer] = parts[key].get(holding.layer, 0) + size
        for (key, first), sizes in zip(found.items(), parts.values(), strict=True):
            layer, kind, storage = (
                first.layer if len(sizes) == 1 else OUTSIDE,
                first.kind,
                first.tensor.untyped_storage(),
            )
            if layer == OUTSIDE:
                self._pooled[key] = kind, Counter(sizes)
            yield storage, Block(storage.nbytes(), layer, kind)

    def share_out(self, at_peak: dict[str, Counter[str]]) -> None:
        """Move what `(outside)` holds in flat buffers to the layers, by their parts in those buffers."""
        parts: dict[str, Counter[str]] = defaultdict(Counter)
        for kind, sizes in self._pooled.values():
            parts[kind].update(sizes)
        if self.zero is not None:
            parts["gradients"] = self._zero_gradients(pooled=True)
        outside = at_peak.get(OUTSIDE, Counter())
        for kind, weights in parts.items():
            pool, whole = outside[kind], weights.total()
            # ZeRO makes its gradient buffers during the step, and can hold two sets at once.
            if self.zero is None or kind != "gradients":
                pool = min(pool, whole)
            if pool and whole:
                outside -= Counter({kind: pool})
                # Rounding the running total makes the shares add up exactly.
                ends = [0, *(pool * done // whole for done in accumulate(weights.values()))]
                for layer, (start, end) in zip(weights, pairwise(ends), strict=True):
                    at_peak.setdefault(layer, Counter())[kind] += end - start


def _tensors_in(value: object) -> list[Tensor]:
    if not isinstance(value, (dict, list, tuple)):
        return [value] if isinstance(value, Tensor) else []
    found = []
    for item in value.values() if isinstance(value, dict) else value:
        found += [item] if type(item) is Tensor else _tensors_in(item)
    return found
