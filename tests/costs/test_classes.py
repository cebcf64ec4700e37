"""Which ops cost 0, which are unknown, and which never reach a dispatch mode."""

import pytest
import torch

from tests.costs.recorder import tensor
from trainer_plugins.costs import is_composite, is_matmul_class, price
from trainer_plugins.costs.flops import FORMULAS
from trainer_plugins.costs.schemas import aten_packets, find_op

# Substrings, where the rule under test matches whole words, so that a name it misreads shows up here.
SUSPECT = ("mm", "matmul", "mv", "dot", "conv", "linear", "att", "rnn", "lstm", "gru", "fft", "dist", "linalg", "solve")
HARMLESS = (
    *("gamma", "cumm", "hamming", "scatter", "flatten", "convert", "upsample", "reorder", "fftfreq", "_thnn_fused"),
    *("vector_norm", "linalg_cross", "check_errors", "powsum", "aten.dist", "_cufft", "dummy"),
)


def test_no_aten_kernel_that_sounds_like_heavy_arithmetic_costs_zero():
    free = [
        packet
        for packet in aten_packets()
        if any(word in packet.removeprefix("aten.") for word in SUSPECT)
        and not any(word in packet for word in HARMLESS)
        and not is_composite(packet)
        and price(f"{packet}.default", {}, []).values["flops"] == 0
    ]
    assert free == []


def test_every_aten_op_that_torch_counts_has_a_formula():
    from torch.utils.flop_counter import flop_registry

    assert {str(op) for op in flop_registry if str(op).startswith("aten.")} <= set(FORMULAS)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older releases lack some of the kernels")
def test_every_aten_formula_names_a_real_op():
    removed = {"aten.cholesky"} if torch.__version__ >= "2.14" else set()
    assert {packet for packet in FORMULAS if packet.startswith("aten.") and find_op(packet) is None} == removed


@pytest.mark.parametrize(
    "op",
    [
        "aten.upsample_bilinear2d.default",
        "aten.lgamma.default",
        "aten.linalg_vector_norm.default",
        "aten._thnn_fused_lstm_cell.default",
        "c10d._allgather_base_.default",
        "fsdp.all_gather_copy_in.default",
        "inductor.accumulate_grad_.default",
        "mkldnn._reorder_linear_weight.default",
    ],
)
def test_ops_without_matmul_class_work_cost_zero(op):
    assert price(op, {}, []).values["flops"] == 0
    assert not is_matmul_class(op)


@pytest.mark.parametrize(
    "op", ["library.add.default", "aten.from_the_future.default", "triton_poi_fused_0", "", "a..b"]
)
def test_unknown_names_are_unknown(op):
    assert price(op, {}, []).values == {"flops": None, "bytes": None}


def test_a_custom_op_moves_its_arguments_and_has_unknown_flops():
    assert price("library.add.default", {"x": tensor(3)}, [tensor(2)]).values == {"flops": None, "bytes": 20}


@pytest.mark.parametrize("inputs", [{}, {"self": None, "mat2": 3}, {"self": tensor(2, None), "mat2": tensor(3, 5)}])
def test_arguments_that_do_not_fit_give_unknown_flops(inputs):
    assert price("aten.mm.default", inputs, []).values["flops"] is None


@pytest.mark.parametrize(
    "op", ["aten.mm", "aten.addmm.out", "aten.convolution_backward", "aten._cudnn_rnn", "higher_order.flex_attention"]
)
def test_matmul_class_ops_are_known_with_or_without_an_overload(op):
    assert is_matmul_class(op)


def test_composite_ops_are_those_that_decompose_in_their_usual_form():
    composite = """linear matmul conv2d to reshape layer_norm softmax log_softmax dropout item einsum lstm contiguous
        scaled_dot_product_attention cross_entropy_loss adaptive_avg_pool2d batch_norm"""
    whole = "sum max mul add where var split convolution silu_backward empty upsample_nearest2d no_such_op"
    assert [name for name in composite.split() if not is_composite(f"aten.{name}")] == []
    assert [name for name in whole.split() if is_composite(f"aten.{name}")] == []
    assert not is_composite("autograd::engine::evaluate_function: MmBackward0")
