"""Ops whose last bits can change under any dispatch mode, because torch then picks another formula.

`make opinfo` finds them: it compares every sample of torch's own test database with and without the counted step.
"""

_OPS = (
    "aten.prod.",
    "aten.cumprod.",
    "aten.masked_fill.Tensor",
    "aten.masked_fill_.Tensor",
    "aten._linalg_svd.",
    "aten._linalg_eigh.",
    "aten.linalg_eig.",
    "aten.linalg_lstsq.",
)


def rounds_differently(op: str) -> bool:
    return op.startswith(_OPS)
