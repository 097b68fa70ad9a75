"""While an engine compiles for a new shape of input, only the sources of that shape wait."""

import logging
import os
import select
import socket
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import onnxruntime
import pytest

import videoinfer as vi
from tests.fakes.emulated_gpu import EmulatedGpu
from tests.support import clips, networks
from tests.support.waiting import wait_for
from videoinfer.devices.capture_lock import CaptureLock
from videoinfer.engines import providers
from videoinfer.engines.migraphx import library
from videoinfer.engines.network import Network
from videoinfer.graph.builder import frames_graph
from videoinfer.util.cache import locked

WIDE, TALL = clips.Clip(size=(320, 180), frames=5), clips.Clip(size=(180, 320), frames=40)
PROVIDER = {"device": "cpu", "engine": "onnxruntime:Dnnl"}
emulated = pytest.mark.parametrize("backend", ["emulated-migraphx"], indirect=True)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    for name, clip in {"wide": WIDE, "tall": TALL}.items():
        clip.write(folder / f"{name}.mp4")
    parts = []
    for size in (WIDE.size, TALL.size, WIDE.size):
        clips.Clip(size=size, frames=4, container="h264", b_frames=0).write(folder / "part.h264")
        parts.append((folder / "part.h264").read_bytes())
    (folder / "turning.h264").write_bytes(b"".join(parts))
    return SimpleNamespace(**{path.stem: path for path in folder.iterdir()})


@pytest.fixture
def compiler(monkeypatch):
    """A provider that compiles for tall inputs only when it is let go."""
    state = SimpleNamespace(started=threading.Event(), go=threading.Event(), threads=[], error=None)

    def session(model, *_, **__):
        opened = onnxruntime.InferenceSession(model.SerializeToString())
        height, width = opened.get_inputs()[0].shape[2:]
        if height > width:
            state.threads.append(threading.current_thread().name)
            state.started.set()
            assert state.go.wait(20), "the others waited for the compiler"
            if state.error:
                raise state.error
        return opened

    monkeypatch.setattr(providers.discovery, "_built_in", lambda: ["Dnnl"])
    monkeypatch.setattr(providers, "provider_session", session)
    return state


@pytest.fixture
def graph(shapes_model):
    return vi.Graph(lambda source: source.infer(vi.model(shapes_model)))


def take(pipeline, name, count):
    """The results by source, until one has that many."""
    results = defaultdict(list)
    for result in pipeline:
        results[result.source].append(result)
        if len(results[name]) == count:
            break
    return results


def test_files_of_a_new_shape_leave_their_places_to_others(compiler, graph, files, caplog):
    caplog.set_level(logging.INFO)
    with vi.Pipeline(graph, **PROVIDER) as pipeline:
        names = [f"tall{n}" for n in range(pipeline._core.context.sizes.open_sources)]
        for name in names:
            pipeline.add_source(files.tall, name=name)
        assert compiler.started.wait(20)
        pipeline.add_source(files.wide, name="wide")
        WIDE.check(take(pipeline, "wide", WIDE.frames)["wide"])
        compiler.go.set()
        results = take(pipeline, "", None)
    for name in names:
        TALL.check(results[name])
    assert compiler.threads == ["videoinfer-compiler_0"]
    assert caplog.text.count("Compiling shapes with Dnnl for an input of [1, 3, 320, 192]") == 1


def test_a_file_that_changes_size_and_graph_loses_no_frame(compiler, graph, files, shapes_model):
    with vi.Pipeline(graph, **PROVIDER) as pipeline:
        pipeline.add_source(files.turning, name="turning")
        results = take(pipeline, "turning", 4)["turning"]
        assert compiler.started.wait(20)
        pipeline.reconfigure(vi.Graph(lambda s: s.infer(vi.model(shapes_model, confidence=0.3))))
        compiler.go.set()
        results += pipeline
    assert [result.frame for result in results] == list(range(12))
    assert pipeline.summary()["sources"]["turning"]["status"] == "ok"
    assert compiler.threads == ["videoinfer-compiler_0"]


def test_a_waiting_file_can_be_removed(compiler, graph, files):
    with vi.Pipeline(graph, **PROVIDER) as pipeline:
        pipeline.add_source(files.tall, name="tall")
        assert compiler.started.wait(20)
        pipeline.remove_source("tall")
        assert not list(pipeline) and pipeline._core.store._compiling
        compiler.go.set()


def test_a_live_source_on_the_cpu_waits_alone(compiler, graph, files):
    with vi.Pipeline(graph, **PROVIDER) as pipeline:
        pipeline.add_source(files.tall, name="camera", pace="loop")
        assert compiler.started.wait(20)
        compiler.go.set()
        assert take(pipeline, "camera", 1)["camera"]
    assert compiler.threads == ["videoinfer-compiler_0"]


def test_a_live_source_that_changes_back_goes_on(compiler, graph, files, patient):
    with vi.Pipeline(graph, **PROVIDER) as pipeline:
        pipeline.add_source(files.turning, name="camera", pace="loop")
        results = take(pipeline, "camera", 5)["camera"]
        compiler.go.set()
    assert results[-1].frame >= 8


def test_a_failure_to_compile_stops_the_run(compiler, graph, files):
    compiler.error = vi.ModelError("no room on the NPU")
    compiler.go.set()
    with vi.Pipeline(graph, **PROVIDER) as pipeline:
        pipeline.add_source(files.tall)
        with pytest.raises(vi.ModelError, match=r"^\S*shapes\.onnx: no room on the NPU$"):
            list(pipeline)


@pytest.mark.parametrize(
    ("backend", "moment"),
    [
        ("emulated-migraphx", "new shape"),
        ("emulated-migraphx", "load"),
        ("emulated-tensorrt", "load"),
    ],
    indirect=["backend"],
)
def test_an_engine_compiles_outside_the_gate_until_closed(
    backend, graph, files, monkeypatch, tmp_path, moment
):
    gate, pipe = CaptureLock(), tmp_path / "pipe"
    os.mkfifo(pipe)
    monkeypatch.setattr(EmulatedGpu, "activate", lambda _: gate.shared(), raising=False)
    monkeypatch.setattr(EmulatedGpu, "waiting", lambda _: gate.outside(), raising=False)
    monkeypatch.setenv("VIDEOINFER_CACHE", str(tmp_path))
    with ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(2))
        pipeline = stack.enter_context(vi.Pipeline(frames_graph(every=1), **backend))
        if moment == "new shape":
            pipeline.reconfigure(graph)
        monkeypatch.setenv("STAND_IN_COMPILER_WAITS_AT", str(pipe))
        if moment == "new shape":
            pipeline.add_source(files.tall)
        else:
            loading = threads.submit(pipeline.reconfigure, graph)
        # This returns once the compiler is reading, and closing it lets the compiler go on.
        writer = stack.enter_context(pipe.open("wb"))
        wait_for(lambda: not gate._inside, 20)
        threads.submit(pipeline.close).result(20)
        watch = select.poll()
        watch.register(writer, select.POLLERR)
        assert watch.poll(0), "the compiler is still running"
    if moment == "load":
        assert f"closed while {backend['engine']} was compiling" in str(loading.exception()).lower()


@emulated
def test_ctrl_c_ends_a_compilation_and_not_the_pipeline(backend, graph, monkeypatch, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    monkeypatch.setenv("VIDEOINFER_CACHE", str(tmp_path))
    with vi.Pipeline(frames_graph(every=1), **backend) as pipeline, ExitStack() as stack:

        def interrupt(*_):
            # The compiler waits for as long as this is open.
            stack.enter_context(pipe.open("wb"))
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setenv("STAND_IN_COMPILER_WAITS_AT", str(pipe))
            patch.setattr("videoinfer.runtime.store.wait", interrupt)
            pipeline.reconfigure(graph)
        pipeline.reconfigure(graph)
        assert [model.engine.name for model in pipeline._core.models.values()] == ["migraphx"]


@emulated
def test_a_cached_program_does_not_wait_for_a_compiler(backend, monkeypatch, tmp_path):
    monkeypatch.setenv("VIDEOINFER_CACHE", str(tmp_path))
    monkeypatch.setattr(library, "_compile", lambda *_: b"mxr")
    network, closing = Network(networks.convolutional(), "net"), threading.Event()
    device = SimpleNamespace(architecture="gfx1100", index=0)
    path = library.cached_program(network, (1, 3, 32, 32), device, closing)
    # So that any wait for the lock ends in an error.
    closing.set()
    with locked(f"migraphx-{socket.gethostname()}", pytest.fail):
        assert library.cached_program(network, (1, 3, 32, 32), device, closing) == path
        with pytest.raises(vi.SettingsError, match="closed"):
            library.cached_program(network, (1, 3, 64, 64), device, closing)
