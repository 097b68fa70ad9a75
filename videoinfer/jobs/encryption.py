"""Keeps a source's params out of the ledger, where its Lua rules' variables would take them.

A script can copy any part of a param anywhere, so all of that state is encrypted. The params
themselves are the key, since a job can only resume with the same ones.
"""

from __future__ import annotations

import hashlib
import secrets

import msgspec
import numpy as np
from msgspec.structs import replace

from ..runtime.checkpoint import Checkpoint
from ..sources.spec import Params

_NONCE_BYTES = 16


def encrypt(checkpoint: Checkpoint, params: Params) -> Checkpoint:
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
