"""Multiply-adds of Euclidean distances and direct factorizations, to leading order.

Iterative methods (SVD, eigenvalues, the matrix exponential) have no formula: their work depends on the values.
"""

from math import prod

from trainer_plugins.costs.flops.matmul import Formula
from trainer_plugins.costs.tensors import Inputs, Outputs, Tensor, Underivable, broadcast, numel


def _require_euclidean(inputs: Inputs) -> None:
    if inputs.get("p", 2) != 2:
        raise Underivable("only the 2-norm is a sum of products")


def _all_pairs(inputs: Inputs, outputs: Outputs) -> int:
    """One multiply-add per pair of points and coordinate. Each gradient is a call of its own, as dear as this."""
    _require_euclidean(inputs)
    a, b = inputs["x1"]["shape"], inputs["x2"]["shape"]
    return int(prod(broadcast(a[:-2], b[:-2])) * a[-2] * b[-2] * a[-1])


def _ordered_pairs(inputs: Inputs, outputs: Outputs) -> int:
    _require_euclidean(inputs)
    points, depth = inputs["self"]["shape"]
    return int(points * (points - 1) * depth)


def _cubic(matrix: str, sixths: int) -> Formula:
    """`sixths / 6` of n³ for each (n, n) matrix."""
    return lambda inputs, outputs: numel(inputs[matrix]) * inputs[matrix]["shape"][-1] * sixths // 6


def _elimination(matrix: Tensor) -> int:
    """Step k updates the (m - k, n - k) corner, which sums to m n² / 2 - n³ / 6 for n ≤ m."""
    short, long = sorted(matrix["shape"][-2:])
    return int(prod(matrix["shape"][:-2]) * short * short * (3 * long - short) // 6)


def _substitution(matrix: Tensor, right: Tensor) -> int:
    """Through a full (n, n) matrix, or both its triangles: n for each unknown."""
    a, b = matrix["shape"], right["shape"]
    if len(b) == 1 or b == a[:-1]:
        b = [*b, 1]
    return int(prod(broadcast(a[:-2], b[:-2])) * b[-2] * b[-1] * a[-1])


def _solve(matrix: str, right: str, triangles: int) -> Formula:
    return lambda inputs, outputs: _substitution(inputs[matrix], inputs[right]) * triangles // 2


def _qr(inputs: Inputs, outputs: Outputs) -> int:
    """A Householder step costs twice an elimination step. Q takes the same reflections, applied to the identity."""
    *batch, rows, columns = inputs["A"]["shape"]
    steps = min(rows, columns)
    width = {"r": 0, "reduced": steps, "complete": rows}[inputs["mode"]]
    to_form_q = 2 * rows * width * steps - (rows + width) * steps**2 + 2 * steps**3 // 3 if width else 0
    return int(2 * _elimination(inputs["A"]) + prod(batch) * to_form_q)


FORMULAS: dict[str, Formula] = {
    "aten._euclidean_dist": _all_pairs,
    "aten._cdist_forward": _all_pairs,
    "aten._cdist_backward": _all_pairs,
    "aten._pdist_forward": lambda inputs, outputs: _ordered_pairs(inputs, outputs) // 2,
    "aten._pdist_backward": _ordered_pairs,
    "aten.cholesky": _cubic("self", 1),
    "aten.linalg_cholesky_ex": _cubic("self", 1),
    "aten.cholesky_inverse": _cubic("self", 2),
    "aten.linalg_inv_ex": _cubic("A", 6),
    **dict.fromkeys(
        ("aten.linalg_lu", "aten.linalg_lu_factor_ex", "aten._linalg_det", "aten._linalg_slogdet"),
        lambda inputs, outputs: _elimination(inputs["A"]),
    ),
    "aten.geqrf": lambda inputs, outputs: 2 * _elimination(inputs["self"]),
    "aten.linalg_qr": _qr,
    "aten.linalg_solve_triangular": _solve("self", "B", triangles=1),
    "aten.triangular_solve": _solve("A", "self", triangles=1),
    "aten.cholesky_solve": _solve("input2", "self", triangles=2),
    "aten.linalg_lu_solve": _solve("LU", "B", triangles=2),
    "aten._linalg_solve_ex": lambda inputs, outputs: (
        _elimination(inputs["A"]) + _substitution(inputs["A"], inputs["B"])
    ),
}
