"""Describes a matrix to Hopper's tensor memory accelerator. See `include/tma.cuh`."""

import ctypes
import functools

from torch import Tensor

from vllm_loop_plugin.kernels.runtime.nvrtc import checked

_TYPES = {1: "UINT8", 2: "UINT16", 8: "INT64"}  # by size, since a copy moves only bits


class TensorMap(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_uint64 * 16),)


def tensor_map(
    tensor: Tensor, size: int, row: int, box: tuple[int, int], *, swizzled: bool = False
) -> TensorMap:
    """Sees a contiguous tensor as rows of `row` elements, each of `size` bytes.

    `box` has the rows and the columns of one copy. `swizzled` suits `wgmma`, for 128 bytes a row.
    """
    return _encode(tensor.data_ptr(), size, tensor.nbytes // (size * row), row, box, swizzled)


@functools.lru_cache(maxsize=4096)  # encoding takes longer than a launch
def _encode(
    address: int, size: int, rows: int, row: int, box: tuple[int, int], swizzled: bool
) -> TensorMap:
    from cuda.bindings import driver

    swizzle = "128B" if swizzled else "NONE"
    encoded = driver.cuTensorMapEncodeTiled(
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_TYPES[size]}"),
        2,
        address,
        [driver.cuuint64_t(row), driver.cuuint64_t(rows)],
        [driver.cuuint64_t(row * size)],
        [driver.cuuint32_t(length) for length in reversed(box)],
        [driver.cuuint32_t(1)] * 2,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return TensorMap.from_buffer_copy(TensorMap.from_address(checked(encoded).getPtr()))
