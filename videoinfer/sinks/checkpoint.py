"""What a file needs to resume between two frames. It is stored: see docs/reference/formats.md."""

import hashlib
import secrets

import msgspec
import numpy as np
from msgspec.structs import replace

from ..media.decode.resume_point import ResumePoint
from ..media.decode.watched import WatchLog
from ..sources.spec import Params

_NONCE_BYTES = 16


class Counts(msgspec.Struct, frozen=True, omit_defaults=True):
    """Of the frames before some place. `entered` went into the graph; `errors` are among them."""

    entered: int = 0
    skipped: int = 0
    errors: int = 0
    first_error: str | None = None
    crops_skipped: int = 0
    at_max_objects: int = 0
    still: int = 0
    watch_log: WatchLog | None = None


class GraphState(msgspec.Struct, frozen=True):
    """What a source's ops remember.

    Attributes:
        nodes: By kind of state, that of each node which has such, in the order of the graph.
        script: The variables of the source's Lua rules.
    """

    nodes: dict[str, list[bytes]]
    script: bytes | None


class VideoState(msgspec.Struct, frozen=True):
    """A video's part of a checkpoint.

    Attributes:
        file_bytes: The length of a file's packet journal.
        joined: For joined files, the last frame's time, and how much of their gaps is left out.
    """

    size: tuple[int, int] | None
    frames: int
    scene: bytes
    file_bytes: int | None = None
    joined: tuple[float, float] | None = None


class Checkpoint(msgspec.Struct, omit_defaults=True):
    """It is made with a batch's results, and each sink adds its own state as the batch passes.

    Attributes:
        sinks: By its verb, the state of any sink that has no field here.
    """

    resume_point: ResumePoint = msgspec.field(name="bookmark")
    counts: Counts
    state: GraphState
    videos: list[VideoState] = []
    pixelation: bytes | None = None
    notices: list[str] = []
    sinks: dict[str, bytes] = {}

    @property
    def video_bytes(self) -> int | None:
        """How much of the packet journal of the source's video it accounts for, if there is one."""
        return next((v.file_bytes for v in self.videos if v.file_bytes is not None), None)


def encrypt(checkpoint: Checkpoint, params: Params) -> Checkpoint:
    """Keeps a source's params out of the ledger, where its Lua rules' variables would take them.

    A script can copy any part of a param anywhere, so all of that state is encrypted. The params
    themselves are the key, since a job can only resume with the same ones.
    """
    if not ((script := checkpoint.state.script) and params):
        return checkpoint
    nonce = secrets.token_bytes(_NONCE_BYTES)
    return _with_script(checkpoint, nonce + _xor_keystream(script, params, nonce))


def decrypt(checkpoint: Checkpoint, params: Params) -> Checkpoint:
    if not ((script := checkpoint.state.script) and params):
        return checkpoint
    nonce, content = script[:_NONCE_BYTES], script[_NONCE_BYTES:]
    return _with_script(checkpoint, _xor_keystream(content, params, nonce))


def _xor_keystream(content: bytes, params: Params, nonce: bytes) -> bytes:
    key = msgspec.msgpack.encode(dict(params), order="sorted")
    keystream = hashlib.shake_256(key + nonce).digest(len(content))
    return (np.frombuffer(content, np.uint8) ^ np.frombuffer(keystream, np.uint8)).tobytes()


def _with_script(checkpoint: Checkpoint, script: bytes) -> Checkpoint:
    return replace(checkpoint, state=replace(checkpoint.state, script=script))
