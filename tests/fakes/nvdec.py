"""A pool that lends software decoders in place of NVDEC's, and has them fail on cue."""

import errno

import av

from videoinfer.media.decode.hardware.nvdec import NvdecPool


class _Decoder:
    def __init__(self, context, pool):
        vars(self).update(_context=context, _pool=pool)

    def __getattr__(self, name):
        return getattr(self._context, name)

    def __setattr__(self, name, value):
        setattr(self._context, name, value)

    def decode(self, packet):
        self._pool.packets += 1
        if self._pool.packets > self._pool.fails_after:
            raise self._pool.error
        return self._context.decode(packet)


class FakeNvdecPool(NvdecPool):
    """Like NVDEC's, its decoders know nothing of the container, and take 4:2:0 alone.

    Attributes:
        packets: How many its decoders have been given.
    """

    def __init__(self, *, fails_after=float("inf"), error=None, refuses=False):
        super().__init__(0, capacity=2)
        self.packets, self.fails_after, self._refuses = 0, fails_after, refuses
        self.error = error or av.error.PermissionError(errno.EPERM, "Operation not permitted")

    @property
    def lent(self):
        return self._lent

    def decoded(self, decoder, frame):
        return "420" in frame.format.name

    def _open(self, wanted):
        if self._refuses:
            raise self.error
        name = "libdav1d" if wanted.codec == "av1" else wanted.codec
        context = av.CodecContext.create(name, "r")
        wanted.configure(context)
        return _Decoder(context, self)
