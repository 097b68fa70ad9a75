"""What the coordinator does with GPUs of unlike memory, and with its workers' reports."""

import pytest

from videoinfer import DeviceError, ModelError
from videoinfer.jobs.checkpoint_store import SourceEntry
from videoinfer.jobs.cluster import messages as m
from videoinfer.jobs.cluster.coordinator import Coordinator
from videoinfer.jobs.cluster.tallies import Tallies
from videoinfer.runtime.history import CameraHistory
from videoinfer.sources.spec import SourceSpec


class ScriptedHosts:
    """Three workers for each GPU, whose answer to loading is how many fit, or an error."""

    cores = 1

    def __init__(self, *answers, models=1):
        self._models = models
        self._answers = {f"cuda:{index}": answer for index, answer in enumerate(answers)}
        self.devices = list(self._answers) * 3
        self.news, self.loaded, self.taken, self.rivals = {}, [], {}, {}

    def start(self, slot):
        self.news[slot] = []

    def send(self, slot, orders):
        news = self.news[slot] = []
        for order in orders:
            match order, self._answers[self.devices[slot]]:
                case m.Open(), _:
                    news.append(m.Opened())
                case m.Describe(), Exception() as error:
                    news.append(m.Refused(error))
                case m.Describe(), fitting:
                    self.loaded.append(self.devices[slot])
                    news.append(m.Described([], 1, fitting, False, self._models))
                case m.Take(sources), _:
                    self.taken.setdefault(slot, []).extend(sources)
                case m.DecoderDemand(count), _:
                    self.rivals[slot] = count

    def receive(self, timeout_seconds):
        news, self.news = self.news, {}
        return list(news.items())

    def dismiss(self, slot):
        self.news.pop(slot, None)


def at_work(hosts, folder, files=20):
    sources = [SourceSpec(f"{index}", folder / f"{index}") for index in range(files)]
    crew = Coordinator(hosts, None, writes=False, automatic=True)
    crew.describe(sources)
    crew.begin(sources, {s.name: SourceEntry(s.name, b"", "") for s in sources})
    for _ in range(10):
        crew.step(lambda events: None)
    assert not crew.failure
    return sorted(hosts.devices[slot] for slot in hosts.taken)


@pytest.mark.parametrize("fitting", [(3, 1), (1, 3), (2, 9)])
def test_each_gpu_keeps_as_many_as_fit_on_it(tmp_path, fitting):
    hosts = ScriptedHosts(*fitting)
    expected = ["cuda:0"] * fitting[0] + ["cuda:1"] * min(fitting[1], 3)
    assert at_work(hosts, tmp_path) == sorted(hosts.loaded) == expected


@pytest.mark.parametrize(("models", "each"), [(16, 3), (32, 2), (96, 1)])
def test_no_worker_is_kept_that_would_load_for_the_whole_job(tmp_path, models, each):
    for index in range(20):
        with (tmp_path / f"{index}").open("wb") as file:
            file.truncate(110 * 2**20)
    hosts = ScriptedHosts(3, 3, models=models)
    assert at_work(hosts, tmp_path) == ["cuda:0"] * each + ["cuda:1"] * each


def test_a_dismissed_worker_takes_no_gpu_s_place(tmp_path):
    hosts = ScriptedHosts(3, 3, models=96)
    hosts.devices.sort()
    assert at_work(hosts, tmp_path, files=2) == ["cuda:0", "cuda:1"]


def test_a_full_gpu_is_left_out(tmp_path, caplog):
    assert at_work(ScriptedHosts(DeviceError("no room"), 2), tmp_path) == ["cuda:1"] * 2
    assert caplog.messages == ["Going on without a worker on cuda:0: no room"]


@pytest.mark.parametrize(
    "answers", [(DeviceError("fault"), DeviceError("fault")), (ModelError("fault"), 3)]
)
def test_a_fault_that_no_gpu_escapes_is_told_once(tmp_path, caplog, answers):
    with pytest.raises(type(answers[0]), match="fault"):
        at_work(ScriptedHosts(*answers), tmp_path)
    assert not caplog.messages


def test_rivals_are_the_queue_and_the_files_on_the_same_gpu(tmp_path):
    hosts = ScriptedHosts(2, 1)
    at_work(hosts, tmp_path)
    assert {slot: len(taken) for slot, taken in hosts.taken.items()} == {0: 2, 1: 2, 2: 2}
    assert hosts.rivals == {0: 16, 1: 14, 2: 16}


def test_a_camera_keeps_its_videos_and_labels_when_its_worker_dies():
    def entry(processed):
        return SourceEntry("gate", b"", "", history=CameraHistory(report={"processed": processed}))

    def report(frames, cars, **outputs):
        own = {"processed": frames, **outputs}
        tallies.update(m.Status({"sources": {"gate": own}}, labels={"gate": {"car": cars}}))

    camera, tallies = SourceSpec("gate", "rtsp://127.0.0.1/gate"), Tallies({"gate": entry(100)})
    report(110, 10, videos=["first"])
    tallies.rewind(camera, entry(109))
    report(109, 0)
    assert tallies.reports["gate"] == {"processed": 109, "videos": ["first"]}
    report(115, 5, videos=["second"])
    assert tallies.reports["gate"] == {"processed": 115, "videos": ["first", "second"]}
    assert tallies.processed == 15 and tallies.labels["gate"] == {"car": 15}
