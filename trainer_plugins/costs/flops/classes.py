"""Tells the ops that do no matmul-class work from those that may.

An aten op costs 0 only if this torch has it and no word of its name suggests heavy arithmetic, so a kernel that a
later release adds is unknown until it has a formula. The tests audit the rule against the dispatcher's op list.
"""

import re
from functools import cache

from trainer_plugins.costs.schemas import find_op


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^|[._])(?:{pattern})(?:_|$)")


_PRODUCT = _words(
    r"(?:add|badd|sspadd|hsp|s|ge|sp)?b?mm|matmul|(?:add)?mv|v?dot|vecdot|addr|einsum|tensordot|inner"
    r"|q?conv(?:\dd|olution)?|(?:q|bi|tri)?linear|attention|attn|sdpa|transformer|rnn|lstm|gru"
)
_OTHER_ARITHMETIC = _words(
    r"linalg|fft|i?stft|[cp]dist|euclidean|solve|spsolve|cholesky|lu|qr|geqrf|or[mg]qr|svd|eig|p?inverse|(?:s?log)?det"
    r"|matrix_(?:exp|power)|nuclear|cov|corrcoef|spectral"
)
# These only share a word with the above: they interpolate, repack weights, or finish a cell whose products ran before.
_LOOKALIKE = _words(
    r"upsample|reorder|prepack|pack|flatten_weight|thnn_(?:fused|differentiable)|r?fftfreq|i?fftshift|lu_unpack"
    r"|slice_inverse|linalg_(?:vector_norm|cross|check_errors|diagonal|vander|_powsum)"
)
_LIBRARIES_WITHOUT_MATMUL = frozenset(
    {
        "_c10d_functional",
        "_c10d_functional_autograd",
        "_dtensor",
        "c10d",
        "c10d_functional",
        "debugprims",
        "fsdp",
        "prim",
        "profiler",
        "rngprims",
        "streams",
    }
)
# torch's own libraries, whose names follow aten's habits.
_LIBRARIES_JUDGED_BY_NAME = frozenset(
    {
        "_quantized",
        "inductor",
        "inductor_prims",
        "mkl",
        "mkldnn",
        "onednn",
        "prims",
        "quantized",
        "quantized_decomposed",
        "symm_mem",
    }
)


@cache
def names_a_product(packet: str) -> bool:
    library, _, name = packet.partition(".")
    if library in _LIBRARIES_WITHOUT_MATMUL:
        return False
    return bool(_PRODUCT.search(name)) and not _LOOKALIKE.search(name)


@cache
def does_no_matmul(packet: str) -> bool:
    library, _, name = packet.partition(".")
    if library in _LIBRARIES_WITHOUT_MATMUL:
        return True
    if library not in _LIBRARIES_JUDGED_BY_NAME and (library != "aten" or find_op(packet) is None):
        return False
    return bool(_LOOKALIKE.search(name)) or not (_PRODUCT.search(name) or _OTHER_ARITHMETIC.search(name))
