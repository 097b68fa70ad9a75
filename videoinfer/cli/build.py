"""`videoinfer build`."""

from __future__ import annotations

from typing import Annotated

import typer
from rich.console import Console

from ..errors import SettingsError
from .common import DeviceFlag, EngineFlag, SkipCheckFlag, plain, reporting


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
    from ..models.loading import build_for_absent_gpu
    from ..runtime.model import Model

    with reporting(exit_status=2):
        if compute_capability and (device != "auto" or engine not in ("auto", "tensorrt")):
            raise SettingsError(
                "--compute-capability goes with no --device, and only with tensorrt"
            )
        for file in models:
            spec = settings.model(file, check_engine=False if skip_engine_check else None)
            if compute_capability:
                outcome = f"built {build_for_absent_gpu(spec, compute_capability)}"
            else:
                with Model(spec, device=device, engine=engine) as loaded:
                    outcome = f"ready for {loaded.engine} on {loaded.device}"
            Console().print(plain(f"{file}: {outcome}"), soft_wrap=True)
