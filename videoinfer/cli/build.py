"""`videoinfer build`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from ..errors import DeviceError, SettingsError
from .common import DeviceFlag, EngineFlag, SkipCheckFlag, plain, reporting

if TYPE_CHECKING:
    from ..models.settings import ModelSpec


def build(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="As for run --model.")],
    device: DeviceFlag = "auto",
    engine: EngineFlag = "auto",
    compute_capability: Annotated[
        str | None,
        typer.Option(metavar="X.Y", help="Build with TensorRT-RTX for a GPU that is not here."),
    ] = None,
    skip_engine_check: SkipCheckFlag = False,
) -> None:
    """Fetch, build and check models now, so that later runs find them in the cache."""
    from ..models import settings
    from ..runtime.model import Model

    with reporting(exit_status=2):
        if compute_capability and (device != "auto" or engine not in ("auto", "tensorrt")):
            raise SettingsError(
                "--compute-capability goes with no --device, and only with tensorrt"
            )
        for file in models:
            spec = settings.model(file, check_engine=False if skip_engine_check else None)
            if compute_capability:
                outcome = f"built {_build_for_absent_gpu(spec, compute_capability)}"
            else:
                with Model(spec, device=device, engine=engine) as loaded:
                    outcome = f"ready for {loaded.engine} on {loaded.device}"
            Console().print(plain(f"{file}: {outcome}"), soft_wrap=True)


def _build_for_absent_gpu(spec: ModelSpec, compute_capability: str) -> Path:
    """Put a TensorRT-RTX engine in the cache. It is checked when a GPU first loads it."""
    from ..engines.tensorrt.library import cached_plan, library
    from ..models.hub import model_path
    from ..models.loaded import errors_naming
    from ..models.loading import ModelFile, OnnxModel

    with errors_naming(spec.file):
        if not library().is_rtx:
            raise DeviceError(
                "only TensorRT-RTX builds for an absent GPU: see the [nvidia-rtx] extra"
            )
        model = OnnxModel(ModelFile(spec, model_path(spec.file), "tensorrt"), threads=0)
        options = model.options("tensorrt", on_gpu=True)
        return cached_plan(model.network, options, compute_capability, None)
