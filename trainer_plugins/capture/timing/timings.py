"""What the timed steps found: reads each stopped recording, and feeds the usable steps to attribution."""

from collections.abc import Callable

from trainer_plugins.attribution.events import SCOPE, Events, Span, Stretch
from trainer_plugins.attribution.memory import MemoryLog, MemoryUse, replay
from trainer_plugins.attribution.outlines import Margins
from trainer_plugins.attribution.sweep import Attribution, OpTimes
from trainer_plugins.attribution.waits import add_unseen_collectives
from trainer_plugins.capture import private
from trainer_plugins.capture.timing.devices import Devices
from trainer_plugins.capture.timing.kineto import Earlier, Reader
from trainer_plugins.capture.timing.recording import Recording
from trainer_plugins.costs import is_composite
from trainer_plugins.report.format import DATA, OUTSIDE, Owner

# A layer's kernels did other work if their time doubled or halved, by more than this share of the step's.
_TELLING_SHARE = 0.02


class Timings:
    """`kept` has each usable step's nanoseconds by the host's clock, and `fetches` those that no recording saw."""

    def __init__(self, check: Callable[[Events], None] | None, *, export: bool) -> None:
        self.totals = Attribution(is_composite, live=True)
        self.kept: dict[int, int] = {}
        self.outlined: set[int] = set()
        self.memory: list[MemoryUse] = []
        self.devices = Devices()
        self.recordings: list[Events] = []
        self.fetches: list[Stretch] = []
        self.unfed: list[tuple[Recording, Events]] = []
        self.waited_ns = 0
        self._check, self._export = check, export
        self.margins: list[Margins] | None = None
        self._earlier = Earlier()
        self._filled = 0
        self._fed: set[int] = set()
        self._in_memory: set[int] = set()
        self.memory_is_of_failed = False

    def read(self, recording: Recording, *, op_sequences: bool) -> Reader | None:
        """None if the recording is an outline that does not match the step before it."""
        reader = recording.read(op_sequences=op_sequences, margins=self.margins, earlier=self._earlier)
        if reader is not None:
            # On an accelerator an outline has several steps, and those have no hooks to need margins for.
            if recording.detail.has_ops and recording.inventory.device.type == "cpu":
                self.margins = reader.margins
            self.waited_ns += recording.waited_ns
            self.devices.add(reader.events, reader.peaks)
            if (backend := private.host_backend()) is not None:
                add_unseen_collectives(reader.events.spans, backend)
            self.unfed.append((recording, reader.events))
        return reader

    def fill_outlines(self, counted: OpTimes) -> None:
        """Give the outlined steps their ops: the `counted` step's, or else those of the other steps so far."""
        if missing := len(self.outlined & self.kept.keys()) - self._filled:
            self._filled += missing
            if counted:
                self.totals.add_counted_step(counted, missing)
            else:
                fed = len(self._fed & self.kept.keys())
                self.totals.scale_ops(fed / max(1, fed - missing))

    def unlike_layers(self) -> list[str]:
        """Those whose work on the device shows that the outlined steps did not repeat the first after all."""
        if not (self.totals.has_device_work and (outlined := self.outlined & self.kept.keys())):
            return []
        first, layers = self.totals.steps[min(self.kept)], dict[str, None]()
        least = _TELLING_SHARE * sum(first.device.values())
        for later in map(self.totals.steps.__getitem__, sorted(outlined)):
            for owner in first.kernels | later.kernels:
                short, long = sorted(step.device.get(owner, 0) for step in (first, later))
                if first.kernels.get(owner) != later.kernels.get(owner) or long - short > max(short, least):
                    layers[owner[0]] = None
        return list(layers)

    def lose(self, steps: set[int]) -> None:
        self.kept = {step: wall for step, wall in self.kept.items() if step not in steps}

    def forget_fetches(self, step: int) -> None:
        """What was fetched before this step turned out to be for an evaluation."""
        self.fetches = [fetch for fetch in self.fetches if fetch.step < step]
        for recording, _ in self.unfed:
            recording.parts = [part for part in recording.parts if part.step < step]

    def feed(self, *, with_memory: bool) -> None:
        read, self.unfed = self.unfed, []
        self._fed.update(self.kept)
        fetches, self.fetches = [fetch for fetch in self.fetches if fetch.step in self.kept], []
        for recording, events in read:
            recording.add_stretches(events, list(self.kept))
        for fetch in fetches:
            # A fetch among the micro-batches that are left out is part of their recording, or it would count twice.
            around = next((events for _, events in read if _is_inside(fetch, events.stretches)), None)
            events = around or Events(thread=0)
            events.stretches.append(fetch)
            events.spans.append(Span(SCOPE, DATA, events.thread, fetch.start, fetch.end, layer=OUTSIDE, phase=DATA))
            if around is None:
                self._feed_one(events, None)
        for recording, events in read:
            if events.stretches:
                if self._check is not None:
                    self._check(events)
                self._feed_one(events, recording if with_memory else None)

    def _feed_one(self, events: Events, whole: Recording | None) -> None:
        log = self.totals.feed(events)
        if whole is not None and log is not None:
            log.existing = whole.existing
            # A step's fetch can be in another recording than the rest of it.
            use, steps = _replay(log, events), {stretch.step for stretch in events.stretches}
            use.steps, self._in_memory = len(steps - self._in_memory), self._in_memory | steps
            self.memory.append(use)
        if self._export:
            self.recordings.append(events)

    def take_memory_of_failed(self, step: int) -> Owner | None:
        """Keep only the memory of a step that did not finish. Returns the last autograd node that it began."""
        if not self.unfed:
            return None
        recording, events = self.unfed[-1]
        recording.add_stretches(events, [*self.kept, step])
        scratch = Attribution(is_composite, live=True)
        if (log := scratch.feed(events)) is not None and recording.detail.has_memory:
            log.existing = recording.existing
            self.memory, self.memory_is_of_failed = [_replay(log, events)], True
        return scratch.last_node


def _replay(log: MemoryLog, events: Events) -> MemoryUse:
    """With its steps numbered as the window numbers them."""
    use, steps = replay(log), sorted({stretch.step for stretch in events.stretches})
    use.peak_step = steps[min(use.peak_step, len(steps) - 1)] if steps else 0
    return use


def _is_inside(fetch: Stretch, stretches: list[Stretch]) -> bool:
    return any(other.end <= fetch.start for other in stretches) and any(fetch.end <= other.start for other in stretches)
