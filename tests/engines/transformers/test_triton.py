"""The Triton kernels equal the torch backend in Triton's interpreter, and compile for real GPUs."""

import copy
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_checkpoints import build_tiny_model

pytest.importorskip("triton")

from insidellms_ray.engines.contract import GenerateRequest, LoglikelihoodRequest
from insidellms_ray.engines.transformers import triton_attention
from insidellms_ray.engines.transformers.attention import AttentionParams, MaskRule, PlanKey
from insidellms_ray.engines.transformers.cuda_graphs import CudaGraphs
from insidellms_ray.engines.transformers.fusion import fuse_layers
from insidellms_ray.engines.transformers.kv_cache import KVCache, LayerShape
from insidellms_ray.engines.transformers.limits import BatchLimits
from insidellms_ray.engines.transformers.memory import copy_to_device
from insidellms_ray.engines.transformers.scheduler import Scheduler
from insidellms_ray.engines.transformers.sequence import Sequence
from insidellms_ray.engines.transformers.torch_attention import TorchAttention
from insidellms_ray.engines.transformers.triton_attention import TritonAttention

# Runs of equal tokens, whose lengths put branches on either side of the 64-key block boundaries.
RUNS = st.lists(st.tuples(st.integers(2, 3), st.sampled_from([1, 2, 15, 63, 64, 65])), min_size=1, max_size=3)


@settings(derandomize=True, deadline=None, max_examples=16)
@given(
    runs=st.lists(RUNS, min_size=1, max_size=4),
    shape=st.sampled_from([(1, 1, 16), (2, 3, 24), (1, 4, 128)]),
    rule=st.sampled_from([(None,), (1,), (20,), (64,), (20, True), (64, True)]),
    has_sinks=st.booleans(),
    softcap=st.sampled_from([None, 1.5]),
    token_budget=st.sampled_from([70, 500]),
    program_count=st.sampled_from([1, 12]),
)
def test_attention_kernel_equals_the_torch_backend(
    runs, shape, rule, has_sinks, softcap, token_budget, program_count
):
    kv_head_count, group_size, head_dim = shape
    cache = KVCache([LayerShape(kv_head_count, head_dim, torch.float32, torch.device("cpu"))])
    cache.grow(1000)
    token_lists = [[token for token, count in item for _ in range(count)] for item in runs]
    source = partial(next, (Sequence(0, token_ids, len(token_ids) - 1) for token_ids in token_lists), None)
    scheduler, generator = Scheduler(cache, None), torch.Generator().manual_seed(0)
    sinks = 2 * torch.randn(kv_head_count * group_size, generator=generator) if has_sinks else None
    params, padding = AttentionParams(head_dim**-0.5, MaskRule(*rule), softcap, sinks), 3
    while step := scheduler.schedule(source, BatchLimits(token_budget, 8, 8, 0, 1), token_budget):
        token_count, triton_cache = len(step.batch.token_ids), copy.deepcopy(cache)
        head_counts = (kv_head_count * group_size, kv_head_count, kv_head_count)
        inputs = [
            torch.randn(token_count + padding, count, head_dim, generator=generator) for count in head_counts
        ]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(triton_attention, "_TARGET_PROGRAM_COUNT", program_count)
            actual = TritonAttention(step.batch, triton_cache, copy_to_device).attend(0, *inputs, params)
        unpadded = [tensor[:token_count] for tensor in inputs]
        expected = TorchAttention(step.batch, cache, copy_to_device).attend(0, *unpadded, params)
        torch.testing.assert_close(actual[:token_count], expected, atol=1e-5, rtol=1e-4)
        assert not actual[token_count:].any()
        assert torch.equal(triton_cache.layers[0], cache.layers[0])


@pytest.fixture
def simulated_cuda_graphs(monkeypatch):
    """Like a real graph, this one replays on the tensors that it saw at capture. Returns the replayed sizes."""
    replayed_sizes = []

    def capture(graphs, size, attention):
        inputs = graphs._inputs[0, :size], graphs._inputs[1, :size], attention
        output = torch.zeros_like(graphs._forward(*inputs))

        def replay():
            replayed_sizes.append(size)
            output.copy_(graphs._forward(*inputs))

        return SimpleNamespace(replay=replay), output

    monkeypatch.setattr(CudaGraphs, "_capture_graph", capture)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    return replayed_sizes


def test_engine_on_triton_kernels_equals_the_portable_engine(
    llama, run_requests, monkeypatch, simulated_cuda_graphs
):
    monkeypatch.setattr(triton_attention, "_TARGET_PROGRAM_COUNT", 4)
    requests = [
        GenerateRequest("the cat", {"max_new_tokens": 6, "temperature": value}, 0) for value in (0, 1)
    ]
    requests += [
        GenerateRequest("the dog ran", {"max_new_tokens": 2}, 0),
        LoglikelihoodRequest((("the", " cat sat"), ("the", " dog")), {}),
    ]
    engine = llama.load_engine({"max_draft_tokens": 0})
    *expected, expected_scores = (reply.value for reply in run_requests(engine, requests))
    runner = engine.load()[1]
    runner.reset()
    runner.backend, runner.overlap_steps = (
        replace(
            runner.backend,
            attention=TritonAttention,
            use_triton=True,
            graph_plan_keys=(PlanKey(torch.device("cpu"), MaskRule(), 2, 2, 32),),
        ),
        True,
    )
    assert [reply.value for reply in run_requests(engine, requests)] == [
        *expected,
        pytest.approx(expected_scores, abs=1e-4),
    ]
    assert len(simulated_cuda_graphs) >= 3


@pytest.mark.parametrize(
    ("model_type", "fused_count"), [("llama", 5), ("qwen3", 7), ("gemma", 1), ("cohere", 1), ("phi", 1)]
)
@torch.no_grad()
def test_fusion_replaces_only_equivalent_modules(create_checkpoint, model_type, fused_count):
    """Gemma's activation is not SiLU, Cohere interleaves its rotary dimensions, and Phi rotates only some."""
    model = create_checkpoint(model_type, num_hidden_layers=1, num_key_value_heads=2, head_dim=12).model
    token_ids = torch.tensor([[5, 9, 2]])
    expected = model(token_ids).logits
    fuse_layers(model.get_decoder())
    torch.testing.assert_close(model(token_ids).logits, expected, atol=1e-5, rtol=1e-4)
    assert sum("forward" in vars(module) for module in model.modules()) == fused_count


@pytest.mark.parametrize("model_type", ["gemma4_text", "gpt_oss", "deepseek_v3", "qwen3_next"])
@torch.no_grad()
def test_fusion_keeps_the_logits_of_unusual_layers(model_type):
    model, token_ids = build_tiny_model(model_type, 16), torch.tensor([[5, 9, 2]])
    expected = model(token_ids, use_cache=False).logits
    fuse_layers(model.get_decoder())
    torch.testing.assert_close(model(token_ids, use_cache=False).logits, expected, atol=1e-5, rtol=1e-4)


def test_kernels_compile_for_ampere_and_hopper(tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).with_name("compile_kernels.py")
    output = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert output.returncode == 0, output.stderr
    rows = [line.split() for line in output.stdout.splitlines()]
    assert len({(name, architecture) for name, architecture, _ in rows}) == 7 * 2
    # The limit of sm_86 and sm_89, the smallest of the GPUs with bfloat16.
    assert max(int(size) for _, architecture, size in rows if architecture == "80") <= 99 * 1024
