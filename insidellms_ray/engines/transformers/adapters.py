"""LoRA adapters. They are not merged, since small changes would be lost when rounded into 16-bit weights."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors import safe_open

from insidellms_ray.engines.multimodal import AdapterConverter
from insidellms_ray.engines.transformers.memory import is_out_of_memory
from insidellms_ray.errors import ConfigError


def is_plain_lora(directory: Path) -> bool:
    """Return whether the adapter only adds low-rank terms to decoder layers, so that it can share a base."""
    config = json.loads((directory / "adapter_config.json").read_bytes())
    weights_path = directory / "adapter_model.safetensors"
    # PiSSA and similar initialisations alter the base's weights.
    if not weights_path.exists() or config.get("init_lora_weights") not in (True, False, "gaussian"):
        return False
    if config.get("target_parameters") or config.get("layer_replication"):
        return False
    with safe_open(weights_path, "pt") as weights:
        names = list(weights.keys())
    is_in_dense_layer = all(not {"lm_head", "embed_out", "experts"} & set(name.split(".")) for name in names)
    return is_in_dense_layer and all(".lora_A." in name or ".lora_B." in name for name in names)


def depends_on_input_tokens(config: Any) -> bool:
    """Return whether the adapter with peft's `config` adds tokens to the input or is activated by them."""
    return bool(config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None))


class AdapterSet:
    """The adapters that are loaded into `model`, of which at most one is active."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._converter = AdapterConverter(model)
        self._peft_model: Any = None
        self._active_name: str | None = None

    def add(self, name: str, directory: Path) -> None:
        """Load the adapter in `directory` and activate it. Raises ConfigError if it does not fit the model."""
        import peft

        config = peft.PeftConfig.from_pretrained(str(directory))
        if depends_on_input_tokens(config):
            raise ConfigError(f"the adapter in {directory} changes the input, not the weights. Use a LoRA.")
        try:
            with TemporaryDirectory() as temporary_directory:
                self._load_adapter(
                    name, self._converter.convert_directory(directory, Path(temporary_directory))
                )
        except (ValueError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            raise ConfigError(
                f"the adapter in {directory} does not match it ({str(error)[:300]}). "
                "Use the base model that it was trained on."
            ) from error
        finally:
            self._active_name = ""  # Loading changes which adapters peft has enabled.
        self._peft_model.eval()
        self.activate(name)

    def retain(self, names: set[str | None]) -> None:
        """Delete every adapter but `names`, unless none would remain."""
        loaded_names = set(self._peft_model.peft_config) if self._peft_model is not None else set()
        for name in loaded_names - names if loaded_names & names else ():
            self._peft_model.delete_adapter(name)
            self._active_name = ""

    def activate(self, name: str | None) -> None:
        """Make forward passes use the adapter `name`, or none."""
        if name == self._active_name or self._peft_model is None:
            return
        tuner = self._peft_model.base_model
        if name is None:
            tuner.disable_adapter_layers()
        else:
            tuner.enable_adapter_layers()
            tuner.set_adapter(name, inference_mode=True)
        self._active_name = name

    def _load_adapter(self, name: str, directory: Path) -> None:
        import peft

        config = peft.PeftConfig.from_pretrained(str(directory))
        config.inference_mode = True
        if self._peft_model is None:
            self._peft_model = peft.PeftModel(self._model, config, name)
        elif name not in self._peft_model.peft_config:
            self._peft_model.add_adapter(name, config)
        report = self._peft_model.load_adapter(str(directory), name, torch_device="cpu")
        if keys := [*report.missing_keys, *report.unexpected_keys]:
            raise ValueError(f"{len(keys)} weights are missing or unexpected, such as {keys[0]}")
