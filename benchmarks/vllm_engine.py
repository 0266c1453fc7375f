"""`insidellms run` on vLLM, side by side with bare `LLM.generate` and with lm-eval's vLLM backend.

    tests/vllm/install.sh && uv pip install --python .venv-vllm lm-eval==0.4.13    # or any venv with vLLM
    .venv-vllm/bin/python benchmarks/vllm_engine.py [--data-dir DIR]

Every side gets the same prompts and engine settings, and starts with an empty cache. Loading is not timed.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pyarrow.parquet as pq
import yaml

PROBE = """
from insidellms_ray.api.probe import Probe

class Continue(Probe[str]):
    name = "continue"

    def run(self, model, data, **kwargs):
        return model.generate(data, chat_template=False)
"""
MAX_LENGTH = 2047


def run_insidellms(options: argparse.Namespace, **job: Any) -> tuple[float, list[dict[str, Any]]]:
    """Run `job`. Return the seconds spent in the model, and the result rows."""
    args = {"model_name": options.model, "dtype": options.dtype, "max_length": MAX_LENGTH}
    model = {"type": "vllm", "args": {**args, "enforce_eager": options.eager, "engine_args": options.engine}}
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "continuing.py").write_text(PROBE)
        config = {"model": model, "imports": ["continuing.py"], "execution": {"executor": "local"}, **job}
        (directory / "config.yaml").write_text(yaml.safe_dump(config))
        command = [str(Path(sys.executable).with_name("insidellms")), "run", f"{directory}/config.yaml"]
        data = ["--data-dir", options.data_dir] if options.data_dir else []
        subprocess.run([*command, *data], check=True, stdout=subprocess.DEVNULL)
        (run,) = json.loads((directory / "results/summary.json").read_text())["runs"]
        return run["model_seconds"], pq.read_table(directory / "results/results").sort_by("index").to_pylist()


def run_peers(options: argparse.Namespace, prompts: list[str], jobs: list[list[tuple[str, str]]]) -> Any:
    """Return bare vLLM's tokens per second, and lm-eval's seconds and scores for each job, on one engine."""
    os.environ |= {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    import vllm.entrypoints.llm  # Import before the patch, which would break its platform detection.
    from lm_eval.api.instance import Instance

    # lm-eval asks for the version of the distribution `vllm`, and the CPU build has another name.
    with patch(
        "importlib.metadata.version", lambda name: vllm.__version__ if name == "vllm" else version(name)
    ):
        from lm_eval.models.vllm_causallms import VLLM

    peer = VLLM(
        options.model,
        dtype=options.dtype,
        batch_size="auto",
        max_model_len=MAX_LENGTH + 1,
        enforce_eager=options.eager,
        generation_config="vllm",
        **options.engine,
    )
    start = time.perf_counter()
    sampling = vllm.SamplingParams(temperature=0, max_tokens=options.new_tokens)
    outputs = peer.model.generate(prompts, sampling, use_tqdm=False)
    rate = sum(len(output.outputs[0].token_ids) for output in outputs) / (time.perf_counter() - start)

    scoring_results = []
    for pairs in jobs:
        peer.model.reset_prefix_cache()
        requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
        start = time.perf_counter()
        scores = [score for score, _ in peer.loglikelihood(requests, disable_tqdm=True)]
        scoring_results.append((time.perf_counter() - start, scores))
    peer.model.llm_engine.engine_core.shutdown()
    return rate, scoring_results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data-dir", type=os.path.abspath, help="rows by Hub id, in place of the Hub")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--items", type=int, default=100, help="a fifth as many are used with 5 shots")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--gpu", dest="eager", action="store_false", help="use a GPU's settings")
    options = parser.parse_args()
    options.engine = {"block_size": 32} if options.eager else {"gpu_memory_utilization": 0.85}
    os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "2")

    scoring_runs = {}
    for shot_count, items in ((0, options.items), (5, max(1, options.items // 5))):
        arc = {"name": "arc_challenge", "num_fewshot": shot_count, "fewshot_split": "validation"}
        seconds, rows = run_insidellms(options, benchmarks=[arc], max_examples=items)
        scoring_runs[f"ARC-Challenge, {shot_count}-shot, {items} rows"] = seconds, rows
    prompts = [row["prompts"][0] for row in next(iter(scoring_runs.values()))[1]]
    seconds, rows = run_insidellms(
        options,
        probe="continue",
        dataset={"format": "inline", "items": prompts},
        generation={"max_new_tokens": options.new_tokens},
    )
    rate = sum(row["output_tokens"] for row in rows) / seconds

    jobs = [
        [(row["prompts"][0], f" {choice}") for row in rows for choice in json.loads(row["input"])["choices"]]
        for _, rows in scoring_runs.values()
    ]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        bare_rate, scoring_results = process.submit(run_peers, options, prompts, jobs).result()

    print(f"Generation: {rate:.0f} tokens/s, bare vLLM {bare_rate:.0f}: {rate / bare_rate:.2f}x")
    for (label, (seconds, rows)), (lm_eval_seconds, scores) in zip(
        scoring_runs.items(), scoring_results, strict=True
    ):
        insidellms_scores = [score for row in rows for score in json.loads(row["output"])["loglikelihoods"]]
        max_difference = max(
            abs(first - second) for first, second in zip(insidellms_scores, scores, strict=True)
        )
        print(
            f"{label}: {seconds:.1f} s, lm-eval {lm_eval_seconds:.1f} s: "
            f"{lm_eval_seconds / seconds:.2f}x (scores within {max_difference:.2g})"
        )


if __name__ == "__main__":
    main()
