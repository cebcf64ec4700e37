"""Op and timing rows across ranks: each layer and phase keeps the rows of one rank.

Ranks number their signatures, source lines and kernels differently, so rows in transit refer to them by a hash of
their content. They travel encoded, since most are discarded unread, and making their objects would set off the
garbage collector in a process that is training.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from hashlib import blake2b
from typing import Any, TypeVar

from msgspec import Struct, field, msgpack
from msgspec.structs import replace

from trainer_plugins.report.format import OpRow, Owner, ReportData, Signature, TimingRow

AnyRow = TypeVar("AnyRow", OpRow, TimingRow)


# A rank offers its timings as the slowest only for what takes this share of its step.
_NOTABLE_SHARE = 0.01
_OPS, _TIMINGS = msgpack.Decoder(list[OpRow]), msgpack.Decoder(list[TimingRow])


class Choice(Struct, array_like=True, gc=False):
    """One rank's rows for a layer and phase, with those left blank. Highest `weight` wins, then the lowest rank."""

    weight: float
    rank: int
    rows: bytes

    @property
    def order(self) -> tuple[float, int]:
        return -self.weight, self.rank


class Detail(Struct, array_like=True):
    """`ops` and `timings` are the first rank's that has any, and `slowest` is the slowest rank's timings."""

    ops: dict[Owner, Choice] = field(default_factory=dict)
    timings: dict[Owner, Choice] = field(default_factory=dict)
    slowest: dict[Owner, Choice] = field(default_factory=dict)
    contents: dict[int, bytes] = field(default_factory=dict)


def _by_owner(rows: Iterable[AnyRow], hashed: Callable[[AnyRow], AnyRow], rank: int) -> dict[Owner, Choice]:
    groups: dict[Owner, list[AnyRow]] = defaultdict(list)
    for row in rows:
        groups[row.layer, row.phase].append(row)
    return {
        owner: Choice(0.0, rank, msgpack.encode([replace(hashed(row), layer="", phase="", rank=0) for row in group]))
        for owner, group in groups.items()
    }


def _renumbered_op(row: OpRow, signature: Callable[[int], int], source: Callable[[int], int]) -> OpRow:
    return replace(row, signature=signature(row.signature), source=-1 if row.source < 0 else source(row.source))


def _renumbered_timing(row: TimingRow, signature: Callable[[int], int], kernel: Callable[[int], int]) -> TimingRow:
    kernel_names = {kernel(number): time for number, time in row.kernel_names.items()}
    return replace(row, signature=signature(row.signature), kernel_names=kernel_names)


def detail_of(data: ReportData, times: Mapping[Owner, float]) -> Detail:
    contents: dict[int, bytes] = {}

    def hashes(items: Sequence[Any]) -> Callable[[int], int]:
        encoded = [msgpack.encode(item) for item in items]
        keys = [int.from_bytes(blake2b(content, digest_size=7).digest(), "big") for content in encoded]
        contents.update(zip(keys, encoded, strict=True))
        return keys.__getitem__

    rank, notable = data.context.rank, _NOTABLE_SHARE * sum(times.values())
    signature, source, kernel = hashes(data.signatures), hashes(data.sources), hashes(data.kernel_names)
    ops = _by_owner(data.ops, lambda row: _renumbered_op(row, signature, source), rank)
    timings = _by_owner(data.timings, lambda row: _renumbered_timing(row, signature, kernel), rank)
    slowest = {
        owner: replace(choice, weight=times[owner])
        for owner, choice in timings.items()
        if times.get(owner, 0) > notable
    }
    return Detail(ops, timings, slowest, contents)


def _best(left: Mapping[Owner, Choice], right: Mapping[Owner, Choice]) -> dict[Owner, Choice]:
    best = dict(left)
    for owner, choice in right.items():
        if owner not in best or choice.order < best[owner].order:
            best[owner] = choice
    return best


def chosen(left: Detail, right: Detail) -> Detail:
    return Detail(
        _best(left.ops, right.ops),
        _best(left.timings, right.timings),
        _best(left.slowest, right.slowest),
        left.contents | right.contents,
    )


def _references(detail: Detail) -> Iterator[int]:
    for calls in detail.ops.values():
        for call in _OPS.decode(calls.rows):
            yield from (call.signature, call.source)
    for timings in (*detail.timings.values(), *detail.slowest.values()):
        for timing in _TIMINGS.decode(timings.rows):
            yield from (timing.signature, *timing.kernel_names)


def pruned(detail: Detail) -> Detail:
    """Without the contents that only discarded rows used. With shapes that differ by rank those would pile up."""
    used = set(_references(detail))
    return replace(detail, contents={key: content for key, content in detail.contents.items() if key in used})


def restore(data: ReportData, detail: Detail, owners: Iterable[Owner], lagging: Mapping[Owner, int]) -> None:
    """Give `data` its rows, in the order of `owners`. Where a rank is `lagging`, the timings are that rank's."""
    signatures: dict[int, int] = {}
    sources: dict[int, int] = {}
    kernels: dict[int, int] = {}

    def numbering(known: dict[int, int]) -> Callable[[int], int]:
        return lambda key: known.setdefault(key, len(known))

    def placed(row: AnyRow, owner: Owner, choice: Choice) -> AnyRow:
        return replace(row, layer=owner[0], phase=owner[1], rank=choice.rank)

    signature, source, kernel = numbering(signatures), numbering(sources), numbering(kernels)
    for owner in owners:
        if choice := detail.ops.get(owner):
            data.ops += (
                placed(_renumbered_op(row, signature, source), owner, choice) for row in _OPS.decode(choice.rows)
            )
        choice = detail.slowest.get(owner)
        if choice is None or choice.rank != lagging.get(owner):
            choice = detail.timings.get(owner)
        if choice and data.timed_steps:
            rows = _TIMINGS.decode(choice.rows)
            data.timings += (placed(_renumbered_timing(row, signature, kernel), owner, choice) for row in rows)
    data.signatures = [msgpack.decode(detail.contents[key], type=Signature) for key in signatures]
    data.sources = [msgpack.decode(detail.contents[key], type=str) for key in sources]
    data.kernel_names = [msgpack.decode(detail.contents[key], type=str) for key in kernels]
