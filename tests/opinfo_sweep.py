"""Runs torch's own samples of every op, forward and backward, with and without the counted step. See `make opinfo`.

A sample fails if the counted step makes it raise, gives another result, or changes its last bits with no note.
"""

import sys
import warnings
from collections import Counter, defaultdict
from itertools import islice

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

from trainer_plugins import profile

SAMPLES_PER_CASE = 12
MODES = {"grad": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}
# These return memory that was never written.
UNINITIALISED = ("empty", "new_empty", "resize_", "resize_as_")


def evaluate(op, sample, mode):
    torch.manual_seed(0)
    with MODES[mode]():
        outputs = [
            each for each in tree_leaves(op(sample.input, *sample.args, **sample.kwargs)) if torch.is_tensor(each)
        ]
        roots = [each for each in outputs if each.requires_grad and each.layout is torch.strided]
        arguments = tree_leaves((sample.input, sample.args, sample.kwargs))
        leaves = [each for each in arguments if torch.is_tensor(each) and each.requires_grad]
        if mode == "grad" and roots and leaves:
            total = sum(root.abs().sum() for root in roots)
            outputs += [grad for grad in torch.autograd.grad(total, leaves, allow_unused=True) if grad is not None]
    return outputs


def agree(first, second, tolerance):
    try:
        torch.testing.assert_close(first, second, rtol=tolerance, atol=tolerance, equal_nan=True)
    except AssertionError:
        return False
    return True


def verdict(op, sample, mode):
    try:
        expected = evaluate(op, sample, mode)
        if not agree(expected, evaluate(op, sample, mode), 0):
            return "not repeatable"
    except Exception:
        return "not supported"
    results = []
    try:
        report = profile(torch.nn.Module(), lambda: results.extend(evaluate(op, sample, mode)), window=0, strict=True)
    except Exception as error:
        return f"FAILED: {type(error).__name__}: {str(error)[:100]}"
    if agree(expected, results, 0):
        return "identical"
    if not agree(expected, results, 1e-3):
        return "FAILED: another result"
    return "last bits, noted" if any("last bits" in note for note in report.notes) else "FAILED: last bits, no note"


def main(names):
    warnings.simplefilter("ignore")
    totals, cases = Counter(), defaultdict(set)
    for op in op_db:
        if op.name.startswith(UNINITIALISED) or (names and op.name not in names):
            continue
        for dtype in {torch.float32, torch.complex64} & set(op.supported_dtypes("cpu")):
            for mode in MODES:
                differentiable = mode == "grad" and dtype in op.supported_backward_dtypes("cpu")
                for sample in islice(op.sample_inputs("cpu", dtype, requires_grad=differentiable), SAMPLES_PER_CASE):
                    result = verdict(op, sample, mode)
                    totals[result.partition(":")[0]] += 1
                    if result.startswith(("FAILED", "last bits")):
                        cases[result].add(f"{op.full_name} ({str(dtype)[6:]}, {mode})")
    for result, where in cases.items():
        print(f"{result}: {', '.join(sorted(where))}\n")
    print(dict(totals))
    return bool(totals["FAILED"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
