"""How a camera on this machine is named, as in `0#1280x720,30fps`, and why it may not open."""

import errno
import os
import re
from collections.abc import Iterable
from numbers import Integral
from pathlib import Path

from ..errors import SourceError

_NUMBER = re.compile(r"[0-9]{1,3}")
_DEVICE = re.compile(r"/dev/(video[0-9]+|v4l/by-(id|path)/[^/]+)")
_LINK = re.compile(r"/dev/(?!video[0-9]+$)[^/]+")
# By FFmpeg's names for its options.
_MODE = {
    "video_size": re.compile(r"([1-9][0-9]{0,4}x[1-9][0-9]{0,4})"),
    "framerate": re.compile(r"([1-9][0-9]{0,2}(?:\.[0-9]+)?)fps"),
    "input_format": re.compile(r"(mjpeg|h264|yuyv422|uyvy422|nv12|yuv420p|gray|gray16le)"),
}
# As V4L2 and its tools have them.
_ALIASES = {"mjpg": "mjpeg", "yuyv": "yuyv422", "uyvy": "uyvy422", "grey": "gray"}
_UNPLUGGED = (
    "there is no such device: is the camera plugged in? `v4l2-ctl --list-devices` lists them"
)
_FORBIDDEN = "permission is refused: add the user to the group `video`, or pass it to the container"
_NO_CAPTURE = "it captures no video: a webcam's second device often has only metadata"
_CAUSES = {
    errno.ENOENT: _UNPLUGGED,
    errno.ENXIO: _UNPLUGGED,
    errno.EACCES: _FORBIDDEN,
    errno.EPERM: _FORBIDDEN,
    errno.ENODEV: _NO_CAPTURE,
    errno.ENOTTY: _NO_CAPTURE,
    errno.EBUSY: "another program or source is using it",
    errno.ENOSPC: "its USB bus lacks the bandwidth: choose mjpeg or a smaller size",
    errno.EINVAL: "it has no such format, or no video: see `v4l2-ctl --list-formats-ext`",
}


def camera_location(given: object, folder: Path | None = None) -> str | None:
    """The device's path and any mode, or None if it names no camera. The device may be absent.

    A number in text is a file's name if there is such a file, in `folder` or the current one.
    """
    if isinstance(given, Integral) and not isinstance(given, bool):
        if not _NUMBER.fullmatch(str(given)):
            raise SourceError(f"a camera's number is from 0 to 999, not {given}")
        return f"/dev/video{given}"
    if not isinstance(given, str | os.PathLike) or "\0" in (text := str(os.fspath(given))):
        return None
    device, mark, mode = text.partition("#")
    if isinstance(given, str) and _NUMBER.fullmatch(device):
        if os.path.lexists(Path(folder or "", text)):
            return None
        device = f"/dev/video{int(device)}"
    elif not _is_device(device := os.path.normpath(device)):
        return None
    location = device + mark + mode
    device_and_options(location)
    return location


def _is_device(path: str) -> bool:
    """A udev rule may give a camera a link of any name."""
    return bool(_DEVICE.fullmatch(os.path.realpath(path) if _LINK.fullmatch(path) else path))


def is_local_camera(location: Path | str) -> bool:
    """Of a location that has been checked."""
    return isinstance(location, str) and location.startswith("/")


def device_and_options(location: str) -> tuple[str, dict[str, str]]:
    """The device's path, and the mode as options of FFmpeg's v4l2 input."""
    device, _, mode = location.partition("#")
    options: dict[str, str] = {}
    for word in filter(None, map(str.strip, mode.lower().split(","))):
        matches = {name: kind.fullmatch(_ALIASES.get(word, word)) for name, kind in _MODE.items()}
        new = {name: match[1] for name, match in matches.items() if match and name not in options}
        if not new:
            raise SourceError(
                f"{device}: {word!r:.40} is unknown or comes twice. Give any of a size, a rate and "
                f"a format, as in {device}#1280x720,30fps,mjpeg"
            )
        options |= new
    return device, options


def explain_failure(error: Exception) -> str | None:
    """What an error in opening a device means, if it is a usual one."""
    return _CAUSES.get(getattr(error, "errno", None) or 0)


def refuse_absent_cameras(locations: Iterable[Path | str]) -> None:
    """Raises SourceError if they are all local cameras of which none opens.

    Sources themselves open only once the models have loaded, which can take minutes.
    """
    faults = []
    for location in locations:
        if not is_local_camera(location):
            return
        device, _ = device_and_options(str(location))
        try:
            os.close(os.open(device, os.O_RDWR | os.O_NONBLOCK))
            return
        except OSError as error:
            faults.append(f"{device}: {explain_failure(error) or error.strerror}")
    if faults:
        raise SourceError(f"no camera can be opened. {faults[0]}")
