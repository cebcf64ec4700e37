"""One rank's letters in the store.

A letter is a small header, under a key made of its subject and its writer, and a payload in chunks under keys that
only the header names. The reader acknowledges it by deleting the header. Everything else is deleted by the writer,
which lists its keys under one more key, so that after a crash its successor can find them.
"""

import os
from collections.abc import Sequence

from msgspec import Struct, msgpack

from trainer_plugins.distributed.connection import Connection

PREFIX = "trainer_plugins/layers"
# A value over 8 MiB ends the connection.
CHUNK_BYTES = 4 * 2**20


class Header(Struct, array_like=True, frozen=True):
    """`serial` counts the profilers that the writer has made. With no `chunks`, the letter is yet to come."""

    serial: int
    chunks: tuple[str, ...] = ()


class Mailbox:
    """`attempt` tells restarts of a job apart: a store can outlive them."""

    def __init__(self, connection: Connection, rank: int, attempt: str) -> None:
        self.rank = rank
        self._connection = connection
        self._attempt = attempt
        self._list_key = f"{PREFIX}/keys/{rank}"
        self._keys: dict[str, tuple[str, ...]] = {}
        self._needs_sweep = True

    def _header_key(self, subject: str, rank: int) -> str:
        return f"{PREFIX}/{self._attempt}/{subject}/{rank}"

    def abandon(self) -> None:
        """Forget the letters on their way. `sweep` deletes them once the store answers again."""
        self._keys.clear()
        self._needs_sweep = True

    def sweep(self) -> None:
        """Delete what this rank left behind, before a restart or while the store was away."""
        if self._needs_sweep:
            if listed := self._connection.peek(self._list_key)[0]:
                for key in [*msgpack.decode(listed, type=list[str]), self._list_key]:
                    self._connection.delete(key)
            self._needs_sweep = False

    def _list_keys(self) -> None:
        if self._keys:
            self._connection.set(self._list_key, msgpack.encode([key for keys in self._keys.values() for key in keys]))
        else:
            self._connection.delete(self._list_key)

    def post(self, subject: str, serial: int, payload: bytes = b"") -> None:
        """Leave a letter, or with no payload, word that one will come."""
        token = os.urandom(8).hex()
        chunks = {f"{PREFIX}/{token}/{start}": start for start in range(0, len(payload), CHUNK_BYTES)}
        header_key = self._header_key(subject, self.rank)
        self._keys[subject] = (header_key, *chunks)
        self._list_keys()
        for key, start in chunks.items():
            self._connection.set(key, payload[start : start + CHUNK_BYTES])
        self._connection.set(header_key, msgpack.encode(Header(serial, tuple(chunks))))

    def withdraw(self, subject: str) -> None:
        """Delete this rank's letter, read or not."""
        if keys := self._keys.pop(subject, None):
            header_key, *chunks = keys
            self._connection.delete(header_key)
            for key in chunks[1:]:
                self._connection.delete(key)
            # The first chunk goes last: its reader takes that as the sign that this rank is done with the store.
            self._list_keys()
            for key in chunks[:1]:
                self._connection.delete(key)

    def headers(self, subject: str, ranks: Sequence[int]) -> list[Header | None]:
        values = self._connection.peek(*(self._header_key(subject, rank) for rank in ranks))
        return [None if value is None else msgpack.decode(value, type=Header) for value in values]

    def read(self, header: Header) -> bytes | None:
        """A letter's payload, or None if its writer has withdrawn it."""
        chunks = self._connection.peek(*header.chunks)
        return None if None in chunks else b"".join(filter(None, chunks))

    def take(self, subject: str, rank: int, header: Header) -> bytes | None:
        """Read and acknowledge a letter. None if it is gone, or another rank was quicker."""
        payload = self.read(header)
        return payload if payload is not None and self._connection.delete(self._header_key(subject, rank)) else None

    def is_cleared(self, header: Header) -> bool:
        """Whether the writer of a letter that was taken has deleted the rest of it."""
        return not self._connection.exists(header.chunks[0])
