"""Our options in each encoder's own words, as FFmpeg's options."""

from __future__ import annotations

from dataclasses import dataclass
from typing import get_args

from .options import EncodeOptions, Preset

SOFTWARE = {"h264": "libx264", "hevc": "libx265", "av1": "libsvtav1"}
_DEFAULT_B_FRAMES = 3
_PRESETS = get_args(Preset)
_NVENC_PRESETS = dict(zip(_PRESETS, "p1 p1 p2 p3 p3 p4 p5 p6 p7".split(), strict=True))
_SVT_PRESETS = dict(zip(_PRESETS, (12, 11, 10, 9, 8, 7, 6, 4, 2), strict=True))


@dataclass(frozen=True)
class Tuning:
    """`live` trades compression for delay: a frame's packet comes as soon as B-frames allow."""

    options: EncodeOptions
    rate: float
    threads: int
    live: bool

    @property
    def b_frames(self) -> int:
        if self.options.b_frames is not None:
            return self.options.b_frames
        return 0 if self.live else _DEFAULT_B_FRAMES

    def software(self) -> dict[str, str]:
        return {"h264": self._x264, "hevc": self._x265, "av1": self._svt}[self.options.codec]()

    def nvenc(self, gpu: int) -> dict[str, str]:
        options = self.options
        settings = {
            "gpu": str(gpu),
            "preset": _NVENC_PRESETS[options.preset],
            "tune": "ll" if self.live else "hq",
            "rc": "vbr",
            "g": str(self._longest_group()),
            "forced-idr": "1",
            # Not every GPU has B-frames for every codec, so they are used only on request.
            "bf": str(options.b_frames or 0),
            **self._rate_control({"b": "0", "cq": "28" if options.codec == "av1" else "22"}),
        }
        if options.codec == "h264":
            settings["profile"] = "high"
        if self.live:
            settings |= {"delay": "0", "zerolatency": "0" if options.b_frames else "1"}
        return settings

    def vaapi(self) -> dict[str, str]:
        """Drivers have no scale of presets in common, so `preset` is left out."""
        is_av1 = self.options.codec == "av1"
        quality = {"rc_mode": "CQP", "b": "0", "global_quality": "80" if is_av1 else "22"}
        return {
            "g": str(self._longest_group()),
            # Unlike SVT-AV1's, this AV1 encoder reorders its packets, which AV1 in MP4 must not.
            "bf": str(0 if is_av1 else self.options.b_frames or 0),
            **({"async_depth": "1"} if self.live else {}),
            **self._rate_control(quality),
        }

    def _longest_group(self) -> int:
        """Keyframes are forced by the clock, so the encoder's own count must not get in first."""
        return max(1000, round(4 * self.rate * self.options.keyframe_seconds))

    def _rate_control(self, constant_quality: dict[str, str]) -> dict[str, str]:
        if (bitrate := self.options.bitrate) is None:
            return constant_quality
        # Without a cap, an encoder takes longer to find its rate than a checkpoint leaves it.
        buffer = bitrate if self.live else 2 * bitrate
        return {"b": str(bitrate), "maxrate": str(bitrate), "bufsize": str(buffer)}

    def _x26x(self) -> dict[str, str]:
        return {
            "preset": self.options.preset,
            "g": str(self._longest_group()),
            "forced-idr": "1",
            "bf": str(self.b_frames),
            **({"tune": "zerolatency"} if self.live else {}),
            **self._rate_control({"crf": "20"}),
        }

    def _x264(self) -> dict[str, str]:
        return self._x26x() | {
            "threads": str(self.threads),
            "thread_type": "slice" if self.live else "frame",
            "sc_threshold": "0",
        }

    def _x265(self) -> dict[str, str]:
        parameters = f"log-level=none:info=0:open-gop=0:scenecut=0:pools={self.threads}"
        if self.b_frames:
            # x265 insists on looking further ahead than its B-frames reach.
            parameters += f":rc-lookahead={self.b_frames + (1 if self.live else 12)}"
        frame_threads = 1 if self.live else min(4, (self.threads + 1) // 2)
        return self._x26x() | {"threads": str(frame_threads), "x265-params": parameters}

    def _svt(self) -> dict[str, str]:
        options = self.options
        # Its levels of parallelism, 1 to 6, stand for about 1, 2, 4... cores.
        parameters = f"lp={min(6, self.threads.bit_length())}"
        settings = {"preset": str(_SVT_PRESETS[options.preset]), "g": str(self._longest_group())}
        if options.bitrate is not None:
            # Its variable rate, the only one with reordering, misses by far with forced keyframes.
            settings["b"] = str(options.bitrate)
            return settings | {"svtav1-params": f"{parameters}:pred-struct=1:rc=2"}
        levels = min(5, max(2, self.b_frames.bit_length()))
        parameters += f":hierarchical-levels={levels}" if self.b_frames else ":pred-struct=1"
        return settings | {"crf": "22", "svtav1-params": parameters}
