"""Finds the layer that made an autograd node, from the node's sequence number."""

from array import array
from bisect import bisect_right

from trainer_plugins.report.format import UNKNOWN


class Origins:
    """For each thread, which layer was running while the autograd counter had each value."""

    def __init__(self) -> None:
        self._threads: dict[int, tuple[array[int], list[str], array[int]]] = {}

    def mark(self, thread: int, sequence: int, layer: str, time: int) -> None:
        """Nodes that `thread` numbers from `sequence` on belong to `layer`."""
        if thread not in self._threads:
            self._threads[thread] = (array("q"), [], array("q"))
        numbers, layers, times = self._threads[thread]
        # A number is only used up by a node, so of all that saw it, the last made that node.
        while numbers and numbers[-1] >= sequence:
            numbers.pop(), layers.pop(), times.pop()
        numbers.append(sequence)
        layers.append(layer)
        times.append(time)

    def layer_of(self, sequence: int, thread: int | None, default_thread: int) -> str:
        """The maker of a node. Without its `thread`, that is the thread which saw the number last."""
        if thread is None:
            thread = default_thread if len(self._threads) == 1 else self._last_to_see(sequence, default_thread)
        if thread not in self._threads:
            return UNKNOWN
        numbers, layers, _ = self._threads[thread]
        index = bisect_right(numbers, sequence) - 1
        return layers[index] if index >= 0 else UNKNOWN

    def _last_to_see(self, sequence: int, default_thread: int) -> int:
        seen = []
        for thread, (numbers, _, times) in self._threads.items():
            index = bisect_right(numbers, sequence) - 1
            if index >= 0 and numbers[index] == sequence:
                seen.append((times[index], thread))
        return max(seen)[1] if seen else default_thread
