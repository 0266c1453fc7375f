"""The language model inside a multimodal checkpoint, and adapters that were trained under other module names.

One decoder is named `model`, `model.language_model` or `language_model.model`, depending on the class that
loads it and on the release of transformers. An adapter's keys have the names that it was trained under.
"""

import re
from pathlib import Path
from typing import Any, NamedTuple

_LANGUAGE_MODEL = "language_model"
_PEFT_PREFIX = "base_model.model."
_SAVED_DECODERS = (
    re.compile(r"(.*\blanguage_model(?:\.model)?)\.(?!lm_head\.)"),
    re.compile(r"(backbone)\."),  # In the remote code of Nemotron-H.
)
_SAVED_HEAD = re.compile(r"(.*\blm_head)\.")


class TextModules(NamedTuple):
    """The names of the decoder and of the output head in a model."""

    decoder: str
    head: str

    @classmethod
    def from_model(cls, model: Any) -> "TextModules":
        names = {module: name for name, module in model.named_modules()}
        embeddings = names.get(model.get_input_embeddings(), "")
        return cls(embeddings.rpartition(".")[0], names.get(model.get_output_embeddings(), "lm_head"))

    @classmethod
    def from_keys(cls, keys: list[str], default_decoder: str) -> "TextModules":
        matches = (pattern.match(key) for pattern in _SAVED_DECODERS for key in keys)
        decoder = next(filter(None, matches), None)
        head = next(filter(None, map(_SAVED_HEAD.match, keys)), None)
        return cls(decoder[1] if decoder else default_decoder, head[1] if head else "lm_head")

    @property
    def is_wrapped(self) -> bool:
        return _LANGUAGE_MODEL in self.decoder.split(".")

    def rename(self, name: str, target: "TextModules") -> str | None:
        """Return the name in `target` of a module or a tensor, or None if it belongs to another modality."""
        for prefix, target_prefix in ((self.head, target.head), (self.decoder, target.decoder)):
            if f"{name}.".startswith(f"{prefix}."):
                return target_prefix + name.removeprefix(prefix)
        return None if self.is_wrapped else name


def remove_encoders(model: Any) -> None:
    """Free the image and audio encoders of `model`, which a text prompt does not use."""
    encoders = {model.get_encoder(modality) for modality in ("image", "audio")}
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if child in encoders:
                setattr(parent, name, None)


class AdapterConverter:
    """Rewrites adapters for the module names of `model`, which must not have an adapter yet."""

    def __init__(self, model: Any) -> None:
        self._text_modules = TextModules.from_model(model)
        self._module_names = [name for name, _ in model.named_modules()]
        self._parameter_names = [name for name, _ in model.named_parameters()]

    def convert_directory(self, directory: Path, output_directory: Path) -> Path:
        """Return `directory` if its adapter needs no change, or else write one to `output_directory`.

        Tensors of image and audio encoders are dropped.
        """
        import peft
        from safetensors.torch import save_file

        weights = peft.load_peft_weights(str(directory), device="cpu")
        weights = {key.removeprefix(_PEFT_PREFIX): tensor for key, tensor in weights.items()}
        own = self._text_modules
        saved = TextModules.from_keys(list(weights), "model" if own.is_wrapped else own.decoder)
        if saved.decoder == own.decoder and not own.is_wrapped:
            return directory
        config = peft.PeftConfig.from_pretrained(str(directory))
        self._convert_config(config, saved)
        config.save_pretrained(str(output_directory))
        renamed = {
            _PEFT_PREFIX + name: tensor.contiguous()
            for key, tensor in weights.items()
            if (name := saved.rename(key, own))
        }
        save_file(renamed, output_directory / "adapter_model.safetensors")
        return output_directory

    def _convert_config(self, config: Any, saved: TextModules) -> None:
        """Replace each pattern over the saved names with the names that it selects in the model."""
        from peft.tuners.tuners_utils import check_target_module_exists

        def map_to_saved_names(names: list[str]) -> dict[str, str]:
            return {name: old for name in names if (old := self._text_modules.rename(name, saved))}

        modules, parameters = map(map_to_saved_names, (self._module_names, self._parameter_names))

        def select_names(pattern: str) -> list[str]:
            regex = re.compile(rf"(.*\.)?({pattern})")
            return [name for name, old in (modules | parameters).items() if regex.fullmatch(old)]

        if getattr(config, "target_modules", None):
            config.target_modules = [
                name for name, old in modules.items() if check_target_module_exists(config, old)
            ]
            config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
        for key in ("modules_to_save", "target_parameters"):
            if suffixes := getattr(config, key, None):
                setattr(config, key, select_names("|".join(map(re.escape, suffixes))) or None)
        for key in ("rank_pattern", "alpha_pattern"):
            if patterns := getattr(config, key, None):
                entries = reversed(patterns.items())  # peft uses the first pattern that matches.
                values = {name: value for pattern, value in entries for name in select_names(pattern)}
                setattr(config, key, values)
