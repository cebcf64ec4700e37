"""Tells how each tensor of the counted step grows with the batch, by following what it was computed from.

A tensor's degree is the power of the batch size in its size: 0 for a weight, its cast or its gradient, 1 for an
activation, 2 for a table of all pairs of samples. Sizes alone cannot tell: 4,096 tokens look like 4,096 features.
Where the rules are in doubt they choose the higher degree, so that a prediction errs on the safe side.
"""

from collections.abc import Iterable
from typing import Any

from torch import Size, Tensor

Source = tuple[Tensor, int]
"""An op's input, and its degree."""

_PRODUCTS = ("aten.mm.", "aten.addmm.", "aten._scaled_mm.")
_JOINS = ("aten.cat.", "aten.stack.")
_DISTANCES = ("aten._cdist_forward.", "aten._euclidean_dist.")


class Growth:
    """`input_shape` is that of the first data that a layer was given. Its first dimension is taken as the batch.

    While `lessons` stays the same, so does the degree for an op with the same shapes, strides and inputs' degrees.
    """

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self.input_shape: Size | None = None
        self.lessons = 0
        self._row_counts: set[int] = set()
        self._pair_shapes: set[Size] = set()
        self._weight_shapes: set[tuple[int, ...]] = set()
        for shape in {weight.shape for weight in weights}:
            self.add_weight(shape)

    def add_weight(self, shape: tuple[int, ...]) -> None:
        self._learn(self._weight_shapes, shape)
        self._learn(self._weight_shapes, (*shape[:-2], *shape[:-3:-1]))

    def _learn(self, known: set[Any], fact: object) -> None:
        self.lessons += fact not in known
        known.add(fact)

    def layer_reads(self, sources: list[Source]) -> None:
        """A vector is passed over: it may be a constant, such as the list in `tokens[:, [-1, 0]]`."""
        self.input_shape = next((tensor.shape for tensor, degree in sources if degree and tensor.dim() > 1), None)
        self.lessons += 1

    def degree(self, op: str, shape: Size, sources: list[Source], *, backward: bool) -> int:
        """Of an output with this shape."""
        degree = self._degree(op, shape, sources, backward=backward)
        if degree and len(shape) == 2 and not backward:
            self._learn(self._row_counts, shape[0])
            if degree == 2:
                self._learn(self._pair_shapes, shape)
        return degree

    def _degree(self, op: str, shape: Size, sources: list[Source], *, backward: bool) -> int:
        # A scalar, such as the loss, passes its degree on only to what it alone makes.
        sources = [source for source in sources if source[0].dim()] or sources
        grown = [source for source in sources if source[1]]
        if not grown:
            return 2 if not sources and self._is_mask_of_pairs(shape) else int(self._is_filled_to_batch(shape, sources))
        if op.startswith(_PRODUCTS):
            return self._of_product(shape, [source for source in sources if source[0].dim() == 2], backward=backward)
        if shape in self._pair_shapes and not any(grown[0][0].stride()):  # A mean's gradient is one number, spread out.
            return 2
        if alike := [degree for tensor, degree in grown if tensor.shape == shape]:
            return max(alike)
        if backward and not op.startswith(_JOINS) and self._is_like_a_weight(shape, sources, grown[0][0].shape):
            return 0
        return 2 if _is_of_pairs(op, shape, grown) else 1

    def _is_mask_of_pairs(self, shape: Size) -> bool:
        """As a contrastive loss's `eye(len(embeddings))` is. For one sample, that could be a causal mask."""
        if len(shape) != 2 or shape[0] != shape[1] or self.input_shape is None or self.input_shape[0] == 1:
            return False
        return shape[0] in self._row_counts and (shape in self._pair_shapes or shape not in self._weight_shapes)

    def _is_filled_to_batch(self, shape: Size, sources: list[Source]) -> bool:
        """As `zeros(batch, width)` is, or the copy of a mask that was expanded to the batch."""
        if not shape or shape in self._weight_shapes:
            return False
        if any(tensor.shape[:1] == shape[:1] and tensor.stride(0) for tensor, _ in sources):
            return False
        if self.input_shape is None:
            return not sources
        samples, tokens = self.input_shape[0], self.input_shape[:2].numel()
        # A chunked loss makes a buffer with a row for each token that it scores: all but the last, or those picked.
        is_scored = shape[0] == tokens - samples or (shape[0] in self._row_counts and shape[0] != tokens)
        if is_scored and len(shape) == 2 and shape[0] != shape[1] and not sources:
            return True
        if samples == 1:  # Every length is a multiple of one, and a table of positions is as long as the tokens.
            return shape[0] == 1 and len(shape) > 1
        # A recurrent layer's state has the batch second.
        return shape[0] in (samples, tokens) or (len(shape) == 3 and shape[1] == samples and not sources)

    def _of_product(self, shape: Size, matrices: list[Source], *, backward: bool) -> int:
        if len(matrices) < 2 or not (matrices[-2][1] and matrices[-1][1]):
            return 1
        if backward and shape in self._weight_shapes:
            return 0
        # The batch is a matrix's outer dimension in memory. A product keeps the left's rows and the right's columns.
        (left, left_degree), (right, right_degree) = matrices[-2:]
        rows = left_degree == 2 or left.stride(0) >= left.stride(1)
        columns = right_degree == 2 or right.stride(1) > right.stride(0)
        return max(rows + columns, not backward)

    def _is_like_a_weight(self, shape: Size, sources: list[Source], incoming: Size) -> bool:
        """Whether this is the gradient of something computed from weights, or of something spread over the batch."""
        if shape in self._weight_shapes or any(not degree and tensor.shape == shape for tensor, degree in sources):
            return True
        return len(shape) == len(incoming) > 1 and shape[0] == 1 < incoming[0] and shape[1:] == incoming[1:]


def _is_of_pairs(op: str, shape: Size, grown: list[Source]) -> bool:
    if len(shape) < 2 or min(shape[:2]) < 2:
        return False
    leads = {tuple(tensor.shape[:2]): degree for tensor, degree in grown if tensor.dim() > 1}
    if leads.get(tuple(shape[:2])) == 2 or (shape[0] == shape[1] and 2 in leads.values()):
        return True
    if op.startswith(_DISTANCES):
        return len(shape) == 2 and len(grown) == 2
    return shape[0] == shape[1] and (shape[0], 1) in leads and (1, shape[0]) in leads
