import json
import sys

import pytest

from ailia_py.batch.cluster import _share
from ailia_py.cli import execute
from ailia_py.errors import InvalidInputError
from support.serving import program, wait_until


def test_a_worker_takes_a_gpu_or_a_node():
    nodes = [{}, {"CPU": 8.0}, {"CPU": 16.0, "GPU": 2.0}]
    assert _share(nodes, 0, None) == ({"num_gpus": 1, "num_cpus": 1}, 2)
    assert _share(nodes, 0, "cpu") == ({"num_cpus": 8}, 3)
    assert _share(nodes[:2], 2, None) == ({"num_cpus": 2}, 4)
    with pytest.raises(InvalidInputError, match="32 CPUs"):
        _share(nodes, 32, "cpu")


def test_without_ray_the_extra_is_named(tmp_path, model_options, request_line, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)
    (requests := tmp_path / "in").write_text(request_line(0), "utf-8")
    files = [str(requests), str(tmp_path / "out")]
    assert execute(["batch", *model_options, *files, "--ray", "auto"]) == 1
    assert 'pip install ".[ray]"' in capsys.readouterr().err


@pytest.fixture
def cluster(monkeypatch):
    """A head and two nodes of one CPU each, which talk to nothing but the loopback address."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv(
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0"
    )  # on Linux too, this means loopback
    ray = pytest.importorskip("ray")
    from ray.cluster_utils import Cluster

    assert ray.util.get_node_ip_address() == "127.0.0.1"
    # Even with no dashboard and no statistics, this process would ask cloud metadata services.
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
    cluster = Cluster()
    try:
        for cpus in (0, 1, 1):
            cluster.add_node(num_cpus=cpus, include_dashboard=False, no_monitor=True)
        yield cluster
    finally:
        cluster.shutdown()


@pytest.mark.slow
def test_a_job_outlives_a_node(cluster, tmp_path, model_options, request_line):
    requests, output, local = (tmp_path / name for name in ("in", "out", "local"))
    texts = [request_line(number, max_tokens=16) for number in range(300)]
    requests.write_text("\n".join([*texts, "not JSON"]), "utf-8")
    arguments = ["batch", *model_options, "--parallel", "2", str(requests)]

    def written(path):
        return path.read_bytes().splitlines() if path.exists() else []

    with program(*arguments, output, "--ray", cluster.address) as job:
        wait_until(lambda: len(written(output)) >= 40 or job.poll() is not None)
        assert len(written(output)) < 250
        cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
        assert job.wait() == 0
    assert execute([*arguments, str(local)]) == 0

    def answers(path):
        results = map(json.loads, written(path))
        return {r["id"]: r["error"] or r["response"]["body"]["choices"] for r in results}

    assert len(written(output)) == 301
    assert answers(output) == answers(local)
