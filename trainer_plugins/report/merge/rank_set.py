"""Sets of ranks, and facts that remember which ranks stated them."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import TypeVar

from msgspec import Struct

from trainer_plugins.report.ranks import describe_ranks

Fact = TypeVar("Fact", bound=Hashable)


class RankSet(Struct, array_like=True, frozen=True, gc=False):
    """One bit a rank. The bits are bytes because MessagePack's integers stop at 64."""

    bits: bytes = b""

    @classmethod
    def of(cls, ranks: Iterable[int]) -> "RankSet":
        return cls._from_mask(sum(1 << rank for rank in set(ranks)))

    @classmethod
    def _from_mask(cls, mask: int) -> "RankSet":
        return cls(mask.to_bytes((mask.bit_length() + 7) // 8, "little"))

    @property
    def _mask(self) -> int:
        return int.from_bytes(self.bits, "little")

    @property
    def first(self) -> int:
        mask = self._mask
        return (mask & -mask).bit_length() - 1

    def __or__(self, other: "RankSet") -> "RankSet":
        return self._from_mask(self._mask | other._mask)

    def __sub__(self, other: "RankSet") -> "RankSet":
        return self._from_mask(self._mask & ~other._mask)

    def __len__(self) -> int:
        return self._mask.bit_count()

    def __contains__(self, rank: int) -> bool:
        return bool(self._mask >> rank & 1)

    def __iter__(self) -> Iterator[int]:
        return (rank for rank, bit in enumerate(reversed(f"{self._mask:b}")) if bit == "1")

    def __str__(self) -> str:
        return describe_ranks(list(self))


class Seen(Struct, array_like=True, frozen=True, gc=False):
    """The ranks that stated a fact, and its position in the list of the first of them."""

    ranks: RankSet
    position: int

    @property
    def order(self) -> tuple[int, int]:
        return self.ranks.first, self.position


def stated(facts: Iterable[Fact], rank: int) -> dict[Fact, Seen]:
    alone = RankSet.of([rank])
    return {fact: Seen(alone, position) for position, fact in enumerate(dict.fromkeys(facts))}


def pooled(left: Mapping[Fact, Seen], right: Mapping[Fact, Seen]) -> dict[Fact, Seen]:
    facts = {**left, **right}
    for fact in left.keys() & right.keys():
        a, b = left[fact], right[fact]
        facts[fact] = Seen(a.ranks | b.ranks, (a if a.order < b.order else b).position)
    return facts


def in_order(facts: Mapping[Fact, Seen]) -> dict[Fact, RankSet]:
    """The first rank's facts in its own order, then those that each later rank adds."""
    return {fact: seen.ranks for fact, seen in sorted(facts.items(), key=lambda item: item[1].order)}
