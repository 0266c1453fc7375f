"""Start a multi-node Ray cluster on one Linux machine, to try configs and to run tests.

    python cluster/local_cluster.py --workers 2 --gpus 1 --dashboard

Each node has its own raylet and object store, listens only on loopback and requires an authentication token.
GPUs are logical resources: Ray schedules by them, but the machine needs none.
"""

import argparse
import contextlib
import json
import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import psutil

_LOOPBACK = "127.0.0.1"


@dataclass
class Node:
    name: str
    process: subprocess.Popen[str]
    """The leader of the session that contains the node's processes."""
    node_id: str = ""
    """Ray's hexadecimal node id."""

    def list_processes(self) -> list[psutil.Process]:
        """Return the processes in the node's session and their descendants.

        The session includes orphaned processes. The descendants include jobs, which start their own sessions.
        """
        node_processes = set()
        if self.process.returncode is None:  # After the leader is reaped, its pid can be reused.
            for process in psutil.process_iter():
                with contextlib.suppress(OSError, psutil.Error):
                    if os.getsid(process.pid) == self.process.pid and process not in node_processes:
                        node_processes.update([process, *process.children(recursive=True)])
        return list(node_processes)

    def kill(self) -> None:
        """Send SIGKILL to all processes of the node, which simulates the loss of a machine."""
        while alive := [process for process in self.list_processes() if _is_alive(process)]:
            for process in alive:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.communicate()


class LocalCluster:
    """A context manager that runs a head node and `workers` worker nodes.

    Pass `env` to each subprocess that connects to the cluster. Each worker node has `cpus` CPUs and `gpus` GPUs.
    The head has `head_cpus` CPUs and no GPU. The directories in `hide` are empty on the worker nodes, which
    simulates machines without a shared file system.
    """

    def __init__(
        self,
        workers: int = 2,
        cpus: int = 1,
        gpus: int = 0,
        head_cpus: int = 0,
        dashboard: bool = False,
        hide: Sequence[str | Path] = (),
    ) -> None:
        if min(workers, cpus, gpus, head_cpus) < 0:
            raise ValueError("workers, cpus, gpus and head_cpus must not be negative.")
        self._worker_command_prefix = _build_bwrap_prefix([Path(directory).resolve() for directory in hide])
        self._head_params = {"num_cpus": head_cpus, "num_gpus": 0, "include_dashboard": dashboard}
        self._worker_params = [{"num_cpus": cpus, "num_gpus": gpus}] * workers
        self.nodes: list[Node] = []

    @property
    def workers(self) -> list[Node]:
        return self.nodes[1:]

    @property
    def env(self) -> dict[str, str]:
        return {**os.environ, **self.cluster_env_vars}

    def __enter__(self) -> Self:
        # TMPDIR can be too long a prefix for the paths of Ray's Unix sockets.
        self.home_directory = Path(tempfile.mkdtemp(prefix="cluster-", dir="/tmp"))
        try:
            self._start_nodes()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for node in reversed(self.nodes):
            node.kill()
        shutil.rmtree(self.home_directory, ignore_errors=True)

    def _start_nodes(self) -> None:
        # Without this file, Ray queries cloud metadata addresses to detect the provider.
        (self.home_directory / "ray_bootstrap_config.yaml").write_text("{}")
        token_path = self.home_directory / ".ray" / "auth_token"
        token_path.parent.mkdir()
        token_path.write_text(secrets.token_hex(32))

        gcs_port, dashboard_port = _find_free_ports(2)
        self.address = f"{_LOOPBACK}:{gcs_port}"
        self.dashboard_url = f"http://{_LOOPBACK}:{dashboard_port}"
        cache_directory = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
        self.cluster_env_vars = {
            "HOME": str(self.home_directory),
            "HF_HOME": os.environ.get("HF_HOME", str(cache_directory / "huggingface")),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "RAY_ADDRESS": self.address,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(token_path),
            "RAY_USAGE_STATS_ENABLED": "0",
            # On Linux too, this stops Ray from replacing the loopback address with the machine's IP address.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        if self._head_params["include_dashboard"]:
            self.cluster_env_vars["RAY_API_SERVER_ADDRESS"] = self.dashboard_url

        ports = {"gcs_server_port": gcs_port, "dashboard_port": dashboard_port}
        self._wait_until_ready(self._launch_node("head", {**self._head_params, **ports}))
        for index, resources in enumerate(self._worker_params):
            join_params = {"gcs_address": self.address, "include_log_monitor": False}
            # Nodes start sequentially, because concurrent nodes choose the same socket names.
            self._wait_until_ready(
                self._launch_node(
                    f"worker-{index}", {**resources, **join_params}, self._worker_command_prefix
                )
            )

    def _launch_node(self, name: str, params: Mapping[str, Any], command_prefix: Sequence[str] = ()) -> Node:
        params = {**params, "node_name": name, "temp_dir": str(self.home_directory / "ray")}
        # In a shared directory, each node would delete and unpack a job's files again while the job reads them.
        params["runtime_env_dir_name"] = f"{name}/runtime_resources"
        with (self.home_directory / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                [*command_prefix, sys.executable, "-c", _NODE_SCRIPT, json.dumps(params)],
                env=self.env,
                cwd=self.home_directory,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )
        self.nodes.append(Node(name, process))
        return self.nodes[-1]

    def _wait_until_ready(self, node: Node) -> None:
        for line in node.process.stdout or ():
            if line.startswith("ready "):
                node.node_id = line.split()[1]
                return
        log = (self.home_directory / f"{node.name}.log").read_text()
        raise RuntimeError(f"The node {node.name} did not start:\n{log[-4000:]}")


# `ray start` cannot join a node on 127.0.0.1, so this starts one as `ray.cluster_utils` does. The node exits
# when its standard input closes, so it cannot outlive a parent that is killed.
_NODE_SCRIPT = f"""
import json, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

params = json.loads(sys.argv[1])
node = Node(
    RayParams(
        **params,
        node_ip_address={_LOOPBACK!r},
        object_store_memory=300 * 2**20,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
    ),
    head="gcs_address" not in params,
)
print("ready", node.node_id, flush=True)
sys.stdin.read()
"""


def _build_bwrap_prefix(directories: Sequence[Path]) -> list[str]:
    """Return the command prefix that mounts an empty tmpfs over each of `directories`."""
    if not directories:
        return []
    if not shutil.which("bwrap"):
        raise ValueError("`hide` requires bubblewrap. Install it, for example with `apt install bubblewrap`.")
    command = ["bwrap", "--dev-bind", "/", "/"]
    for directory in directories:
        if not directory.is_dir():
            raise ValueError(f"{directory} cannot be hidden, because it is not a directory.")
        if Path("/tmp").is_relative_to(directory) or Path(sys.prefix).resolve().is_relative_to(directory):
            raise ValueError(
                f"{directory} cannot be hidden, because it contains /tmp or the Python environment."
            )
        command += ["--tmpfs", str(directory)]
    return command


def _find_free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server((_LOOPBACK, 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description="Start a Ray cluster of several nodes on this machine.")
    parser.add_argument("--workers", type=int, default=2, help="worker nodes (default: 2)")
    parser.add_argument("--cpus", type=int, default=1, help="CPUs on each worker node (default: 1)")
    parser.add_argument("--gpus", type=int, default=0, help="logical GPUs on each worker node (default: 0)")
    parser.add_argument("--head-cpus", type=int, default=0, help="CPUs on the head (default: 0)")
    parser.add_argument(
        "--dashboard", action="store_true", help="start the dashboard, which `ray job submit` needs"
    )
    parser.add_argument(
        "--hide", action="append", default=[], metavar="DIR", help="make DIR empty on the worker nodes"
    )
    try:
        cluster = LocalCluster(**vars(parser.parse_args()))
    except ValueError as error:
        parser.error(str(error))

    # The cluster's temporary HOME is deleted on exit, so results go under the user's HOME.
    os.environ.setdefault("INSIDELLMS_RESULTS_DIR", str(Path.home() / "insidellms-results"))
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), cluster:
        env_script = cluster.home_directory / "env.sh"
        ray_variables = {
            name: value for name, value in cluster.cluster_env_vars.items() if name.startswith("RAY_")
        }
        env_script.write_text(
            "".join(f"export {name}={shlex.quote(value)}\n" for name, value in ray_variables.items())
        )
        for node in cluster.nodes:
            print(f"{node.name}: process {node.process.pid}")
        print(f"In another shell: source {env_script}")
        print("To kill a node, type its process id. Ctrl-C stops the cluster.", flush=True)
        nodes_by_pid = {str(node.process.pid): node for node in cluster.nodes}
        for line in sys.stdin:
            if killed_node := nodes_by_pid.pop(line.strip(), None):
                killed_node.kill()
            print(
                f"Killed {killed_node.name}." if killed_node else f"Choose from: {', '.join(nodes_by_pid)}.",
                flush=True,
            )
        signal.pause()


if __name__ == "__main__":
    main()
