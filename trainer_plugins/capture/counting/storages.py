"""Follows the lives of the storages that the counted step's ops return. This gives memory where no window does."""

import weakref
from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from trainer_plugins.attribution.memory import Block, MemoryLog
from trainer_plugins.attribution.scaling import Degrees
from trainer_plugins.capture import private
from trainer_plugins.capture.counting.calls import Row
from trainer_plugins.capture.counting.growth import Growth, Source
from trainer_plugins.capture.counting.survivors import Survivors
from trainer_plugins.capture.holdings.inventory import Holding, Inventory
from trainer_plugins.capture.owners.sources import Source as Line
from trainer_plugins.capture.private import storage_of
from trainer_plugins.report.format import BACKWARD, COMMUNICATION, FORWARD, OPTIMIZER, OTHER, OUTSIDE, Owner

_FIELDS = 5
_STRIDED = torch.strided


class _Reference(weakref.ref[torch.UntypedStorage]):
    """`degree` is the power of the batch size in the storage's size, and `place` is where the events have that.

    `row` is the op that made it on `line`, or None if no op of this step did.
    """

    __slots__ = ("degree", "key", "line", "place", "row")
    degree: int
    key: int
    place: int
    row: Row | None
    line: Line | None


class StorageLog:
    """Sees what ops return, but not the scratch memory inside them. It hands on what is left to `survivors`."""

    def __init__(self, inventory: Inventory, survivors: Survivors) -> None:
        self._inventory, self._survivors = inventory, survivors
        self._device = inventory.device
        self._live: dict[int, _Reference] = {}
        # The references' callback runs no Python, in which the exception of a signal handler would be lost.
        self._dead: deque[_Reference] = deque()
        self._on_death = self._dead.append
        self._existing: dict[int, Block] = {}
        self._made: set[int] = set()
        # One array, extended in one call, since backward's threads add to it too.
        self._events = array("q")
        self._owners: dict[Owner, int] = {(OUTSIDE, OTHER): 0}
        self._position = self._last_owner = 0
        self._backward_starts: list[int] = []
        self._backward_ends: list[int] = []
        self._allocator_bytes = inventory.allocator_bytes()
        self.growth = Growth(parameter for _, parameter in inventory.names.tensors())
        self._inputs: dict[int, int] = {}
        self._answers: dict[tuple[object, ...], int] = {}
        self.add_existing(inventory.everything())

    def add_existing(self, holdings: Iterator[Holding]) -> None:
        self._note_frees()
        for storage, block in self._inventory.storages(holdings):
            if (key := private.storage_key(storage)) not in self._live:
                self._watch(storage, key)
                # A key that a dead storage of this step has used would look like a free of this one.
                self._existing[-key % 2**63 if key in self._made or key in self._existing else key] = block

    def add(self, result: Any, row: Row, line: Line | None, position: int, args: Any, place: int = 0) -> None:
        """Runs for every op that allocates. `place` tells the op's results apart."""
        if not isinstance(result, Tensor):
            for index, item in enumerate(result if isinstance(result, tuple | list) else ()):
                self.add(item, row, line, position, args, hash((place, index)))
            return
        if result.layout is not _STRIDED:
            return
        storage, live, owner = result.untyped_storage(), self._live, row.owner
        # One that is empty may yet be resized.
        if result.device != self._device or not (size := storage.nbytes()):
            self._survivors.add(storage, row, line)
            return
        if self._dead:
            self._note_frees()
        if (key := private.storage_key(storage)) not in live:
            degree = 0 if owner[1] == OPTIMIZER else self._known_degree(result, row, args, place)
            reference = live[key] = _Reference(storage, self._on_death)
            reference.key, reference.degree, reference.place = key, degree, len(self._events) + _FIELDS - 1
            reference.row, reference.line = row, line
            self._made.add(key)
            self._position, self._last_owner = position, self._owners.setdefault(owner, len(self._owners))
            self._events.extend((position, key, size, self._last_owner, degree))

    def _known_degree(self, result: Tensor, row: Row, args: Any, place: int) -> int:
        """The copies of a block ask the same questions."""
        call, (layer, phase), live = row.call, row.owner, self._live
        asked: list[object] = [call, place, phase, layer == OUTSIDE, self.growth.lessons]
        for index in call.dense or ():
            if (reference := live.get(storage_of(args[index]))) is None:
                break
            asked.append(reference.degree)
        else:
            if call.dense is not None:
                if (degree := self._answers.get(question := tuple(asked))) is None:
                    degree = self._answers[question] = self._degree(result, row.owner, call.op.name, args)
                return degree
        return self._degree(result, row.owner, call.op.name, args)

    def _degree(self, result: Tensor, owner: Owner, op: str, args: Iterable[Any]) -> int:
        sources = self._sources(args)
        if result.is_nested:
            return 1
        if owner[1] == COMMUNICATION and not any(degree for _, degree in sources):
            return 0  # A buffer for weights or their gradients.
        if owner[0] == OUTSIDE and not sources and owner[1] != BACKWARD and result.dim() > 1:
            return 1  # The loop makes its own data.
        return self.growth.degree(op, result.shape, sources, backward=owner[1] == BACKWARD)

    def _sources(self, args: Iterable[Any]) -> list[Source]:
        """A tensor that is neither the model's nor made in this step is taken for data, unless it is a parameter."""
        found: list[Source] = []
        for arg in args:
            if not isinstance(arg, Tensor):
                if type(arg) is list and arg and not isinstance(arg[0], int):
                    found += self._sources(arg)
            elif arg.layout is _STRIDED and not arg.is_nested:
                key = storage_of(arg)
                if (reference := self._live.get(key)) is not None:
                    found.append((arg, reference.degree))
                    continue
                if is_weight := isinstance(base := arg if arg._base is None else arg._base, torch.nn.Parameter):
                    self.growth.add_weight(base.shape)
                is_data = arg.dim() > 0 and not is_weight
                found.append((arg, int(is_data)))
                if is_data and arg.device == self._device:
                    size = min(arg.nbytes, arg.untyped_storage().nbytes())
                    self._inputs[key] = max(size, self._inputs.get(key, 0))
        return found

    def read(self, args: Iterable[Any], owner: Owner) -> None:
        """Hears of each op until a layer has been given data."""
        if owner[1] == FORWARD and owner[0] != OUTSIDE:
            self._note_frees()
            self.growth.layer_reads(self._sources(args))

    def written(self, args: tuple[Any, ...]) -> None:
        """A buffer that the step made, and that forward fills with activations, is as large as they are."""
        target = args[0] if args else None
        if isinstance(target, Tensor) and target.layout is _STRIDED:
            self._note_frees()
            reference = self._live.get(storage_of(target))
            if reference is not None and reference.place and not reference.degree:
                degrees = (degree for tensor, degree in self._sources(args[1:]) if tensor.dim())
                reference.degree = self._events[reference.place] = max(degrees, default=0)

    def resized(self, storage: torch.UntypedStorage, owner: Owner, position: int) -> None:
        """A storage has been given other memory, or none. FSDP frees and regrows its parameters so."""
        if storage.device == self._device:
            self._note_frees()
            if (key := private.storage_key(storage)) not in self._live:
                self._watch(storage, key)
            self._made.add(key)
            self._position, self._last_owner = position, self._owners.setdefault(owner, len(self._owners))
            self._events.extend((position, key, storage.nbytes(), self._last_owner, self._live[key].degree))

    def _watch(self, storage: torch.UntypedStorage, key: int) -> None:
        reference = self._live[key] = _Reference(storage, self._on_death)
        reference.key, reference.degree, reference.place, reference.row = key, 0, 0, None

    def _note_frees(self) -> None:
        while self._dead:
            key = self._dead.popleft().key
            self._live.pop(key, None)
            self._events.extend((self._position, key, 0, self._last_owner, 0))

    def backward_starts(self) -> None:
        self._note_frees()
        self._backward_starts.append(len(self._events) // _FIELDS)

    def backward_ends(self) -> None:
        self._note_frees()
        self._backward_ends.append(len(self._events) // _FIELDS)

    def close(self) -> None:
        self._note_frees()
        live, self._live = self._live, {}
        for reference in list(live.values()):
            if reference.row is not None and (storage := reference()) is not None:
                self._survivors.add(storage, reference.row, reference.line)

    def log(self) -> MemoryLog:
        log, owners, events = MemoryLog("storages"), list(self._owners), self._events
        log.existing, log.allocator_bytes = self._existing, self._allocator_bytes
        log.begin_step(0)
        log.positions, log.addresses, log.sizes = events[0::_FIELDS], array("Q", events[1::_FIELDS]), events[2::_FIELDS]
        log.owners = [owners[index] for index in events[3::_FIELDS]]
        log.backward_starts, log.backward_ends = self._backward_starts, self._backward_ends
        return log

    def degrees(self, factor: float) -> Degrees:
        """With the sizes that the tensors would have if the batch had `factor` times its elements."""
        known, owners = Degrees(input_bytes=round(sum(self._inputs.values()) * factor)), list(self._owners)
        first_pass: dict[tuple[int, int], int] = {}
        columns = (self._events[field::_FIELDS] for field in (2, 3, 4))
        for index, (counted, owner, degree) in enumerate(zip(*columns, strict=True)):
            if counted > 0:
                size, number = round(counted * factor**degree), bisect_right(self._backward_ends, index)
                if first_pass.setdefault((owner, size), number) == number:
                    known.tensors[owners[owner]].setdefault(size, []).append(degree)
        return known
