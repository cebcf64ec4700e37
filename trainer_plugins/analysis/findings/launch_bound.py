"""The device finishes its kernels faster than the host can launch them."""

from collections.abc import Iterator

from trainer_plugins.analysis import changes
from trainer_plugins.analysis.findings.finding import Finding
from trainer_plugins.analysis.findings.survey import MAX_GAP_US, Survey
from trainer_plugins.report import units
from trainer_plugins.report.format import BACKWARD, COMMUNICATION, FORWARD, MODEL, OPTIMIZER, OTHER, RECOMPUTE

MIN_IDLE_SHARE = 0.30
MAX_KERNEL_US = 20.0
MIN_KERNELS = 10

_WORK = (FORWARD, BACKWARD, RECOMPUTE, OPTIMIZER, OTHER)


def launch_bound(survey: Survey) -> Iterator[Finding]:
    if not survey.on_device:
        return
    kernels = survey.total("kernels", *_WORK)
    blocked = survey.blocked_us(*_WORK, COMMUNICATION) - survey.trailing_us
    otherwise = survey.unfed_us + max(0.0, blocked) + sum(survey.slow_hosts.values())
    between = min(survey.idle_us - otherwise, kernels * MAX_GAP_US)
    if kernels < MIN_KERNELS or survey.of_step(between) < MIN_IDLE_SHARE:
        return
    kernel_us = survey.total("device_us", *_WORK) / kernels
    if kernel_us > MAX_KERNEL_US:
        return
    changed = changes.compiled(survey.host, "reduce-overhead")
    if survey.data.context.compiled and not changed.settings:
        changed = changes.Change()
    yield Finding(
        kind="launch_bound",
        layers=[MODEL],
        evidence=f"The device is idle for {units.duration(survey.idle_us)} of a {units.duration(survey.step_us)} step, "
        f"between {units.count(round(kernels))} kernels of {units.duration(kernel_us)} on average.{survey.idle_caveat}",
        change=f"{changed.after('Launch fewer, larger kernels')} Or use a larger batch. Either changes numerics."
        if changed
        else "The model is compiled already. Use a larger batch, see that its mode is 'reduce-overhead', or remove "
        "the graph breaks that TORCH_LOGS=graph_breaks prints.",
        settings=changed.settings,
        saves_us=between,
    )
