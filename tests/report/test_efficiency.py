import pytest

from trainer_plugins.report.efficiency import mfu, peak_flops
from trainer_plugins.report.format import Cell, Context, ReportData, Signature, TimingRow

H100 = "NVIDIA H100 80GB HBM3"


def one_second_step(device_name=H100, dtype="bfloat16", kernel="gemm", **context):
    """A step that does 100 TFLOPs, and 50 more to recompute."""
    matrix = {"shape": [8, 8], "dtype": dtype}
    return ReportData(
        step_us=1e6,
        context=Context(device_name=device_name, **context),
        cells=[Cell("", "forward", {"timed_flops": 100e12}), Cell("", "recompute", {"timed_flops": 50e12})],
        signatures=[Signature("aten.mm", {"self": matrix, "mat2": matrix}, [], {"flops": 100e12})],
        kernel_names=[kernel],
        timings=[TimingRow("", "forward", 0, 1, 1.0, kernel_names={0: 1.0})],
    )


def test_mfu_leaves_out_recomputation():
    assert mfu(one_second_step()) == pytest.approx(100 / 989)


def test_peak_flops_option_overrides_the_table():
    assert mfu(one_second_step(peak_flops=200e12)) == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("name", "tflops"),
    [("NVIDIA A100-SXM4-80GB", 312), ("NVIDIA H100 PCIe", 756), ("NVIDIA L4", 121), ("AMD Instinct MI300X", 1307.4)],
)
def test_device_is_found_by_the_name_its_driver_reports(name, tflops):
    assert peak_flops(one_second_step(name)) == tflops * 1e12


@pytest.mark.parametrize(
    "name",
    ["", "AMD Radeon Graphics", "NVIDIA H200 NVL", "NVIDIA L40", "NVIDIA RTX A1000", "NVIDIA A100-SXM4 MIG 1g.5gb"],
)
def test_device_outside_the_table_has_no_mfu(name):
    assert mfu(one_second_step(name)) is None


def test_dtype_that_the_device_lacks_has_no_mfu():
    assert mfu(one_second_step("Tesla T4", "bfloat16")) is None


@pytest.mark.parametrize(
    ("tf32", "kernel", "peak"),
    [
        (True, "gemm", 494.5e12),
        (False, "gemm", 67e12),
        (None, "sm90_xmma_gemm_f32f32_tf32f32_f32", 494.5e12),
        (None, "ampere_sgemm_128x64_tn", 67e12),
        (None, "gemm", None),
    ],
)
def test_float32_peak_depends_on_whether_tf32_was_used(tf32, kernel, peak):
    assert peak_flops(one_second_step(dtype="float32", kernel=kernel, tf32=tf32)) == peak


def test_step_without_timed_flops_has_no_mfu():
    data = one_second_step(peak_flops=1e12)
    data.unmeasured["timed_flops"] = "The trace has no shapes."
    assert mfu(data) is None
