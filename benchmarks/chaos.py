"""Kills actors, a node or the driver at random, and compares each final table with a fault-free run's.

python benchmarks/chaos.py [--runs 4] [--kills 8] [--seed 0]
"""

import argparse
import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from run_insidellms import COMMAND, WORKLOADS, run_config, use_temporary_home, write_config, write_items

sys.path.append(str(Path(__file__).parent.parent / "cluster"))
from local_cluster import LocalCluster

ITEMS_PER_KILL = 400
SECONDS_PER_ITEM = 0.02


def read_rows(directory: Path) -> pa.Table:
    return pq.read_table(directory / "results").drop_columns(["latency_ms", "worker"]).sort_by("index")


def count_stored_rows(directory: Path) -> int:
    """Return the run_index of rows that a Parquet reader sees now. Exit if one is duplicated."""
    indices = [
        index
        for part in directory.glob("results/*/*.parquet")
        for index in pq.read_table(part)["index"].to_pylist()
    ]
    if len(indices) != len(set(indices)):
        sys.exit("A row is stored twice.")
    return len(indices)


def run_with_kills(config: Path, kill_count: int, rng: random.Random) -> Counter[str]:
    """Run `config` to completion, restarting the driver whenever it is killed. Return the kills by target."""
    kills, directory = Counter[str](), config.with_name("results")
    with LocalCluster(workers=3, cpus=1, gpus=1) as cluster:

        def start_driver() -> subprocess.Popen[bytes]:
            devnull = subprocess.DEVNULL
            return subprocess.Popen([COMMAND, "run", config], env=cluster.env, stdout=devnull, stderr=devnull)

        driver, nodes = start_driver(), list(cluster.workers)
        try:
            while kills.total() < kill_count and driver.poll() is None:
                row_count = count_stored_rows(directory)
                while count_stored_rows(directory) == row_count and driver.poll() is None:
                    time.sleep(0.3)
                time.sleep(rng.uniform(0, 1))
                target = rng.choice(["actor", "actor", "driver", *["node"] * (len(nodes) > 1)])
                if driver.poll() is not None:
                    break
                if target == "driver":
                    driver.kill()
                    driver.wait()
                    driver = start_driver()
                elif target == "node":
                    nodes.pop(rng.randrange(len(nodes))).kill()
                elif not kill_random_actor(
                    [process for node in nodes for process in node.list_processes()], rng
                ):
                    continue
                kills[target] += 1
            if exit_code := driver.wait(1200):
                sys.exit(f"The driver exited with code {exit_code} after {dict(kills)}.")
        finally:
            driver.kill()
    return kills


def kill_random_actor(processes: list[psutil.Process], rng: random.Random) -> bool:
    with contextlib.suppress(psutil.Error, ProcessLookupError, IndexError):
        pids = sorted(process.pid for process in processes if "MapWorker" in " ".join(process.cmdline()))
        os.kill(rng.choice(pids), signal.SIGKILL)
        return True
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=4)
    parser.add_argument("--kills", type=int, default=8, help="the number of kills in each run")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, total_kills = random.Random(options.seed), Counter[str]()
    with use_temporary_home() as directory:
        dataset = write_items(directory / "items.jsonl", ITEMS_PER_KILL * options.kills)
        job = {"imports": [WORKLOADS], "probe": "logic", "dataset": dataset}
        expected = read_rows(
            run_config(
                write_config(directory, model={"type": "simulated", "args": {"seconds": 0}}, **job)
            ).output_directory
        )
        for run_index in range(options.runs):
            model = {"type": "simulated", "args": {"seconds": SECONDS_PER_ITEM}}
            execution = {"gpus_per_worker": 1, "block_size": rng.choice([8, 25, 60])}
            config = write_config(directory, model=model, execution=execution, **job)
            total_kills += (kills := run_with_kills(config, options.kills, rng))
            if read_rows(config.with_name("results")).to_pylist() != expected.to_pylist():
                sys.exit(f"Run {run_index + 1} differs from the fault-free run after {dict(kills)}.")
            print(f"Run {run_index + 1}: {len(expected):,} equal rows after {dict(kills)}", flush=True)
    print(f"{total_kills.total()} kills, {dict(total_kills)}: no row lost, duplicated or changed.")


if __name__ == "__main__":
    main()
