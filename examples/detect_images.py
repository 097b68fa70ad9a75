"""Commit single images as RGB arrays, and collect the results from futures."""

from pathlib import Path

import av

import videoinfer as vi

with (
    vi.Model(confidence=0.9) as model,
    av.open(Path(__file__).parent / "videos/coffee.mp4") as video,
):
    images = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    futures = [model.commit(image) for image in images[::6]]
    for future in futures:
        objects = future.result().objects
        print(objects.labels, objects.confidence.round(2))
