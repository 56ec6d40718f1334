"""Both Dask examples, run as a user runs them, against a real cluster on loopback."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from distributed import Client, LocalCluster, get_task_stream

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(scope="module")
def client():
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        yield client


def run(example, *arguments):
    command = [sys.executable, EXAMPLES / example, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_on(client, example):
    """Also checks that both workers took part."""
    with get_task_stream(client) as stream:
        output = run(example, client.scheduler.address)
    assert len({task["worker"] for task in stream.data}) == 2
    return output


def figure(name, output):
    return float(re.search(f"{name}: (.+)", output)[1])


def test_a_sweep_gives_the_same_scores_on_a_cluster(client):
    output = run_on(client, "sweep.py")
    assert output == run("sweep.py")
    assert figure("test accuracy", output) > 0.95


def test_averaged_gradients_equal_one_process_training(client):
    output = run_on(client, "data_parallel.py")
    assert figure("difference from one process", output) < 1e-10
    assert figure("training accuracy", output) > 0.95
    assert output == run("data_parallel.py")
