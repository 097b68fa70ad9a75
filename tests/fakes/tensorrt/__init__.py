"""Fakes of TensorRT's two editions, `rtx` and `standard`, for the emulated GPU.

Both parse and build with the real TensorRT-RTX, and run the builder's ONNX on the CPU. They keep to
the documented rules, and test_tensorrt.py holds their methods to the real bindings. A builder's
process imports them too, so nothing heavy is imported until an engine is loaded.
"""

from importlib import import_module

# For each stream that is being captured, by its handle, the calls that a replay makes.
captures = {}


def use_fake(monkeypatch, edition):
    from tests.fakes.emulated_gpu import EmulatedStream
    from videoinfer.engines.tensorrt import library

    fake = library.TensorRtLibrary(import_module(f"{__name__}.{edition}"))
    for name, value in vars(fake).items():
        monkeypatch.setattr(library.library(), name, value)
    monkeypatch.setattr(EmulatedStream, "_capture_graph", _capture_graph)
    return fake.trt


def _capture_graph(stream, queue):
    """As with CUDA, nothing runs meanwhile, and a replay has the arguments of that time."""
    from videoinfer import DeviceError

    calls, methods = captures.setdefault(stream.handle, []), {}

    def noting(method):
        return lambda *given, **named: calls.append(lambda: method(*given, **named))

    def wait():
        raise DeviceError("the capture of a CUDA graph failed (it waited)")

    for name in ("clear", "copy", "launch", "_queue_copy"):
        methods[name] = noting(getattr(stream, name))
    vars(stream).update(methods, wait=wait)
    try:
        returned = queue()
    finally:
        del captures[stream.handle]
        for name in (*methods, "wait"):
            delattr(stream, name)
    return lambda: [call() for call in calls], returned
