"""Each fused op costs what the same mathematics costs when written as plain matmuls, over random shapes."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.costs.recorder import forward_and_backward, record, stored, tensor
from trainer_plugins.costs import price

pytestmark = pytest.mark.parametrize("seed", range(25))


def reference(function, *args):
    """Forward and backward FLOPs of a function that uses only mm and bmm, counted with none of our formulas."""

    def count(calls):
        total = 0
        for call in calls:
            if call.packet in ("aten.mm", "aten.bmm", "aten.addmm"):
                total += 2 * torch.Size(call.outputs[0]["shape"]).numel() * call.inputs["mat2"]["shape"][-2]
            else:
                assert call.values["flops"] == 0, call.op
        return total

    results = []
    forward = count(record(lambda: results.append(function(*args))))
    result = results[0][0] if isinstance(results[0], tuple) else results[0]
    return forward, count(record(result.backward, torch.ones_like(result)))


def some_trained(rng, *shapes):
    trained = rng.sample(range(len(shapes)), rng.randint(1, len(shapes)))
    return [torch.randn(*shape, requires_grad=position in trained) for position, shape in enumerate(shapes)]


def test_convolution_equals_a_matmul_on_unfolded_patches(seed):
    rng = random.Random(seed)
    batch, groups, inner, outer, height, width = (rng.randint(1, 3) for _ in range(6))
    geometry = {"stride": rng.randint(1, 3), "padding": rng.randint(0, 2), "dilation": rng.randint(1, 2)}
    x, weight = some_trained(rng, (batch, groups * inner, rng.randint(5, 9), 7), (groups * outer, inner, height, width))

    def unfolded():
        patches = F.unfold(x, (height, width), **geometry).unflatten(1, (groups, -1))
        return weight.view(1, groups, outer, -1) @ patches

    assert forward_and_backward(F.conv2d, x, weight, groups=groups, **geometry) == reference(unfolded)


def test_transposed_convolution_equals_a_matmul_before_folding(seed):
    rng = random.Random(seed)
    batch, groups, inner, outer, dims = (rng.randint(1, 3) for _ in range(5))
    x, weight = some_trained(
        rng,
        (batch, groups * inner, *(rng.randint(3, 5) for _ in range(dims))),
        (groups * inner, outer, *(rng.randint(1, 3) for _ in range(dims))),
    )
    convolve = getattr(F, f"conv_transpose{dims}d")
    counts = forward_and_backward(convolve, x, weight, stride=rng.randint(1, 3), padding=1, groups=groups)
    assert counts == reference(lambda: weight.view(1, groups, inner, -1).mT @ x.view(batch, groups, inner, -1))


def test_flash_attention_equals_the_math_backend(seed):
    rng = random.Random(seed)
    batch, key_heads, sharing, queries, keys, depth = (rng.randint(1, 5) for _ in range(6))
    shapes = [(batch, key_heads * sharing, queries, depth), *[(batch, key_heads, keys, depth)] * 2]
    operands = [torch.randn(*shape, requires_grad=True) for shape in shapes]

    def attend():
        return F.scaled_dot_product_attention(*operands, is_causal=bool(seed % 2), enable_gqa=True)

    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        fused = forward_and_backward(attend)
    with sdpa_kernel(SDPBackend.MATH):
        assert fused == reference(attend)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_lstm_costs_the_same_with_mkldnn_on_and_off(seed, monkeypatch):
    rng = random.Random(seed)
    width, hidden, layers, length, batch = (rng.randint(1, 4) for _ in range(5))
    bias, both_ways, batch_first, trains_input, trains_state = (rng.random() < 0.5 for _ in range(5))
    lstm = nn.LSTM(width, hidden, layers, bias=bias, bidirectional=both_ways, batch_first=batch_first)
    lstm.requires_grad_(not trains_input or rng.random() < 0.5)
    x = torch.randn(*((batch, length) if batch_first else (length, batch)), width, requires_grad=trains_input)
    state = [torch.zeros(layers * (1 + both_ways), batch, hidden, requires_grad=trains_state) for _ in range(2)]

    assert "aten.mkldnn_rnn_layer" in {call.packet for call in record(lstm, x, state)}
    fused = forward_and_backward(lstm, x, state)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert fused == reference(lstm, x, state)


def test_cudnn_rnn_equals_the_same_network_run_cell_by_cell(seed, monkeypatch):
    rng = random.Random(seed)
    width, hidden, layers, length, batch = (rng.randint(2, 4) for _ in range(5))
    bias, both_ways, trains_input, trains_state = (rng.random() < 0.5 for _ in range(4))
    kind, extra = rng.choice([(nn.RNN, {}), (nn.GRU, {}), (nn.LSTM, {}), (nn.LSTM, {"proj_size": 1})])
    network = kind(width, hidden, layers, bias=bias, bidirectional=both_ways, **extra)
    x = torch.randn(length, batch, width, requires_grad=trains_input)
    stacked = layers * (1 + both_ways)
    h = torch.zeros(stacked, batch, extra.get("proj_size", hidden), requires_grad=trains_state)
    weights = stored(list(network.parameters()))
    inputs = {
        "input": stored(x),
        "weight": weights,
        "weight_stride0": len(weights) // stacked,
        "hx": tensor(*h.shape),
        "bidirectional": both_ways,
        "output_mask": [trains_input, trains_state, False, True],
    }
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    expected = reference(network, x, (h, torch.zeros(stacked, batch, hidden)) if kind is nn.LSTM else h)
    for op in ("aten._cudnn_rnn", "aten.miopen_rnn"):
        counts = [price(f"{op}{suffix}.default", inputs, []).values["flops"] for suffix in ("", "_backward")]
        assert tuple(counts) == expected


def test_grouped_matmul_equals_a_loop_over_experts(seed):
    rng = random.Random(seed)
    sizes = [8 * rng.randint(1, 3) for _ in range(rng.randint(1, 4))]
    inner, outer = 8 * rng.randint(1, 3), 8 * rng.randint(1, 3)
    x, weight = some_trained(rng, (sum(sizes), inner), (len(sizes), inner, outer))
    offsets = torch.tensor(sizes).cumsum(0).int()
    try:
        torch._grouped_mm(x, weight, offsets)
    except (NotImplementedError, RuntimeError):
        pytest.skip("this torch has no grouped matmul on CPU")

    def looped():
        return torch.cat([rows @ expert for rows, expert in zip(x.split(sizes), weight, strict=True)])

    assert forward_and_backward(torch._grouped_mm, x, weight, offsets) == reference(looped)


def test_complex_matmul_equals_four_real_ones(seed):
    rng = random.Random(seed)
    rows, inner, columns = (rng.randint(1, 6) for _ in range(3))
    a = torch.randn(rows, inner, dtype=torch.complex64, requires_grad=True)
    b = torch.randn(inner, columns, dtype=torch.complex64)

    def in_parts():
        return torch.stack([a.real @ b.real - a.imag @ b.imag, a.real @ b.imag + a.imag @ b.real])

    assert forward_and_backward(torch.mm, a, b) == reference(in_parts)
