"""Predicts the peak with checkpointing switched on or off, by shifting each recorded stage of the pass.

A checkpointed block keeps only its output until its backward begins. So from the end of its forward to the start of
its backward the level is lower by everything else that it kept, and inside its own backward it is what it always was.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING

from trainer_plugins.report.format import BACKWARD, FORWARD, RECOMPUTE

if TYPE_CHECKING:
    from trainer_plugins.report.format import Memory, Stage


@dataclass
class Footprint:
    """What a block's forward adds to the level: at most, and for good apart from its output."""

    rise_bytes: int = 0
    inner_bytes: int = 0
    output_bytes: int = 0


@dataclass
class Replay:
    """One run of a checkpointed function in backward, and what it rebuilt."""

    layers: list[str] = field(default_factory=list)
    rebuilt_bytes: int = 0


def footprints(stages: list[Stage], blocks: Mapping[str, str]) -> dict[str, Footprint]:
    """`blocks` maps each layer inside a block to that block."""
    found: dict[str, Footprint] = defaultdict(Footprint)
    end = 0
    for block, group in groupby(stages, lambda stage: blocks.get(stage.layer) if stage.phase == FORWARD else None):
        visit = list(group)
        end += len(visit)
        if block is not None and end < len(stages):
            start, footprint = visit[0].start_bytes, found[block]
            footprint.output_bytes = visit[-1].output_bytes
            footprint.rise_bytes = max(footprint.rise_bytes, max(stage.high_bytes for stage in visit) - start)
            footprint.inner_bytes += max(0, stages[end].start_bytes - start - footprint.output_bytes)
    return found


def peak_with(memory: Memory, blocks: Mapping[str, str]) -> int:
    """The peak if each of these blocks were checkpointed."""
    sizes = footprints(memory.stages, blocks)
    # What a block leaves behind after its backward is a cache of keys and values, which checkpointing turns off.
    cached: dict[str, int] = defaultdict(int)
    for layer, size in memory.outlived.items():
        if layer in blocks:
            cached[blocks[layer]] += size
    dropped: dict[str, int] = {}
    saving = peak = 0
    previous = None
    for stage in memory.stages:
        block = blocks.get(stage.layer) if stage.phase in (FORWARD, BACKWARD) else None
        if previous is not None and (block, stage.phase) != (previous, FORWARD) and previous not in dropped:
            dropped[previous] = sizes[previous].inner_bytes
            saving += dropped[previous]
        previous = block if stage.phase == FORWARD else None
        if stage.phase == BACKWARD and block in dropped:
            peak = max(peak, stage.start_bytes - saving + sizes[block].rise_bytes - sizes[block].output_bytes)
            saving -= dropped.pop(block) - min(cached[block], sizes[block].inner_bytes)
        in_pass = stage.phase in (FORWARD, BACKWARD, RECOMPUTE)
        peak = max(peak, stage.high_bytes - (saving if in_pass else 0))
    return peak


def replays(stages: list[Stage]) -> list[Replay]:
    """In the order of backward."""
    found, end = [], 0
    for phase, group in groupby(stages, lambda stage: stage.phase):
        run = list(group)
        end += len(run)
        if phase == RECOMPUTE and end < len(stages):
            found.append(Replay([stage.layer for stage in run], max(0, stages[end].start_bytes - run[0].start_bytes)))
    return found


def peak_without(memory: Memory) -> int:
    """The peak if nothing were recomputed."""
    pending = replays(memory.stages)[::-1]
    kept = sum(replay.rebuilt_bytes for replay in pending)
    # Forward only climbs towards the end of the last block, and that block's replay reaches the same height.
    inside = {layer for replay in pending[-1:] for layer in replay.layers}
    forward = [index for index, stage in enumerate(memory.stages) if stage.phase == FORWARD and stage.layer in inside]
    peak = 0
    for index, stage in enumerate(memory.stages):
        if stage.phase == RECOMPUTE and pending and memory.stages[index - 1].phase != RECOMPUTE:
            kept -= pending.pop().rebuilt_bytes
        held = stage.phase in (FORWARD, BACKWARD, RECOMPUTE) and index > (forward[-1] if forward else -1)
        peak = max(peak, stage.high_bytes + (kept if held else 0))
    return peak
