"""A real Prometheus scrapes a real server, with the settings, rules and dashboard of deploy/."""

import json
import re
import shutil
import subprocess
from types import SimpleNamespace

import pytest
import yaml

from tests.conftest import ROOT, need
from tests.support.brokers import Receiver
from tests.support.cameras import LOOP
from tests.support.serving import TOKEN, Server
from tests.support.waiting import free_port, wait_for

DEPLOY = ROOT / "deploy"
GROUPS = yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"]
RULES = [rule for group in GROUPS for rule in group["rules"]]
DASHBOARD = json.loads((DEPLOY / "dashboard.json").read_text())
SCRIPT = """
function graph(stream)
  local objects = stream:infer(vi.model { file = %s, size = 320 }, { every = 4 }):track()
  objects:line { name = "door", points = { { 0.5, 0 }, { 0.5, 1 } } }
  objects:zone { name = "hall", points = { { 0, 0 }, { 1, 0 }, { 1, 1 } } }
end
"""
# Half an hour of a server that is well, a sample each minute. All other series stand at 0.
# A key selects the series whose name and labels contain each of its words.
WELL = {
    "up job=videoinfer": "1x30",
    "healthy": "1x30",
    "source_state running": "1x30",
    "frames_total processed": "0+600x30",
    "frames_total skipped": "0+60000x30",
    "frames_total dropped": "0+6x30",
    "frames_total failed": "0+1x30",
    "reconnects": "0x20 1x9",
    "latency_seconds_bucket": "0+600x30",
    "publisher_connected": "1x30",
    "publisher_queued": "20x30",
    "messages_total delivered": "0+600x30",
}
FAULTS = {
    "Down": {"up job=videoinfer": "1x20 0x9"},
    "Restarting": {"process_start_time": "0x20 1 2 3x7"},
    "Unhealthy": {"healthy": "1x20 0x9"},
    "WorkerDied": {"worker_deaths": "0x20 1x9"},
    "GraphRefused": {"graph_reload_failed": "0x20 1x9"},
    "SourceListRefused": {"source_list_failed": "0x20 1x9"},
    "CameraOffline": {"source_state held": "0x20 1x8 0", "source_state ended": "0x29 1"},
    "CameraUnstable": {"reconnects": "0+1x30"},
    "FramesDropped": {"frames_total dropped": "0+60x30"},
    "FramesFailing": {"frames_total failed": "0+12x30"},
    "LatencyHigh": {"bucket le=0.": "0x30", "bucket le=1": "0+570x30"},
    "PublisherDisconnected": {"publisher_connected": "1x20 0x9"},
    "PublisherBacklog": {"messages_total delivered": "0x30"},
    "MessagesLost": {"messages_total dropped": "0x20 1x9"},
    "DiskLow": {"disk_low": "0x20 1x9"},
    "RetentionFailing": {"retention_failed": "1x30"},
    "RecordsLost": {"records_unwritten": "0x20 1x9"},
}


def promtool(*arguments, text=None):
    done = subprocess.run(["promtool", *arguments], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def site(tmp_path_factory, shapes_model):
    """A server that uses all that has metrics but a GPU, and the Prometheus that watches it."""
    need(shutil.which("prometheus") and shutil.which("promtool"), "prometheus is not installed")
    folder = tmp_path_factory.mktemp("monitoring")
    (folder / "graph.lua").write_text(SCRIPT % json.dumps(str(shapes_model)))
    LOOP.write(folder / "gate.mp4")
    flags = [folder / "gate.mp4", "--graph", folder / "graph.lua", "--device", "cpu"]
    flags += ["--out", folder / "out", "--keep", "1d"]
    with (
        Receiver() as receiver,
        Server(folder, *flags, "--publish", receiver.url(), token=TOKEN) as server,
    ):
        settings = (DEPLOY / "prometheus.yml").read_text().replace("15s", "500ms")
        (folder / "prometheus.yml").write_text(settings.replace(":8000", f":{server.port}"))
        (folder / "videoinfer.token").write_text(f"{TOKEN}\n")
        shutil.copy(DEPLOY / "alerts.yml", folder)
        address = f"127.0.0.1:{free_port()}"
        command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        with subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=folder) as process:
            try:
                yield from _once_scraped(server, address)
            finally:
                process.kill()


def _once_scraped(server, address):
    import httpx

    def ask(route, **params):
        answer = http.get(route, params=params).json()
        assert answer["status"] == "success", (params, answer)
        return answer["data"]

    def query(expression):
        return ask("/api/v1/query", query=expression)["result"]

    transport = httpx.HTTPTransport(retries=8)
    with httpx.Client(base_url=f"http://{address}", transport=transport, timeout=60) as http:
        wait_for(lambda: http.get("/-/ready").is_success, pause=0.1)
        for counter in ("source_latency_seconds_count", "publisher_messages_total"):
            wait_for(lambda name=counter: query(f"rate(videoinfer_{name}[1m]) > 0"), pause=0.2)
        yield SimpleNamespace(server=server, ask=ask, query=query)


def require_data(site, expression, labels):
    """Prometheus takes a wrong name without complaint, and only gives nothing for it."""
    series = site.query(expression)
    assert series, expression
    for one in series:
        assert one["value"][1] != "NaN" and set(labels) <= one["metric"].keys(), (expression, one)
    grouped = re.findall(r"(?:by|without) \((\w+)\)", expression)
    for name, matchers in re.findall(r"(videoinfer_\w+)(?:\{(.*?)\})?", expression):
        found = [one["metric"] for one in site.query(f"{name}{{{matchers}}}")]
        assert found, name
        assert all(set(re.findall(r"(\w+)[=!]", matchers)) <= one.keys() for one in found)
        grouped = [label for label in grouped if label not in found[0]]
        for label, values in re.findall(r'(\w+)(?:=~|!=)"([\w|]+)"', matchers):
            known = {one["metric"][label] for one in site.query(name)}
            assert set(values.split("|")) <= known
    assert not grouped


def test_the_metrics_follow_the_conventions(site):
    promtool("check", "metrics", text=site.server.http.get("/metrics").text)


def test_each_query_of_the_dashboard_gives_data(site):
    from videoinfer.server.metrics import _METRICS

    def filled(text):
        return re.sub(r"\$(\w+)", lambda match: values[match[1]], text)

    values = {"__rate_interval": "1m"}
    for variable in DASHBOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        route = f"/api/v1/label/{label}/values"
        [values[variable["name"]]] = site.ask(route, **{"match[]": filled(selector)})
    assert values["source"] == "gate.mp4"

    for target in (target for panel in DASHBOARD["panels"] for target in panel["targets"]):
        expression = filled(target["expr"])
        labels = re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", ""))
        if of_gpus := re.findall(r"videoinfer_(gpu_\w+)", expression):
            assert site.query(expression) == []
            assert all(list(_METRICS[name][2:]) == labels for name in of_gpus)
        else:
            require_data(site, expression, labels)

    values["source"] = "none"
    for panel in DASHBOARD["panels"]:
        if panel["title"].startswith("Cameras"):
            [count] = site.query(filled(panel["targets"][0]["expr"]))
            assert count["value"][1] == "0"


def test_each_rule_has_data_to_judge(site):
    def evaluated():
        groups = site.ask("/api/v1/rules")["groups"]
        return [rule["health"] for group in groups for rule in group["rules"]]

    wait_for(lambda: evaluated() == ["ok"] * len(RULES), pause=0.1)
    for rule in RULES:
        figure = re.fullmatch(r"(.*) (==|>) [\d.]+", rule["expr"])[1]
        named = re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"])
        assert "instance" in named, "servers may have cameras and brokers of the same names"
        require_data(site, figure, named)
    assert site.query('ALERTS{alertname=~"Videoinfer(Down|Unhealthy|CameraOffline)"}') == []


def test_each_fault_fires_its_alert_and_no_other(site, tmp_path):
    """On the series that were scraped, with made-up values."""
    scraped = [
        one["metric"] for one in site.query('{__name__=~"up|process_start_.*|videoinfer_.*"}')
    ]

    def case(changes, alerts):
        inputs = []
        for labels in scraped:
            text = " ".join(f"{key}={value}" for key, value in labels.items())
            fitting = [
                values
                for words, values in (WELL | changes).items()
                if all(word in text for word in words.split())
            ]
            series = ",".join(f'{key}="{value}"' for key, value in labels.items())
            inputs.append({"series": f"{{{series}}}", "values": ["0x30", *fitting][-1]})
        server = f'instance="{scraped[0]["instance"]}"'
        firing = [{"labels": f'{{alertname="Videoinfer{n}",{server}}}', "value": 1} for n in alerts]
        query = 'count by (alertname, instance) (ALERTS{alertstate="firing"})'
        check = {"expr": query, "eval_time": "30m", "exp_samples": firing}
        return {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}

    assert {f"Videoinfer{name}" for name in FAULTS} == {rule["alert"] for rule in RULES}
    cases = [case({}, []), *(case(changes, [name]) for name, changes in FAULTS.items())]
    path = tmp_path / "cases.yml"
    path.write_text(json.dumps({"rule_files": [str(DEPLOY / "alerts.yml")], "tests": cases}))
    promtool("test", "rules", path)
