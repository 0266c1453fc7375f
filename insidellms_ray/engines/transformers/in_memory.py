"""A model that the caller has loaded. The engine modifies a copy of its modules, which shares its tensors."""

import json
import uuid
from copy import copy, deepcopy
from dataclasses import dataclass, field
from functools import partial
from types import MethodType
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from blake3 import blake3
from torch import nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from insidellms_ray.engines.checkpoint_files import CheckpointFiles
from insidellms_ray.engines.transformers.adapters import depends_on_input_tokens
from insidellms_ray.errors import ConfigError

_ADAPTER_STATE = ("scaling", "active_adapters", "disable_adapters", "merged_adapters")
"""The attributes of peft's layers that change their output."""
_KNOWN_HOOK_PACKAGES = ("accelerate", "compressed_tensors", "peft", "transformers")


@dataclass(frozen=True)
class InMemoryFiles(CheckpointFiles):
    """Loads from `model` and `tokenizer` instead of from directories."""

    model: Any = field(default=None, compare=False, repr=False)
    tokenizer: Any = field(default=None, compare=False, repr=False)

    def load_config(self) -> Any:
        return self.model.config

    def load_tokenizer(self, config: Any) -> Any:
        # Each call sets the padding and the truncation of a tokenizer's backend.
        return super().load_tokenizer(config) if self.tokenizer is None else deepcopy(self.tokenizer)

    def copy_model(self) -> Any:
        """Return a copy of the modules in evaluation mode. Tensors are copied only to change their dtype."""
        model, dtype = _copy_structure(self.model, {}), getattr(torch, self.dtype)
        for module in model.modules():
            if vars(module).pop("_original_forward", None):  # accelerate's wrapper for mixed precision.
                del module.forward
            for name, parameter in module.named_parameters(recurse=False):
                if dtype != self.model.dtype == parameter.dtype and type(parameter) is nn.Parameter:
                    setattr(module, name, nn.Parameter(parameter.detach().to(dtype), requires_grad=False))
        return model.eval()


def unwrap_model(model: Any) -> Any:
    """Return the transformers model inside DDP, `torch.compile` and peft. Raises ConfigError if unusable."""
    model = extract_model_from_parallel(model, keep_torch_compile=False)
    if hasattr(model, "get_base_model"):
        if depends_on_input_tokens(model.active_peft_config):
            raise ConfigError("The model's adapter changes the input, not the weights. Use a LoRA.")
        model = extract_model_from_parallel(model.get_base_model(), keep_torch_compile=False)
    if not (isinstance(model, PreTrainedModel) and model.can_generate()) or model.config.is_encoder_decoder:
        raise ConfigError(f"{type(model).__name__} is not a causal language model of transformers.")
    for name, parameter in model.named_parameters():
        is_sharded = hasattr(parameter, "ds_id") or hasattr(parameter, "device_mesh") or "_fsdp_" in name
        if is_sharded or parameter.is_meta:
            raise ConfigError(
                f"The model's parameter {name} is sharded or offloaded. Save checkpoints, and evaluate "
                "them with `insidellms run --checkpoints DIR --watch`."
            )
    return model


def hash_model(model: Any) -> str:
    """Return a hash of the config, the tensors and the adapters' state. Hooks make it unique to this call."""
    digest = blake3(model.config.to_json_string().encode(), max_threads=blake3.AUTO)
    for name, module in model.named_modules():
        state = [getattr(module, key, None) for key in _ADAPTER_STATE] if "." in name else ()
        digest.update(f"{name} {type(module).__name__} {state}".encode())
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        hooks += filter(None, [vars(module).get("forward")])
        if any(getattr(hook, "__module__", "").split(".")[0] not in _KNOWN_HOOK_PACKAGES for hook in hooks):
            digest.update(uuid.uuid4().bytes)  # Its effect, such as steering, can depend on anything.
    for name, tensor in model.state_dict().items():
        if isinstance(tensor, torch.Tensor):
            digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
            # The tensor subclasses of torchao and quanto have no storage of their own.
            tensor = tensor.dequantize() if hasattr(tensor, "__tensor_flatten__") else tensor
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return digest.hexdigest()


def hash_tokenizer(tokenizer: Any) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = {**json.loads(backend.to_str()), "padding": None, "truncation": None} if backend else None
    state = [rules or tokenizer.get_vocab(), tokenizer.special_tokens_map, tokenizer.model_max_length]
    return blake3(json.dumps([*state, tokenizer.encode("a") if not backend else None]).encode()).hexdigest()


def _copy_structure(value: Any, copies: dict[int, Any]) -> Any:
    """Copy modules, configs, and the containers and methods that refer to them. Share everything else."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, nn.Module):
        module = copies[id(value)] = object.__new__(type(value))
        vars(module).update(_copy_structure(vars(value), copies))
        vars(module).pop("_compiled_call_impl", None)
        return module
    if isinstance(value, PreTrainedConfig | GenerationConfig):
        return deepcopy(value, copies)
    if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
        return MethodType(value.__func__, _copy_structure(value.__self__, copies))
    if type(value) is partial:
        function, arguments, keywords = _copy_structure((value.func, value.args, value.keywords), copies)
        return partial(function, *arguments, **keywords)
    if type(value) in (list, tuple, set):
        return type(value)(_copy_structure(item, copies) for item in value)
    if isinstance(value, dict):
        mapping = copy(value)
        mapping.update({key: _copy_structure(item, copies) for key, item in value.items()})
        return mapping
    return value
