"""Which decoder is taken, what is said when there is none, and the guards around rocDecode."""

import sys

import pytest

import videoinfer as vi
from tests.conftest import emulate_gpus
from tests.fakes import rocpydecode, vaapi
from tests.support.decoders import read, rig_of, seen
from tests.support.jobs import command
from tests.support.live_reading import play, stepping, stopped_clock
from tests.support.reading import clip, opened
from tests.support.running import run_graph
from videoinfer import devices
from videoinfer.devices.base import CopyCounter
from videoinfer.errors import CopyForbidden
from videoinfer.media import vaapi as nodes
from videoinfer.media.decode.hardware import open_decoders


@pytest.fixture(autouse=True)
def _nothing_installed(monkeypatch):
    emulate_gpus(monkeypatch)
    monkeypatch.setitem(sys.modules, "rocpydecode", None)
    monkeypatch.setattr(nodes, "hwdevices_available", lambda: ["cuda"])


@pytest.fixture
def roc(monkeypatch):
    with rig_of("rocdecode-fake", monkeypatch) as rig:
        yield rig


def chosen(choice, device, **options):
    pool = open_decoders(choice, devices.open_device(device, CopyCounter(**options)), capacity=1)
    return pool and pool.name


def test_auto_takes_the_best_that_is_there(monkeypatch):
    assert [chosen("auto", name) for name in ("cpu", "cuda", "hip")] == [None, "nvdec", None]
    vaapi.Machine().install(monkeypatch)
    assert [chosen("auto", name) for name in ("cpu", "cuda", "hip")] == [None, "nvdec", "vaapi"]
    machine = rocpydecode.Machine().install(monkeypatch)
    assert [chosen("auto", "hip"), chosen("software", "hip")] == ["rocdecode", None]
    machine.codecs = ()
    assert chosen("auto", "hip") == "vaapi"


@pytest.mark.parametrize("pace", [None, "once"])
def test_the_summary_says_why_an_amd_gpu_decodes_nothing(shapes_model, videos, pace):
    graph = vi.Graph(lambda stream: stream.infer(shapes_model))
    with vi.Pipeline(graph, device="hip", engine="onnxruntime") as pipeline:
        pipeline.add_source(videos.folder / "gate/c.MKV", pace=pace)
        list(pipeline)
    source = pipeline.summary()["sources"]["c.MKV"]
    assert source["decoder"] == "software"
    assert "rocPyDecode" in source["software_reason"] and "conda" in source["software_reason"]


@pytest.mark.parametrize("verb", ["run", "serve", "verify"])
@pytest.mark.parametrize(
    ("decoder", "device", "fix"),
    [
        ("vaapi", "cpu", "conda install -c conda-forge av"),
        ("rocdecode", "hip", "github.com/ROCm/rocPyDecode"),
        ("rocdecode", "cuda", "Use --device hip"),
        ("nvdec", "cpu", "Use --device cuda"),
        ("qsv", "cpu", "not one of auto, software, nvdec"),
    ],
)
def test_an_absent_decoder_is_one_message(shapes_model, tmp_path, verb, decoder, device, fix):
    given = {
        "run": [clip("plain.mp4"), "--model", shapes_model, "--out", tmp_path / "out"],
        "serve": ["--model", shapes_model, "--port", 0],
        "verify": [shapes_model, clip("plain.mp4")],
    }
    outcome = command(verb, *given[verb], "--device", device, "--decoder", decoder)
    assert outcome.exit_code == 2 and not (tmp_path / "out").exists()
    assert fix in outcome.stderr and outcome.stderr.count("\n") == 1


def test_what_is_wrong_with_a_render_node(monkeypatch, tmp_path):
    def why(choice="vaapi"):
        with pytest.raises(vi.DeviceError) as caught:
            chosen(choice, "cpu")
        return str(caught.value).replace(f"{tmp_path}/", "")

    vaapi.Machine(nodes=()).install(monkeypatch)
    monkeypatch.setattr(nodes, "_FOLDER", tmp_path)
    assert "--device /dev/dri" in why()
    (tmp_path / "renderD128").touch()
    assert "Choose from renderD128" in why(f"vaapi:{tmp_path}/renderD129")
    assert "mesa-va-drivers" in why() and "group render" not in why()
    (tmp_path / "renderD129").touch()
    monkeypatch.setattr(nodes.os, "access", lambda path, _: path.endswith("128"))
    assert "may not open renderD129. Add" in why()
    assert "does not start on renderD128 (Invalid argument). Install" in why()


@pytest.mark.parametrize(
    ("present", "outcome"),
    [((), pytest.skip.Exception), (("/dev/dri/renderD128",), vi.DeviceError)],
)
def test_the_suite_skips_an_absent_decoder_but_not_a_broken_one(monkeypatch, present, outcome):
    vaapi.Machine(nodes=present, driverless=present).install(monkeypatch)
    either = pytest.raises((pytest.skip.Exception, vi.DeviceError))
    with either as caught, rig_of("vaapi", monkeypatch):
        pass
    assert caught.type is outcome


def test_zero_copy_takes_only_rocdecode_on_amd(monkeypatch):
    vaapi.Machine().install(monkeypatch)
    for choice, why in {"auto": "rocPyDecode", "vaapi": "VAAPI", "software": "software"}.items():
        with pytest.raises(CopyForbidden, match=why):
            chosen(choice, "hip", require_zero_copy=True)
    rocpydecode.Machine().install(monkeypatch)
    device = devices.open_device("hip", CopyCounter(require_zero_copy=True))
    with opened(clip("plain.mp4"), hardware=open_decoders("auto", device, capacity=1)) as reader:
        assert len(list(iter(reader.read, None))) == 24 and reader.decoder == "rocdecode"


def test_vaapi_uses_its_node_and_its_uploads_are_counted(monkeypatch, shapes_model, videos):
    machine, node = vaapi.Machine().install(monkeypatch), "/dev/dri/renderD129"
    options = {"device": "hip", "engine": "onnxruntime", "decoder": f"vaapi:{node}"}
    path = videos.folder / "gate/c.MKV"
    results, summary = run_graph(lambda stream: stream.infer(shapes_model), path, **options)
    videos.clips["gate/c.MKV"].check(results)
    assert summary["copies"]["pixels_to_device"]["count"] == 7
    assert set(machine.opened) == {("h264", node)}


@pytest.mark.parametrize("device", ["cpu", "hip"])
def test_vaapis_downloads_are_counted_even_of_unused_frames(monkeypatch, device):
    vaapi.Machine().install(monkeypatch)
    device = devices.open_device(device)
    with opened(clip("plain.mp4"), hardware=open_decoders("vaapi", device, capacity=1)) as reader:
        width, height = reader.read()[1].format.stored_size
        while reader.read(wanted=False):
            pass
    counted = device.copies.totals()["pixels_to_host"]
    assert counted == {"count": 24, "bytes": 24 * width * height * 3 // 2}


@pytest.mark.parametrize("is_sound", [True, False])
def test_verify_compares_vaapi_on_the_cpu(monkeypatch, shapes_model, is_sound):
    def darkened(decoder, frame):
        downloaded = download(decoder, frame)
        downloaded.planes[0].update(bytes(downloaded.planes[0].buffer_size))
        return downloaded

    vaapi.Machine().install(monkeypatch)
    if not is_sound:
        download = vaapi._Decoder._download
        monkeypatch.setattr(vaapi._Decoder, "_download", darkened)
    given = shapes_model, clip("plain.mp4"), "--frames", 2, "--device", "cpu", "--decoder", "vaapi"
    outcome = command("verify", *given)
    assert "vaapi decoding" in outcome.stdout
    assert ("They agree" if is_sound else "in the decoder") in outcome.stdout


@pytest.mark.parametrize(
    ("change", "decoder", "reason"),
    [
        ({"extra_rows": 16}, "software", "differs from software's"),
        ({"has_display_area": False}, "software", "where the picture lies"),
        ({"loses": lambda count: count == 17}, "rocdecode+software", "a packet gave no frame"),
        ({"loses": lambda count: count == 24}, "rocdecode+software", "a packet gave no frame"),
    ],
    ids=["other layout", "old version", "lost frame", "lost last frame"],
)
def test_rocdecode_is_not_believed_blindly(roc, change, decoder, reason):
    vars(roc.machine).update(change)
    path = clip("late_start.ts")
    found = read(path, roc)
    assert found.frames == read(path).frames
    assert found.decoder == decoder and reason in found.reason


def test_rocdecode_reuses_its_session_and_our_memory(roc, monkeypatch):
    sizes, allocate = [], roc.device.allocate
    monkeypatch.setattr(roc.device, "allocate", lambda size: sizes.append(size) or allocate(size))
    for _ in range(3):
        with opened(clip("plain.mp4"), hardware=roc.pool) as reader:
            assert sum(1 for _ in iter(reader.read, None)) == 24
    assert len(roc.machine.opened) == 1 and len(sizes) < 12


def test_a_full_gpu_leaves_rocdecodes_frames_to_software(roc, monkeypatch):
    def allocate(size):
        if next(room, None) is None:
            raise MemoryError("the GPU has no room")
        return original(size)

    room, original = iter(range(10)), roc.device.allocate
    monkeypatch.setattr(roc.device, "allocate", allocate)
    found = read(clip("plain.mp4"), roc)
    assert found.frames == read(clip("plain.mp4")).frames
    assert found.decoder == "rocdecode+software" and "no room" in found.reason


@pytest.mark.parametrize(("lost", "decoder"), [({6}, "software"), ({20}, "rocdecode")])
def test_a_live_source_leaves_rocdecode_only_if_it_keeps_failing(roc, monkeypatch, lost, decoder):
    """Each new decoder fails again: within its first group of pictures, or after a whole one."""
    clock, path = stopped_clock(monkeypatch), clip("late_start.ts")
    roc.machine.loses, expected = lost.__contains__, read(path).frames
    with stepping(path, loop=True, hardware=roc.pool) as taker:
        play(taker, clock, 5)
        assert taker.reader.sequencer.decoder == decoder and taker.reader.sequencer.failed > 12
        assert bool(taker.reader.sequencer.software_reason) == (decoder == "software")
        for frame in taker.frames:
            assert seen(frame.picture, roc.device) == expected[frame.number % 24][1:]
