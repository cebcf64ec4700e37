"""Works out an op's outputs, which the profiler does not record, from its arguments.

The ops that fill most of a training step have a rule here. The rest run on the meta device, whose kernels are mostly
Python and slow, so those results are cached.
"""

import warnings
from collections.abc import Callable
from functools import cache, reduce
from math import prod

import torch

from trainer_plugins.costs import meta
from trainer_plugins.costs.flops import attention, convolution
from trainer_plugins.costs.schemas import Schema, has_kernel, packet_name
from trainer_plugins.costs.tensors import Inputs, Outputs, Tensor, Underivable, broadcast, is_tensor, tensors_in

Rule = Callable[[Inputs], Outputs]

_CACHE_SIZE = 4096
_meta_results: dict[str, Outputs | None] = {}


def infer_outputs(schema: Schema, inputs: Inputs) -> Outputs | None:
    """One entry per return, or None if the arguments do not tell."""
    if given := [inputs[argument.name] for argument in schema.arguments if argument.out]:
        # An `out=` tensor with no elements is about to be resized.
        if all(tensor["shape"] != [0] for tensor in tensors_in(given)):
            return given[: schema.returns]
    elif len(schema.aliased_returns) == schema.returns and not schema.is_view:
        return [inputs[argument.name] for argument in schema.arguments if argument.written][: schema.returns]
    if rule := _RULES.get(packet_name(schema.name)):
        try:
            return rule(inputs)
        except (Underivable, LookupError, TypeError, ValueError, ArithmeticError):
            pass
    key = repr((schema.name, inputs))
    if key not in _meta_results:
        if len(_meta_results) >= _CACHE_SIZE:
            _meta_results.clear()
        _meta_results[key] = _run_on_meta(schema, inputs)
    return _meta_results[key]


def _run_on_meta(schema: Schema, inputs: Inputs) -> Outputs | None:
    tensors = list(tensors_in(list(inputs.values())))
    devices = [argument.name for argument in schema.arguments if argument.type == "Device"]
    # With neither, the op would really run. So might another library's, unless it has a kernel for this purpose.
    if not (tensors or devices) or not (schema.name.startswith("aten.") or has_kernel(schema.name, "Meta")):
        return None
    known = dict(inputs)
    for argument in schema.arguments:
        if known[argument.name] is None and not argument.optional:
            if argument.type not in ("number", "float") or not tensors:
                return None
            # A coefficient changes no shape.
            known[argument.name] = 1
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            restored = meta.restore_inputs(schema, known) | dict.fromkeys(devices, torch.device("meta"))
            if "pin_memory" in restored:
                restored["pin_memory"] = None
            args, kwargs = meta.split_arguments(schema, restored)
            result = schema.op(*args, **kwargs)
    except Exception:
        return None
    outputs: Outputs = meta.describe(result if schema.returns > 1 else [result])
    stated = {tensor["dtype"] for tensor in tensors} | {inputs.get("dtype")}
    default = str(torch.get_default_dtype()).removeprefix("torch.")
    for output in tensors_in(outputs):
        if any(tensor["dtype"] is None for tensor in tensors):
            output["dtype"] = None
        elif output["dtype"] == default and default not in stated:
            # The traced process had a default dtype of its own.
            output["dtype"] = "float32"
    return outputs


def _like(tensor: Tensor, shape: list[int] | None = None, dtype: str | None = None) -> Tensor:
    return {"shape": tensor["shape"] if shape is None else shape, "dtype": dtype or tensor["dtype"]}


@cache
def _promote(left: str, right: str) -> str:
    return str(torch.promote_types(vars(torch)[left], vars(torch)[right])).removeprefix("torch.")


def _operands(inputs: Inputs) -> list[Tensor]:
    return [value for name, value in inputs.items() if is_tensor(value) and name != "out"]


def _elementwise(inputs: Inputs) -> Outputs:
    """Only for floating-point operands, where promotion is simple: the widest one that has dimensions decides."""
    operands = _operands(inputs)
    deciding = [tensor for tensor in operands if tensor["shape"]] or operands[:1]
    floats = [tensor["dtype"] for tensor in deciding if "float" in tensor["dtype"]]
    if not floats or any("complex" in tensor["dtype"] for tensor in operands):
        raise Underivable("integers and complex numbers promote by other rules")
    return [{"shape": broadcast(*(tensor["shape"] for tensor in operands)), "dtype": reduce(_promote, floats)}]


def _comparison(inputs: Inputs) -> Outputs:
    return [{"shape": broadcast(*(tensor["shape"] for tensor in _operands(inputs))), "dtype": "bool"}]


def _same_as(name: str) -> Rule:
    return lambda inputs: [_like(inputs[name], dtype=inputs.get("dtype"))]


def _converted(inputs: Inputs) -> Outputs:
    if inputs["non_blocking"] is None:
        raise Underivable("a trace without argument values hides the new dtype")
    return _same_as("self")(inputs)


def _softmax(inputs: Inputs) -> Outputs:
    return [_like(inputs["self"], dtype="float32" if inputs["half_to_float"] else None)]


def _product(left: str, right: str) -> Rule:
    def rule(inputs: Inputs) -> Outputs:
        shape = [*inputs[left]["shape"][:-1], inputs[right]["shape"][-1]]
        return [_like(inputs[left], shape, inputs.get("out_dtype"))]

    return rule


def _grouped_product(inputs: Inputs) -> Outputs:
    a, b = inputs["self"]["shape"], inputs["mat2"]["shape"]
    groups = [] if len(a) != len(b) else a[:1] if len(a) == 3 else inputs["offs"]["shape"]
    return [_like(inputs["self"], [*groups, a[-2], b[-1]], inputs.get("out_dtype"))]


def _linear(activation: str, weight: str) -> Rule:
    def rule(inputs: Inputs) -> Outputs:
        *rows, features = inputs[activation]["shape"]
        return [_like(inputs[activation], [*rows, prod(inputs[weight]["shape"]) // features])]

    return rule


def _reduction(inputs: Inputs) -> Outputs:
    source = inputs["self"]
    if "float" not in source["dtype"] or inputs.get("keepdim", False) is None:
        raise Underivable("integer sums widen, and a trace without argument values hides the dimensions")
    rank = len(source["shape"])
    dims = {dim % rank for dim in inputs.get("dim") or range(rank)}
    sizes = [1 if dim in dims else size for dim, size in enumerate(source["shape"])]
    kept = sizes if inputs.get("keepdim") else [size for dim, size in enumerate(sizes) if dim not in dims]
    return [_like(source, kept, inputs.get("dtype"))]


def _concatenation(inputs: Inputs) -> Outputs:
    parts = [tensor for tensor in inputs["tensors"] if tensor["shape"] != [0]]
    shape = list(parts[0]["shape"])
    shape[inputs["dim"]] = sum(tensor["shape"][inputs["dim"]] for tensor in parts)
    return [{"shape": shape, "dtype": reduce(_promote, (tensor["dtype"] for tensor in parts))}]


def _convolution(inputs: Inputs) -> Outputs:
    activation, weight = convolution.operands(inputs)
    kernel = weight["shape"][2:]

    def per_dim(name: str, default: int) -> list[int]:
        values = inputs.get(name, [default])
        return list(values) * len(kernel) if len(values) == 1 else list(values)

    transposed = inputs.get("transposed", "output_padding" in inputs)
    settings = (per_dim("stride", 1), per_dim("padding", 0), per_dim("dilation", 1), per_dim("output_padding", 0))
    sizes = []
    for size, taps, stride, padding, dilation, extra in zip(activation["shape"][2:], kernel, *settings, strict=True):
        reach = dilation * (taps - 1) + 1 - 2 * padding
        sizes.append((size - 1) * stride + reach + extra if transposed else (size - reach) // stride + 1)
    channels = weight["shape"][1] * inputs.get("groups", 1) if transposed else weight["shape"][0]
    return [_like(activation, [activation["shape"][0], channels, *sizes])]


def _convolution_backward(inputs: Inputs) -> Outputs:
    gradient = inputs["grad_output"]
    results = (_like(inputs["input"]), _like(inputs["weight"]), _like(gradient, gradient["shape"][1:2]))
    return _masked(results, inputs["output_mask"] or (True, True, False))


def _masked(results: tuple[Tensor | None, ...], mask: list[bool] | tuple[bool, ...]) -> Outputs:
    return [result if wanted else None for result, wanted in zip(results, mask, strict=True)]


def _attention(inputs: Inputs) -> Outputs:
    """The result and its log-sum-exp. The other returns are a few bytes of random state, or empty."""
    query = inputs["query"]
    rows = query["shape"][:-1]
    return [_like(query, [*rows, inputs["value"]["shape"][-1]]), _like(query, rows, "float32")]


def _attention_backward(inputs: Inputs) -> Outputs:
    return [_like(inputs[name]) for name in ("query", "key", "value")]


def _layer_norm(inputs: Inputs) -> Outputs:
    source = inputs["input"]
    dims = len(inputs["normalized_shape"] or inputs["weight"]["shape"])
    statistic = _like(source, source["shape"][:-dims] + [1] * dims)
    return [_like(source), statistic, statistic]


def _batch_norm(inputs: Inputs) -> Outputs:
    source = inputs["input"]
    statistic = _like(inputs["weight"] or source, [0] if inputs["training"] is False else source["shape"][1:2])
    return [_like(source), statistic, statistic]


def _group_norm(inputs: Inputs) -> Outputs:
    statistic = _like(inputs["input"], [int(inputs["N"]), int(inputs["group"])])
    return [_like(inputs["input"]), statistic, statistic]


def _norm_backward(inputs: Inputs) -> Outputs:
    weight = inputs["weight"] and _like(inputs["weight"])
    return _masked((_like(inputs["input"]), weight, weight), inputs.get("output_mask") or (True, True, True))


def _embedding(inputs: Inputs) -> Outputs:
    return [_like(inputs["weight"], [*inputs["indices"]["shape"], inputs["weight"]["shape"][-1]])]


def _embedding_backward(inputs: Inputs) -> Outputs:
    return [_like(inputs["grad_output"], [int(inputs["num_weights"]), inputs["grad_output"]["shape"][-1]])]


def _loss(inputs: Inputs) -> Outputs:
    shape = inputs["target"]["shape"] if int(inputs["reduction"]) == 0 else []
    return [_like(inputs["self"], shape), _like(inputs["self"], [])]


def _padded_gradient(inputs: Inputs) -> Outputs:
    return [_like(inputs["grad_output"], list(inputs["input_sizes"]))]


def _each(inputs: Inputs) -> Outputs:
    return [[_like(tensor) for tensor in inputs["self"]]]


def _aten(names: str, rule: Rule) -> dict[str, Rule]:
    return {f"aten.{name}": rule for name in names.split()}


_RULES: dict[str, Rule] = {
    **_aten(
        """add sub rsub mul div neg abs pow sqrt rsqrt reciprocal exp log log1p sin cos tanh sigmoid erf relu gelu silu
        elu leaky_relu hardtanh hardswish hardsigmoid softplus mish clamp clamp_min clamp_max maximum minimum lerp
        addcmul addcdiv where masked_fill threshold_backward gelu_backward silu_backward tanh_backward sigmoid_backward
        elu_backward leaky_relu_backward hardtanh_backward hardswish_backward softplus_backward native_dropout_backward
        """,
        _elementwise,
    ),
    **dict.fromkeys(convolution.FORWARD, _convolution),
    **{
        name: _attention_backward if name.endswith("_backward") else _attention
        for name in attention.FORMULAS
        if name.startswith(("aten._scaled_dot", "aten._flash", "aten._efficient", "aten._cudnn"))
    },
    **_aten("eq ne lt le gt ge isnan isinf logical_not logical_and logical_or", _comparison),
    **_aten(
        """clone zeros_like ones_like full_like rand_like randn_like tril triu flip roll bitwise_not _safe_softmax
        nll_loss_backward max_pool2d_with_indices_backward avg_pool2d_backward _adaptive_avg_pool2d_backward
        mse_loss_backward scatter scatter_add index_add index_put slice_scatter select_scatter""",
        _same_as("self"),
    ),
    **_aten("_softmax _log_softmax", _softmax),
    **_aten("mm bmm _scaled_mm", _product("self", "mat2")),
    **_aten("addmm _addmm_activation", _product("mat1", "mat2")),
    **_aten("sum mean linalg_vector_norm", _reduction),
    **_aten("native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit", _batch_norm),
    **_aten(
        """native_layer_norm_backward native_batch_norm_backward native_group_norm_backward cudnn_batch_norm_backward
        miopen_batch_norm_backward""",
        _norm_backward,
    ),
    **_aten("slice_backward select_backward", _padded_gradient),
    **_aten("_foreach_sqrt _foreach_neg _foreach_add _foreach_sub _foreach_mul _foreach_div", _each),
    **_aten(
        "_softmax_backward_data _log_softmax_backward_data",
        lambda inputs: [_like(inputs["grad_output"], dtype=inputs["input_dtype"])],
    ),
    "aten._foreach_norm": lambda inputs: [[_like(tensor, [], inputs.get("dtype")) for tensor in inputs["self"]]],
    "aten._grouped_mm": _grouped_product,
    "aten._local_scalar_dense": lambda inputs: [None],
    "aten._to_copy": _converted,
    "aten.baddbmm": _product("batch1", "batch2"),
    "aten.cat": _concatenation,
    "aten.convolution_backward": _convolution_backward,
    "aten.embedding": _embedding,
    "aten.embedding_dense_backward": _embedding_backward,
    "aten.gather": lambda inputs: [_like(inputs["self"], inputs["index"]["shape"])],
    "aten.native_dropout": lambda inputs: [_like(inputs["input"]), _like(inputs["input"], dtype="bool")],
    "aten.native_group_norm": _group_norm,
    "aten.native_layer_norm": _layer_norm,
    "aten.nll_loss_forward": _loss,
    "mkl._mkl_linear": _linear("X", "ORI_W"),
    "mkldnn._linear_pointwise": _linear("X", "W"),
}
