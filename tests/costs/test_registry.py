"""Users' cost functions: how they are registered, what they are given, and what happens when they fail."""

import math

import pytest
import torch

from tests.costs.recorder import record, tensor
from trainer_plugins.costs import (
    custom_metrics,
    isolated_registry,
    overridden,
    price,
    price_traced,
    register_cost,
    unregister_cost,
)


@torch.library.custom_op("costs_test::scale", mutates_args=())
def scale(x: torch.Tensor, by: int = 2) -> torch.Tensor:
    return x * by


scale.register_fake(lambda x, by=2: torch.empty_like(x))


def price_mm(rows=2, op="aten.mm.default"):
    return price(op, {"self": tensor(rows, 3), "mat2": tensor(3, 5)}, [tensor(rows, 5)])


def constant(value):
    return lambda op, inputs, outputs: value


def test_a_new_metric_reads_arguments_by_name_and_only_shows_on_its_op():
    @register_cost("aten.convolution", name="padded_cells")
    def padded_cells(op, inputs, outputs):
        return sum(inputs["padding"]) * outputs[0].numel()

    [call] = record(torch.nn.Conv2d(8, 8, 3, padding=1, groups=8), torch.ones(1, 8, 4, 4))
    assert call.values["padded_cells"] == 256
    assert call.values["flops"] == 2_304
    assert "padded_cells" not in price_mm().values
    assert custom_metrics() == ["padded_cells"]
    assert overridden(call.op) == {"padded_cells"}


def test_a_function_gets_torch_objects_and_meta_tensors():
    seen = []
    register_cost("aten._to_copy")(lambda *arguments: seen.append(arguments))
    [call] = record(torch.ones(2, 3).t().to, "cpu", torch.bfloat16, memory_format=torch.contiguous_format)
    assert call.values["flops"] is None
    [(op, inputs, [output])] = seen
    assert op is torch.ops.aten._to_copy.default
    assert (inputs["dtype"], inputs["memory_format"]) == (torch.bfloat16, torch.contiguous_format)
    assert inputs["device"] == torch.device("cpu")
    assert (inputs["self"].is_meta, inputs["self"].shape, inputs["self"].stride()) == (True, (3, 2), (1, 3))
    assert output.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("described", "elements"),
    [
        (tensor(2, None, 3, layout="jagged", numel=21), 21),
        (tensor(4, 4, layout="sparse_coo", nnz=2), 16),
        (tensor(4, dtype="qint8"), 4),
    ],
)
def test_unusual_tensors_reach_a_function_as_dense_ones(described, elements):
    register_cost("aten.relu")(lambda op, inputs, outputs: inputs["self"].numel())
    assert price("aten.relu.default", {"self": described}, [described]).values["flops"] == elements


def test_a_function_cannot_change_the_stored_arguments():
    register_cost("aten.sum")(lambda op, inputs, outputs: inputs["dim"].pop())
    inputs = {"self": tensor(2, 3), "dim": [1]}
    price("aten.sum.dim_IntList", inputs, [tensor(2)])
    assert inputs["dim"] == [1]


@pytest.mark.parametrize(
    "op",
    ["aten.mm", "aten::mm", "aten.mm.default", "torch.ops.aten.mm", torch.ops.aten.mm, torch.ops.aten.mm.default],
    ids=repr,
)
def test_every_spelling_of_an_op_is_understood(op):
    register_cost([op, "aten.bmm"], "bytes")(constant(7))
    assert price_mm().values == {"flops": 60, "bytes": 7}
    assert custom_metrics() == []


def test_an_overload_wins_over_its_packet_and_the_last_registration_wins():
    register_cost("aten.mm.default")(constant(1))
    register_cost("aten.mm")(constant(2))
    register_cost("aten.mm")(constant(3))
    assert (price_mm().values["flops"], price_mm(op="aten.mm.out").values["flops"]) == (1, 3)


def test_a_packet_counts_as_overridden_if_one_of_its_overloads_is():
    register_cost("aten.mm.out", "bytes")(constant(1))
    assert [overridden(op) for op in ("aten.mm", "aten.mm.out", "aten.mm.default")] == [{"bytes"}, {"bytes"}, set()]


def test_unregistering_brings_back_the_built_in_formula():
    register_cost("aten.mm")(constant(1))
    register_cost("aten.mm", "joules")(constant(1))
    unregister_cost("aten.mm", "flops")
    unregister_cost("aten.mm", "joules")
    assert (price_mm().values["flops"], custom_metrics()) == (60, [])


def test_an_isolated_registry_starts_empty_and_leaves_nothing():
    register_cost("aten.mm", "outer")(constant(1))
    with isolated_registry():
        register_cost("aten.mm", "inner")(constant(1))
        assert custom_metrics() == ["inner"]
    assert custom_metrics() == ["outer"]


def test_a_custom_op_is_unknown_until_it_has_a_function():
    [call] = record(scale, torch.ones(5))
    assert call.values["flops"] is None
    register_cost(scale)(lambda op, inputs, outputs: inputs["by"] * outputs[0].numel())
    assert call.values["flops"] == 10
    assert price_traced("costs_test.scale", [tensor(5), 2]).flops == 10


def test_an_op_that_is_not_loaded_is_priced_under_its_name():
    register_cost("elsewhere::fused")(lambda op, inputs, outputs: len(str(op)) + inputs["x"].numel())
    assert price("elsewhere.fused.default", {"x": tensor(100)}, []).values["flops"] == 123


def test_a_formula_registered_with_torch_is_honoured(monkeypatch):
    from torch.utils import flop_counter

    monkeypatch.setattr(flop_counter, "flop_registry", dict(flop_counter.flop_registry))
    flop_counter.register_flop_formula(torch.ops.costs_test.scale)(lambda x, by=2, *, out_shape: by * out_shape[0])
    assert [record(scale, torch.ones(5), *by)[0].values["flops"] for by in ([], [3])] == [10, 15]
    assert price_traced("costs_test.scale", [tensor(5), 3]).flops == 15


def test_a_function_that_raises_leaves_one_note_for_all_shapes():
    @register_cost("aten.mm", name="joules")
    def energy(op, inputs, outputs):
        raise ValueError(f"no table\nfor {len(inputs['self'])} rows")

    first, second = price_mm(2), price_mm(4)
    assert first.values == {"flops": 60, "bytes": 124, "joules": None}
    assert first.notes == second.notes
    assert first.notes == (
        "joules is missing for aten.mm.default: the cost function energy raised ValueError: no table for 2 rows. "
        "Fix it, then call Report.recost().",
    )


@pytest.mark.parametrize("value", ["12", math.nan, math.inf, -1, 1j, [1], torch.ones(())], ids=repr)
def test_a_result_that_is_no_count_is_unknown_with_a_note(value):
    register_cost("aten.mm")(constant(value))
    result = price_mm()
    assert result.values["flops"] is None
    assert "returned" in result.notes[0]


def test_none_means_unknown_and_needs_no_note():
    register_cost("aten.mm")(constant(None))
    assert (price_mm().values["flops"], price_mm().notes) == (None, ())


@pytest.mark.parametrize(
    ("op", "message"),
    [
        ("aten.convolutoin", r"no op aten.convolutoin\. Did you mean aten.convolution\?"),
        ("aten.mm.Tensor", "aten.mm has no overload 'Tensor'.*aten.mm.out"),
        ("bmm", r"not an op's name.*Did you mean aten.bmm\?"),
        ("torch.bmm", r"Did you mean aten.bmm\?"),
        ([], "empty"),
    ],
)
def test_a_wrong_name_is_refused_with_the_nearest_right_one(op, message):
    with pytest.raises(ValueError, match=message):
        register_cost(op)


@pytest.mark.parametrize("op", [torch.mm, torch.nn.Linear, constant(1), None])
def test_something_that_is_no_op_is_refused(op):
    with pytest.raises(TypeError, match="is not an op"):
        register_cost(op)


@pytest.mark.parametrize("name", ["host_us", "layer", "mfu", "self_flops", "self_joules", "two words", "", 3])
def test_a_name_that_cannot_be_a_new_column_is_refused(name):
    with pytest.raises(ValueError, match=repr(name)):
        register_cost("aten.mm", name=name)


@pytest.mark.parametrize(
    ("op", "instead"),
    [("aten.linear", "aten.addmm"), ("aten.conv2d.default", "aten.convolution"), ("aten.kron", r"Report.ops\(\)")],
)
def test_a_composite_op_warns_at_the_caller_and_names_what_to_use(op, instead):
    with pytest.warns(UserWarning, match=instead) as caught:
        register_cost(op)
    assert caught[0].filename == __file__
