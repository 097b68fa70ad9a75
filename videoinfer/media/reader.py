"""Reads one file, on NVDEC where it can and in software where it must."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import av
from av.video.codeccontext import VideoCodecContext

from ..errors import SourceError
from ..pictures import Picture
from .clock import Clock
from .discovery import IMAGE_SUFFIXES
from .frames import FrameWrapper, display_turn, yuv_layout
from .nvdec import NVDEC_CODECS, NvdecPool, StreamFormat

# PyAV 18 refuses a file whose title is not UTF-8; 19 does not, and has dropped the argument.
_OPEN_ARGUMENTS: dict[str, Any] = (
    {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
)


class _Container:
    """An open file, with the packets of its main video stream and a tally of their faults."""

    def __init__(self, path: Path, codec_threads: int) -> None:
        arguments = _OPEN_ARGUMENTS
        if "%" in str(path) and path.suffix.lower() in IMAGE_SUFFIXES:
            # FFmpeg would take the name for a numbered sequence of images.
            arguments = {"format": "image2", "container_options": {"pattern_type": "none"}}
        self._container = av.open(f"file:{path}", "r", **arguments)
        stream = self._container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            self._container.close()
            raise SourceError("it has no video that FFmpeg can decode")
        self.stream = stream
        self.software = stream.codec_context
        self.software.thread_count = codec_threads
        self.software.thread_type = "AUTO"
        self.format_name = self._container.format.name
        self.packet_count = 0
        self.damaged_packets = 0
        self.packets = self._read_packets()

    def _read_packets(self) -> Generator[Any, None, None]:
        for packet in self._container.demux(self.stream):
            # An empty packet would end the decoding; some files mark a repeated frame with one.
            if packet.size:
                self.packet_count += 1
                self.damaged_packets += packet.is_corrupt
                yield packet

    def decode(self, decoder: VideoCodecContext, packets: Iterator[Any]) -> Iterator[av.VideoFrame]:
        for packet in chain(packets, [None]):
            try:
                frames = decoder.decode(packet)
            except av.InvalidDataError:
                self.damaged_packets += 1
            else:
                yield from frames

    def close(self) -> None:
        self.packets.close()
        self._container.close()


class VideoReader:
    """The frames of one video or image file. For one thread at a time.

    Attributes:
        decoder: "nvdec" or "software", or both joined by "+" if NVDEC gave up part way.
        software_reason: Why NVDEC was not used although it was offered.
        expected_frames: The header's claim, or 0.
        frame_bytes: About how much memory one frame takes.
    """

    def __init__(self, path: Path, *, codec_threads: int, nvdec: NvdecPool | None = None) -> None:
        self.decoder = "software"
        self.software_reason: str | None = None
        self._nvdec = nvdec
        self._borrowed: StreamFormat | None = None
        self._signature: tuple[object, ...] = ()
        self._format_changed = False
        self._finished = False
        try:
            if not path.is_file():
                raise SourceError("it is not a regular file" if path.exists() else "no such file")
            self._file = _Container(path, 1 if nvdec else codec_threads)
            try:
                self._start(path, codec_threads)
            except BaseException:
                self.close()
                raise
        except av.FFmpegError as error:
            raise SourceError(f"it cannot be read as video ({error.strerror})") from error
        except OSError as error:
            raise SourceError(error.strerror or str(error)) from error

    def _start(self, path: Path, codec_threads: int) -> None:
        # The first frame is always decoded in software: that alone gives the display matrix and
        # the true size, which a reused NVDEC decoder knows nothing of.
        opening: list[Any] = []
        first = self._start_software(opening)
        if self._nvdec:
            self.software_reason = self._start_nvdec(self._nvdec, first, opening)
            if self.software_reason:
                self.close()
                self._file = _Container(path, codec_threads)
                self._start_software([])
        stream = self._file.stream
        self._turn = display_turn(first, self._file.software.codec.canonical_name)
        self._stored_size = first.width, first.height
        self.frame_bytes = sum(plane.buffer_size for plane in first.planes)
        rate = float(stream.guessed_rate or 25)
        self._clock = Clock(float(stream.time_base or 0), 1 / rate)
        seconds = float((stream.duration or 0) * (stream.time_base or 0))
        self.expected_frames = stream.frames or round(seconds * rate)

    def _start_software(self, opening: list[Any]) -> av.VideoFrame:
        """Decode the first frame, and note in `opening` the packets that it took."""
        file, started = self._file, False

        def packets() -> Iterator[Any]:
            for packet in file.packets:
                if not started:
                    opening.append(packet)
                yield packet

        frames = file.decode(file.software, packets())
        first = next(frames, None)
        if first is None:
            raise SourceError("it has no frame that can be decoded")
        started = True
        self._context, self._frames = file.software, chain([first], frames)
        return first

    def _start_nvdec(self, pool: NvdecPool, first: av.VideoFrame, opening: list[Any]) -> str | None:
        """Decode the file again from its start on NVDEC, or say why not."""
        file = self._file
        wanted = StreamFormat.of(file.software, first)
        what = f"{wanted.codec} {wanted.pixel_format} {wanted.width}x{wanted.height}"
        if wanted.codec not in NVDEC_CODECS:
            return f"NVDEC is not used for {wanted.codec}"
        self._borrowed = wanted
        try:
            context = pool.borrow(wanted)
            frames = file.decode(context, chain(opening, file.packets))
            frame = next(frames, None)
        except av.FFmpegError as error:
            return f"NVDEC refused {what} ({error.strerror})"
        if frame is None or frame.sw_format is None or not yuv_layout(frame.sw_format.name):
            return f"NVDEC does not decode {what}"
        self.decoder = "nvdec"
        self._context, self._frames = context, chain([frame], frames)
        return None

    def read(self, *, wanted: bool = True) -> tuple[float, Picture | None] | None:
        """The next frame's time and, if wanted, its picture; None at the end."""
        try:
            frame = next(self._frames, None)
            if frame is None:
                self._finished = True
                return None
            # AVI stores no display times, and FFmpeg's guesses at them are out of order.
            seconds = self._clock.advance(
                frame.dts if self._file.format_name == "avi" else frame.pts
            )
            signature = (
                frame.width, frame.height, frame.format.name, frame.colorspace, frame.color_range
            )  # fmt: skip
            if signature != self._signature:
                self._change_format(frame)
                self._signature = signature
            return seconds, self._wrapper.wrap(frame) if wanted else None
        except av.FFmpegError as error:
            raise SourceError(f"decoding stopped ({error.strerror})") from error

    def _change_format(self, frame: av.VideoFrame) -> None:
        aspect = self._file.stream.sample_aspect_ratio
        if self._signature:
            self._format_changed = True
            self._stored_size = frame.width, frame.height
            aspect = self._context.sample_aspect_ratio or aspect
        self._wrapper = FrameWrapper(frame, self._stored_size, self._turn, float(aspect or 1))
        if self.decoder == "nvdec" and not self._wrapper.on_device:
            self.decoder = "nvdec+software"
            self.software_reason = f"the video changed to {frame.format.name}, beyond NVDEC"

    def fault(self) -> str | None:
        """After the last frame: why some may be missing or wrong."""
        file = self._file
        if file.damaged_packets:
            return f"{file.damaged_packets} of its {file.packet_count} packets are damaged"
        if "mp4" in file.format_name and file.packet_count < len(file.stream.index_entries):
            return f"it is cut short after {file.packet_count} of {file.stream.frames} frames"
        return None

    def close(self) -> None:
        if self._nvdec and self._borrowed:
            # Only a decoder that saw nothing unusual is sure to be as good as new.
            clean = self._finished and not self._format_changed and not self._file.damaged_packets
            self._nvdec.give_back(self._borrowed, self._context if clean else None)
            self._borrowed = None
        self._frames = chain()
        self._context = self._file.software
        self._file.close()
