"""Each decoder on its device, real or fake, and what it gives in a comparable form."""

import contextlib
import hashlib
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest

from tests.conftest import emulate_gpus, need_gpu
from tests.fakes import rocpydecode, vaapi
from tests.support.reading import opened
from videoinfer import devices
from videoinfer.frames import DevicePicture
from videoinfer.media import vaapi as nodes
from videoinfer.media.decode.hardware import open_decoders

FAKES = ["rocdecode-fake", "vaapi-fake"]
REAL = [pytest.param(name, marks=pytest.mark.gpu) for name in ("nvdec", "rocdecode", "vaapi")]


def need_library(name):
    """Skips if the decoder is absent. One that is present and does not work must fail."""
    if name == "rocdecode" and not find_spec("rocpydecode"):
        pytest.skip("rocPyDecode is not installed")
    if name == "vaapi" and "vaapi" not in nodes.hwdevices_available():
        pytest.skip("this build of PyAV has no VAAPI")
    if name == "vaapi" and not nodes.render_nodes():
        pytest.skip("there is no render node")


@contextlib.contextmanager
def rig_of(kind, monkeypatch):
    """Has the decoder's `name`, the `device`, the `pool`, and a fake's `machine`."""
    name, machine, device_name = kind.split("-")[0], None, "cpu"
    if kind == "rocdecode-fake":
        emulate_gpus(monkeypatch)
        machine, device_name = rocpydecode.Machine().install(monkeypatch), "hip"
    elif kind == "vaapi-fake":
        machine = vaapi.Machine().install(monkeypatch)
    elif name in ("nvdec", "rocdecode"):
        device_name = need_gpu("cuda" if name == "nvdec" else "hip")
    need_library(kind)
    device = devices.open_device(device_name)
    pool = open_decoders(name, device, capacity=2)
    yield SimpleNamespace(name=name, device=device, pool=pool, machine=machine)
    if pool:
        with device.activate():
            pool.close()
        assert pool._lent == 0


def seen(picture, device=None):
    """Its geometry, its colour matrix and a digest of its samples, whatever their layout."""
    form = picture.format
    host = device.fetch(picture) if isinstance(picture, DevicePicture) else picture
    # P010 has its ten bits at the top.
    shift = 6 if form.layout.planes == (1, 2) and form.layout.sample_bytes == 2 else 0
    digest = hashlib.md5()
    for plane, (rows, columns, components) in zip(host.planes, form.plane_shapes(), strict=True):
        for component in range(components):
            digest.update((plane[:rows, :columns, component] >> shift).tobytes())
    to_rgb = (form.to_rgb * [1 << shift, 1 << shift, 1 << shift, 1]).round(3).tolist()
    shown = form.width, form.height, np.round(form.to_stored, 6).tolist()
    return form.stored_size, shown, to_rgb, digest.hexdigest()


def read(path, rig=None, start=None):
    """Every picture is held until the end, so that one whose memory is reused shows."""
    device, pool = (rig.device, rig.pool) if rig else (devices.open_device("cpu"), None)
    with device.activate(), opened(path, hardware=pool, start=start) as reader:
        while not reader.catch_up():
            pass
        held = list(iter(reader.read, None))
        return SimpleNamespace(
            frames=[(seconds, *seen(picture, device)) for seconds, picture in held],
            on_device={isinstance(picture, DevicePicture) for _, picture in held},
            looks=[(picture.format.hdr, picture.format.is_interlaced) for _, picture in held],
            lost=reader.lost,
            fault=reader.fault(),
            decoder=reader.decoder,
            reason=reader.software_reason,
        )
