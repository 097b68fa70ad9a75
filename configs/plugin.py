"""The head and the callback that plugin.lua names."""

import numpy as np

import videoinfer as vi


class Certainty(vi.Head):
    """A classifier's likeliest class, and the entropy of its answer in bits."""

    def decode(self, outputs):
        logits = outputs[0].astype(np.float64)
        logs = logits - np.logaddexp.reduce(logits)
        bits = -np.sum(np.exp(logs) * logs) / np.log(2)
        return {"class_id": int(logits.argmax()), "entropy_bits": round(float(bits), 3)}


def report_doubt(frame):
    bits = frame.attributes["certainty"]["entropy_bits"]
    if bits > 2:
        frame.emit("doubt", entropy_bits=bits)
