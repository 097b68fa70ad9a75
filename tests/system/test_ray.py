"""A job and a server on a Ray cluster of two nodes, both on this machine."""

import os
import subprocess
import sys
from importlib.util import find_spec

import psutil
import pytest

from tests.conftest import need
from tests.support.jobs import command, results, summary
from tests.support.projects import accounts, arguments, with_hazards, worker_ids
from tests.support.sharded import check_two_workers
from tests.support.stored_entries import add_index, assert_each_track_once
from tests.support.waiting import free_port

# Ray then keeps to loopback, and reports to nobody.
PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # It would still report that reporting is off. An empty URL fails before any connection.
    "RAY_USAGE_STATS_REPORT_URL": "",
}
CLUSTER = """
import sys
from ray.cluster_utils import Cluster

node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 80 * 2**20}
cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
cluster.add_node(**node)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""
# Each node starts its own workers.
NOTING_NODES = """
import os, pathlib
pathlib.Path(__file__).with_name(f"parent-{os.getppid()}").touch()
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """In a process of its own, since Ray takes over signals and leaves threads."""
    need(find_spec("ray"), "Ray is not installed")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # Without this file the head asks the clouds' metadata servers where it runs, even so.
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = os.environ | PRIVATE | {"HOME": str(home)}
    with (
        subprocess.Popen([sys.executable, "-c", CLUSTER], env=environment, **pipes) as ray,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("RAY_AUTH_TOKEN_PATH", str(home / ".ray" / "auth_token"))
        yield ray.stdout.readline().strip()


def test_two_nodes_and_a_worker_that_is_killed(cluster, project, unbroken, tmp_path):
    flags, out = with_hazards(project, tmp_path, "meet", "kill-a.mp4-100"), tmp_path / "out"
    (tmp_path / "nodes.py").write_text(NOTING_NODES)
    add_index(tmp_path)
    program = [sys.executable, "-m", "videoinfer", *flags, "--plugin", tmp_path / "nodes.py"]
    outcome = subprocess.run(
        [*program, "--ray", cluster], env=os.environ | PRIVATE, capture_output=True, text=True
    )
    assert results(out) == results(unbroken), outcome.stderr
    assert accounts(out) == accounts(unbroken) and outcome.returncode == 1
    assert summary(out)["workers"] == {"count": 2, "deaths": 1}
    assert summary(out)["sources"]["a.mp4"]["resumed_from"] > 0
    assert_each_track_once(out, "look")
    parents = [psutil.Process(int(path.name[7:])) for path in tmp_path.glob("parent-*")]
    assert [parent.name() for parent in parents].count("raylet") == 2
    assert len(worker_ids(tmp_path)) >= 2 and "Traceback" not in outcome.stderr
    assert "3 of 3 files are finished" in command(*flags, "--plugin", tmp_path / "nodes.py").stderr


def test_a_server_on_two_nodes(cluster, tmp_path, shapes_model):
    (tmp_path / "nodes.py").write_text(NOTING_NODES)
    flags = "--ray", cluster, "--plugin", tmp_path / "nodes.py"
    # An earlier test may have started the fork server, which then lacks the cluster's setting.
    token = {"RAY_AUTH_TOKEN_PATH": os.environ["RAY_AUTH_TOKEN_PATH"]}
    check_two_workers(tmp_path, shapes_model, *flags, environment=PRIVATE | token)
    parents = [psutil.Process(int(path.name[7:])) for path in tmp_path.glob("parent-*")]
    assert [parent.name() for parent in parents].count("raylet") == 2


def test_an_address_where_nothing_listens_is_refused(project, tmp_path):
    need(find_spec("ray"), "Ray is not installed")
    program = [sys.executable, "-m", "videoinfer", *arguments(project, tmp_path / "out")]
    outcome = subprocess.run(
        [*program, "--ray", f"127.0.0.1:{free_port()}"], capture_output=True, text=True, timeout=60
    )
    assert outcome.returncode == 2 and "cannot reach a Ray cluster" in outcome.stderr


def test_without_ray_the_extra_is_named(project, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    outcome = command(*arguments(project, tmp_path / "out"), "--ray", "auto")
    assert outcome.exit_code == 2 and "[ray] extra" in outcome.stderr
    assert not (tmp_path / "out").exists()
