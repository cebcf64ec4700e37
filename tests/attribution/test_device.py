import random

import pytest

from trainer_plugins.attribution.device import device_time, is_collective, is_sync
from trainer_plugins.attribution.events import DeviceWork, Stretch


@pytest.mark.parametrize(
    "name",
    ["cudaDeviceSynchronize", "cuStreamSynchronize", "cudaMemcpy", "hipMemcpyWithStream", "urEventWait", "cudaFree"],
)
def test_call_that_blocks_the_host_is_a_sync(name):
    assert is_sync(name)


@pytest.mark.parametrize(
    "name", ["cudaLaunchKernel", "cudaMemcpyAsync", "cuMemcpyDtoHAsync_v2", "hipStreamWaitEvent", "cudaFreeAsync"]
)
def test_call_that_only_enqueues_is_not_a_sync(name):
    assert not is_sync(name)


def test_only_kernels_of_communication_libraries_are_collectives():
    assert is_collective("ncclDevKernel_Generic(ncclDevKernelArgsStorage<4096ul>)")
    assert is_collective("rccl_main_kernel")
    assert not is_collective("void at::native::reduce_kernel<512, 1>")
    assert not is_collective("void at_cuda_detail::cccl::DeviceReduceKernel")


def test_communication_is_exposed_only_while_nothing_computes():
    work = [DeviceWork("gemm", 10, 40, 1), DeviceWork("ncclKernel", 30, 70, 2), DeviceWork("gemm", 50, 55, 3)]
    assert device_time(work, [Stretch(0, 100, 0)]) == (60, 40, 10 + 15)


def test_work_queued_past_the_last_step_counts_with_its_gaps():
    work = [DeviceWork("gemm", 90, 120, 1), DeviceWork("gemm", 130, 140, 2)]
    assert device_time(work, [Stretch(0, 100, 0)]) == (40, 90 + 10, 0)


def test_time_between_steps_is_not_idle():
    assert device_time([DeviceWork("gemm", 0, 10, 1)], [Stretch(0, 10, 0), Stretch(500, 510, 1)]) == (10, 10, 0)


def test_stretch_that_stands_for_several_micro_batches_counts_that_often():
    work = [DeviceWork("gemm", 5, 15, 1)]
    assert device_time(work, [Stretch(0, 10, 0), Stretch(10, 20, 0, weight=3)]) == (5 + 15, 5 + 15, 0)


@pytest.mark.parametrize("seed", range(20))
def test_device_time_agrees_with_counting_each_nanosecond(seed):
    rng = random.Random(seed)
    starts = [rng.randrange(180) for _ in range(12)]
    work = [DeviceWork(rng.choice(["gemm", "nccl"]), start, start + rng.randrange(20), None) for start in starts]
    running = [{item.name for item in work if item.start <= now < item.end} for now in range(200)]
    expected = (sum(map(bool, running)), running.count(set()), running.count({"nccl"}))
    assert device_time(work, [Stretch(0, 200, 0)]) == expected
