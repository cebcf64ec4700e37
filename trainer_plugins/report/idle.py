"""Condenses where the host was while the device was idle into the few places that a report keeps."""

from collections import defaultdict
from collections.abc import Iterable

from trainer_plugins.report.folding import pattern
from trainer_plugins.report.format import IdlePlace

_KEPT = 8


def longest(places: Iterable[IdlePlace]) -> list[IdlePlace]:
    """The longest, with a block's copies as one, and then the rest of each phase. The sum does not change."""
    groups = defaultdict(list)
    for place in places:
        groups[place.layer and pattern(place.layer), place.phase].append(place)
    folded = []
    for group in groups.values():
        idle_us, first = sum(place.idle_us for place in group), max(group, key=lambda place: place.idle_us)
        own_us = sum(place.idle_us for place in group if place.layer == first.layer)
        # A copy that has nearly all of the time is named alone.
        has_copies = first.has_copies or own_us < 0.8 * idle_us
        steady_us = sum(place.steady_us for place in group if place.layer == first.layer)
        folded.append(IdlePlace(first.layer, first.phase, idle_us, has_copies, steady_us))
    kept: list[IdlePlace] = []
    rest: dict[str, float] = defaultdict(float)
    for place in sorted(folded, key=lambda place: -place.idle_us):
        if place.layer is not None and len(kept) < _KEPT:
            kept.append(place)
        else:
            rest[place.phase] += place.idle_us
    return [place for place in (*kept, *(IdlePlace(None, *each) for each in rest.items())) if place.idle_us > 0]
