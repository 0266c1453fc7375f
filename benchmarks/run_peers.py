"""Measure a peer: `run_peers.py FUNCTION ARGUMENTS.json RESULT.json`. speed.py runs this in the peers' venv."""

import json
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def measure_lm_eval(
    model_name: str, dtype: str, task: dict[str, Any], row_count: int, batch_sizes: list[int], repeats: int
) -> dict[str, Any]:
    """Return lm-eval's answers, and its seconds in the model at the fastest of `batch_sizes`."""
    import lm_eval
    from lm_eval.models.huggingface import HFLM

    peer = HFLM(model_name, dtype=dtype, batch_size=batch_sizes[0], device=DEVICE)
    is_generation = task["task"] == "gsm8k"
    method = peer.generate_until if is_generation else peer.loglikelihood
    requests: list[Any] = []
    answers: list[Any] = []
    seconds_by_batch_size: dict[int, list[float]] = defaultdict(list)

    def run_timed(new_requests: list[Any]) -> list[Any]:
        start_time = time.perf_counter()
        requests[:], answers[:] = new_requests, method(new_requests, disable_tqdm=True)
        seconds_by_batch_size[peer.batch_size_per_gpu].append(time.perf_counter() - start_time)
        return answers

    setattr(peer, method.__name__, run_timed)
    lm_eval.simple_evaluate(
        peer, tasks=[{"group": "one", "task": [task]}], limit=row_count, bootstrap_iters=0
    )
    for peer.batch_size_per_gpu in batch_sizes[1:]:
        run_timed(list(requests))
    best_batch_size = min(seconds_by_batch_size, key=seconds_by_batch_size.__getitem__)
    peer.batch_size_per_gpu = best_batch_size
    for _ in range(repeats - 1):
        run_timed(list(requests))
    timing = {
        "seconds": statistics.median(seconds_by_batch_size[best_batch_size]),
        "batch_size": best_batch_size,
    }
    if is_generation:
        return {**timing, "answers": answers}
    return {**timing, "answers": [score for score, _ in answers], **count_minimum_work(peer, requests)}


def count_minimum_work(peer: Any, requests: list[Any]) -> dict[str, int]:
    """Return the size of the prefix trie of `requests`, and the FLOPs of the linear layers on its tokens."""
    trie: dict[tuple[int, int], int] = {}
    scored_nodes = set()
    for request in requests:
        context, continuation = peer._encode_pair(*request.args)
        node = 0
        for position, token_id in enumerate((context + continuation)[:-1], 1):
            node = trie.setdefault((node, token_id), len(trie) + 1)
            if position >= len(context):
                scored_nodes.add(node)
    head_size = peer.model.get_output_embeddings().weight.numel()
    layer_size = sum(
        weight.numel() for name, weight in peer.model.named_parameters() if weight.ndim == 2 and ".0." in name
    )
    flop_count = 2 * (
        layer_size * peer.model.config.num_hidden_layers * len(trie) + head_size * len(scored_nodes)
    )
    return {"distinct_token_count": len(trie), "flop_count": flop_count}


def measure_peak_flops(dtype: str) -> float:
    """Return the highest FLOP/s that any of torch's kernels reaches on a large linear layer."""
    if DEVICE == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        dtype = "float32"  # Without bfloat16 instructions, the engine multiplies in float32.
    inputs, weight = (
        torch.randn(size, 1024, dtype=getattr(torch, dtype), device=DEVICE) for size in (1024, 2048)
    )
    kernels: list[Callable[[], Any]] = [lambda: torch.nn.functional.linear(inputs, weight)]
    if DEVICE == "cpu" and torch.backends.mkldnn.is_available():
        packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight, 1024)
        kernels.append(
            lambda: torch.ops.mkldnn._linear_pointwise(inputs, packed_weight, None, "none", [], "")
        )
    min_seconds = float("inf")
    for kernel in kernels * 5:
        start_time = time.perf_counter()
        for _ in range(10):
            output = kernel()
        output[0, 0].item()  # Synchronizes with the GPU.
        min_seconds = min(min_seconds, (time.perf_counter() - start_time) / 10)
    return 2 * 1024 * 1024 * 2048 / min_seconds


def measure_sequential_generate(
    model_name: str, dtype: str, items: list[Any], max_new_tokens: int
) -> dict[str, Any]:
    """Return the replies, token count and seconds of a chat probe that calls `generate` once per turn."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype).to(DEVICE)
    start_time, token_count, answers = time.perf_counter(), 0, []
    for item in items:
        messages: list[dict[str, str]] = []
        for text in item["turns"]:
            messages.append({"role": "user", "content": text})
            inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            output = model.generate(**inputs.to(DEVICE), max_new_tokens=max_new_tokens, do_sample=False)
            reply_ids = output[0, inputs["input_ids"].shape[1] :]
            messages.append(
                {"role": "assistant", "content": tokenizer.decode(reply_ids, skip_special_tokens=True)}
            )
            token_count += len(reply_ids)
        answers.append([turn["content"] for turn in messages[1::2]])
    return {"seconds": time.perf_counter() - start_time, "token_count": token_count, "answers": answers}


def measure_modeldiffr(base: str, derivative: str, suite: dict[str, Any], repeats: int) -> dict[str, Any]:
    """Return the metrics and seconds of modeldiffr's audit, excluding the loading and hashing of weights."""
    from modeldiffr import run_audit
    from modeldiffr.backend import HFBackend
    from modeldiffr.suites import ChoiceItem, Suite

    backends = [HFBackend(name, dtype="float32") for name in (base, derivative)]
    items = tuple(
        ChoiceItem(item["question"], tuple(item["choices"]), item["answer"]) for item in suite["capability"]
    )
    peer_suite = Suite("reference", items, tuple(suite["benign_prompts"]), tuple(suite["neutral_texts"]))
    seconds = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        report = run_audit(*backends, peer_suite, hash_weights=False)
        seconds.append(time.perf_counter() - start_time)
    return {"seconds": statistics.median(seconds), "metrics": report["metrics"]}


if __name__ == "__main__":
    function_name, arguments_path, result_path = sys.argv[1:]
    result = globals()[function_name](**json.loads(Path(arguments_path).read_text()))
    Path(result_path).write_text(json.dumps(result, default=str))
