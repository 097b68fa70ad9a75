"""The example notebook, in a real kernel."""

import base64
import io

import nbformat
import numpy as np
from nbclient import NotebookClient
from PIL import Image

from tests.conftest import ROOT
from tests.support.clips import Clip
from videoinfer.models.hub import DEFAULT_MODEL


def test_the_notebook_shows_its_results_drawn(shapes_model, tmp_path):
    notebook, clip = nbformat.read(ROOT / "examples/tour.ipynb", 4), Clip(frames=12)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in code)
    code[0].source = code[0].source.replace(DEFAULT_MODEL, str(shapes_model))
    clip.write(tmp_path / "videos/a.mp4")

    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in code for output in cell.outputs]
    assert not [output.text for output in outputs if output.get("name") == "stderr"]
    shown = [output.data for output in outputs if "data" in output]
    assert "100%" in shown[0]["text/html"] and "2 frames" in shown[0]["text/html"]
    files = [base64.b64decode(data["image/png"]) for data in shown if "image/png" in data]
    first, _, _ = (np.array(Image.open(io.BytesIO(file)), int) for file in files)
    is_drawn = np.abs(first - clip.shown(0)).max(axis=2) > 60
    x0, _, x1, y1 = clip.boxes(0)["rectangle"]
    assert is_drawn[y1 - 2 : y1 + 2, x0:x1].any(axis=0).all() and is_drawn.mean() < 0.2
