"""Remembers which op made each tensor that outlives the counted step. It keeps none of them alive."""

import weakref
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

import torch

from trainer_plugins.capture.counting.calls import Row
from trainer_plugins.capture.owners.nodes import Maker
from trainer_plugins.capture.owners.sources import Source
from trainer_plugins.report.format import BACKWARD, Owner

# A running sum gets its node at the end of a forward pass.
_LAST_NODES = 256


class Origin(NamedTuple):
    owner: Owner
    op: str
    source: Source | None


class Survivors:
    """`storages` has each one with its size, on any device. `nodes` has the step's last nodes, by their number."""

    def __init__(self) -> None:
        self.storages: list[tuple[weakref.ref[torch.UntypedStorage], int, Owner, str, Source | None]] = []
        self.nodes: dict[int, Origin] = {}
        self.step = 0
        self.peak_bytes: int | None = None

    def add(self, storage: torch.UntypedStorage, row: Row, source: Source | None) -> None:
        self.storages.append((weakref.ref(storage), storage.nbytes(), row.owner, row.call.op.name, source))

    def step_ends(self, makers: dict[int, Maker], rows: Iterable[Row]) -> None:
        """A node's op is taken to be the last that its layer ran on its line."""
        self.storages = [each for each in self.storages if each[0]() is not None]
        newest = dict(islice(reversed(makers.items()), _LAST_NODES))
        layers = {layer for layer, _ in newest.values()}
        last = {(row.owner[0], row.source): row for row in rows if row.owner[0] in layers and row.owner[1] != BACKWARD}
        found = ((number, last[maker]) for number, maker in newest.items() if maker in last)
        self.nodes = {number: Origin(row.owner, row.call.op.name, row.source) for number, row in found}
