"""Notes where the training thread is once a step is overdue, and says so when it is stuck."""

import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable
from contextlib import closing

from msgspec.structs import replace

from trainer_plugins import signals
from trainer_plugins.capture.owners.names import LayerNames
from trainer_plugins.logs import logger
from trainer_plugins.monitor import stack
from trainer_plugins.monitor.alarm import Alarm
from trainer_plugins.monitor.batches import ShapeItems
from trainer_plugins.monitor.monitor import TRAINERS, Monitor
from trainer_plugins.report import units
from trainer_plugins.report.format import COMMUNICATION
from trainer_plugins.report.record import DATA, EVALUATION, NOT_KNOWN, PROFILING, SAVING, Header, Look, Step
from trainer_plugins.report.whereabouts import whereabouts

MOST_LOOKS, MOST_AT_ONE_PLACE, _FEW = 256, 32, 4
# The newest looks are never dropped, or a trouble that begins late would not get a foothold.
_NEWEST = 32
_RECENT_STEPS = 32
_LEAST_OVERDUE_NS, _SLACK_NS = 50_000_000, 20_000_000
_LONGEST_SLEEP_NS = 1_000_000_000
# More steps than end during one sleep, unless they take under 0.1 ms.
_KEPT_ENDS = 512
_EXCUSED = (EVALUATION, SAVING, PROFILING)

_keeping = threading.Lock()


def look_at(monitor: Monitor) -> Look:
    """Where the training thread is now. From any thread."""
    return _look(monitor, stack.names_of(monitor.model))[0]


def _look(monitor: Monitor, names: LayerNames) -> tuple[Look, bool]:
    """Also whether the thread is idle."""
    clock = monitor.clock
    step, activity, last_end = clock.step + (not clock.in_step), clock.activity, clock.last_end
    position = stack.position_of(clock.thread, names)
    phase = DATA if activity == DATA else position.phase
    look = Look(
        step=step,
        late_us=(sum(clock.totals().values()) if last_end is None else clock.now() - last_end) // 1000,
        activity=position.activity or activity,
        phase=phase,
        layer=position.layer,
        source=position.source,
        waiting=phase == COMMUNICATION or monitor.is_waiting(),
        rank=monitor.rank,
    )
    return look, position.idle


def settle(monitor: Monitor) -> None:
    """Bring `header.looks` up to the steps that have ended. From any thread."""
    for part in monitor.parts:
        if isinstance(part, Lookout):
            part.confirm()


def _place(look: Look) -> tuple[object, ...]:
    return look.activity, look.phase, look.layer, look.source, look.waiting, look.stuck, look.rank


def keep(header: Header, *new: Look, instead: Callable[[Look], bool] = lambda look: False) -> None:
    """Add looks, from any thread. One at the same step and place replaces the earlier, as all do those `instead`."""
    with _keeping:
        looks = [look for look in header.looks if not instead(look)]
        for look in new:
            place = _place(look)
            looks = [*(other for other in looks if other.step != look.step or _place(other) != place), look]
            same = [index for index, other in enumerate(looks) if _place(other) == place]
            if len(same) > MOST_AT_ONE_PLACE:  # A place keeps its first looks and its latest.
                del looks[same[MOST_AT_ONE_PLACE // 4]]
            if len(looks) > MOST_LOOKS:
                del looks[_least_telling(looks)]
        header.looks = looks


def _least_telling(looks: list[Look]) -> int:
    """A place that was seen once goes first, and those that recur are thinned to a few looks before any is lost."""
    places, lost = list(map(_place, looks)), Counter[object]()
    counts = Counter(places)
    for place, look in zip(places, looks, strict=True):
        lost[place] += look.late_us

    def worth(index: int) -> tuple[bool, bool, bool, int]:
        count = counts[places[index]]
        return looks[index].stuck, count > 1, count <= _FEW, lost[places[index]]

    return min(range(len(looks) - _NEWEST), key=worth)


class Lookout:
    """A listener of the step clock and a part of the monitor. Each step that ends puts off the waking of its thread.

    It starts before the first step does, since the first fetch can hang too.
    """

    def __init__(self, monitor: Monitor) -> None:
        self._monitor, self._clock = monitor, monitor.clock
        self._names: LayerNames | None = None
        self._recent_us: deque[int] = deque(maxlen=_RECENT_STEPS)
        self._ended = (0, 0)
        self._ends: deque[int] = deque(maxlen=_KEPT_ENDS)
        self._again = (-1, 0)
        self._unsure: tuple[Look, int, int] | None = None
        self._progress: object = None
        self._progress_at = 0
        self._glimpse: Look | None = None
        self._stuck: Look | None = None
        self._stuck_step: int | None = None
        self._alarm, self._patience_ns = Alarm(), 0
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self._alarm = Alarm()
        self._alarm.use_kernel_timer()
        self._thread = signals.background("trainer-plugins-look", _run, weakref.ref(self), self._alarm)
        self._thread.start()

    def join(self, monitor: Monitor) -> "Lookout":
        """At the first step. A profiler that was made before a fork has lost its thread."""
        if self._thread is not None and not self._thread.is_alive():
            self.start()
        return self

    def close(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None and thread is not threading.current_thread():
            self._alarm.set(0)
            thread.join(1.0)
            self.confirm()
            if self._stuck is not None and self._clock.step + (not self._clock.in_step) > self._stuck.step:
                self._goes_on(self._stuck)

    # On the training thread

    def step_ends(self, micro_batches: int | None) -> None:
        spent = self._clock.spent
        self._ended = self._clock.last_end or 0, spent[EVALUATION] + spent[SAVING] + spent[PROFILING]
        self._ends.append(self._ended[0])
        # A forked child's record is over, and its alarm is still its parent's.
        if self._patience_ns and self._unsure is None and self._stuck is None and not self._monitor.is_over:
            self._alarm.set(self._patience_ns)

    def row(self, row: Step, shapes: ShapeItems) -> None:
        if row.step_us != NOT_KNOWN and not row.captured:
            self._recent_us.append(row.step_us + row.other_us)
            if len(self._recent_us) < _RECENT_STEPS:
                self.tick()
                if len(self._recent_us) == 2:
                    self._alarm.set(0)

    def step_begins(self) -> None: ...

    def step_is_cut_short(self, cause: BaseException | str) -> None: ...

    def pauses(self) -> None: ...

    def resumes(self) -> None: ...

    # On any thread

    def tick(self) -> None:
        self._patience_ns = min(self._overdue_ns(), self._stuck_round_ns(), _LONGEST_SLEEP_NS)

    def _overdue_ns(self) -> int:
        """How long after a step's end the next is overdue."""
        if len(recent := sorted(self._recent_us.copy())) < 2:
            return _LONGEST_SLEEP_NS
        return max(_LEAST_OVERDUE_NS, 1250 * recent[(len(recent) - 1) * 3 // 4] + _SLACK_NS)

    def _stuck_round_ns(self) -> int:
        return max(round(self._monitor.options.stuck_after * 1e9) // 16, 1_000_000)

    # On its own thread

    def check(self) -> int:
        """Look if it is time to, and return the nanoseconds until it next could be."""
        self.tick()
        sleep_ns = self._check_overdue()
        self._check_stuck()
        return min(sleep_ns, self._stuck_round_ns(), _LONGEST_SLEEP_NS)

    def _look(self) -> tuple[Look, bool]:
        if self._names is None:
            self._names = stack.names_of(self._monitor.model)
        return _look(self._monitor, self._names)

    def _check_overdue(self) -> int:
        clock, recent, ended = self._clock, sorted(self._recent_us.copy()), self._ended
        if len(recent) < 2:
            return _LONGEST_SLEEP_NS
        # No sleep is longer than this, since the running step may end and the next one stall.
        pause = self._overdue_ns()
        due = self._again[1] if self._again[0] == ended[0] else pause
        totals = clock.totals()
        late = clock.now() - ended[0] - (sum(totals[activity] for activity in _EXCUSED) - ended[1])
        self.confirm()
        if clock.activity in _EXCUSED or self._monitor.recorder.captured:
            return pause
        if late < due or self._unsure is not None:
            return pause if late >= due else min(pause, due - late)
        (look, idle), usual = self._look(), 1000 * recent[(len(recent) - 1) // 2]
        now, self._again = clock.now(), (ended[0], 2 * late)
        if ended == self._ended and not (idle and self._has_left_loop()):
            self._unsure = look, now, now + usual
        return pause

    def confirm(self) -> None:
        """A step that ends within a usual step of a look may have been past its delay, and the place innocent."""
        if (unsure := self._unsure) is not None:
            look, taken_at, sure_at = unsure
            end = next((end for end in self._ends.copy() if end >= taken_at), None)
            if (end or self._clock.now()) >= sure_at:
                keep(self._monitor.header, look)
            elif end is None:
                return
            if self._unsure is unsure:
                self._unsure = None

    def _has_left_loop(self) -> bool:
        """For a thread that is idle, as in a notebook where nobody closed the profiler. A trainer closes it."""
        return self._clock.is_adrift and self._monitor.header.host not in TRAINERS

    def _check_stuck(self) -> None:
        monitor, clock = self._monitor, self._clock
        limit, now = round(monitor.options.stuck_after * 1e9), clock.now()
        aside = clock.activity if clock.activity in (EVALUATION, SAVING) else None
        progress = clock.last_end, clock.in_step, aside, monitor.fetches if aside or not clock.in_step else None
        if progress != self._progress or (clock.step < 0 and clock.is_adrift):
            if self._stuck is not None and monitor.header.error is None:
                self._goes_on(self._stuck)
            self._progress, self._progress_at, self._glimpse, self._stuck = progress, now, None, None
        elif self._stuck is None and now - self._progress_at >= limit // 2:
            look, idle = self._look()
            before, self._glimpse = self._glimpse or look, look
            # An evaluation whose batches come from no loader still moves through the model.
            evaluates = (aside or clock.is_adrift) and (look.layer, before.layer) != (None, None)
            if (evaluates and _place(look) != _place(before)) or (idle and self._has_left_loop()):
                self._progress_at, self._glimpse = now, None
            elif now - self._progress_at >= limit and look.step != self._stuck_step and not monitor.header.error:
                self._is_stuck(replace(look, stuck=True), now - self._progress_at)

    def _is_stuck(self, look: Look, for_ns: int) -> None:
        monitor = self._monitor
        self._stuck, self._stuck_step = look, look.step
        monitor.take_place()
        look.rank = monitor.rank
        keep(monitor.header, look)
        if self._speaks(look):
            who = f" on rank {look.rank}" if monitor.header.world_size > 1 else ""
            logger.warning(
                f"Step {look.step} is stuck{who}: no progress for {units.duration(for_ns / 1000)}, "
                f"{whereabouts(look)}. The job is left running. If this is normal, raise stuck_after."
            )
        for tell in monitor.on_stuck:
            tell(look)
        monitor.write_now()

    def _goes_on(self, look: Look) -> None:
        self._stuck = None
        if self._speaks(look):
            lasted = units.duration((self._clock.now() - self._progress_at) / 1000)
            logger.warning(f"Step {look.step} is no longer stuck: training went on after {lasted}.")
        self._monitor.write_soon()

    @staticmethod
    def _speaks(look: Look) -> bool:
        """Rank 0 speaks for all those that only wait."""
        return not (look.rank and look.waiting)


def _run(reference: "weakref.ref[Lookout]", alarm: Alarm) -> None:
    """Holds the lookout only during a round, so that a profiler which is never closed does not keep its model."""
    with closing(alarm):
        while (lookout := reference()) is not None and lookout._thread is not None and not lookout._monitor.is_over:
            try:
                alarm.set(lookout.check())
            except Exception as error:
                lookout._monitor.drop(lookout, error)
                return
            if lookout._thread is None:  # It was closed during this round, which has put off that alarm.
                return
            del lookout
            alarm.wait()


def watch(monitor: Monitor) -> Lookout:
    """Start looking out for a monitor's steps."""
    (lookout := Lookout(monitor)).start()
    monitor.clock.listeners.append(lookout)
    monitor.part_makers.append(lookout.join)
    return lookout
