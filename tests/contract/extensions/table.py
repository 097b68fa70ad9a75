"""The verb `table`: a text file with each frame's number and its count of objects."""

from itertools import pairwise

import msgspec

from videoinfer.sinks.base import SourceSink


class TableOptions(msgspec.Struct, frozen=True, kw_only=True):
    separator: str = ","


class TableSink(SourceSink):
    verb, schema = "table", TableOptions

    def __init__(self, source, context):
        super().__init__(source, context)
        self.path = context.config.out / f"{source.name}.txt"
        self.file, self.size = self.path.open("ab", buffering=0), 0

    @classmethod
    def require(cls, options, context):
        context.require_folder(cls.verb)

    def restore(self, source, checkpoint):
        self.size = int(checkpoint.sinks[self.verb])

    def write(self, source, batch):
        self.file.truncate(self.size)
        for options in self.options:
            for frame, (start, end) in zip(batch.frames, pairwise([0, *batch.ends]), strict=True):
                self.size += self.file.write(f"{frame}{options.separator}{end - start}\n".encode())

    def checkpoint(self, source, checkpoint):
        checkpoint.sinks[self.verb] = b"%d" % self.size

    def stats(self, stats):
        stats.sinks[self.verb] = {"bytes": self.size}

    def close(self):
        self.file.close()
