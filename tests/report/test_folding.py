import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer_plugins.report.folding import fold_names, unfolds_to


@pytest.mark.parametrize(
    ("names", "folded"),
    [
        ([f"layers.{index}" for index in range(32)], "layers.0-31"),
        (["h.0.ln_1", "h.1.ln_1", "h.3.ln_1"], "h.0-1,3.ln_1"),
        (["a.0", "b", "a.1"], "a.0-1, b"),
        (["conv01"], "conv01"),
    ],
)
def test_numbered_names_fold_into_ranges(names, folded):
    assert fold_names(names) == folded


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.sets(st.integers(0, 30), min_size=1))
def test_a_folded_name_stands_for_exactly_its_names(numbers):
    folded = fold_names([f"h.{number}.fc1" for number in numbers])
    assert {number for number in range(40) if unfolds_to(folded, f"h.{number}.fc1")} == numbers
