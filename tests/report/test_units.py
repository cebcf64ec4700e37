import math

import pytest

from trainer_plugins.report import units


@pytest.mark.parametrize(
    ("show", "value", "text"),
    [
        (units.duration, 0.25, "0.25 µs"),
        (units.duration, 999.7, "1.00 ms"),
        (units.duration, 12_340, "12.3 ms"),
        (units.duration, 4e9, "4000 s"),
        (units.size, 0, "0 B"),
        (units.size, 262_144, "262 kB"),
        (units.size, -1500, "-1.50 kB"),
        (units.count, 12_345, "12,345"),
        (units.count, 1_234_567, "1.23M"),
        (units.count, 1.5, "1.50"),
        (units.count, math.inf, "inf"),
        (units.flops, 2.586e13, "25.9 TFLOP"),
        (units.percent, 0.0312, "3.1%"),
        (units.percent, 0.0001, "<0.1%"),
        (units.percent, 1.0, "100%"),
    ],
)
def test_numbers_have_three_digits_and_a_unit(show, value, text):
    assert show(value) == text
    assert show(None) == units.DASH


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("8GB", 8 * 10**9),
        (" 1.5 gib ", 3 * 2**29),
        ("512m", 512 * 10**6),
        ("8e9", 8 * 10**9),
        ("24,576 MiB", 24 * 2**30),
    ],
)
def test_sizes_parse_as_people_type_them(text, size):
    assert units.parse_size(text) == size


@pytest.mark.parametrize("text", ["", "lots", "-8GB", "0", "1,5GB", "8 GBs", "nan", "9" * 400])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(ValueError, match="is not a size"):
        units.parse_size(text)
