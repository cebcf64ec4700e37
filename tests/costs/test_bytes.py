"""Bytes of real calls on float32 tensors, against values worked out by hand."""

import pytest
import torch
import torch.nn.functional as F

from tests.costs.recorder import record, tensor
from trainer_plugins.costs import dtype_size, price

aten = torch.ops.aten
X = 100 * 8 * 4
ROWS = 3 * 8 * 4
INDEX = 3 * 8


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("x.view(-1), x.t(), x[1:], x.split(5), x.detach(), x.unsqueeze_(0), aten._unsafe_view(x, [800])", 0),
        ("torch.empty(9), torch.empty_like(x), x.new_empty(9)", 0),
        ("x + y", 3 * X),
        ("x * 2", 2 * X),
        ("x.add_(y)", 3 * X),
        ("x.relu_()", 2 * X),
        ("torch.add(x, y, out=nothing)", 3 * X),
        ("x + y[0].expand(100, 8)", 2 * X + 32),
        ("x[:, ::2].clone()", X),
        ("x.view(-1).unfold(0, 4, 1).sum()", X + 4),
        ("x.half()", X + X // 2),
        ("torch.zeros_like(x)", X),
        ("x.new_ones(5)", 20),
        ("x.zero_()", X),
        ("x.fill_(1)", X),
        ("x.normal_()", X),
        ("x.copy_(y)", 2 * X),
        ("torch.bernoulli(x)", 2 * X),
        ("torch.cat([x, y])", 4 * X),
        ("x.t() @ y", 2 * X + 256),
        ("torch.addmm(x[0], x.t(), y)", 32 + 2 * X + 256),
        ("torch.addmm(x[0], x.t(), y, beta=0)", 2 * X + 256),
        ("F.embedding(index, x)", INDEX + 2 * ROWS),
        ("F.embedding(repeats, x[:1])", INDEX + 32 + ROWS),
        ("x[index]", INDEX + 2 * ROWS),
        ("x.index_select(0, index)", INDEX + 2 * ROWS),
        ("x.gather(0, index[None])", INDEX + 2 * 12),
        ("x.index_add_(0, index, y[:3])", INDEX + 3 * ROWS),
        ("x.index_copy_(0, index, y[:3])", INDEX + 2 * ROWS),
        ("x.index_put_([index], y[:3])", INDEX + 2 * ROWS),
        ("x.index_put_([index], y[:3], accumulate=True)", INDEX + 3 * ROWS),
        ("x.scatter_(0, index[None], 1.0)", INDEX + 12),
        ("x.scatter_add_(0, index[None], y)", INDEX + 3 * 12),
        ("F.nll_loss(x[:3], index)", INDEX + 12 + 8),
        ("torch._foreach_add_([x, x], [y, y])", 6 * X),
        ("torch._foreach_mul([x, y], 2)", 4 * X),
        ("torch._foreach_zero_([x, y])", 2 * X),
        ("torch._foreach_copy_([x], [y])", 2 * X),
        ("torch.mm(sparse, x[:3])", 3 * (4 + 16) + 2 * ROWS),
    ],
)
def test_bytes_are_what_the_op_reads_and_writes(call, expected):
    scope = {
        "x": torch.ones(100, 8),
        "y": torch.ones(100, 8),
        "nothing": torch.empty(0),
        "index": torch.arange(3),
        "repeats": torch.zeros(3, dtype=torch.int64),
        "sparse": torch.eye(3).to_sparse(),
        "F": F,
    }
    assert sum(call.values["bytes"] for call in record(eval, call, globals() | scope)) == expected


def test_fused_adam_reads_four_tensors_and_writes_three():
    parameter = torch.nn.Parameter(torch.ones(100, 8))
    parameter.grad = torch.ones(100, 8)
    [call] = [call for call in record(torch.optim.AdamW([parameter], fused=True).step) if "fused" in call.op]
    assert call.values["bytes"] == 7 * X + 4


def test_convolution_backward_does_not_read_the_input_of_a_frozen_layer():
    result = F.conv1d(torch.ones(1, 8, 100, requires_grad=True), torch.ones(8, 8, 1))
    [call] = [call for call in record(result.backward, torch.ones_like(result)) if "convolution" in call.op]
    assert call.values["bytes"] == 2 * X + 256


def test_writing_through_a_mask_is_unknown_unless_the_values_tell_how_many():
    x, mask = torch.ones(100, 8), torch.arange(100) < 3
    assert record(x.index_put_, [mask], torch.tensor(0.0))[-1].values["bytes"] is None
    assert record(x.index_put_, [mask], torch.ones(3, 8))[-1].values["bytes"] == 100 + 2 * ROWS


def test_collectives_count_each_buffer_once_and_waits_nothing():
    x = tensor(100, 8)
    assert price("c10d.allreduce_.default", {"tensors": [x]}, [[x], None]).values == {"flops": 0, "bytes": 2 * X}
    assert price("_c10d_functional.wait_tensor.default", {"tensor": x}, [x]).values == {"flops": 0, "bytes": 0}


@pytest.mark.parametrize("unsized", [tensor(4, dtype="float7"), tensor(9, 4, layout="sparse_coo", nnz=2)])
def test_a_tensor_of_unknown_size_makes_bytes_unknown(unsized):
    assert price("aten.clone.default", {"self": unsized}, [unsized]).values == {"flops": 0, "bytes": None}


def test_a_nested_tensor_counts_its_real_elements():
    jagged = tensor(2, None, 3, layout="jagged", numel=21)
    assert price("aten.relu.default", {"self": jagged}, [jagged]).values["bytes"] == 2 * 84


def test_dtype_size_knows_torch_s_dtypes_and_nothing_else():
    names = ["bool", "bfloat16", "complex64", "float8_e5m2", "nn", "float7", None]
    assert [dtype_size(name) for name in names] == [1, 2, 8, 1, None, None, None]
