"""Measures time and memory against the item count, and throughput against the worker count.

python benchmarks/scale.py [--items 100000] [--actors 16]
"""

import argparse
from pathlib import Path

import numpy as np
from run_insidellms import WORKLOADS, run_config, use_temporary_home, write_config, write_items

BLOCK_SIZE = 64
SECONDS_PER_BLOCK = 2.0


def print_growth(directory: Path, count: int) -> None:
    datasets = [write_items(directory / f"{n}.jsonl", n) for n in (count, 10 * count)]
    for executor in ("local", "ray"):
        small, large = (
            run_config(
                write_config(
                    directory, model="dummy", probe="logic", dataset=dataset, execution={"executor": executor}
                )
            )
            for dataset in datasets
        )
        print(
            f"{executor}: {count:,} items in {small.seconds:.1f} s, {10 * count:,} in {large.seconds:.1f} s "
            f"({large.seconds / small.seconds:.1f}x), driver at most {large.peak_bytes / 2**30:.2f} GiB",
            flush=True,
        )


def measure_throughput(
    directory: Path, workers: int, blocks_per_worker: int, block_size: int, block_seconds: float
) -> float:
    """Return items per second, from the start of the first item to the end of the last."""
    config = write_config(
        directory,
        imports=[WORKLOADS],
        model={"type": "simulated", "args": {"seconds": block_seconds / block_size}},
        probe="timestamp",
        dataset=write_items(directory / "items.jsonl", workers * blocks_per_worker * block_size),
        execution={"executor": "ray", "workers": workers, "block_size": block_size},
    )
    rows = run_config(config).read_rows("output", "latency_ms")
    end_times = np.array(rows["output"].to_pylist(), dtype=float)
    return len(rows) / (end_times.max() - (end_times - rows["latency_ms"].to_numpy() / 1000).min())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--items", type=int, default=100_000, help="the smaller job; the larger has ten times as many"
    )
    parser.add_argument("--actors", type=int, default=16)
    options = parser.parse_args()
    with use_temporary_home() as directory:
        print_growth(directory, options.items)
        single_rate, pool_rate = (
            measure_throughput(directory, workers, 12, BLOCK_SIZE, SECONDS_PER_BLOCK)
            for workers in (1, options.actors)
        )
        print(
            f"1 actor: {single_rate:.1f} items/s; {options.actors} actors: {pool_rate:.1f}, "
            f"{pool_rate / single_rate / options.actors:.1%} of {options.actors} times that"
        )
        # With one item per block and no latency, only the overhead per block remains.
        print(
            f"One driver dispatches and commits {measure_throughput(directory, 4, 500, 1, 0):.0f} blocks per second"
        )


if __name__ == "__main__":
    main()
