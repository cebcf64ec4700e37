"""Laws of merging, over ranks that are drawn at random."""

import random
from collections import defaultdict
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.report.merge.made_up import drawn
from trainer_plugins.report import storage, tables
from trainer_plugins.report.merge import Summary, combine, finish, merge_reports, summarise
from trainer_plugins.report.merge.summary import decode, encode
from trainer_plugins.report.merge.table import joined, table_of
from trainer_plugins.report.ranks import collective_rows, compared_columns, rank_rows

WORLD_SIZE = 70
quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**32)


def job(seed):
    draw = random.Random(seed)
    on_device = draw.random() < 0.3
    return [drawn(rank, draw, on_device=on_device) for rank in draw.sample(range(WORLD_SIZE), draw.randint(1, 6))]


@quick
@given(seeds, seeds)
def test_any_order_and_grouping_gives_the_same_bytes(seed, other_seed):
    datas, draw = job(seed), random.Random(other_seed)
    pile = [Summary(), *map(summarise, datas)]
    while len(pile) > 1:
        draw.shuffle(pile)
        pile.append(decode(encode(combine(pile.pop(), pile.pop()))))
    expected = merge_reports(sorted(datas, key=lambda data: data.context.rank), WORLD_SIZE)
    assert repr(finish(pile[0], WORLD_SIZE)) == repr(expected)


@quick
@given(seeds)
def test_merging_changes_none_of_its_inputs(seed):
    datas = job(seed)
    merge_reports(datas, WORLD_SIZE)
    assert repr(datas) == repr(job(seed))


@quick
@given(seeds)
def test_a_merged_report_survives_its_file(seed):
    merged = merge_reports(job(seed), WORLD_SIZE)
    assert storage.decode(storage.encode(merged), "merged") == merged


@quick
@given(seeds)
def test_ranks_table_agrees_with_a_direct_comparison_of_the_ranks(seed):
    datas = job(seed)
    merged = merge_reports(datas, WORLD_SIZE)
    own = {data.context.rank: {(row["layer"], row["phase"]): row for row in tables.layer_rows(data)} for data in datas}
    for row in rank_rows(merged):
        values = {
            data.context.rank: own[data.context.rank].get((row["layer"], row["phase"]), {}).get(row["metric"]) or 0
            for data in datas
            if row["layer"] in [layer.name for layer in data.layers] and row["metric"] in compared_columns(data)
        }
        expected = (len(values), min(values.values()), sum(values.values()) / len(values), max(values.values()))
        assert (row["holders"], row["min"], row["mean"], row["max"]) == pytest.approx(expected, rel=1e-12, abs=0), row
        assert values[row["max_rank"]] == pytest.approx(row["max"], rel=1e-12, abs=0)
        assert row["min"] <= row["mean"] <= row["max"]


@quick
@given(seeds)
def test_means_still_add_up_to_the_step(seed):
    datas = job(seed)
    merged = merge_reports(datas, WORLD_SIZE)
    assert tables.step_totals(merged)["host_us"] == pytest.approx(merged.step_us)
    flops = sum(tables.step_totals(data)["flops"] for data in datas) / len(datas)
    assert tables.step_totals(merged)["flops"] == pytest.approx(flops, rel=1e-12)
    if merged.timed_steps:
        waited = sum(row["wait_us"] or 0 for row in collective_rows(merged))
        assert waited == pytest.approx(tables.step_totals(merged, "communication")[tables.time_metric(merged)])


@quick
@given(seeds)
def test_op_detail_of_a_layer_is_all_that_one_rank_had(seed):
    datas = {data.context.rank: data for data in job(seed)}
    merged = merge_reports(list(datas.values()), WORLD_SIZE)
    for data in datas.values():
        data.extra_metrics = merged.extra_metrics
    for table in (tables.op_rows, tables.timing_rows):
        groups = defaultdict(list)
        for row in table(merged):
            groups[row["layer"], row["phase"]].append(row)
        for owner, rows in groups.items():
            assert rows == [row for row in table(datas[rows[0]["rank"]]) if (row["layer"], row["phase"]) == owner]
    owners = {(row.layer, row.phase) for data in datas.values() for row in data.ops}
    assert {(row.layer, row.phase) for row in merged.ops} == owners


@quick
@given(st.lists(st.floats(-1e300, 1e300), min_size=1, max_size=8))
def test_limbs_hold_a_sum_exactly(values):
    total = table_of({}, [], 0)
    for rank, value in enumerate(values):
        total = joined(total, table_of({("a", "b"): {"x": value}}, ["x"], rank))
    assert sum(Fraction(limb[0, 0]) for limb in total.limbs.values()) == sum(map(Fraction, values))
