"""Our launcher against a mock of the driver, which reads each launch through NVIDIA's own description of it."""

import ctypes
import struct
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")
cuda = pytest.importorskip("cuda.bindings.driver")

from hf_w8a8_kernels.launch import driver
from hf_w8a8_kernels.launch.program import Gpu, Program


class MockDriver:
    """The context of GPU i is 100 + i. Each thread starts on GPU 0."""

    def __init__(self):
        self.contexts, self.attributes, self.launches, self.status = [100], {}, [], 0
        self.cuInit = self.cuModuleLoadData = self.cuModuleGetFunction = lambda *arguments: 0

    def cuDeviceGet(self, device, index):
        device._obj.value = index

    def cuDevicePrimaryCtxRetain(self, context, device):
        context._obj.value = 100 + device.value

    def cuCtxGetCurrent(self, context):
        context._obj.value = self.contexts[-1]

    def cuCtxPushCurrent_v2(self, context):
        self.contexts.append(context.value)

    def cuCtxPopCurrent_v2(self, context):
        self.contexts.pop()

    def cuFuncSetAttribute(self, function, attribute, value):
        self.attributes[cuda.CUfunction_attribute(attribute).name] = value

    def cuGetErrorName(self, status, name):
        name._obj.value = cuda.CUresult(status).name.encode()

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        config = cuda.CUlaunchConfig(_ptr=ctypes.addressof(config))
        first = int.from_bytes(ctypes.string_at(config.getPtr() + 40, 8), "little")
        attributes = [cuda.CUlaunchAttribute(_ptr=first)][: config.numAttrs]
        self.launches.append(
            SimpleNamespace(
                context=self.contexts[-1],
                stream=int(config.hStream),
                grid=(config.gridDimX, config.gridDimY, config.gridDimZ),
                block=(config.blockDimX, config.blockDimY, config.blockDimZ),
                shared=config.sharedMemBytes,
                attributes={item.id.name: item.value.programmaticStreamSerializationAllowed for item in attributes},
                parameters=[ctypes.string_at(address, 8) for address in parameters],
                addresses=list(parameters),
            )
        )
        return self.status

    def cuTensorMapEncodeTiled(self, target, kind, rank, address, shape, strides, box, steps, *options):
        assert target.value % 64 == 0
        ctypes.memset(target, 7, 128)
        kinds = cuda.CUtensorMapInterleave, cuda.CUtensorMapSwizzle, cuda.CUtensorMapL2promotion
        names = [
            each(option).name for each, option in zip((*kinds, cuda.CUtensorMapFloatOOBfill), options, strict=True)
        ]
        self.encoded = cuda.CUtensorMapDataType(kind).name, address.value, shape[:], strides[: rank - 1], box[:], *names


@pytest.fixture
def mock(monkeypatch):
    mock = MockDriver()
    monkeypatch.setattr(driver, "_library", lambda: mock)
    monkeypatch.setattr(driver, "_context_of", driver._context_of.__wrapped__)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 2**40 + index, raising=False)
    about = SimpleNamespace(name="kernel", shared=70000, num_warps=4, global_scratch_size=0, profile_scratch_size=0)
    monkeypatch.setattr(Program, "compile", lambda self: SimpleNamespace(kernel=b"", metadata=about))
    return mock


def program(index=0, capability=90):
    types = {"x": "*bf16:16", "absent": None, "M": "i32", "eps": "fp32", "stride": "i64:16"}
    return Program(None, Gpu(index, capability, 132), types, {"K": 64}, warps=4)


def test_a_launch_passes_what_the_kernel_declares(mock):
    program().launch(3, 2**47 + 16, None, -17, 0.25, -(2**40))
    (launch,) = mock.launches
    assert (launch.grid, launch.block, launch.shared) == ((3, 1, 1), (128, 1, 1), 70000)
    values = [struct.unpack_from(form, raw)[0] for form, raw in zip("QifqQQ", launch.parameters, strict=True)]
    assert values == [2**47 + 16, -17, 0.25, -(2**40), 0, 0]
    assert mock.attributes == {
        "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES": 70000,
        "CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT": 100,
    }


@pytest.mark.parametrize("capability", [80, 90])
def test_only_newer_gpus_overlap_their_launches(mock, capability):
    program(capability=capability).launch(1, 0, 0, 0, 0, 0)
    overlap = {"CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION": 1}
    assert mock.launches[0].attributes == (overlap if capability == 90 else {})


def test_a_launch_goes_to_the_programs_gpu_and_that_gpus_stream(mock):
    """Few machines have the two GPUs that tests/gpu needs for this."""
    program(index=1).launch(1, 0, 0, 0, 0, 0)
    assert (mock.launches[0].context, mock.launches[0].stream, mock.contexts) == (101, 2**40 + 1, [100])


def test_threads_do_not_share_their_parameters(mock):
    launch = program().launch
    launch(1, 0, 0, 0, 0, 0)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(launch, 1, 0, 0, 0, 0, 0).result()
    assert set(mock.launches[0].addresses).isdisjoint(mock.launches[1].addresses)


def test_no_blocks_are_no_launch_and_a_failed_launch_raises(mock):
    launch, mock.status = program().launch, 701
    launch(0, 0, 0, 0, 0, 0)
    with pytest.raises(RuntimeError, match="CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
        launch(1, 0, 0, 0, 0, 0)
    with pytest.raises(struct.error):
        launch(1, 0, 0, 2**31, 0, 0)
    assert len(mock.launches) == 1


def test_a_tensor_map_lists_its_axes_from_the_last(mock):
    assert driver.tensor_map.__wrapped__(0, 2**47, (2, 100, 128), (25600, 256), 2, (16, 64)) == b"\7" * 128
    assert mock.encoded == (
        *("CU_TENSOR_MAP_DATA_TYPE_UINT16", 2**47, [128, 100, 2], [512, 51200], [64, 16, 1]),
        *("CU_TENSOR_MAP_INTERLEAVE_NONE", "CU_TENSOR_MAP_SWIZZLE_128B", "CU_TENSOR_MAP_L2_PROMOTION_L2_128B"),
        "CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE",
    )
