"""One rank's part in reducing one capture: collect the summaries from below, then pass them up.

An exchange has no thread and no clock of its own. Each call of `advance` does what can be done at that time.
"""

import math
from dataclasses import dataclass, field

from trainer_plugins.distributed import tree
from trainer_plugins.distributed.mailbox import Header, Mailbox
from trainer_plugins.report.format import ReportData
from trainer_plugins.report.merge import summary as summaries

# Time for a rank to merge and post after its own deadline.
MERGE_GRACE_S = 5.0
# Time for the ranks below to notice that their letters were read. Rank 0 may take the store down when it leaves.
CLEARING_GRACE_S = 2.0


@dataclass
class Seat:
    """A rank's place in its job, which all its profilers share.

    Letters are found by step, so that ranks agree on them even if one has skipped a capture. Two profilers can
    capture the same step, though. `overdue` has, by step, the serial of the last profiler that went without a rank's
    letter and the ranks it went without: a letter with that serial may be the late one.
    """

    mailbox: Mailbox
    world_size: int
    overdue: dict[int, tuple[int, frozenset[int]]] = field(default_factory=dict)


class Exchange:
    """`data` is None if this rank's capture failed. `summary` grows to cover every rank that was heard from."""

    def __init__(self, seat: Seat, step: int, serial: int, data: ReportData | None, now: float, timeout: float) -> None:
        self.step = step
        self.serial = serial
        self.started = now
        self.summary = summaries.Summary()
        self.is_collected = self.is_done = self.went_unread = False
        self.unreadable: list[int] = []
        self._seat, self._data, self._timeout = seat, data, timeout
        self._rank, self._subject = seat.mailbox.rank, f"step-{step}"
        self._awaited = list(tree.children(self._rank, seat.world_size))
        self._silent: set[int] = set()
        self._doubtful: dict[int, bytes] = {}
        self._taken: list[Header] = []
        self._begun = False
        self._collected_at = self._limit = math.inf
        # The parent may be a timeout behind this rank, and each rank above that stands in for it another.
        self._hold = (tree.depth(self._rank) + 1) * timeout

    @property
    def longest(self) -> float:
        """The most seconds that the exchange takes from its start, while the store answers."""
        below = tree.height(self._rank, self._seat.world_size)
        return below * (self._timeout + MERGE_GRACE_S) + self._hold + CLEARING_GRACE_S

    def wind_up(self, limit: float) -> None:
        """Training is over: wait no longer than needed, and not past the time `limit`."""
        self._hold = tree.depth(self._rank) * self._timeout
        self._limit = min(self._limit, limit)

    def advance(self, now: float) -> None:
        mailbox = self._seat.mailbox
        if not self._begun:
            self._begun = True
            if self._rank and self._awaited:
                mailbox.post(self._subject, self.serial)
        self._add_own()
        if not self.is_collected:
            self._collect(now)
            if self._awaited:
                return
            self._end_collecting()
            self._collected_at = now
            if self._rank:
                mailbox.post(self._subject, self.serial, summaries.encode(self.summary))
                self.summary = summaries.Summary()
            return
        if self._rank:
            self.went_unread = mailbox.headers(self._subject, [self._rank])[0] is not None
            if self.went_unread and now < min(self._collected_at + self._hold, self._limit):
                return
            mailbox.withdraw(self._subject)
        else:
            self._taken = [header for header in self._taken if not mailbox.is_cleared(header)]
            if self._taken and now < self._collected_at + CLEARING_GRACE_S:
                return
        self.is_done = True

    def give_up(self) -> None:
        """The store is gone: make do with what has arrived."""
        self.is_done = True
        if not self.is_collected:
            self._silent.update(self._awaited)
            self._end_collecting()
            self._add_own()

    def _add_own(self) -> None:
        data, self._data = self._data, None
        if data is not None:
            self.summary = summaries.combine(self.summary, summaries.summarise(data))

    def _add(self, rank: int, payload: bytes) -> None:
        try:
            theirs = summaries.decode(payload)
        except ValueError:
            self.unreadable.append(rank)
        else:
            self.summary = summaries.combine(self.summary, theirs)

    def _collect(self, now: float) -> None:
        seat, asked, self._awaited = self._seat, self._awaited, []
        try:
            while asked:
                adopted: list[int] = []
                for rank, header in zip(list(asked), seat.mailbox.headers(self._subject, asked), strict=True):
                    if not self._receive(rank, header):
                        if now < self._deadline(rank, header):
                            self._awaited.append(rank)
                        elif rank not in self._doubtful:
                            self._silent.add(rank)
                            adopted += tree.children(rank, seat.world_size)
                    asked.remove(rank)
                asked = adopted
        finally:
            self._awaited += asked

    def _deadline(self, rank: int, header: Header | None) -> float:
        """A silent rank gets one timeout. One that says it is collecting gets one more for each level below it."""
        levels = 0 if header is None else tree.height(rank, self._seat.world_size)
        return min(self.started + self._timeout + levels * (self._timeout + MERGE_GRACE_S), self._limit)

    def _receive(self, rank: int, header: Header | None) -> bool:
        """Take a rank's letter if it is there, and say whether that settles the rank."""
        if header is None or not header.chunks:
            return False
        if (payload := self._seat.mailbox.take(self._subject, rank, header)) is None:
            return False
        self._taken.append(header)
        serial, ranks = self._seat.overdue.get(self.step, (None, frozenset()))
        if rank in ranks and header.serial == serial != self.serial:
            # Either the rank is late with the earlier capture, and another letter follows, or it never made that one.
            self._doubtful[rank] = payload
            return False
        self._doubtful.pop(rank, None)
        self._add(rank, payload)
        return True

    def _end_collecting(self) -> None:
        self.is_collected = True
        while self._doubtful:
            self._add(*self._doubtful.popitem())
        self._seat.overdue.pop(self.step, None)
        if self._silent:
            self._seat.overdue[self.step] = (self.serial, frozenset(self._silent))
