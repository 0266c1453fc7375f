import ipaddress
import json
import subprocess
import sys

import psutil
import pytest

DRIVER_SCRIPT = """
import json, os, sys, ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

ray.init()
path = sys.argv[1]
path_exists = ray.remote(num_cpus=0)(lambda: os.path.exists(path))
visible = {
    node_id: ray.get(path_exists.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, False)).remote())
    for node_id in (node["NodeID"] for node in ray.nodes())
}
print(json.dumps({"gpus": ray.cluster_resources()["GPU"], "visible": visible}))
"""


def filter_running(processes):
    return [
        process for process in processes if process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    ]


def test_cluster_runs_tasks_listens_on_loopback_and_cleans_up(local_cluster, tmp_path):
    (tmp_path / "data.txt").touch()
    with local_cluster(workers=1, gpus=2, hide=[tmp_path]) as cluster:
        head, worker = cluster.nodes
        command = [sys.executable, "-c", DRIVER_SCRIPT, tmp_path / "data.txt"]
        driver = subprocess.run(command, env=cluster.env, capture_output=True, text=True, timeout=120)
        assert driver.returncode == 0, driver.stderr
        assert json.loads(driver.stdout) == {
            "gpus": 2,
            "visible": {head.node_id: True, worker.node_id: False},
        }

        all_processes = head.list_processes() + worker.list_processes()
        pids = {process.pid for process in all_processes}
        listen_addresses = [
            connection.laddr.ip
            for connection in psutil.net_connections()
            if connection.pid in pids and connection.status == "LISTEN"
        ]
        assert listen_addresses
        assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listen_addresses)

        worker_processes = worker.list_processes()
        worker.kill()
        assert worker_processes and not filter_running(worker_processes)
        assert "gcs_server" in [process.name() for process in filter_running(head.list_processes())]
    assert not filter_running(all_processes)
    assert not cluster.home_directory.exists()


@pytest.mark.parametrize("directory", ["/tmp", sys.prefix, "no-such-directory"])
def test_hide_rejects_required_or_missing_directory(local_cluster, directory):
    with pytest.raises(ValueError, match="cannot be hidden"):
        local_cluster(hide=[directory])
