"""Chooses a model's runner and backend, and confirms them against a plain forward pass."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from insidellms_ray.engines.transformers.cuda_graphs import CAPTURE_AFTER
from insidellms_ray.engines.transformers.decoder import get_decoder
from insidellms_ray.engines.transformers.head import OutputHead, use_float32_head
from insidellms_ray.engines.transformers.limits import BatchLimits
from insidellms_ray.engines.transformers.linear import optimize_linear_layers
from insidellms_ray.engines.transformers.memory import get_available_bytes, is_out_of_memory
from insidellms_ray.engines.transformers.padded_runner import (
    Decoding,
    PaddedRunner,
    get_rope_threshold,
    pad_left,
)
from insidellms_ray.engines.transformers.paged_runner import Backend, PagedRunner
from insidellms_ray.engines.transformers.runner import Runner
from insidellms_ray.engines.transformers.torch_attention import TorchAttention
from insidellms_ray.engines.transformers.tracing import LayerTracer, get_rounding_dtype, trace_layers
from insidellms_ray.errors import ConfigError

_TEST_SEQUENCES = ((1, 2, 3, 4, 5, 6), (1, 2, 3, 7, 8, 9), (1, 2, 3, 7, 8, 10))
"""Their trie has branches of several tokens and of one, which recurrent layers compute differently."""

_log = logging.getLogger(__name__)


@torch.no_grad()
def create_runner(model: Any, max_length: int, gpu_fraction: float = 1.0) -> Runner:
    """Return the fastest runner that equals a plain forward pass. `model` is modified for it."""
    limits = BatchLimits.from_model(model, gpu_fraction)
    size = model.config.get_text_config().vocab_size
    token_lists = [[(size // 17 * step) % size for step in steps] for steps in _TEST_SEQUENCES]
    expected = model(input_ids=torch.tensor(token_lists, device=model.device), use_cache=False).logits
    if expected.isfinite().all() and not _is_close(expected[0, :2], expected[1, :2], model):
        raise ConfigError("it is not a causal language model: its outputs depend on later tokens")

    original_attention = model.config.get_text_config()._attn_implementation
    with _suppress_failure(model, "shared prefixes", "padded batches", logging.INFO):
        if get_rope_threshold(model.config) < max_length:
            raise ValueError("its RoPE rescales with the length of the batch")
        if original_attention not in ("eager", "sdpa") and "flash" not in original_attention:
            # compressed-tensors, for one, quantizes the queries in its own function.
            raise ValueError(f"it needs the attention function {original_attention}")
        backend = _select_backend(model, limits, token_lists, expected)
        if backend.state_layouts:
            states = [state for layout in backend.state_layouts.values() for state in layout.initial_states]
            available_bytes = get_available_bytes(model.device, 0)
            limits = limits.reserve_states(sum(state.nbytes for state in states), available_bytes)
        _log.info("%s computes shared prefixes once", type(model).__name__)
        return PagedRunner(model, limits, backend)
    get_decoder(model).set_attn_implementation(original_attention)
    use_float32_head(model)
    # `generate` takes every setting that it is not given from here.
    model.generation_config = GenerationConfig()
    return PaddedRunner(model, limits, max_length, _select_decoding(model, token_lists[0]))


def _select_backend(
    model: Any, limits: BatchLimits, token_lists: list[list[int]], expected: Tensor
) -> Backend:
    """Raises an exception if the paged runner cannot run `model`."""

    def check_parity(backend: Backend) -> None:
        # With no cache budget, only the slots of this check are allocated.
        runner = PagedRunner(model, replace(limits, cache_fraction=0), backend)
        for _ in range(CAPTURE_AFTER + 2 if backend.graph_plan_keys else 1):
            actual = torch.cat(list(runner.compute_logits(token_lists)))
        actual = actual.cpu()
        runner.reset()  # The garbage collector could otherwise destroy its graph during another capture.
        if expected.isfinite().all() and not _is_close(actual, expected.flatten(0, 1), model):
            raise ValueError("its logits differ from those of a plain forward pass")

    token_ids = torch.tensor(token_lists[0], device=model.device)
    head = _create_head(model, token_ids)
    tracer = trace_layers(model, token_ids)
    portable = Backend(TorchAttention, head, tracer.layer_shapes, tracer.masks, tracer.state_layouts)
    called_modules: set[Any] = set()
    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(
                module.register_forward_pre_hook(lambda module, _: called_modules.add(module))
            )
        check_parity(portable)
    if model.device.type == "cpu":
        optimize_linear_layers(get_decoder(model), called_modules)
    if model.device.type == "cuda":
        with (
            torch.cuda.device(model.device),
            _suppress_failure(model, "the Triton kernels", "torch attention"),
        ):
            from insidellms_ray.engines.transformers.fusion import fuse_layers
            from insidellms_ray.engines.transformers.triton_attention import TritonAttention

            is_on_one_gpu = {parameter.device for parameter in model.parameters()} == {model.device}
            if is_on_one_gpu:
                fuse_layers(get_decoder(model))
            check_parity(backend := replace(portable, attention=TritonAttention, use_triton=True))
            if is_on_one_gpu and not backend.state_layouts and not _waits_for_device(model, token_ids):
                with _suppress_failure(model, "CUDA graphs", "eager launches"):
                    check_parity(with_graphs := replace(backend, graph_plan_keys=tuple(tracer.plan_keys)))
                    return with_graphs
            return backend
    return portable


def _create_head(model: Any, token_ids: Tensor) -> OutputHead:
    """Raises ValueError unless the head gives the model's logits from the same hidden states."""
    outputs = []
    with get_decoder(model).register_forward_hook(lambda _, __, output: outputs.append(output[0])):
        expected = model(input_ids=token_ids[None], use_cache=False).logits[0].float()
    head = OutputHead(model)
    error = (head.compute_logits(outputs[0][0]).to(expected) - expected).norm()
    if error > max(1e-5, 2 * torch.finfo(model.dtype).eps) * expected.norm():
        raise ValueError("its output head does more than its config declares")
    return head


def _waits_for_device(model: Any, token_ids: Tensor) -> bool:
    """Return whether the forward pass reads a value on the host, which a CUDA graph cannot capture."""
    debug_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        LayerTracer(torch.zeros_like(token_ids)).run_decoder(model, token_ids)
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode(debug_mode)
    return False


@contextmanager
def _suppress_failure(
    model: Any, attempt: str, fallback: str, level: int = logging.WARNING
) -> Iterator[None]:
    """Log and suppress any failure but a lack of memory. Triton, for one, fails without a C compiler."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        _log.log(
            level,
            "%s cannot use %s, and falls back to %s: %s",
            type(model).__name__,
            attempt,
            fallback,
            error,
        )


def _select_decoding(model: Any, token_ids: list[int]) -> Decoding:
    """Return the fastest way to generate whose second step equals a plain pass, for a long and a short prompt."""
    config = GenerationConfig(max_new_tokens=2, output_logits=True, return_dict_in_generate=True)

    def check_batches(*batches: list[list[int]]) -> None:
        rows: list[Any] = []
        for prompts in batches:  # In succession, since some models keep state from one call to the next.
            input_ids, attention_mask = pad_left(prompts, model.device)
            output = model.generate(
                input_ids=input_ids, attention_mask=attention_mask, generation_config=config
            )
            rows += zip(prompts, output.sequences, output.logits[1], strict=True)
        for prompt, sequence, actual in rows:
            expected = model(input_ids=sequence[None, -len(prompt) - 2 : -1], use_cache=False).logits[0, -1]
            if not _is_close(actual, expected, model):
                raise ValueError("its logits differ from those of a plain forward pass")

    with _suppress_failure(model, "left padding", "one prompt at a time", logging.INFO):
        check_batches([token_ids * 2, token_ids, token_ids[:1]])
        return Decoding.LEFT_PADDED
    with _suppress_failure(model, "its cache", "a forward pass for each token", logging.INFO):
        check_batches([token_ids], [token_ids[:1]])
        return Decoding.ONE_PROMPT
    return Decoding.UNCACHED


def _is_close(actual: Tensor, expected: Tensor, model: Any) -> bool:
    """Return whether two sets of logits differ only by rounding, relative to their spread."""
    actual, expected = actual.float().log_softmax(-1), expected.to(actual.device).float().log_softmax(-1)
    tolerance = {torch.bfloat16: 0.25, torch.float16: 0.05}.get(get_rounding_dtype(model), 1e-3)
    return bool((actual - expected).abs().mean() <= tolerance * expected.std(-1).mean())
