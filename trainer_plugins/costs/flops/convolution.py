"""Multiply-adds of convolutions.

The whole weight, whose shape already allows for groups, is applied once per sample and position. The positions are
the output's for a convolution and the input's for a transposed one. Each gradient costs as much as the forward pass.
"""

from math import prod

from trainer_plugins.costs.flops.matmul import Formula
from trainer_plugins.costs.tensors import Inputs, Outputs, Tensor, Underivable, numel

_ACTIVATIONS = ("input", "self", "X", "qx")
_WEIGHTS = ("weight", "W", "qw")


def operands(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """The activation and the weight, under whichever names this backend gives them."""
    activation, weight = (next(inputs[name] for name in names if name in inputs) for names in (_ACTIVATIONS, _WEIGHTS))
    return activation, weight


def _applications(weight: Tensor, positions: Tensor) -> int:
    shape = list(positions["shape"])
    # Counted from the end, since some backends take an unbatched input.
    del shape[1 - len(weight["shape"])]
    count: int = prod(shape)
    return count * numel(weight)


def _plain(inputs: Inputs, outputs: Outputs) -> int:
    return _applications(operands(inputs)[1], outputs[0])


def _transposed(inputs: Inputs, outputs: Outputs) -> int:
    activation, weight = operands(inputs)
    return _applications(weight, activation)


def _either(inputs: Inputs, outputs: Outputs) -> int:
    if inputs["transposed"] is None:
        raise Underivable("the direction is unknown")
    return (_transposed if inputs["transposed"] else _plain)(inputs, outputs)


def gradient_mask(inputs: Inputs) -> list[bool]:
    """Whether the input and the weight get a gradient. A trace without argument values is taken to ask for both."""
    return list(inputs.get("output_mask") or (True, True))[:2]


def _backward(inputs: Inputs, outputs: Outputs) -> int:
    activation, weight = operands(inputs)
    gradient = inputs["grad_output"]
    transposed = inputs.get("transposed", False)
    if transposed is None:
        transposed = _looks_transposed(activation["shape"], weight["shape"], gradient["shape"])
    return _applications(weight, activation if transposed else gradient) * sum(gradient_mask(inputs))


def _looks_transposed(activation: list[int], weight: list[int], result: list[int]) -> bool:
    """A weight leads with the output's channels, a transposed one with the input's. If those tie, growth tells."""
    if activation[1] != result[1]:
        return weight[0] == activation[1]
    return prod(result[2:]) > prod(activation[2:])


def _transposed_backward(inputs: Inputs, outputs: Outputs) -> int:
    return _transposed(inputs, outputs) * sum(gradient_mask(inputs))


def _time_batch_channel(inputs: Inputs, outputs: Outputs) -> int:
    positions: int = prod(outputs[0]["shape"][:2])
    return positions * numel(inputs["weight"])


_PLAIN = """
    aten.conv1d aten.conv2d aten.conv3d aten._conv_depthwise2d aten.conv_depthwise3d aten._mps_convolution
    aten._nnpack_spatial_convolution aten._slow_conv2d_forward aten.slow_conv3d_forward aten.slow_conv_dilated2d
    aten.slow_conv_dilated3d aten.cudnn_convolution aten.cudnn_convolution_relu aten.cudnn_convolution_add_relu
    aten.miopen_convolution aten.miopen_convolution_relu aten.miopen_convolution_add_relu
    aten.miopen_depthwise_convolution aten.mkldnn_convolution mkldnn._convolution_pointwise
    mkldnn._convolution_pointwise_ onednn.qconv_pointwise onednn.qconv1d_pointwise onednn.qconv2d_pointwise
    onednn.qconv3d_pointwise
"""
_TRANSPOSED = """
    aten.conv_transpose1d aten.conv_transpose2d aten.conv_transpose3d aten.slow_conv_transpose2d
    aten.slow_conv_transpose3d aten.cudnn_convolution_transpose aten.miopen_convolution_transpose
    aten._mps_convolution_transpose mkldnn._convolution_transpose_pointwise
"""
_EITHER = "aten.convolution aten._convolution aten.convolution_overrideable"
_BACKWARD = """
    aten.convolution_backward aten.convolution_backward_overrideable aten._slow_conv2d_backward
    aten.mps_convolution_backward
"""

FORWARD: dict[str, Formula] = {
    **dict.fromkeys(_PLAIN.split(), _plain),
    **dict.fromkeys(_TRANSPOSED.split(), _transposed),
    **dict.fromkeys(_EITHER.split(), _either),
}
FORMULAS: dict[str, Formula] = {
    **FORWARD,
    **dict.fromkeys(_BACKWARD.split(), _backward),
    "aten.mps_convolution_transpose_backward": _transposed_backward,
    "aten.conv_tbc": _time_batch_channel,
}
