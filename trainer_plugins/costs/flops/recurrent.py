"""Multiply-adds of fused recurrent layers, equal to those of the same layer run cell by cell.

Forward applies every weight matrix once per token. Backward does that again for the weights' gradients and again for
the activations', less what nobody asked for: the first layer's input, and the initial state.
"""

from math import prod

from trainer_plugins.costs.flops.matmul import Formula
from trainer_plugins.costs.tensors import Inputs, Outputs, Tensor, Underivable, numel


def _tokens(inputs: Inputs) -> int:
    count: int = prod(inputs["input"]["shape"][:-1])
    return count


def _matrices(weights: list[Tensor]) -> int:
    return sum(numel(weight) for weight in weights if len(weight["shape"]) == 2)


def _stack(weights: str) -> Formula:
    return lambda inputs, outputs: _tokens(inputs) * _matrices(_listed(inputs[weights]))


def _listed(weights: list[Tensor]) -> list[Tensor]:
    if not weights:
        raise Underivable("the trace holds no shapes for the list of weights")
    return weights


def _stack_backward(inputs: Inputs, outputs: Outputs) -> int:
    """cuDNN and MIOpen list `weight_stride0` tensors per layer and direction, led by the input and state matrices."""
    weights, stride = _listed(inputs["weight"]), inputs["weight_stride0"]
    for_input, for_state, _, for_weights = inputs["output_mask"]
    tokens = _tokens(inputs)
    total = tokens * _matrices(weights) * (2 if for_weights else 1)
    if not for_input:
        total -= tokens * _matrices(weights[::stride][: 2 if inputs["bidirectional"] else 1])
    if not for_state:
        batch: int = inputs["hx"]["shape"][-2]
        total -= batch * _matrices(weights[1::stride])
    return total


def _mkldnn_layer(inputs: Inputs, outputs: Outputs) -> int:
    return _tokens(inputs) * (numel(inputs["weight0"]) + numel(inputs["weight1"]))


def _mkldnn_layer_backward(inputs: Inputs, outputs: Outputs) -> int:
    """This op has no output mask. Without `requires_grad`, all is taken to be trained but the initial state."""

    def wanted(name: str, usually: bool = True) -> bool:
        return bool(inputs[name].get("requires_grad", usually))

    tokens = _tokens(inputs)
    batch: int = inputs["hx_"]["shape"][-2]
    input_rows = tokens * (wanted("weight1") + wanted("input"))
    state_rows = tokens * (wanted("weight2") + 1) - (0 if wanted("hx_", usually=False) else batch)
    return input_rows * numel(inputs["weight1"]) + state_rows * numel(inputs["weight2"])


FORMULAS: dict[str, Formula] = {
    "aten._cudnn_rnn": _stack("weight"),
    "aten._cudnn_rnn_backward": _stack_backward,
    "aten.miopen_rnn": _stack("weight"),
    "aten.miopen_rnn_backward": _stack_backward,
    "aten._lstm_mps": _stack("params"),
    "aten.lstm_mps_backward": lambda inputs, outputs: 2 * _stack("params")(inputs, outputs),
    "aten.mkldnn_rnn_layer": _mkldnn_layer,
    "aten.mkldnn_rnn_layer_backward": _mkldnn_layer_backward,
}
