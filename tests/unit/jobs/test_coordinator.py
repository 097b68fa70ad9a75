"""What the coordinator does with GPUs of unlike memory, and with its workers' reports."""

import pytest

from videoinfer import DeviceError, Graph, ModelError
from videoinfer.config import RunConfig
from videoinfer.jobs.checkpoint_store import SourceEntry
from videoinfer.jobs.cluster import messages as m
from videoinfer.jobs.cluster.coordinator import Coordinator
from videoinfer.jobs.cluster.job import ClusterProgress
from videoinfer.sinks.history import CameraHistory
from videoinfer.sources.spec import SourceSpec
from videoinfer.stats import RunSummary, SourceStats


class ScriptedLauncher:
    """Three workers for each GPU, whose answer to loading is how many fit, or an error."""

    cores = 1

    def __init__(self, *answers, models=1, free_bytes=2**30):
        self._models, self._free_bytes = models, free_bytes
        self._answers = {f"cuda:{index}": answer for index, answer in enumerate(answers)}
        self.devices = list(self._answers) * 3
        self.events, self.loaded, self.taken, self.demand = {}, [], {}, {}
        self.described, self.loading_at_once = {}, 0

    def start(self, slot):
        self.events[slot] = []

    def send(self, slot, commands):
        events = self.events[slot] = []
        for command in commands:
            match command, self._answers[self.devices[slot]]:
                case m.Open(), _:
                    events.append(m.Opened(self._free_bytes if command.measures else None))
                case m.Describe(), Exception() as error:
                    events.append(m.Refused(error))
                case m.Describe(sources), fitting:
                    self.described.setdefault(slot, []).extend(sources)
                    self.loaded.append(self.devices[slot])
                    events.append(
                        m.Described(["graph"] * len(sources), 1, fitting, False, self._models)
                    )
                case m.Take(sources), _:
                    self.taken.setdefault(slot, []).extend(sources)
                case m.DecoderDemand(count), _:
                    self.demand[slot] = count

    def receive(self, timeout_seconds):
        events, self.events = self.events, {}
        loads = sum(isinstance(event, m.Described) for own in events.values() for event in own)
        self.loading_at_once = max(self.loading_at_once, loads)
        return list(events.items())

    def dismiss(self, slot, is_done):
        self.events.pop(slot, None)


def running(launcher, folder, files=20, kinds=1):
    sources = [SourceSpec(f"{index}", folder / f"{index}") for index in range(files)]
    graph = Graph(lambda stream: stream.infer(f"{int(stream.name) % kinds}.onnx"))
    coordinator = Coordinator(launcher, lambda: graph, RunConfig(), writes=False, automatic=True)
    coordinator.describe(sources)
    coordinator.begin(sources, {s.name: SourceEntry(s.name, b"", "") for s in sources})
    for _ in range(10):
        coordinator.step(lambda events: None)
    assert not coordinator.failure
    return sorted(launcher.devices[slot] for slot in launcher.taken)


@pytest.mark.parametrize("fitting", [(3, 1), (1, 3), (2, 9)])
def test_each_gpu_keeps_as_many_as_fit_on_it(tmp_path, fitting):
    launcher = ScriptedLauncher(*fitting)
    expected = ["cuda:0"] * fitting[0] + ["cuda:1"] * min(fitting[1], 3)
    assert running(launcher, tmp_path) == sorted(launcher.loaded) == expected


@pytest.mark.parametrize(("models", "each"), [(16, 3), (32, 2), (96, 1)])
def test_no_worker_is_kept_that_would_load_for_the_whole_job(tmp_path, models, each):
    for index in range(20):
        with (tmp_path / f"{index}").open("wb") as file:
            file.truncate(110 * 2**20)
    launcher = ScriptedLauncher(3, 3, models=models)
    assert running(launcher, tmp_path) == ["cuda:0"] * each + ["cuda:1"] * each


@pytest.mark.parametrize("kinds", [1, 6])
@pytest.mark.parametrize(("free_bytes", "at_once"), [(80 * 2**30, 3), (12 * 2**30, 1)])
def test_workers_load_side_by_side_if_memory_is_ample(tmp_path, kinds, free_bytes, at_once):
    launcher = ScriptedLauncher(3 if at_once > 1 else 1, free_bytes=free_bytes)
    assert running(launcher, tmp_path, kinds=kinds) == ["cuda:0"] * at_once
    assert launcher.loading_at_once == at_once


def test_each_worker_loads_a_share_of_the_models_and_gets_their_files(tmp_path):
    launcher = ScriptedLauncher(3, free_bytes=80 * 2**30)
    running(launcher, tmp_path, files=24, kinds=6)
    loaded = [{int(s.name) % 6 for s in own} for own in launcher.described.values()]
    assert list(map(len, loaded)) == [2, 2, 2] and set().union(*loaded) == set(range(6))
    assert len(launcher.taken) == 3
    for slot, taken in launcher.taken.items():
        assert all(source in launcher.described[slot] for source in taken)


def test_the_share_of_a_worker_that_does_not_fit_goes_to_another(tmp_path):
    launcher = ScriptedLauncher(1, free_bytes=80 * 2**30)
    assert running(launcher, tmp_path, files=24, kinds=6) == ["cuda:0"]
    assert len(launcher.described[0]) == 24


def test_a_dismissed_worker_takes_no_gpu_s_place(tmp_path):
    launcher = ScriptedLauncher(3, 3, models=96)
    launcher.devices.sort()
    assert running(launcher, tmp_path, files=2) == ["cuda:0", "cuda:1"]


def test_a_full_gpu_is_left_out(tmp_path, caplog):
    assert running(ScriptedLauncher(DeviceError("no room"), 2), tmp_path) == ["cuda:1"] * 2
    assert caplog.messages == ["Going on without a worker on cuda:0: no room"]


@pytest.mark.parametrize(
    "answers", [(DeviceError("fault"), DeviceError("fault")), (ModelError("fault"), 3)]
)
def test_a_fault_that_no_gpu_escapes_is_told_once(tmp_path, caplog, answers):
    with pytest.raises(type(answers[0]), match="fault"):
        running(ScriptedLauncher(*answers), tmp_path)
    assert not caplog.messages


def test_decoder_demand_is_the_queue_and_the_files_on_the_same_gpu(tmp_path):
    launcher = ScriptedLauncher(2, 1)
    running(launcher, tmp_path)
    assert {slot: len(taken) for slot, taken in launcher.taken.items()} == {0: 2, 1: 2, 2: 2}
    assert launcher.demand == {0: 16, 1: 14, 2: 16}


def test_a_camera_keeps_its_videos_and_labels_when_its_worker_dies():
    def entry(processed):
        return SourceEntry(
            "gate", b"", "", history=CameraHistory(report=SourceStats(processed=processed))
        )

    def report(frames, cars, **outputs):
        own = SourceStats(processed=frames, **outputs)
        progress.update(
            m.WorkerStatus(RunSummary(sources={"gate": own}), labels={"gate": {"car": cars}})
        )

    camera, progress = (
        SourceSpec("gate", "rtsp://127.0.0.1/gate"),
        ClusterProgress({"gate": entry(100)}),
    )
    report(110, 10, videos=["first"])
    progress.rewind(camera, entry(109))
    report(109, 0)
    assert progress.stats["gate"] == SourceStats(processed=109, videos=["first"])
    report(115, 5, videos=["second"])
    assert progress.stats["gate"] == SourceStats(processed=115, videos=["first", "second"])
    assert progress.processed == 15 and progress.labels["gate"] == {"car": 15}
