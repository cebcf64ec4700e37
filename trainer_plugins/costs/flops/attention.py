"""Multiply-adds of fused attention, over the full square whatever the mask.

Each row of queries meets every key in `Q Kᵀ`, and each row of scores meets every value in `P V`. Counting rows of
queries makes grouped queries come out right. Backward is two gradients for each of those two products. The scores
that a flash kernel computes a second time are the kernel's choice and no part of the model, so they are left out.
"""

from math import prod

from trainer_plugins.costs.flops.matmul import Formula
from trainer_plugins.costs.tensors import Inputs, Outputs, Tensor, Underivable, numel


def _attend(query: Tensor, value: Tensor, keys: int) -> int:
    depth = query["shape"][-1]
    return int(numel(query) // depth * keys * (depth + value["shape"][-1]))


def _heads_first(inputs: Inputs, outputs: Outputs) -> int:
    """Operands are (batch, heads, length, depth)."""
    return _attend(inputs["query"], inputs["value"], inputs["key"]["shape"][-2])


def _length_first(offsets: str, longest_query: str, longest_key: str) -> Formula:
    """Operands are (batch, length, heads, depth), or sequences laid end to end with a tensor of offsets."""

    def formula(inputs: Inputs, outputs: Outputs) -> int:
        query, key, value = inputs["query"], inputs["key"], inputs["value"]
        if any(inputs.get(name) is not None for name in ("block_table", "seqused_k", "seqlen_k")):
            raise Underivable("the number of keys in use is a tensor's contents")
        queries, keys = query["shape"][-3], key["shape"][-3]
        if inputs.get(offsets) is None or not numel(inputs[offsets]):
            return _attend(query, value, keys)
        # The sum of the sequences' rectangles follows from shapes only if one side has equal lengths.
        sequences = numel(inputs[offsets]) - 1
        if keys == sequences * inputs[longest_key]:
            return _attend(query, value, inputs[longest_key])
        if queries == sequences * inputs[longest_query]:
            return _attend(query, value, keys) // sequences
        raise Underivable("the sequence lengths are a tensor's contents")

    return formula


_flash = _length_first("cum_seq_q", "max_q", "max_k")
_efficient = _length_first("cu_seqlens_q", "max_seqlen_q", "max_seqlen_k")
_varlen = _length_first("cu_seq_q", "max_q", "max_k")


def _cudnn(inputs: Inputs, outputs: Outputs) -> int:
    return (_heads_first if len(inputs["query"]["shape"]) == 4 else _flash)(inputs, outputs)


def _backward(forward: Formula) -> Formula:
    return lambda inputs, outputs: 2 * forward(inputs, outputs)


def _projected_attention(query: Tensor, key: Tensor) -> int:
    """Queries and the result are projected, as are keys and values. All heads together are as deep as the model."""
    width = query["shape"][-1]
    return int(2 * (numel(query) + numel(key)) * width + 2 * numel(query) * key["shape"][-2])


def _multi_head(inputs: Inputs, outputs: Outputs) -> int:
    return _projected_attention(inputs["query"], inputs["key"])


def _encoder_layer(inputs: Inputs, outputs: Outputs) -> int:
    source = inputs["src"]
    tokens: int = prod(source["shape"][:-1])
    feed_forward = tokens * (numel(inputs["ffn_weight_1"]) + numel(inputs["ffn_weight_2"]))
    return _projected_attention(source, source) + feed_forward


_WITH_BACKWARD = (
    "aten._scaled_dot_product_cudnn_attention",
    "aten._scaled_dot_product_efficient_attention",
    "aten._scaled_dot_product_flash_attention",
    "aten._scaled_dot_product_flash_attention_for_cpu",
    "aten._scaled_dot_product_fused_attention_overrideable",
    "higher_order.flex_attention",
)

FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(_WITH_BACKWARD, _heads_first),
    **{f"{name}_backward": _backward(_heads_first) for name in _WITH_BACKWARD},
    "aten.scaled_dot_product_attention": _heads_first,
    "aten._scaled_dot_product_attention_math": _heads_first,
    "aten._scaled_dot_product_attention_math_for_mps": _heads_first,
    "aten._flash_attention_forward": _flash,
    "aten._flash_attention_forward_no_dropout_inplace": _flash,
    "aten._flash_attention_backward": _backward(_flash),
    "aten._efficient_attention_forward": _efficient,
    "aten._efficient_attention_backward": _backward(_efficient),
    "aten._cudnn_attention_forward": _cudnn,
    "aten._cudnn_attention_backward": _backward(_cudnn),
    "aten._native_multi_head_attention": _multi_head,
    "aten._triton_multi_head_attention": _multi_head,
    "aten._transformer_encoder_layer_fwd": _encoder_layer,
    "torch_attn._varlen_attn": _varlen,
    "torch_attn._varlen_attn_out": _varlen,
    "torch_attn._varlen_attn_backward": _backward(_varlen),
}
