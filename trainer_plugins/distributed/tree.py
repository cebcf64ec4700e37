"""The tree that summaries travel up. Rank 0 is its root, and no rank hears from more than `FAN_OUT` others."""

FAN_OUT = 16


def children(rank: int, world_size: int) -> range:
    first = FAN_OUT * rank + 1
    return range(first, min(first + FAN_OUT, world_size))


def height(rank: int, world_size: int) -> int:
    """The number of levels below a rank."""
    below = children(rank, world_size)
    return 1 + height(below[0], world_size) if below else 0


def depth(rank: int) -> int:
    """The number of levels above a rank."""
    return 1 + depth((rank - 1) // FAN_OUT) if rank else 0
