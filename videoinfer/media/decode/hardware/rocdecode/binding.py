"""rocPyDecode's calls, and the way from its surfaces to memory of our own.

A surface is reused as soon as the next packet goes in, released or not, while dozens of our frames
are in flight. So each is copied on the GPU. The binding has a mode that copies too, but it packs
frames of odd sizes wrongly.
"""

import ctypes
from collections import deque
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import av
import numpy as np

from .....devices.base import Tensor
from .....devices.gpu import GpuDevice, GpuStream
from .....errors import DeviceError

_CODEC_NAMES = {"h264": "AVC", "hevc": "HEVC", "vp9": "VP9", "av1": "AV1"}
_MAX_SPARE_BLOCKS = 48


class RocBinding:
    """rocPyDecode, loaded for one GPU.

    Raises `DeviceError` unless rocPyDecode is installed and decodes something on this GPU.

    Attributes:
        formats: Each codec and bit depth that the GPU takes.
    """

    def __init__(self, device: GpuDevice) -> None:
        self.device = device
        try:
            self._types = import_module("rocpydecode").decTypes
            self.module = import_module("pyRocVideoDecode.decoder")
        except ImportError as error:
            raise DeviceError(
                f"rocDecode needs rocPyDecode ({error}). Build it for this Python from "
                "https://github.com/ROCm/rocPyDecode, and put its lib folder on PYTHONPATH."
            ) from error
        # Earlier releases name only H.264 and HEVC.
        known = self._types.rocDecVideoCodec.__members__
        self._codecs = {
            codec: known[member]
            for codec, name in _CODEC_NAMES.items()
            if (member := f"rocDecVideoCodec_{name}") in known
        }
        cause = "it has no video engine that rocDecode knows"
        try:
            with device.activate():
                self.formats = self._supported()
        except RuntimeError as error:
            self.formats, cause = set(), str(error).strip()
        if not self.formats:
            raise DeviceError(
                f"rocDecode decodes nothing on {device.name} ({cause}). It needs the package "
                "rocdecode with its VAAPI driver, and a user in the groups render and video."
            )

    def _supported(self) -> set[tuple[str, int]]:
        decoder = self.open("hevc")
        return {
            (codec, bits)
            for codec, member in self._codecs.items()
            for bits in (8, 10)
            if decoder.IsCodecSupported(self.device.index, member, bits)
        }

    def open(self, codec: str) -> Any:
        return self.module.decoder(
            codec=self._codecs[codec],
            device_id=self.device.index,
            mem_type=self._types.OUT_SURFACE_MEM_DEV_INTERNAL,
            b_force_zero_latency=False,
        )


class _SurfaceInfo(ctypes.Structure):
    """The start of rocDecode's OutputSurfaceInfo, of which the binding gives only the address."""

    _fields_ = [
        (name, ctypes.c_uint32)
        for name in "width height pitch rows chroma_rows left top right bottom".split()
    ]


class Plane(NamedTuple):
    """A plane in GPU memory, as PyAV describes one."""

    buffer_ptr: int
    line_size: int


@dataclass(slots=True, eq=False)
class Surface:
    """One frame's Y and CbCr in a block that is used again once this is gone."""

    planes: tuple[Plane, Plane]
    block: Tensor
    spare: deque[Tensor]

    def __del__(self) -> None:
        self.spare.append(self.block)


class RocSession:
    """One of rocDecode's decoders, for one format: told of another, it would lose frames.

    Its calls raise RuntimeError or MemoryError. For a bad packet it raises nothing, and prints.

    Args:
        first: Its first packet's frame, decoded in software.
    """

    def __init__(
        self, binding: RocBinding, stream: GpuStream, codec: str, first: av.VideoFrame
    ) -> None:
        self._binding, self._stream = binding, stream
        self._decoder = binding.open(codec)
        self._size, self._bits = (first.width, first.height), first.format.components[0].bits
        self._sample_bytes = 1 + (self._bits > 8)
        self._expected: av.VideoFrame | None = first
        self._first_stamp: int | None = None
        # Allocating takes longer than decoding.
        self._spare = deque[Tensor](maxlen=_MAX_SPARE_BLOCKS)

    def decode(self, data: bytes, stamp: int) -> list[tuple[int, Surface]]:
        """The frames that are due, each with its packet's stamp. No data ends the stream."""
        decoder, frames = self._decoder, []
        if self._first_stamp is None:
            self._first_stamp = stamp
        # The argument for the stamp has only 32 bits.
        packet = self._binding.module.GetRocPyDecPacket(0, len(data), data)
        packet.frame_pts = stamp
        # Older releases leave the flags uninitialised, and one of them ends the stream.
        packet.pkt_flags = 0
        for _ in range(decoder.DecodeFrame(packet)):
            shown = decoder.GetFrameYuv(packet, False)
            if not packet.frame_adrs:
                raise RuntimeError("it announced a frame and gave none")
            frames.append((shown, self._copy(packet.frame_adrs)))
            self._stream.wait()
            decoder.ReleaseFrame(packet)
        for shown, surface in frames:
            if self._expected and shown == self._first_stamp:
                self._check(surface, self._expected)
                self._expected = None
        return frames

    def _copy(self, address: int) -> Surface:
        decoder, height = self._decoder, self._size[1]
        info = _SurfaceInfo.from_address(decoder.GetOutputSurfaceInfo())
        if (decoder.GetWidth(), decoder.GetHeight()) != self._size:
            raise RuntimeError("the size changed without a new header")
        pitch = decoder.GetStride()
        # The structure is no part of the binding's interface, so it must agree with what is.
        size = info.right - info.left, info.bottom - info.top
        agrees = info.pitch == pitch and size == self._size
        if not (agrees and info.bottom <= info.rows and info.right * self._sample_bytes <= pitch):
            raise RuntimeError("this version does not say where the picture lies in a surface")
        # The address is of the coded picture, with CbCr below all of its rows.
        indent, chroma_rows = info.left * self._sample_bytes, (height + 1) // 2
        block = self._block(pitch * (height + chroma_rows))
        luma, chroma = block.pointer, block.pointer + pitch * height
        for target, row, rows in (
            (luma, info.top, height),
            (chroma, info.rows + info.top // 2, chroma_rows),
        ):
            self._stream.copy(address + row * pitch + indent, target, rows * pitch - indent)
        return Surface((Plane(luma, pitch), Plane(chroma, pitch)), block, self._spare)

    def _block(self, size: int) -> Tensor:
        while self._spare:
            if (block := self._spare.pop()).nbytes == size:
                return block
        device = self._binding.device
        return device.tensor(device.allocate(size))

    def _check(self, surface: Surface, expected: av.VideoFrame) -> None:
        """rocDecode works out the layout of a surface and does not ask the driver.

        These codecs decode exactly, so a few rows of each plane show whether it was right.
        """
        dtype, pitch = np.dtype(f"<u{self._sample_bytes}"), surface.planes[0].line_size
        lines = surface.block.array.reshape(-1, pitch)
        found = self._stream.pinned("row", (pitch // dtype.itemsize,), dtype)
        luma, *chroma = (
            np.frombuffer(memoryview(plane), dtype).reshape(plane.height, -1)[:, : plane.width]
            for plane in expected.planes
        )
        for start, planes in (0, [luma]), (len(luma), chroma):
            for row in np.linspace(0, len(planes[0]) - 1, 5, dtype=int).tolist():
                line = self._binding.device.tensor(lines[start + row])
                self._stream.download(line, found, "checks")
                self._stream.wait()
                wanted = np.stack([plane[row] for plane in planes], axis=-1).ravel()
                if not np.array_equal(found[: len(wanted)] >> -self._bits % 8, wanted):
                    raise RuntimeError("its first frame differs from software's")
