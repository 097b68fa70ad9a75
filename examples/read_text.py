"""Print each line of text in a video once, as the vote of all its readings.

Usage: python examples/read_text.py det.onnx rec.onnx VIDEO
"""

import sys

import videoinfer as vi


def main(detector, recogniser, video):
    def graph(stream):
        stream.infer(detector).track().infer(recogniser, name="line", every=5, keep="vote")

    lines = {}
    for result in vi.run(video, graph=graph):
        found = result.objects
        for row, line in enumerate(found.attributes.get("line", ())):
            if line and found.tracker_id[row] >= 0:
                lines[found.tracker_id[row]] = line["text"]
    for track, text in lines.items():
        print(track, text)


if __name__ == "__main__":
    main(*sys.argv[1:])
