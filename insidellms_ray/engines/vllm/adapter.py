"""Validation of a LoRA adapter. vLLM silently skips tensors that match no module, and pads smaller ones."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from insidellms_ray.engines.multimodal import AdapterConverter
from insidellms_ray.errors import ConfigError

_LM_HEAD = "lm_head"


def prepare_adapter(
    directory: Path, hf_config: Any, trust_remote_code: bool, output_directory: Path
) -> tuple[Path, list[str]]:
    """Raise ConfigError unless the adapter's tensors have the names and shapes that peft gives the base.

    Return the directory for vLLM to load, which is `output_directory` if the tensors had to be renamed, and
    the names of the modules that any adapter of this base may target.
    """
    import peft

    model_class = getattr(transformers, (hf_config.architectures or [""])[0], None)
    with torch.device("meta"):
        auto_class = transformers.AutoModelForCausalLM
        base = (
            model_class(hf_config)
            if model_class
            else auto_class.from_config(hf_config, trust_remote_code=trust_remote_code)
        )
    converted_directory = AdapterConverter(base).convert_directory(directory, output_directory)
    weights = peft.load_peft_weights(str(converted_directory), device="cpu")
    saved_shapes = {name: tensor.shape for name, tensor in weights.items()}
    for name in saved_shapes:
        # vLLM ignores saved embeddings, and applies the head's LoRA to the wrong rows of a scored prompt.
        if _LM_HEAD in name.split(".") or not name.endswith(("lora_A.weight", "lora_B.weight")):
            raise ConfigError(
                f"vLLM cannot apply {name} of the adapter {directory}. Merge the adapter into its base, or use "
                "the model type huggingface."
            )
    lora_config = peft.LoraConfig.from_pretrained(str(converted_directory))
    lora_config.base_model_name_or_path = None  # Otherwise peft warns that the base has another name.
    with torch.device("meta"):
        module_names = {
            name.rpartition(".")[2]
            for name, module in base.named_modules()
            if isinstance(module, torch.nn.Linear | Conv1D) or name.endswith(".experts")
        }
        expected = peft.get_peft_model_state_dict(
            peft.get_peft_model(base, lora_config), save_embedding_layers=False
        )
    if mismatches := saved_shapes.items() ^ {name: tensor.shape for name, tensor in expected.items()}.items():
        raise ConfigError(
            f"The adapter {directory} does not fit this base: they differ at {min(mismatches)[0]}. "
            "Give the base that it was trained on as `model_name`."
        )
    return converted_directory, sorted(module_names - {_LM_HEAD})
