"""Sums and extremes of a table of numbers over ranks, exact in any order of merging."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import Struct, field

if TYPE_CHECKING:
    Array = np.ndarray[Any, Any]
else:  # msgspec needs the plain class to find its decoding hook.
    Array = np.ndarray

Key = tuple[str, str]

# Float addition rounds, so its result depends on the order. Cut at fixed binary places, each value becomes limbs of
# 32 bits, and a float holds the sum of two million such limbs exactly.
_LIMB_BITS = 32


def _nothing() -> Array:
    return np.zeros((0, 0))


class Table(Struct, array_like=True):
    """Arrays of `rows` × `columns`. `count` says how many ranks gave a value; where none did, extremes are NaN."""

    rows: list[Key] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    count: Array = field(default_factory=_nothing)
    low: Array = field(default_factory=_nothing)
    high: Array = field(default_factory=_nothing)
    high_rank: Array = field(default_factory=_nothing)
    limbs: dict[int, Array] = field(default_factory=dict)

    def total(self) -> Array:
        return sum((self.limbs[place] for place in sorted(self.limbs)), np.zeros(self.count.shape))


def table_of(rows: Mapping[Key, Mapping[str, Any]], columns: Sequence[str], rank: int) -> Table:
    """One rank's table. A value that is absent, None or not finite is no value."""
    keys, names = sorted(rows), sorted(columns)
    values = np.array([list(map(rows[key].get, names)) for key in keys], dtype=float).reshape(len(keys), len(names))
    known = np.isfinite(values)
    values = np.where(known, values + 0.0, np.nan)  # Adding zero turns -0.0, which ties with 0.0, into it.
    limbs, rest = {}, np.where(known, values, 0.0)
    while rest.any():
        place = (int(np.frexp(np.abs(rest).max())[1]) - 1) // _LIMB_BITS * _LIMB_BITS
        limbs[place] = np.ldexp(np.trunc(np.ldexp(rest, -place)), place)
        rest = rest - limbs[place]
    return Table(keys, names, known.astype(np.int32), values, values, np.full(values.shape, rank, np.int32), limbs)


def widened(table: Table, rows: list[Key], columns: list[str]) -> Table:
    """The same values among more rows and columns, or in another order."""
    if table.rows == rows and table.columns == columns:
        return table
    row_of = {key: index for index, key in enumerate(rows)}
    column_of = {name: index for index, name in enumerate(columns)}
    where = np.ix_([row_of[key] for key in table.rows], [column_of[name] for name in table.columns])

    def placed(values: Array, filler: float) -> Array:
        wide = np.full((len(rows), len(columns)), filler, np.int32 if isinstance(filler, int) else float)
        wide[where] = values
        return wide

    return Table(
        rows,
        columns,
        placed(table.count, 0),
        placed(table.low, np.nan),
        placed(table.high, np.nan),
        placed(table.high_rank, 0),
        {place: placed(limb, 0.0) for place, limb in table.limbs.items()},
    )


def joined(left: Table, right: Table) -> Table:
    """The table of both sets of ranks. Of equal maxima the lower rank's counts."""
    rows = left.rows if left.rows == right.rows else sorted({*left.rows, *right.rows})
    columns = sorted({*left.columns, *right.columns})
    a, b = widened(left, rows, columns), widened(right, rows, columns)
    a_leads = (b.count == 0) | (a.high > b.high) | ((a.high == b.high) & (a.high_rank < b.high_rank))
    limbs = {**a.limbs, **b.limbs} | {place: a.limbs[place] + b.limbs[place] for place in a.limbs.keys() & b.limbs}
    return Table(
        rows,
        columns,
        a.count + b.count,
        np.fmin(a.low, b.low),
        np.fmax(a.high, b.high),
        np.where(a_leads, a.high_rank, b.high_rank),
        limbs,
    )
