"""Requests a second and p99: `python -m benchmarks.micro.serving MODEL FOOTAGE [--cameras N]`.

Each client sends one frame of the footage at a time, and waits for its answer. Those of the server
are tritonclient's, with binary tensors, in processes of their own. Those of `Model.commit` are
threads beside the model, which give it the same bytes or pixels.
"""

import argparse
import io
import multiprocessing
import shlex
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import psutil
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families

from ..command import in_new_process, process_tree, report

KINDS = "JPEG", "UINT8"
WARM_SECONDS, STARTING_SECONDS = 0.5, 300


def first_frame(footage, width):
    """As each kind of input has it."""
    import av

    with av.open(str(footage)) as container:
        image = next(container.decode(video=0)).to_image()
    image = image.resize((width, round(width * image.height / image.width)))
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return {"JPEG": file.getvalue(), "UINT8": np.array(image)}


def repeat(call, start, end):
    """The seconds that each call took, of those that ended within these times."""
    latencies = []
    while (before := time.monotonic()) < end:
        call()
        if start <= (after := time.monotonic()) < end:
            latencies.append(after - before)
    return latencies


def in_threads(client, count):
    with ThreadPoolExecutor(count) as pool:
        return [
            own for future in [pool.submit(client) for _ in range(count)] for own in future.result()
        ]


def rates(latencies, seconds):
    p50, p99 = np.percentile(latencies, [50, 99]) * 1000 if latencies else (None, None)
    return {"per_second": len(latencies) / seconds, "p50_ms": p50, "p99_ms": p99}


def measure_commit(flags, frame):
    import videoinfer as vi

    def commit(image):
        model.commit(image).result()

    with vi.Model(flags.model, device=flags.device) as model:
        # Every size of batch, which a server prepares as it starts.
        for count in range(32 if model.device != "cpu" else 1, 0, -1):
            [future.result() for future in [model.commit(frame["UINT8"]) for _ in range(count)]]
        for kind in KINDS:
            for clients in flags.clients:
                start = time.monotonic() + WARM_SECONDS
                client = partial(repeat, partial(commit, frame[kind]), start, start + flags.seconds)
                report(
                    f"commit {kind} x{clients}", rates(in_threads(client, clients), flags.seconds)
                )


def triton_client(address, name, image, start, end):
    array = np.array([image], object) if isinstance(image, bytes) else image[None]
    tensor = triton.InferInput("image", array.shape, "BYTES" if array.ndim == 1 else "UINT8")
    with triton.InferenceServerClient(address) as client:
        names = [output["name"] for output in client.get_model_metadata(name)["outputs"]]
        # The tensors of its task, or else the record.
        names = names[1:] or names
        outputs = [triton.InferRequestedOutput(own) for own in names]

        def call():
            answer = client.infer(name, [tensor.set_data_from_numpy(array)], outputs=outputs)
            return [answer.as_numpy(own) for own in names]

        return repeat(call, start, end)


class Server:
    """A running `videoinfer serve`, watched from outside."""

    def __init__(self, process, address):
        self.process, self.address = process, address
        self.http = httpx.Client(base_url=f"http://{address}", timeout=None, trust_env=False)

    def wait_until(self, condition):
        deadline = time.monotonic() + STARTING_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if condition():
                    return
            time.sleep(0.1)
        raise SystemExit("the server has not got ready")

    def counters(self):
        """Summed over sources and models. Also the time, and the processor time."""
        totals = Counter(seconds=time.monotonic())
        totals["cpu"] = sum(sum(own.cpu_times()[:2]) for own in process_tree(self.process))
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for name, labels, value, *_ in family.samples:
                if name == "videoinfer_source_latency_seconds_bucket":
                    totals[float(labels["le"])] += value
                totals[labels.get("outcome", name.removeprefix("videoinfer_"))] += value
        return totals

    def watch(self, start, end):
        """What it does between these times."""
        time.sleep(max(0, start - time.monotonic()))
        before = self.counters()
        time.sleep(max(0, end - time.monotonic()))
        done = self.counters() - before
        figures = {
            "server_cores": done["cpu"] / done["seconds"],
            "images_per_batch": done["model_images_total"] / max(1, done["model_batches_total"]),
        }
        if frames := done["source_latency_seconds_count"]:
            bounds = [key for key in done if isinstance(key, float) and done[key] >= 0.99 * frames]
            figures["frames_per_second"] = done["processed"] / done["seconds"]
            figures["frame_mean_ms"] = 1000 * done["source_latency_seconds_sum"] / frames
            figures["frame_p99_under_ms"] = 1000 * min(bounds)
        return figures | ({"frames_dropped": done["dropped"]} if frames or done["dropped"] else {})


@contextmanager
def serving(flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "videoinfer", "serve", "--model", flags.model, "--port", port]
    command += ["--device", flags.device, "--files", flags.footage.parent, "--token", ""]
    words = [*map(str, command), *shlex.split(flags.server_flags)]
    with psutil.Popen(words, stdout=subprocess.DEVNULL) as process:
        try:
            server = Server(process, f"127.0.0.1:{port}")
            server.wait_until(lambda: server.http.get("/v2/health/ready").is_success)
            yield server
        finally:
            process.terminate()


def measure_server(flags, frame):
    def load(title, kind, clients):
        start = time.monotonic() + WARM_SECONDS
        end = start + flags.seconds
        client = partial(triton_client, server.address, name, frame[kind], start, end)
        shares = [len(own) for own in np.array_split(range(clients), processes) if len(own)]
        futures = [pool.submit(in_threads, client, share) for share in shares]
        figures = server.watch(start, end)
        latencies = [own for future in futures for own in future.result()]
        report(f"{title} {kind} x{clients}", rates(latencies, flags.seconds) | figures)

    processes = max(1, min(8, len(psutil.Process().cpu_affinity()) // 2))
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        # So that they all start, and import this module, while the server does.
        starting = [pool.submit(time.sleep, 1) for _ in range(processes)]
        with serving(flags) as server:
            [future.result() for future in starting]
            name = next(iter(server.http.get("/models").json()))
            for kind in KINDS:
                for clients in flags.clients:
                    load("tritonclient", kind, clients)
            if flags.cameras:
                for number in range(flags.cameras):
                    source = {"url": flags.footage.name, "name": str(number)}
                    server.http.post("/sources", json=source).raise_for_status()
                sources = partial(server.http.get, "/sources")
                server.wait_until(
                    lambda: all(own["processed"] for own in sources().json().values())
                )
                start = time.monotonic() + 2
                report(f"{flags.cameras} cameras alone", server.watch(start, start + flags.seconds))
                for kind in KINDS:
                    load(f"{flags.cameras} cameras and", kind, max(flags.clients))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("footage", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16, 64])
    parser.add_argument("--width", type=int, default=640, help="of the images that are sent")
    parser.add_argument("--seconds", type=float, default=2.5, help="for each row")
    parser.add_argument("--cameras", type=int, default=0, help="then add so many paced copies")
    parser.add_argument("--server-flags", default="", help="as in --server-flags='--workers 1'")
    parser.add_argument("--no-commit", action="store_true", help="measure only the server")
    flags = parser.parse_args()

    frame = first_frame(flags.footage, flags.width)
    report("image", {"shape": frame["UINT8"].shape, "jpeg_bytes": len(frame["JPEG"])})
    if not flags.no_commit:
        in_new_process(measure_commit, flags, frame)
    measure_server(flags, frame)


if __name__ == "__main__":
    main()
