"""The awkward clips."""

import io
import re
from dataclasses import replace
from fractions import Fraction

import av

from tests.support.awkward import APPLE_DOUBLE, Case, Video, cover_first, cut_inside


def in_decoding_order(packets):
    for packet, stamp in zip(packets, sorted(packet.pts for packet in packets), strict=True):
        packet.pts = packet.dts = stamp


def all_keyframes(packets):
    for packet in packets:
        packet.is_keyframe = True


def ts_stamps(changes):
    """An edit that gives packets of an MPEG-TS file other times in seconds, or None for none."""

    def edit(data):
        data = bytearray(data)
        headers = [match.start() for match in re.finditer(rb"\0\0\x01\xe0", data)]
        for index, seconds in changes.items():
            at = headers[index]
            if seconds is None:
                data[at + 7] = 0
            else:
                tick = round(seconds * 90_000)
                bits = (tick >> 30) << 33 | (tick >> 15 & 0x7FFF) << 17 | (tick & 0x7FFF) << 1
                data[at + 7], data[at + 9 : at + 14] = 0x80, (bits | 0x2100010001).to_bytes(5)
        return bytes(data)

    return edit


def without_repeated_headers(data):
    """Leave out each parameter set of a raw H.264 stream that is already in force."""
    kept, in_force = [], {}
    for unit in re.split(rb"\0?\0\0\x01", data)[1:]:
        kind = unit[0] & 31
        if kind not in (7, 8) or in_force.get(kind) != unit:
            kept.append(b"\0\0\0\x01" + unit)
        in_force[kind] = unit
    return b"".join(kept)


def packed_b_frames(data):
    """As DivX stores them: a B-frame rides with the frame before it, and leaves a placeholder."""
    packed = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(packed, "w", "avi") as out:
        stream = out.add_stream_from_template(source.streams.video[0])
        frames = [bytes(packet) for packet in source.demux() if packet.size]
        kinds = [frame[frame.index(b"\0\0\x01\xb6") + 4] >> 6 for frame in frames]
        frames[0] = frames[0].replace(b"\0\0\x01\xb6", b"\0\0\x01\xb2DivX503b1393p\0\0\x01\xb6")
        for index, kind in enumerate(kinds):
            if kind == 2:
                frames[index - 1 : index + 1] = frames[index - 1] + frames[index], PLACEHOLDER
        for index, frame in enumerate(frames):
            packet = av.Packet(frame)
            packet.stream, packet.time_base = stream, Fraction(1, 25)
            packet.pts, packet.dts, packet.is_keyframe = index, index, kinds[index] == 0
            out.mux(packet)
    return packed.getvalue()


def joined_ivf(data):
    """Leave out the header of each IVF file but the first."""
    first, *others = data.split(b"DKIF")[1:]
    return b"DKIF" + first + b"".join(other[28:] for other in others)


def joined_flv(data):
    first, *others = data.split(b"FLV\1")[1:]
    return b"FLV\1" + first + b"".join(other[9:] for other in others)


def latin1(data):
    return data.replace(b"Cafe door", b"Caf\xe9 door").replace(b"VideoHandler", b"Vid\xe9oHandler")


def with_orientation(packet, codec, rotation, mirrored=False):
    """A copy of an H.264 or HEVC packet, with a message before its only slice."""
    head, lasting = (b"\x4e\x01", 0b11000) if codec == "libx265" else (b"\x06", 0b01001)
    # Fields of the message: cancel, two mirrors, the angle, then that it lasts.
    fields = mirrored << 22 | (rotation * 0x10000 // 360) << 5 | lasting
    before, start, last_unit = bytes(packet).rpartition(b"\0\0\1")
    message = start + head + b"\x2f\x03" + fields.to_bytes(3) + b"\x80"
    copy = av.Packet(before + message + start + last_unit)
    for name in ("stream", "time_base", "pts", "dts", "is_keyframe"):
        setattr(copy, name, getattr(packet, name))
    return copy


def turned(video, rotation, mirrored=False):
    """With the orientation inside the stream, where it can change."""

    def insert(packets):
        for index, packet in enumerate(packets):
            if packet.is_keyframe:
                packets[index] = with_orientation(packet, video.codec, rotation, mirrored)

    size = video.size[::-1] if rotation % 180 else video.size
    return replace(video, size=size, rotation=rotation, mirrored=mirrored, rewrite=insert)


PLACEHOLDER = b"\0\0\x01\xb6\x50\xcf"  # A P-frame that is not coded.

# fmt: off
MP4, HD, TS = Video(), Video(size=(1280, 720), frames=12), Video("mpegts", b_frames=0)
HEVC10 = Video(codec="libx265", pix_fmt="yuv420p10le")
CAMERA = Video("matroska", "libx265", frames=30, b_frames=0)
FIELDS = {"flags": "+ildct"}

OPEN_GOP = Video(frames=40, gop=8, encoder_options={"x264-params": "open-gop=1:b-adapt=0"})
OPEN_HEVC = Video("matroska", "libx265", frames=40, gop=8, encoder_options={
    "x265-params": "log-level=none:pools=none:open-gop=1:scenecut=0:min-keyint=8:b-adapt=0"})
PYRAMID = Video(b_frames=3, frames=40, encoder_options={"x264-params": "b-adapt=0"})
MPEG2 = Video("mpegts", "mpeg2video", frames=40)
MPEG4 = Video("avi", "mpeg4", matrix=601, frames=40)
B_TS = Video("mpegts", frames=12, gop=4)
RAW = Video("h264", frames=40, gop=8)
UNEVEN = (40, 80, 40, 120, 200)

# Each is modelled on a fault that users of other tools have reported.
REPORTED = [
    Case("plain.mp4", "H.264 with B-frames, tagged BT.709", [MP4]),
    Case("rotate_90.mp4", "phone held upright", [Video(size=(240, 320), rotation=-90)]),
    Case("rotate_180.mp4", "phone held upside down", [Video(rotation=180)]),
    Case("mirrored.mp4", "display matrix with a flip and no turn", [Video(mirrored=True)]),
    Case("full_range.mp4", "full-range BT.709", [Video(pix_fmt="yuvj420p", full_range=True)]),
    Case("bt601_hd.mp4", "720p tagged BT.601", [replace(HD, matrix=601)]),
    Case("untagged_sd.mp4", "no tags", [Video(matrix=601, tagged=False)]),
    Case("untagged_hd.mp4", "no tags", [replace(HD, tagged=False)]),
    Case("hevc_10bit.mp4", "HEVC Main 10", [HEVC10]),
    Case("hevc_bt2020.mp4", "BT.2020 without HDR", [replace(HEVC10, matrix=2020)]),
    Case("h264_10bit.mp4", "High 10, beyond most GPU decoders", [Video(pix_fmt="yuv420p10le")]),
    Case("h264_422.mp4", "4:2:2, beyond most GPU decoders", [Video(pix_fmt="yuv422p")]),
    Case("h264_444.mp4", "4:4:4, beyond most GPU decoders", [Video(pix_fmt="yuv444p")]),
    Case("odd_size.webm", "VP9, both sides odd", [Video("webm", "libvpx-vp9", size=(321, 241))]),
    Case("coded_1088.mp4", "1080 lines coded as 1088", [replace(HD, size=(1920, 1080))]),
    Case("width_854.mp4", "width is not the row pitch", [replace(HD, size=(854, 480))]),
    Case("anamorphic.mp4", "stored at half width", [Video(size=(640, 240), sar=Fraction(2))]),
    Case("interlaced.ts", "both fields show one instant", [replace(TS, encoder_options=FIELDS)]),
    Case("many_references.mp4", "16 reference frames strain a GPU decoder's surface pool",
         [Video(gop=24, encoder_options={"refs": "16"})]),
    Case("mpeg4.mp4", "MPEG-4 Part 2", [Video(codec="mpeg4", matrix=601, b_frames=0)]),
    Case("variable_rate.mp4", "uneven frame spacing", [Video(gaps_ms=(33, 34, 100, 17, 250))]),
    Case("ntsc_rate.flv", "29.97 fps, as over RTMP", [Video("flv", rate=Fraction(30000, 1001))]),
    Case("edit_list.mp4", "trimmed without re-encoding; five frames are hidden",
         [Video(start=Fraction(-5, 25))], shown=slice(5, None)),
    Case("late_start.ts", "starts an hour in", [replace(TS, start=Fraction(3600))]),
    Case("clock_wrap.ts", "the 33-bit clock wraps", [replace(TS, start=Fraction(954433, 10))]),
    Case("clock_reset.ts", "the camera restarts and time jumps back",
         [replace(TS, frames=12, start=Fraction(30)), replace(TS, frames=12)]),
    Case("resolution_change.ts", "grows, then shrinks", [
        replace(TS, frames=8, size=size, start=Fraction(8 * n, 25))
        for n, size in enumerate([(320, 240), (640, 360), (256, 192)])]),
    Case("raw.h264", "no timestamps; 15 fps in the bitstream", [Video("h264", rate=Fraction(15))]),
    Case("b_frames.avi", "reordered frames in a container without display times", [Video("avi")]),
    Case("mjpeg.avi", "webcam Motion JPEG, 4:2:2",
         [Video("avi", "mjpeg", "yuvj422p", matrix=601, full_range=True, b_frames=0)]),
    Case("latin1_title.avi", "title is not UTF-8", [Video("avi", b_frames=0)],
         lambda data: data.replace(b"Cafe door", b"Caf\xe9 door")),
    Case("cover_first.mp4", "stream 0 is a thumbnail", [Video(cover_art=True)], cover_first),
    Case("audio_first.mp4", "stream 0 is audio and outlasts the video", [Video(audio_first=True)]),
    Case("mid_gop_h264.ts", "joined between keyframes, no parameter sets yet",
         [replace(TS, frames=30, lost_packets=5)], shown=slice(12, None)),
    Case("mid_gop_hevc.mkv", "joined between keyframes, parameter sets known",
         [replace(CAMERA, lost_packets=5)], shown=slice(12, None)),
    Case("truncated.mp4", "copy cut short; the index promises 24 frames",
         [Video(b_frames=0, muxer_options={"movflags": "faststart"})],
         cut_inside(12), slice(12), "partial"),
    Case("truncated.mkv", "copy cut short", [CAMERA], cut_inside(24), slice(24), "partial"),
    Case("no_index.mp4", "power cut before the index", [MP4], cut_inside(12), status="failed"),
    Case("empty.mp4", "zero bytes", status="failed"),
    Case("._plain.mp4", "macOS side file", edit=lambda _: APPLE_DOUBLE, status=None),
    Case("UPPER.MOV", "upper-case extension", [Video("mov")]),
    Case("entrée 入口 [1].mp4", "non-ASCII name with glob characters", [MP4]),
    Case("cam1-12:30:00.mp4", "as a relative path, it looks like a URL scheme", [MP4]),
]

# The same kinds of fault in other containers and codecs, and together.
COMBINED = [
    Case("open_gop.mp4", "B-frames lead their keyframes", [OPEN_GOP]),
    Case("open_gop.ts", "likewise", [replace(OPEN_GOP, container="mpegts")]),
    Case("open_gop.avi", "and no display times", [replace(OPEN_GOP, container="avi")]),
    Case("open_gop_hevc.mkv", "B-frames lead their keyframes", [OPEN_HEVC]),
    Case("open_gop.hevc", "and no timestamps", [replace(OPEN_HEVC, container="hevc")]),
    Case("open_gop.mpg", "a program stream", [replace(MPEG2, container="vob")]),
    Case("open_gop.m2v", "no container", [replace(MPEG2, container="mpeg2video")]),
    Case("intra_refresh.ts", "one true keyframe", [replace(
        TS, frames=44, gop=8, encoder_options={"x264-params": "intra-refresh=1:ref=1"})]),
    Case("all_marked_key.mkv", "the container's marks are false",
         [replace(MPEG4, container="matroska", b_frames=0, rewrite=all_keyframes)]),
    Case("headers_once.h264", "parameter sets come only when they change", [
        replace(RAW, frames=18, gop=4),
        replace(RAW, frames=22, gop=4, encoder_options={"coder": "cavlc", "crf": "8"})],
        without_repeated_headers),
    Case("av1.mp4", "hidden frames shown later", [Video(codec="libsvtav1", frames=40, gop=8)]),
    Case("vp8.webm", "VP8", [Video("webm", "libvpx", matrix=601, frames=30, gop=8)]),
    Case("fragmented.mp4", "with audio that outlasts the video", [Video(
        frames=40, audio_first=True, muxer_options={"movflags": "frag_keyframe+empty_moov"})]),
    Case("trimmed.mp4", "a turned, uneven open GOP with an edit list", [replace(
        OPEN_GOP, rotation=90, size=(240, 320), gaps_ms=UNEVEN, start=Fraction(-1))],
        shown=slice(11, None)),
    Case("reordered.asf", "decoding times alone", [replace(PYRAMID, container="asf")]),
    Case("pyramid.avi", "decoding times alone", [replace(PYRAMID, container="avi")]),
    *(Case(f"decoding_order.{suffix}", "display times are really decoding times",
           [replace(PYRAMID, container=container, gaps_ms=UNEVEN, rewrite=in_decoding_order)])
      for suffix, container in {"flv": "flv", "mkv": "matroska", "mp4": "mp4"}.items()),
    Case("packed.avi", "packed B-frames", [replace(MPEG4, b_frames=1)], packed_b_frames),
    Case("bad_stamps.ts", "missing, repeated, far ahead and far behind",
         [replace(TS, frames=40, start=Fraction(100))],
         ts_stamps({5: None, 6: None, 12: None, 16: 100.6, 24: 9000, 30: 1})),
    Case("outlier_b.ts", "one wild time among B-frames",
         [replace(PYRAMID, container="mpegts", start=Fraction(100))], ts_stamps({16: 9000})),
    Case("long_reset.ts", "a reset so far back that it looks like a wrap",
         [replace(B_TS, start=Fraction(3600)), B_TS, B_TS]),
    Case("wrap_b.ts", "the clock wraps among B-frames",
         [replace(PYRAMID, container="mpegts", start=Fraction(954430, 10))]),
    Case("depth_change.ts", "8 bits, 10 bits, then full range", [
        replace(B_TS, codec="libx265"), replace(B_TS, codec="libx265", pix_fmt="yuv420p10le"),
        replace(B_TS, codec="libx265", matrix=601, full_range=True)]),
    Case("chroma_change.ts", "to a format that NVDEC refuses",
         [B_TS, replace(B_TS, pix_fmt="yuv444p"), B_TS]),
    *(Case(f"aspect_change_{codec}.ts", "the same stored size, shown wider for a while", [
        replace(B_TS, codec=codec, frames=5),
        replace(B_TS, codec=codec, size=(640, 240), sar=Fraction(2)),
        replace(B_TS, codec=codec, frames=3)]) for codec in ("libx264", "libx265")),
    Case("aspect_change_mpeg2.ts", "4:3, then 16:9", [
        replace(MPEG2, frames=12), replace(MPEG2, frames=12, size=(427, 240), sar=Fraction(4, 3))]),
    Case("turn_change.ts", "the camera is turned as it records",
         [B_TS, turned(B_TS, 90), turned(B_TS, 0, mirrored=True), replace(B_TS, frames=4)]),
    Case("odd_change.ivf", "from one odd size to another", [
        Video("ivf", "libvpx-vp9", size=size, frames=10, gop=4)
        for size in [(321, 241), (322, 242), (255, 193)]], joined_ivf),
    Case("restart.flv", "the publisher starts again, with a new size in a new header", [
        Video("flv", frames=8, gop=4), Video("flv", frames=24, gop=4, size=(256, 192))],
        joined_flv),
    Case("recorder.264", "a recorder's own header comes first", [replace(RAW, frames=20)],
         lambda data: b"\0\0\1\xfd" + b"DVR1" * 20 + data),
    Case("camera.mjpeg", "JPEG pictures end to end", [Video(
        "mjpeg", "mjpeg", "yuvj420p", matrix=601, full_range=True, b_frames=0, frames=6)]),
    Case("mid_gop.avi", "MPEG-4 shows grey for what it lacks",
         [replace(MPEG4, b_frames=0, lost_packets=5)], shown=slice(12, None)),
    Case("mid_gop.webm", "VP9 takes what it lacks for damage",
         [Video("webm", "libvpx-vp9", lost_packets=5)], shown=slice(12, None)),
    Case("mid_gop_mpeg2.ts", "joined in an open GOP", [replace(MPEG2, lost_packets=5)],
         shown=slice(12, None)),
    Case("mid_open_gop.ts", "joined in an open GOP",
         [replace(OPEN_GOP, container="mpegts", lost_packets=3)], shown=slice(8, None)),
    Case("mid_open_gop.mkv", "joined in an open GOP", [replace(OPEN_HEVC, lost_packets=3)],
         shown=slice(8, None)),
    Case("latin1.mp4", "tags of the file and the stream", [Video(frames=6)], latin1),
    Case("latin1.flv", "title is not UTF-8", [Video("flv", frames=6)], latin1),
    Case("video.jpg", "the extension lies", [Video(frames=6)]),
    Case("stream.mp4", "the extension lies", [replace(TS, frames=6)]),
]
# fmt: on
CASES = {case.name: case for case in REPORTED + COMBINED}
