"""Every kind of buffer, on every device."""

import gc

import numpy as np
import pytest

import videoinfer as vi

KINDS = ["pageable", "pinned", "mapped", "device", "unified"]
SLOW_ADD = """extern "C" __global__ void add(float* values) {
  for (long long start = clock64(); clock64() - start < 100000000;);
  values[threadIdx.x] += 1;
}"""


def listed(array):
    return (array.get() if hasattr(array, "get") else array).tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_only_a_stale_side_is_copied_to(each_device, kind):
    device = each_device["device"]
    cost = int(device != "cpu" and kind not in ("mapped", "unified"))
    buffer = vi.Buffer((2, 3), "int16", kind=kind, device=device)
    assert listed(buffer.on_device()) == listed(buffer.on_host()) == [[0] * 3] * 2
    assert buffer.copies == 0

    buffer.on_host(write=True)[0] = 1, 2, 3
    buffer.on_host(write=True)[1] = 4, 5, 6
    for _ in range(2):
        assert listed(buffer.on_device()) == listed(buffer.on_host()) == [[1, 2, 3], [4, 5, 6]]
        assert buffer.copies == cost

    buffer.on_device(write=True)[0] *= 2
    buffer.on_device(write=True)[1] *= -1
    for _ in range(2):
        assert listed(buffer.on_host()) == listed(buffer.on_device()) == [[2, 4, 6], [-4, -5, -6]]
        assert buffer.copies == 2 * cost

    # To change a part, a writer must first be given the rest.
    buffer.on_device(write=True)[0, 0] = 7
    buffer.on_host(write=True)[0, 1] = 8
    assert listed(buffer.on_device(write=True))[0] == [7, 8, 6]
    assert buffer.copies == 4 * cost


@pytest.mark.parametrize("kind", KINDS)
def test_arrays_outlive_their_buffer_and_may_be_empty(each_device, kind):
    options = {"kind": kind, "device": each_device["device"]}
    buffer = vi.Buffer(1000, **options)
    buffer.on_host(write=True)[:] = 5
    sides = buffer.on_host(), buffer.on_device()
    del buffer
    gc.collect()
    other = vi.Buffer(1000, **options)
    assert listed(other.on_device()) == listed(other.on_host()) == [0] * 1000
    assert [listed(side) for side in sides] == [[5] * 1000] * 2
    empty = vi.Buffer((0, 3), **options)
    assert empty.on_host(write=True).shape == empty.on_device(write=True).shape == (0, 3)
    assert empty.on_host().shape == (0, 3)


def test_a_write_that_was_not_announced_is_refused(each_device):
    with pytest.raises(ValueError, match="read-only"):
        vi.Buffer(3, device=each_device["device"]).on_host()[0] = 1


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_that_kind_of_memory_and_waits_for_kernels(cuda, kind):
    import cupy
    import torch

    buffer = vi.Buffer(4, kind=kind, device="cuda")
    addresses = buffer.on_host().ctypes.data, buffer.on_device().data.ptr
    # CUDA's numbers for unregistered, pinned, device and managed memory are 0 to 3.
    expected = {"pinned": [1, 2], "mapped": [1, 1], "unified": [3, 3]}.get(kind, [0, 2])
    assert [cupy.cuda.runtime.pointerGetAttributes(at).type for at in addresses] == expected
    assert (addresses[0] == addresses[1]) == (kind in ("mapped", "unified"))
    cupy.RawKernel(SLOW_ADD, "add")((1,), (4,), (buffer.on_device(write=True),))
    assert np.asarray(buffer).tolist() == [1] * 4
    array = buffer.on_device()
    tensor = (
        torch.as_tensor(array, device="cuda") if kind == "unified" else torch.from_dlpack(array)
    )
    assert tensor.data_ptr() == addresses[1] and (tensor * 2).tolist() == [2] * 4


def test_too_large_for_the_gpu(cuda):
    with pytest.raises(MemoryError):
        vi.Buffer(2**42, "uint8", kind="device", device="cuda")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shape": (2, -1)}, "whole numbers from 0"),
        ({"shape": 2.5}, "whole numbers from 0"),
        ({"shape": ()}, "whole numbers from 0"),
        ({"shape": 2, "dtype": "flaot"}, "type of numbers"),
        ({"shape": 2, "dtype": object}, "type of numbers"),
        ({"shape": 2, "kind": "pined"}, "did you mean 'pinned'"),
        ({"shape": 2, "device": "gpu"}, "not one of"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(vi.SettingsError, match=message):
        vi.Buffer(**arguments)
