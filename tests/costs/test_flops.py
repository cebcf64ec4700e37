"""FLOPs of real calls, against values worked out by hand."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.costs.recorder import flops, forward_and_backward, record

aten = torch.ops.aten
ones = torch.ones


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


@pytest.mark.parametrize("key_heads", [4, 2, 1])
def test_attention_costs_the_full_square_with_any_number_of_key_heads(key_heads):
    query, key, value = leaf(1, 4, 8, 16), leaf(1, key_heads, 8, 16), leaf(1, key_heads, 8, 16)
    counts = forward_and_backward(F.scaled_dot_product_attention, query, key, value, is_causal=True, enable_gqa=True)
    assert counts == (16_384, 32_768)


def test_depthwise_convolution_is_not_counted_as_dense():
    assert forward_and_backward(nn.Conv2d(8, 8, 3, padding=1, groups=8), leaf(1, 8, 4, 4)) == (2_304, 4_608)


def test_transposed_convolution_applies_its_weight_at_input_positions():
    assert forward_and_backward(nn.ConvTranspose2d(8, 4, 2, stride=2), leaf(1, 8, 4, 4)) == (4_096, 8_192)


@pytest.mark.parametrize(("layer", "shape"), [(nn.Linear(4, 6), (3, 4)), (nn.Conv1d(4, 6, 1), (1, 4, 3))])
def test_frozen_layer_has_no_weight_gradient_flops(layer, shape):
    assert forward_and_backward(layer.requires_grad_(False), leaf(*shape)) == (144, 144)


def test_first_convolution_has_no_input_gradient_flops():
    assert forward_and_backward(nn.Conv1d(4, 6, 1), ones(1, 4, 3)) == (144, 144)


def integers(*shape):
    return ones(*shape, dtype=torch.int8)


@pytest.mark.parametrize(
    ("call", "multiply_adds"),
    [
        (lambda: torch.mm(ones(2, 3), ones(3, 5), out=torch.empty(0)), 30),
        (lambda: ones(2, 5).addmm_(ones(2, 3), ones(3, 5)), 30),
        (lambda: torch._addmm_activation(ones(5), ones(2, 3), ones(3, 5)), 30),
        (lambda: torch._int_mm(integers(2, 3), integers(3, 5)), 30),
        (lambda: torch._weight_int8pack_mm(ones(2, 32), integers(8, 32), ones(8)), 512),
        (lambda: torch.addbmm(ones(2, 5), ones(7, 2, 3), ones(7, 3, 5)), 210),
        (lambda: ones(7, 2, 5).baddbmm_(ones(7, 2, 3), ones(7, 3, 5)), 210),
        (lambda: torch.mv(ones(2, 3), ones(3)), 6),
        (lambda: torch.addmv(ones(2), ones(2, 3), ones(3)), 6),
        (lambda: torch.dot(ones(3), ones(3)), 3),
        (lambda: torch.vdot(ones(3), ones(3)), 3),
        (lambda: torch.addr(ones(2, 3), ones(2), ones(3)), 6),
        (lambda: torch.mm(ones(0, 3), ones(3, 5)), 0),
        (lambda: torch.mm(ones(2, 3, dtype=torch.complex64), ones(3, 5, dtype=torch.complex64)), 4 * 30),
        (lambda: F.bilinear(ones(7, 2), ones(7, 3), ones(5, 2, 3)), 210),
        (lambda: torch.conv_tbc(ones(6, 2, 3), ones(3, 3, 5), ones(5)), 4 * 2 * 45),
        (lambda: F.affine_grid(ones(2, 2, 3), [2, 1, 4, 5], align_corners=False), 2 * 20 * 6),
        (lambda: torch.cdist(ones(2, 3), ones(5, 3)), 30),
        (lambda: torch.cdist(ones(30, 3), ones(40, 3)), 3_600),
        (lambda: torch.pdist(ones(5, 3)), 10 * 3),
        (lambda: torch.linalg.cholesky(torch.eye(6)), 216 // 6),
        (lambda: torch.linalg.lu_factor(torch.eye(6)), 216 // 3),
        (lambda: torch.linalg.inv(torch.eye(6)), 216),
        (lambda: torch.linalg.qr(torch.eye(6)), 4 * 216 // 3),
        (lambda: torch.linalg.solve_triangular(torch.eye(6), ones(3, 6, 2), upper=True), 3 * 2 * 18),
        (lambda: torch.linalg.solve(torch.eye(6), ones(6)), 72 + 36),
    ],
)
def test_product_costs_two_per_multiply_add(call, multiply_adds):
    assert flops(call) == 2 * multiply_adds


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_product_counts_stored_entries(layout):
    sparse = torch.eye(6).to_sparse(layout=layout)
    assert flops(torch.mm, sparse, ones(6, 5)) == 2 * 6 * 5
    assert flops(torch.sparse.mm, sparse, ones(6, 5)) == 2 * 6 * 5
    assert flops(torch.mm, ones(4, 6), sparse) == 2 * 6 * 4


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.fft.rfft(ones(8)),
        lambda: torch.linalg.svd(torch.eye(3)),
        lambda: torch.linalg.eigh(torch.eye(3)),
        lambda: torch.matrix_exp(torch.eye(3)),
        lambda: torch.cdist(ones(2, 3), ones(5, 3), p=1),
        lambda: torch.sparse.mm(torch.eye(3).to_sparse(), torch.eye(3).to_sparse()),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse")
def test_heavy_arithmetic_without_a_formula_is_unknown(call):
    assert None in [call.values["flops"] for call in record(call)]


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_norms_losses_clipping_and_the_optimizer_cost_no_flops(options):
    model = nn.Sequential(nn.Embedding(9, 4), nn.LayerNorm(4), nn.GELU(), nn.Dropout(), nn.BatchNorm1d(4))
    optimizer = torch.optim.AdamW(model.parameters(), **options)

    def step():
        F.cross_entropy(model(torch.arange(3)), torch.arange(3)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    assert flops(step) == 0


def test_fast_path_of_an_encoder_layer_costs_its_six_products():
    layer = nn.TransformerEncoderLayer(8, 2, dim_feedforward=16, batch_first=True).eval()
    attention = layer.self_attn
    projections = (attention.in_proj_weight, attention.in_proj_bias, attention.out_proj.weight, attention.out_proj.bias)
    rest = [tensor for part in (layer.norm1, layer.norm2, layer.linear1, layer.linear2) for tensor in part.parameters()]
    x = ones(3, 5, 8)
    attention_flops = 2 * (15 * 4 * 64 + 2 * 3 * 25 * 8)
    with torch.no_grad():
        assert flops(aten._native_multi_head_attention, x, x, x, 8, 2, *projections) == attention_flops
        whole = flops(aten._transformer_encoder_layer_fwd, x, 8, 2, *projections, False, False, 1e-5, *rest)
    assert whole == attention_flops + 2 * 15 * 2 * 128


@pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyOptions"), reason="this torch has no chunked cross-entropy")
@pytest.mark.parametrize(("reduction", "products"), [("mean", 3), ("none", 4)])
def test_chunked_cross_entropy_counts_the_products_inside_it(reduction, products):
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=2)
    arguments = (leaf(4, 3), leaf(5, 3), torch.arange(4))
    counts = forward_and_backward(F.linear_cross_entropy, *arguments, reduction=reduction, options=options)
    # Without a reduction, backward computes the logits again, and runs a few much smaller products besides.
    assert sum(counts) // (2 * 60) == products


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_fused_kernels_that_inductor_emits_cost_the_same_as_the_plain_ones():
    mkldnn, image = torch.ops.mkldnn, ones(1, 8, 4, 4)
    assert flops(mkldnn._linear_pointwise, ones(7, 2, 3), ones(5, 3), None, "relu", [], "") == 420
    plain = (ones(8, 1, 3, 3), None, [1, 1], [1, 1], [1, 1], 8, "relu", [], "")
    assert flops(mkldnn._convolution_pointwise, image, *plain) == 2_304
    transposed = (ones(8, 4, 2, 2), None, [0, 0], [0, 0], [2, 2], [1, 1], 1, "relu", [], "")
    assert flops(mkldnn._convolution_transpose_pointwise, image, *transposed) == 4_096
