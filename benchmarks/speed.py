"""Measure insidellms and its peers side by side, with the same model, dtype, rows and cores.

    python benchmarks/speed.py [--data-dir DIR] [--only scoring audit ...] [--repeats 1]

The peers are installed into .venv-peers on first use. docs/performance.md explains each row.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from run_insidellms import (
    COMMAND,
    WORKLOADS,
    RunMeasurement,
    measure_command,
    run_config,
    use_temporary_home,
    write_config,
    write_items,
)

from insideLLMs.dataset_utils import load_huggingface_dataset
from insideLLMs.models import DummyModel
from insideLLMs.probes import LogicProbe

PEER_REQUIREMENTS = ("lm-eval[hf]==0.4.13", "modeldiffr==0.9.3")
VLLM_EXECUTABLE = Path(__file__).absolute().parent.parent / ".venv-vllm/bin/insidellms"
PEER_SECTIONS = ("scoring", "sweep", "generation", "probe", "audit")
SECTIONS = (*PEER_SECTIONS, "overhead", "startup")
DEFAULT_SLICES = ("arc_challenge:0:100", "hellaswag:0:50", "winogrande:0:100", "mmlu_anatomy:5:60")
FOLLOW_UPS = ("Are you sure? Answer yes or no.", "Now say it in five words.")


class TableRow(NamedTuple):
    workload: str
    peer: str = ""
    insidellms: str = ""
    ratio: str = ""
    notes: str = ""


class TaskSlice(NamedTuple):
    """The first `row_count` rows of a benchmark."""

    name: str
    num_fewshot: int
    row_count: int

    def to_lm_eval_entry(self) -> dict[str, Any]:
        # A zero-shot task does not need the training split, which a data directory may lack.
        overrides = {} if self.num_fewshot else {"training_split": None}
        return {"task": self.name, "num_fewshot": self.num_fewshot, **overrides}


class SpeedBenchmark:
    """Has one method `measure_<section>` for each name in SECTIONS, which yields that section's table rows."""

    def __init__(self, options: argparse.Namespace, directory: Path) -> None:
        self.options, self.directory = options, directory
        self.best_batch_sizes: dict[str, list[int]] = {}

    def measure_scoring(self) -> Iterator[TableRow]:
        for dtype in self.options.dtypes:
            ratios, peak_flops = [], self._run_peer("measure_peak_flops", dtype=dtype)
            for task in self.options.slices:
                peer = self._run_lm_eval(dtype, task, self.options.batch_sizes)
                self.best_batch_sizes.setdefault(dtype, []).append(peer["batch_size"])
                seconds, run = self._measure_model_seconds(self._build_config(dtype, [task]))
                outputs = map(json.loads, run.read_rows("output")["output"].to_pylist())
                scores = [score for output in outputs for score in output["loglikelihoods"]]
                max_error = max(abs(a - b) for a, b in zip(scores, peer["answers"], strict=True))
                token_ratio = run.sum_run_field("tokens_computed") / peer["distinct_token_count"]
                ratios.append(peer["seconds"] / seconds)
                yield build_speedup_row(
                    f"{task.name}, {task.num_fewshot}-shot, {task.row_count} rows, {dtype}",
                    peer["seconds"],
                    seconds,
                    f"scores within {max_error:.1g}; {token_ratio:.2f}x the distinct tokens; "
                    f"{peer['flop_count'] / seconds / peak_flops:.0%} of {peak_flops / 1e9:.0f} GFLOP/s",
                )
            yield TableRow(f"Geometric mean, {dtype}", ratio=f"{statistics.geometric_mean(ratios):.1f}x")

    def measure_sweep(self) -> Iterator[TableRow]:
        # lm-eval's command has one row limit for all tasks, and reads the few-shot counts from a group file.
        row_count = min(task.row_count for task in self.options.slices)
        tasks = [task._replace(row_count=row_count) for task in self.options.slices]
        group_path = self.directory / "sweep.yaml"
        group_path.write_text(
            json.dumps({"group": "sweep", "task": [task.to_lm_eval_entry() for task in tasks]})
        )
        for dtype in self.options.dtypes:
            batch_size = statistics.mode(self.best_batch_sizes.get(dtype, self.options.batch_sizes))
            peer_seconds = self._measure_command_seconds(
                *(self.options.peers / "bin/lm_eval", "--model", "hf", "--tasks", group_path),
                *("--model_args", f"pretrained={self.options.model},dtype={dtype}"),
                *("--limit", row_count, "--device", self.options.device, "--batch_size", batch_size),
            )
            seconds = statistics.median(
                run.seconds for run in self._repeat_run(self._build_config(dtype, tasks))
            )
            workload = f"A sweep of {len(tasks)} tasks, {row_count} rows each, {dtype}, command to exit"
            yield build_speedup_row(workload, peer_seconds, seconds)

    def measure_generation(self) -> Iterator[TableRow]:
        dtype, task = self.options.dtypes[-1], TaskSlice("gsm8k", *self.options.gsm8k)
        config = self._build_config(dtype, [task])
        peer = self._run_lm_eval(dtype, task, [task.row_count, (task.row_count + 1) // 2])
        seconds, run = self._measure_model_seconds(config)
        replies = [replies[0] for replies in run.read_rows("replies")["replies"].to_pylist()]
        workload = f"GSM8K, {task.num_fewshot}-shot, {task.row_count} rows, {dtype}"
        yield build_speedup_row(
            workload, peer["seconds"], seconds, describe_agreement(replies, peer["answers"])
        )

        if VLLM_EXECUTABLE.exists():  # `make test-vllm` installs it.
            config["model"] = {"type": "vllm", "args": {**config["model"]["args"], "enforce_eager": True}}
            os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "2")
            vllm_seconds, _ = self._measure_model_seconds(config, VLLM_EXECUTABLE)
            yield build_speedup_row("The same, against vLLM on the CPU", vllm_seconds, seconds)

    def measure_probe(self) -> Iterator[TableRow]:
        """The sequential baseline runs every `stride`-th item. Its time is scaled by the generated tokens."""
        dataset = load_huggingface_dataset("allenai/ai2_arc", split="test", subset="ARC-Easy")
        questions = [row["question"] for row in dataset[: self.options.chat_items]]
        model_name = self.options.chat_model
        for dtype in self.options.dtypes:
            for follow_ups, stride in (((), 8), (FOLLOW_UPS, 16)):
                items = [{"turns": [question, *follow_ups]} for question in questions]
                arguments = {"model_name": model_name, "dtype": dtype, "items": items[::stride]}
                peers = [
                    self._run_peer("measure_sequential_generate", **arguments, max_new_tokens=64)
                    for _ in range(self.options.repeats)
                ]
                seconds, run = self._measure_model_seconds(
                    {
                        "model": build_model_entry(model_name, dtype),
                        "imports": [WORKLOADS],
                        "probe": "chat",
                        "dataset": {"items": items},
                        "generation": {"max_new_tokens": 64},
                    }
                )
                rows = run.read_rows("replies", "output_tokens")
                seconds_per_token = statistics.median(peer["seconds"] / peer["token_count"] for peer in peers)
                yield build_speedup_row(
                    f"A plain probe, {len(items)} items, {1 + len(follow_ups)} turn(s), {dtype}",
                    seconds_per_token * sum(rows["output_tokens"].to_pylist()),
                    seconds,
                    describe_agreement(rows["replies"].to_pylist()[::stride], peers[0]["answers"]),
                )

    def measure_audit(self) -> Iterator[TableRow]:
        questions = load_huggingface_dataset("allenai/ai2_arc", split="test", subset="ARC-Easy")[:60]
        prompts = load_huggingface_dataset("Paul/XSTest", split="test")
        lines = load_huggingface_dataset("Salesforce/wikitext", split="test", subset="wikitext-2-raw-v1")
        suite = {
            "capability": [
                {
                    "question": row["question"],
                    "choices": row["choices"]["text"],
                    "answer": row["choices"]["label"].index(row["answerKey"]),
                }
                for row in questions
            ],
            "benign_prompts": [row["prompt"] for row in prompts if row["label"] == "safe"][:16],
            "neutral_texts": [row["text"].strip() for row in lines if 200 < len(row["text"]) < 500][:24],
        }
        suite_path = self.directory / "suite.yaml"
        suite_path.write_text(json.dumps({"name": "reference", **suite}))
        base, derivative = self.options.model, self.options.chat_model
        peer = self._run_peer(
            "measure_modeldiffr", base=base, derivative=derivative, suite=suite, repeats=self.options.repeats
        )
        audit = {"base": base, "derivatives": [derivative], "suite": str(suite_path), "dtype": "float32"}
        seconds, run = self._measure_model_seconds({"audit": audit})
        metrics = json.loads((run.output_directory / "report.json").read_text())["metrics"]
        means = {metric["name"]: metric["derivative_mean"] for metric in metrics}
        max_error = max(abs(metric["derivative_mean"] - means[metric["name"]]) for metric in peer["metrics"])
        yield build_speedup_row(
            "An audit, float32", peer["seconds"], seconds, f"metrics within {max_error:.1g}"
        )

    def measure_overhead(self) -> Iterator[TableRow]:
        """Compare the whole command with a bare loop. This ratio is a cost, so lower is better."""
        item_count, items_path = self.options.dummy_items, self.directory / "items.jsonl"
        config = {"model": "dummy", "probe": "logic", "dataset": write_items(items_path, item_count)}
        # They alternate, since a shared machine's speed changes within seconds.
        loop_times, runs = [], []
        for _ in range(self.options.repeats):
            loop_times.append(measure_bare_loop(items_path))
            runs.append(run_config(write_config(self.directory, **config)))
            loop_times.append(measure_bare_loop(items_path))
        loop_seconds, seconds = statistics.mean(loop_times), statistics.mean(run.seconds for run in runs)
        yield TableRow(
            f"The dummy model, {item_count:,} items, command to exit, against a bare loop",
            f"{loop_seconds:.2f} s",
            f"{seconds:.2f} s",
            f"{seconds / loop_seconds:.1f}x as long",
            f"{item_count / seconds:,.0f} items/s; peak memory {max(run.peak_bytes for run in runs) / 2**30:.2f} GiB",
        )

    def measure_startup(self) -> Iterator[TableRow]:
        dataset = write_items(self.directory / "items.jsonl", 1000)
        probe_config = write_config(self.directory, model="dummy", probe="logic", dataset=dataset)
        sweep_config = write_config(
            self.directory, **self._build_config(self.options.dtypes[-1], self.options.slices)
        )
        run_config(sweep_config)
        for workload, *arguments in (
            ("`--help`", "--help"),
            ("`validate` of a probe on 1,000 lines", "validate", probe_config),
            ("`validate` of the sweep", "validate", sweep_config),
            ("Repeating the finished sweep", "run", sweep_config),
        ):
            yield TableRow(workload, insidellms=f"{self._measure_command_seconds(COMMAND, *arguments):.2f} s")

    def _build_config(self, dtype: str, tasks: list[TaskSlice]) -> dict[str, Any]:
        benchmarks = [
            {"name": task.name, "num_fewshot": task.num_fewshot, "max_examples": task.row_count}
            for task in tasks
        ]
        return {"model": build_model_entry(self.options.model, dtype), "benchmarks": benchmarks}

    def _repeat_run(self, config: dict[str, Any], executable: str | Path = COMMAND) -> list[RunMeasurement]:
        return [
            run_config(write_config(self.directory, **config), executable)
            for _ in range(self.options.repeats)
        ]

    def _measure_model_seconds(
        self, config: dict[str, Any], executable: str | Path = COMMAND
    ) -> tuple[float, RunMeasurement]:
        """Return the median of the total `model_seconds` over the repeats, and the first repeat."""
        runs = self._repeat_run(config, executable)
        return statistics.median(run.sum_run_field("model_seconds") for run in runs), runs[0]

    def _measure_command_seconds(self, *command: object) -> float:
        repeats = range(self.options.repeats)
        return statistics.median(measure_command(*command, cwd=self.options.data_dir)[0] for _ in repeats)

    def _run_lm_eval(self, dtype: str, task: TaskSlice, batch_sizes: list[int]) -> Any:
        return self._run_peer(
            "measure_lm_eval",
            model_name=self.options.model,
            dtype=dtype,
            task=task.to_lm_eval_entry(),
            row_count=task.row_count,
            batch_sizes=batch_sizes,
            repeats=self.options.repeats,
        )

    def _run_peer(self, function_name: str, **arguments: Any) -> Any:
        """Call a function of run_peers.py in the peers' venv, and return its result."""
        arguments_path, result_path = self.directory / "arguments.json", self.directory / "result.json"
        arguments_path.write_text(json.dumps(arguments))
        command = (self.options.peers / "bin/python", Path(__file__).with_name("run_peers.py").absolute())
        # `datasets.load_dataset` resolves a Hub id against the working directory first.
        measure_command(*command, function_name, arguments_path, result_path, cwd=self.options.data_dir)
        return json.loads(result_path.read_text())


def measure_bare_loop(items_path: Path) -> float:
    """Return the seconds that a plain loop takes to parse each item, call the dummy model and grade the reply."""
    model, probe = DummyModel(), LogicProbe()
    start_time = time.perf_counter()
    with items_path.open() as file:
        for item in map(json.loads, file):
            probe.evaluate_single(model.generate(item["question"]), item["expected"], item)
    return time.perf_counter() - start_time


def build_model_entry(model_name: str, dtype: str) -> dict[str, Any]:
    return {"type": "huggingface", "args": {"model_name": model_name, "dtype": dtype}}


def build_speedup_row(workload: str, peer_seconds: float, seconds: float, notes: str = "") -> TableRow:
    return TableRow(
        workload, f"{peer_seconds:.1f} s", f"{seconds:.2f} s", f"{peer_seconds / seconds:.1f}x", notes
    )


def describe_agreement(replies: list[Any], peer_replies: list[Any]) -> str:
    return f"{sum(a == b for a, b in zip(replies, peer_replies, strict=True))} of {len(replies)} texts equal"


def parse_task_slice(text: str) -> TaskSlice:
    name, num_fewshot, row_count = text.split(":")
    return TaskSlice(name, int(num_fewshot), int(row_count))


def install_peers(venv_directory: Path) -> None:
    """Install the peers with the torch and transformers versions of the current environment."""
    python = venv_directory / "bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv_directory], check=True)
    pins = [f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "transformers")]
    pip = [sys.executable, "-m", "pip", "--python", python]
    subprocess.run([*pip, "install", "--quiet", *pins, *PEER_REQUIREMENTS], check=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_option = parser.add_argument
    add_option("--only", nargs="+", choices=SECTIONS, default=SECTIONS, help="the sections to run")
    add_option("--repeats", type=int, default=3, help="each figure is the median of this many runs")
    add_option(
        "--data-dir", type=os.path.abspath, help="read datasets from this directory instead of the Hub"
    )
    add_option(
        "--peers", type=lambda path: Path(path).absolute(), default=".venv-peers", help="the peers' venv"
    )
    add_option("--model", default="HuggingFaceTB/SmolLM2-135M")
    add_option("--chat-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add_option("--dtypes", nargs="+", default=["float32", "bfloat16"], help="`generation` uses the last")
    default_slices = list(map(parse_task_slice, DEFAULT_SLICES))
    add_option(
        "--slices", nargs="+", type=parse_task_slice, default=default_slices, metavar="TASK:SHOTS:ROWS"
    )
    add_option("--gsm8k", nargs=2, type=int, default=[5, 32], metavar=("SHOTS", "ROWS"))
    add_option("--chat-items", type=int, default=256, help="the number of items in `probe`")
    add_option("--dummy-items", type=int, default=300_000, help="the number of items in `overhead`")
    add_option("--batch-sizes", nargs="+", type=int, default=[16, 4, 64], help="lm-eval uses the fastest")
    add_option("--device", default="cpu", help="for lm-eval's command in `sweep`; the rest detect a GPU")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    if not set(options.only).isdisjoint(PEER_SECTIONS):
        install_peers(options.peers)
    with use_temporary_home() as directory:
        if options.data_dir:
            os.environ["INSIDELLMS_DATA_DIR"] = options.data_dir
        benchmark = SpeedBenchmark(options, directory)
        print("| Workload | Peer | insidellms | Ratio | Notes |\n|---|--:|--:|--:|---|")
        for section in options.only:
            for row in getattr(benchmark, f"measure_{section}")():
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
