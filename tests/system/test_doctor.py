"""`videoinfer doctor`, and its checks on devices and decoders that work or are broken."""

import json
import os
import time
from contextlib import closing
from functools import partial

import numpy as np
import pytest

from tests.fakes import emulated_gpu
from tests.support.jobs import command
from videoinfer.media import samples
from videoinfer.tools import doctor
from videoinfer.tools.doctor import CheckProcess, outcome_of

emulated = pytest.mark.parametrize("each_device", ["emulated-onnxruntime"], indirect=True)


def by_name(report):
    checks = {}
    for check in report["checks"]:
        checks.setdefault((check["kind"], check["name"], check["device"]), []).append(check)
    return checks


def test_json_for_this_machine():
    outcome = command("doctor", "--json")
    report = json.loads(outcome.stdout)
    checks = by_name(report)
    assert (outcome.exit_code, report["format"]) == (0, 1) and "av" in report["packages"]
    for kind, name in ("device", "cpu"), ("encoder", "software"), ("engine", "onnxruntime"):
        assert {check["works"] for check in checks[kind, name, "cpu"]} == {True}
    decoded = [check["codec"] for check in checks["decoder", "software", "cpu"] if check["works"]]
    assert decoded == list(samples.SAMPLES)
    assert all(check["works"] or check["detail"] for check in report["checks"])
    [vitis] = checks["engine", "onnxruntime:VitisAI", "cpu"]
    assert vitis["works"] or "Install AMD's Ryzen AI" in vitis["detail"]


def test_on_an_nvidia_gpu(cuda):
    checks = by_name(json.loads(command("doctor", "--json").stdout))
    assert checks["device", "cuda:0", "cuda:0"][0]["works"]
    assert checks["engine", "torch", "cuda:0"][0]["works"]
    decoded = {check["codec"] for check in checks["decoder", "nvdec", "cuda:0"] if check["works"]}
    assert decoded >= {"h264", "hevc", "hevc 10-bit"}
    [*_, amd] = checks["device", "hip:0", "hip:0"]
    assert not amd["works"] and "no AMD GPU driver" in amd["detail"]


def test_the_table_on_three_gpus_of_two_models(monkeypatch):
    def answer(self, check, name, device=None, codec=None):
        if check is doctor.try_device:
            found = {"cpu": "2 cores", "cuda:0": "Big", "cuda:1": "Big", "cuda:2": "[red]Small"}
            return name in found, found.get(name, f"{name} does not exist")
        if name == "vaapi" or (name, device, codec) == ("nvdec", "cuda:0", "av1"):
            return False, "Install it."
        return True, ""

    monkeypatch.setattr(doctor.CheckProcess, "__call__", answer)
    monkeypatch.setattr(doctor, "SAMPLES", ["h264", "av1", "vp9"])
    lines = [" ".join(line.split()) for line in command("doctor").stdout.splitlines()]
    assert lines[lines.index("Devices") + 1 : lines.index("Encoders") - 1] == [
        "works cpu 2 cores",
        "works cuda:0 Big",
        "works cuda:1 Big",
        "works cuda:2 [red]Small",
        "no hip:0 hip:0 does not exist",
        "",
        "Decoders",
        "works software h264, av1, vp9",
        "works nvdec on cuda:0 h264, vp9",
        "no nvdec on cuda:0 av1: Install it.",
        "works nvdec on cuda:2 h264, av1, vp9",
        "no vaapi Install it.",
        "no rocdecode on hip it needs that device; see above",
    ]


@emulated
def test_kernels_that_do_nothing_are_found_out(each_device, tmp_path, monkeypatch):
    device = partial(outcome_of, doctor.try_device, tmp_path, "cuda")
    engine = partial(outcome_of, doctor.try_engine, tmp_path, "onnxruntime", "cuda")
    assert (device(), engine()) == ((True, "emulated"), (True, ""))
    launch = emulated_gpu.EmulatedStream.launch
    monkeypatch.setattr(
        emulated_gpu.EmulatedStream,
        "launch",
        lambda stream, kernel, *rest: kernel.file == "preprocess" or launch(stream, kernel, *rest),
    )
    for works, detail in device(), engine():
        assert not works and "wrong values" in detail


@emulated
def test_a_decoder_that_hands_over_or_is_wrong_does_not_work(each_device, tmp_path, monkeypatch):
    decode = partial(outcome_of, doctor.try_decoder, tmp_path)
    monkeypatch.setattr("videoinfer.media.decode.hardware.require_nvdec", lambda: None)
    assert decode("software", "cuda", "h264") == (True, "")
    works, detail = decode("nvdec", "cuda", "h264")
    assert not works and "NVDEC refused h264" in detail
    for wrong in (
        lambda n: samples.sample_frame(n + 1),
        lambda n: np.flipud(samples.sample_frame(n)),
    ):
        monkeypatch.setattr(doctor, "sample_frame", wrong)
        assert decode("software", "cpu", "h264")[1].startswith("it gives wrong frames")


def misbehave(folder, how):
    print("a driver's chatter", flush=True)
    {"crash": os.abort, "hang": partial(time.sleep, 60), "raise": partial(int, "x")}.get(how, int)()
    return os.environ["VIDEOINFER_CACHE"]


def test_a_check_that_crashes_hangs_or_prints_spoils_no_other(tmp_path, capfd):
    with closing(CheckProcess(tmp_path, timeout_seconds=1)) as run:
        for how in "crash", "hang":
            assert run(misbehave, how) == (False, "it crashed, or took over 1 s. Check its driver.")
        assert run(misbehave, "raise")[1].startswith("ValueError: invalid literal")
        assert run(misbehave, "well") == (True, str(tmp_path))
    assert capfd.readouterr().out == ""
