"""Print what the default model finds in every sixth frame of the example clips."""

from pathlib import Path

import videoinfer as vi

for result in vi.run(Path(__file__).parent / "videos", every=6):
    print(result.source, result.frame, result.objects.labels, result.objects.xyxy.round().tolist())
