"""The device waits for the host, for longer than the other findings explain."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from trainer_plugins.analysis import changes
from trainer_plugins.analysis.findings.finding import Finding, label
from trainer_plugins.analysis.findings.survey import Survey
from trainer_plugins.report import units
from trainer_plugins.report.folding import pattern
from trainer_plugins.report.format import BACKWARD, DATA, FORWARD, MODEL, OPTIMIZER, OTHER, OUTSIDE, IdlePlace

MIN_IDLE_SHARE = 0.30
# Of the step, once another finding has named the idle time.
MIN_UNEXPLAINED = 0.25
# One place with this much of the idle time is the cause. Otherwise the host is slow everywhere.
MOST_IN_ONE_PLACE = 0.40
LEAST_NAMED = 0.05
_FAR_SLOWER = 4

_PHASES = {DATA: "fetching data", OPTIMIZER: "the optimizer", OTHER: "code between the passes"}


def idle_device(survey: Survey, found: Sequence[Finding]) -> Iterator[Finding]:
    data, idle = survey.data, survey.idle_us
    if data.device_time is None or survey.of_step(idle) < MIN_IDLE_SHARE or survey.is_starting_up:
        return
    kinds = {finding.kind for finding in found}
    explained = sum(finding.saves_us or 0 for finding in found if finding.kind in ("input_bound", "launch_bound"))
    if "host_sync" in kinds:
        # The host can be blocked for longer than the device has work, as by a slow copy.
        explained += max(
            survey.blocked_us(*survey.cells) - survey.busy_us,
            *(f.saves_us or 0 for f in found if f.kind == "host_sync"),
        )
    taken = {phase for kind, phase in (("input_bound", DATA), ("slow_optimizer", OPTIMIZER)) if kind in kinds}
    # The places were timed with the profiler on, and miss the gaps between queued kernels.
    scale = idle / (sum(place.idle_us for place in data.device_time.idle_places) or 1)
    places = [
        replace(each, idle_us=each.idle_us * scale, steady_us=each.steady_us * scale)
        for each in data.device_time.idle_places
    ]
    explained += sum(place.idle_us for place in places if place.phase == OPTIMIZER and OPTIMIZER in taken)
    # Without a sync the device could work through part of a slow layer, but that layer would be as slow.
    blamed = {pattern(layer) for finding in found if finding.kind == "host_sync" for layer in finding.layers}
    has_slow_layer = "launch_bound" not in kinds and any(
        survey.of_step(place.idle_us) >= MIN_IDLE_SHARE and pattern(place.layer) not in blamed
        for place in places
        if place.layer and place.layer != OUTSIDE and place.phase in (FORWARD, BACKWARD)
    )
    is_told = explained and survey.of_step(idle - explained) < MIN_UNEXPLAINED and not has_slow_layer
    if is_told and not survey.slow_hosts:
        return

    phases = Counter[str]()
    for place in places:
        phases[place.phase] += round(place.idle_us)
    by_phase = [f"{units.duration(us)} in {phase}" for phase, us in phases.most_common(4) if us >= LEAST_NAMED * idle]
    named = [place for place in places if place.layer is not None and place.phase not in taken]
    named = [_alone(survey, each) if (each.layer, each.phase) in survey.slow_hosts else each for each in named]
    named.sort(key=lambda place: -place.idle_us)
    by_layer = [f"{_where(survey, place)} for {units.duration(place.idle_us)}" for place in named[:3]]
    has_layers = any(survey.tree.children[root] for root in (MODEL, OUTSIDE))
    evidence = (
        f"The device is idle for {units.duration(idle)} of a {units.duration(survey.step_us)} step "
        f"({units.percent(survey.of_step(idle))}){': ' * bool(by_phase)}{', '.join(by_phase)}."
        f"{survey.idle_caveat}"
    )
    if by_layer and has_layers:
        evidence += f" It waits longest on {', '.join(by_layer)}."
    first = named[0] if named else IdlePlace(MODEL, "", 0.0)
    is_one_place = first.idle_us >= MOST_IN_ONE_PLACE * (idle - explained)
    saves_us = max(idle - explained, first.idle_us if is_one_place else 0)
    slow = [place for place in named if (place.layer, place.phase) in survey.slow_hosts]
    if slow and (is_told or not is_one_place):
        first, is_one_place = slow[0], True
        saves_us = max(first.idle_us, survey.slow_hosts[first.layer or MODEL, first.phase])
    sentence, change = (is_one_place and _at(survey, first, has_layers)) or _everywhere(survey)
    if data.context.plain_step_us is None:
        sentence += " Recording slows the host too, so an unrecorded step may idle less."
    yield Finding(
        kind="idle_device",
        layers=_layers(survey, first),
        phase=first.phase or None,
        source=survey.source(row for row in data.ops if (row.layer, row.phase) == (first.layer, first.phase)),
        evidence=evidence,
        change=sentence,
        settings=change.settings,
        saves_us=saves_us,
    )


def _alone(survey: Survey, place: IdlePlace) -> IdlePlace:
    """Without its copies, if it takes several times what they do."""
    copies = len(_layers(survey, place)) - 1
    stands_out = copies and place.steady_us * copies > _FAR_SLOWER * (place.idle_us - place.steady_us)
    return replace(place, idle_us=place.steady_us, has_copies=False) if stands_out else place


def _layers(survey: Survey, place: IdlePlace) -> list[str]:
    """A place is stored under one of a block's copies, and stands for all that ran."""
    wanted = pattern(place.layer or MODEL)
    copies = [cell.layer for cell in survey.cells[place.phase] if pattern(cell.layer) == wanted]
    return copies if place.has_copies and copies else [place.layer or MODEL]


def _where(survey: Survey, place: IdlePlace) -> str:
    if place.layer == OUTSIDE and place.phase in _PHASES:
        return _PHASES[place.phase]
    return f"{label(_layers(survey, place))} ({place.phase})"


def _at(survey: Survey, place: IdlePlace, has_layers: bool) -> tuple[str, changes.Change] | None:
    if place.phase == DATA:
        change = changes.more_workers(survey.host)
        return change.after("Load batches in the background", "raise the DataLoader's num_workers"), change
    layers, longest = set(_layers(survey, place)), Counter[str]()
    for row in survey.data.timings:
        if row.layer in layers and row.phase == place.phase:
            longest[survey.name(row)] += round(row.host_us - (row.sync_us or 0))
    op, host_us = next(iter(longest.most_common(1)), ("", 0))
    if 2 * host_us >= place.idle_us:
        cause = f"{op} keeps the host for {units.duration(host_us)} in {place.phase}: see whether it runs on the CPU, "
        cause += "in a loop, or for the first time"
    elif not has_layers and place.phase in (FORWARD, BACKWARD):
        return None  # A trace with no modules has one place for a whole pass.
    elif 2 * longest.total() >= place.idle_us:
        cause = "Many ops keep the host busy there: batch them, or compile that code with torch.compile"
    else:
        cause = "That time is in Python, not in torch's ops: cache that work, vectorize it, or move it to the loader"
    return f"{cause}.", changes.Change()


def _everywhere(survey: Survey) -> tuple[str, changes.Change]:
    lead = "The host is slower than the device. Give each launch more work with a larger batch"
    if survey.data.context.compiled:
        return f"{lead}, or remove graph breaks (TORCH_LOGS=graph_breaks lists them).", changes.Change()
    change = changes.compiled(survey.host)
    return f"{change.after(f'{lead}, or compile the model')} Compiled results differ by rounding.", change
