"""Hand results and their frames to supervision, and save what its annotators draw.

Usage: pip install supervision && python examples/with_supervision.py [SOURCE [MODEL [FOLDER]]]
"""

import sys
from pathlib import Path

import supervision as sv
from PIL import Image

import videoinfer as vi


def main(source=Path(__file__).parent / "videos", model="detr-resnet-50", folder="results/sv"):
    annotators = sv.MaskAnnotator(), sv.RoundBoxAnnotator(), sv.LabelAnnotator()
    for result in vi.run(source, model=model, every=6, track=True, images=True):
        detections = result.to_supervision()
        # supervision takes an array for BGR, and a Pillow image for RGB.
        picture = Image.fromarray(result.image.to_array())
        for annotator in annotators:
            picture = annotator.annotate(picture, detections)
        path = Path(folder, f"{result.source}.{result.frame}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.save(path)
        print(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
