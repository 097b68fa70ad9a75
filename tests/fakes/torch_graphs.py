"""Lets the torch engine run on the emulated GPU, whose memory torch's CPU build can work on."""

import torch

from videoinfer.engines.torch import graphs


class EmulatedTorchStream:
    """A replay does the work again, so this cannot show a call that CUDA would not capture."""

    def __init__(self, stream, device):
        self._stream = stream

    def warm_up(self, queue):
        graphs.prepared(queue)

    def capture(self, queue):
        def replay():
            with self._stream.recording(), graphs.torch_work():
                queue()

        return replay, graphs.prepared(queue)


def emulate_torch_graphs(monkeypatch):
    monkeypatch.setattr(graphs, "torch_device", lambda device: torch.device("cpu"))
    monkeypatch.setattr(graphs, "torch_stream", EmulatedTorchStream)
