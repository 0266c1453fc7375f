"""Models whose weights are loaded on the workers."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from blake3 import blake3

from insidellms_ray.engines.checkpoint_files import CheckpointFiles
from insidellms_ray.engines.contract import SamplingParams
from insidellms_ray.engines.quantization import get_method
from insidellms_ray.errors import ConfigError, ItemError, format_suggestion
from insidellms_ray.models.base import EngineModel
from insidellms_ray.models.checkpoint import Checkpoint, normalize_model_name

_DTYPES = {
    **{name: name for name in ("auto", "float32", "bfloat16", "float16")},
    "fp32": "float32",
    "float": "float32",
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
}
_ENGINE_VERSION = 2
"""Increment it with any change that alters replies, so that stored ones are not reused."""


class LocalModel(EngineModel):
    """A checkpoint and an optional adapter. No file is read until they are resolved.

    `model_name` may itself be an adapter, whose base is then the one that it names.
    """

    engine_name: str
    uses_gpu = True
    fingerprinted = True

    def __init__(
        self,
        model_name: str | os.PathLike[str],
        revision: str | None = None,
        dtype: str | None = "auto",
        adapter: str | os.PathLike[str] | None = None,
        chat_template: str | None = None,
        trust_remote_code: bool = False,
        token: str | None = None,
        max_length: int | None = None,
        name: str | None = None,
        generation: Mapping[str, Any] | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
    ) -> None:
        path_types = (str, os.PathLike)
        check_argument(
            model_name and isinstance(model_name, path_types), "model_name", "a Hub id or a directory"
        )
        check_argument(not adapter or isinstance(adapter, path_types), "adapter", "a Hub id or a directory")
        check_argument(
            tokenizer is None or isinstance(tokenizer, path_types),
            "tokenizer",
            "a Hub id or a directory, unless the model is in memory",
        )
        check_argument(isinstance(revision, str | None), "revision", "a branch, tag or commit, in quotes")
        check_argument(isinstance(token, str | None), "token", "a string")
        check_argument(isinstance(trust_remote_code, bool), "trust_remote_code", "true or false")
        check_argument(
            max_length is None or (isinstance(max_length, int) and max_length > 1),
            "max_length",
            "an integer above 1",
        )
        check_argument(
            chat_template is None or (isinstance(chat_template, str) and "{" in chat_template),
            "chat_template",
            "the text of a Jinja template; to turn it on or off, set it under `generation`",
        )
        dtype = str(dtype or "auto").removeprefix("torch.")
        if dtype not in _DTYPES:
            raise ConfigError(f"Unknown dtype {dtype!r}. {format_suggestion(dtype, set(_DTYPES.values()))}")
        label = os.fspath(model_name) + (f"+{os.fspath(adapter)}" if adapter else "")
        super().__init__(name or label, generation)
        try:
            SamplingParams.from_options(self.generation)
        except ItemError as error:
            raise ConfigError(str(error)) from None
        self.model_name = normalize_model_name(model_name)
        self.revision = revision
        self.dtype = _DTYPES[dtype]
        self.adapter = normalize_model_name(adapter) if adapter else None
        self.chat_template = chat_template
        self.trust_remote_code = trust_remote_code
        self.token = token
        self.max_length = max_length
        self.tokenizer = normalize_model_name(tokenizer) if tokenizer else None
        self._tokenizer_revision: str | None = None
        self._pinned: dict[tuple[str, str | None, bool], Checkpoint] = {}

    def resolve_checkpoints(self) -> tuple[Checkpoint, Checkpoint | None]:
        """Return the pinned checkpoints of the weights and of the adapter, if any. Raises ConfigError."""
        weights = self._resolve_checkpoint(self.model_name, self.revision)
        adapter = self._resolve_checkpoint(self.adapter, None) if self.adapter else None
        if adapter and not adapter.is_adapter:
            raise ConfigError(f"{adapter.source} is a whole model, not an adapter. Give it as `model_name`.")
        if weights.is_adapter and not adapter:
            adapter, config = weights, weights.read_json("adapter_config.json")
            if base := config.get("base_model_name_or_path"):
                weights = self._resolve_checkpoint(normalize_model_name(base), config.get("revision"))
        if weights.is_adapter:
            raise ConfigError(
                f"{weights.source} is an adapter. Give its base as `model_name`, and it as `adapter`."
            )
        return weights, adapter

    def resolve_tokenizer_checkpoint(self) -> Checkpoint:
        """Return the checkpoint that has the tokenizer: `tokenizer`, the adapter's, or else the base's."""
        if self.tokenizer:
            return self._resolve_checkpoint(self.tokenizer, self._tokenizer_revision, include_weights=False)
        weights, adapter = self.resolve_checkpoints()
        return adapter if adapter and adapter.has_tokenizer else weights

    def use_tokenizer_of(self, other: "LocalModel") -> None:
        """Tokenize with the files of `other`, and keep this model's chat template."""
        checkpoint = other.resolve_tokenizer_checkpoint()
        self.chat_template = self.resolve_chat_template()
        self.tokenizer, self._tokenizer_revision = checkpoint.source, checkpoint.version

    def resolve_dtype(self) -> str:
        return self.resolve_checkpoints()[0].read_dtype() if self.dtype == "auto" else self.dtype

    def resolve_chat_template(self) -> str | None:
        # An adapter's tokenizer lacks the template if the base keeps it with its processor.
        return (
            self.chat_template
            or self.resolve_tokenizer_checkpoint().read_chat_template()
            or self.resolve_checkpoints()[0].read_chat_template()
        )

    def resolve_quantization(self) -> Mapping[str, Any] | None:
        """Return the `quantization_config` that transformers applies at load, if any. Raises ConfigError."""
        return None

    def resolve_quantization_method(self) -> str | None:
        settings = self.resolve_quantization()
        return get_method(settings) if settings else self.resolve_checkpoints()[0].read_quantization_method()

    def get_divergence_skip_reason(self) -> str | None:
        """Return why transformers cannot reproduce this model's distributions, or None if it can."""
        return None

    def hash_vocabulary(self) -> str:
        return self.resolve_tokenizer_checkpoint().hash_vocabulary()

    def identity(self) -> Mapping[str, Any]:
        # A directory may have been written since the last run. A Hub commit stays pinned.
        self._pinned = {
            key: checkpoint for key, checkpoint in self._pinned.items() if not checkpoint.is_local
        }
        weights, adapter = self.resolve_checkpoints()
        template = self.resolve_chat_template()
        optional = {
            "quantization": self.resolve_quantization(),
            "tokenizer": self.tokenizer and self.resolve_tokenizer_checkpoint().get_identity(),
        }
        return {
            **{key: value for key, value in optional.items() if value},
            "engine": self.engine_name,
            "engine_version": _ENGINE_VERSION,
            "weights": weights.get_identity(),
            "adapter": adapter and adapter.get_identity(),
            "dtype": self.resolve_dtype(),
            "chat_template": template and blake3(template.encode()).hexdigest(),
            "max_length": self.max_length,
            "trust_remote_code": self.trust_remote_code,
        }

    def get_secrets(self) -> Sequence[str]:
        return [self.token] if self.token else []

    def resolve_files(self) -> CheckpointFiles:
        """Download or verify the pinned files on this worker. Raises ConfigError if they are unusable."""
        weights, adapter = self.resolve_checkpoints()
        tokenizer = self.resolve_tokenizer_checkpoint()
        # A GGUF file keeps only some of the EOS tokens of the model that it was converted from.
        eos_token_ids = weights.read_eos_token_ids() + (
            tokenizer.read_eos_token_ids() if weights.gguf_file else []
        )
        return CheckpointFiles(
            name=self.name,
            weights_directory=weights.fetch_directory(),
            weights_version=weights.get_weights_version(),
            adapter_directory=adapter.fetch_directory() if adapter else None,
            adapter_version=adapter.version if adapter else None,
            tokenizer_directory=tokenizer.fetch_directory(),
            dtype=self.resolve_dtype(),
            chat_template=self.resolve_chat_template(),
            eos_token_ids=tuple(eos_token_ids),
            max_length=self.max_length,
            trust_remote_code=self.trust_remote_code,
            quantization=self.resolve_quantization(),
            quantization_method=self.resolve_quantization_method(),
            gguf_file=weights.gguf_file,
            has_gguf_tokenizer=bool(tokenizer.gguf_file),
            gguf_rope_scaling=weights.gguf_metadata.rope_scaling if weights.gguf_metadata else None,
        )

    def _resolve_checkpoint(
        self, name: str, revision: str | None, include_weights: bool = True
    ) -> Checkpoint:
        if (key := (name, revision, include_weights)) not in self._pinned:
            self._pinned[key] = Checkpoint.resolve(
                name, revision, self.token, self.trust_remote_code, include_weights
            )
        return self._pinned[key]


def check_argument(is_valid: object, key: str, expected: str) -> None:
    if not is_valid:
        raise ConfigError(f"The model's `{key}` must be {expected}.")
