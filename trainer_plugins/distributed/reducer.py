"""Brings each rank's report of a capture to rank 0, through the job's store, while training goes on."""

import atexit
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from trainer_plugins.distributed.connection import Connection, Store, StoreError
from trainer_plugins.distributed.exchange import Exchange, Seat
from trainer_plugins.distributed.mailbox import Mailbox
from trainer_plugins.report.format import ReportData
from trainer_plugins.report.merge import finish
from trainer_plugins.report.merge.rank_set import RankSet

# Captures that wait for a silent rank hold their summaries. Past this many, the oldest stops waiting.
MAX_PENDING = 32
_POLL_S = (0.005, 0.25)
_MIN_PATIENCE_S = 2.0

_couriers: "WeakKeyDictionary[Any, Courier]" = WeakKeyDictionary()


def open_reducer(timeout: float, warn: Callable[[str], None]) -> "Reducer | None":
    """A reducer for one profiler, or None unless this process is one of several ranks."""
    import torch.distributed as dist

    # A fake process group has a size, but no other ranks.
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() < 2 or dist.get_backend() == "fake":
        return None
    group = dist.group.WORLD
    if group not in _couriers:
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.distributed_c10d._get_default_store()
        _couriers[group] = Courier(store, dist.get_rank(), dist.get_world_size(), attempt)
    return Reducer(_couriers[group], timeout, warn)


@dataclass
class _Errand:
    exchange: Exchange
    reducer: "Reducer"
    deliver: Callable[[ReportData], None] | None
    note: str | None = None


class Reducer:
    """One profiler's use of the job's store. `warn` is called from background threads, and must not raise."""

    def __init__(self, courier: "Courier", timeout: float, warn: Callable[[str], None]) -> None:
        self.rank, self.world_size = courier.seat.mailbox.rank, courier.seat.world_size
        self.timeout = timeout
        self.warn = cache(warn)  # A store that stays away would otherwise be reported at every capture.
        self._courier: Courier | None = courier
        self._serial = courier.join(self)
        self._process = os.getpid()
        atexit.register(self.close)

    def submit(self, step: int, data: ReportData | None, deliver: Callable[[ReportData], None]) -> None:
        """Hand in this rank's report, or None if its capture failed, and return at once.

        On rank 0 a background thread calls `deliver` with each merged report, in the order of submission.
        """
        if self._courier is not None:
            exchange = Exchange(self._courier.seat, step, self._serial, data, time.monotonic(), self.timeout)
            self._courier.add(_Errand(exchange, self, deliver if self.rank == 0 else None))

    def close(self, within: float | None = None) -> None:
        """Wait for what was submitted: for a silent rank as long as the timeout says, or only `within` seconds."""
        courier, self._courier = self._courier, None
        atexit.unregister(self.close)
        if courier is not None and os.getpid() == self._process:  # A forked child has none of the threads.
            courier.leave(self, within)


class Courier:
    """Runs the exchanges of all profilers of one process, on a thread that lives while any of them is open."""

    def __init__(self, store: Store, rank: int, world_size: int, attempt: str = "0") -> None:
        self._connection = Connection(store)
        self.seat = Seat(Mailbox(self._connection, rank, attempt), world_size)
        self._changed = threading.Condition()
        self._reducers: list[Reducer] = []
        self._errands: list[_Errand] = []
        self._serials = count()
        self._thread: threading.Thread | None = None

    def join(self, reducer: Reducer) -> int:
        with self._changed:
            self._reducers.append(reducer)
            self._connection.patience = max(_MIN_PATIENCE_S, reducer.timeout)
            if self._thread is None:
                self._start()
            return next(self._serials)

    def _start(self) -> None:
        self._connection.start()
        self._thread = threading.Thread(target=self._run, name="layers-ranks", daemon=True)
        self._thread.start()

    def add(self, errand: _Errand) -> None:
        with self._changed:
            self._errands.append(errand)
            for oldest in self._errands[:-MAX_PENDING]:
                oldest.exchange.wind_up(limit=0)
            self._changed.notify_all()

    def leave(self, reducer: Reducer, within: float | None) -> None:
        def own() -> list[Exchange]:
            return [errand.exchange for errand in self._errands if errand.reducer is reducer]

        with self._changed:
            try:
                now = time.monotonic()
                for exchange in own():
                    exchange.wind_up(math.inf if within is None else now + within)
                longest = max((exchange.longest for exchange in own()), default=0) if within is None else within
                # Waiting on the store has limits of its own. This one is for a disk that hangs in `deliver`.
                if not self._changed.wait_for(lambda: not own(), longest + self._connection.patience + 30):
                    reducer.warn("A report was still being merged or written when the profiler closed.")
            finally:
                self._reducers.remove(reducer)
                thread = None if self._reducers else self._thread
                self._changed.notify_all()
        if thread is not None:
            thread.join(_MIN_PATIENCE_S)

    def _run(self) -> None:
        self._sweep()
        while errands := self._next_round():
            self._serve(errands)
        self._sweep()
        with self._changed:
            self._connection.stop()
            self._thread = None
            if self._reducers:  # One opened while this thread was leaving.
                self._start()

    def _next_round(self) -> list[_Errand]:
        """Wait for work, and between rounds for a tenth of the time that the youngest exchange has taken so far."""
        with self._changed:
            self._errands = [errand for errand in self._errands if not errand.exchange.is_done or errand.deliver]
            self._changed.notify_all()
            if self._errands:
                age = time.monotonic() - self._errands[-1].exchange.started
                self._changed.wait(min(max(age / 10, _POLL_S[0]), _POLL_S[1]))
            self._changed.wait_for(lambda: self._errands or not self._reducers)
            return list(self._errands) if self._reducers else []

    def _sweep(self) -> None:
        with suppress(StoreError):  # The next capture reports it.
            self.seat.mailbox.sweep()

    def _serve(self, errands: list[_Errand]) -> None:
        busy_steps = set()
        for errand in errands:
            # Two captures of one step use the same keys, so they take turns.
            if not errand.exchange.is_done and errand.exchange.step not in busy_steps:
                busy_steps.add(errand.exchange.step)
                self._advance(errand, errands)
        for errand in errands:
            if not errand.exchange.is_collected:
                break
            if errand.deliver is not None:
                self._deliver(errand, errand.deliver)

    def _advance(self, errand: _Errand, errands: list[_Errand]) -> None:
        exchange, reducer = errand.exchange, errand.reducer
        try:
            self.seat.mailbox.sweep()
            exchange.advance(time.monotonic())
        except Exception as error:
            cause = f"The job's store {error}" if isinstance(error, StoreError) else f"Merging failed ({error!r})"
            self._fail(errands, cause)
            return
        if exchange.is_done and exchange.went_unread:
            reducer.warn(
                f"Rank {reducer.rank}'s capture of step {exchange.step} is in no report: nobody collected it. "
                "Capture the same steps on every rank, or raise timeout."
            )
        if exchange.is_done and exchange.unreadable:
            reducer.warn(
                f"What {RankSet.of(exchange.unreadable)} sent for step {exchange.step} could not be read. "
                "Install the same version of trainer-plugins on every rank."
            )

    def _fail(self, errands: list[_Errand], cause: str) -> None:
        """End every exchange under way. Their keys are then nobody's, and the next sweep deletes them."""
        self.seat.mailbox.abandon()
        for errand in errands:
            exchange = errand.exchange
            if not exchange.is_done and (errand.deliver or errand.reducer.rank):
                errand.note = f"{cause}, so some ranks could not report."
                errand.reducer.warn(f"{cause}. Training goes on, but reports lack ranks until it works again.")
            with suppress(Exception):  # Rank 0's own summary may be what failed.
                exchange.give_up()

    def _deliver(self, errand: _Errand, deliver: Callable[[ReportData], None]) -> None:
        exchange = errand.exchange
        try:
            if exchange.summary.records:
                data = finish(exchange.summary, self.seat.world_size)
                if errand.note:
                    data.notes.insert(0, errand.note)
                deliver(data)
        except Exception as error:
            errand.reducer.warn(f"The ranks' captures of step {exchange.step} could not be merged: {error!r}")
        finally:
            errand.deliver = None
