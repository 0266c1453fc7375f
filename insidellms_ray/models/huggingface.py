"""Models that run on the transformers engine, alone or as a pair."""

import os
import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from insidellms_ray.engines.checkpoint_files import CheckpointFiles
from insidellms_ray.engines.contract import Engine, Placement, Reply, Request
from insidellms_ray.engines.quantization import LIBRARIES, get_method, require_packages, resolve_quantization
from insidellms_ray.errors import ConfigError
from insidellms_ray.models.base import EngineModel
from insidellms_ray.models.checkpoint import Checkpoint
from insidellms_ray.models.in_memory import InMemoryCheckpoint
from insidellms_ray.models.local import LocalModel, check_argument


class _RegistryModel(EngineModel):
    """A model whose engine runs weights that a worker's ModelRegistry holds."""

    lockstep = True
    shared_engine_key: str | None = None
    """Puts the model in the pool of the other models with this key."""

    @abstractmethod
    def _get_local_models(self) -> Sequence[LocalModel]:
        """Return the models whose weights the engine runs."""

    @abstractmethod
    def _create_engine(self, registry: Any, *sources: Any) -> Any:
        """Return the engine, given the ModelSource of each local model."""

    def get_engine_key(self) -> str | None:
        return self.shared_engine_key

    def load(self, placement: Placement) -> Engine:
        sources = _create_sources(self._get_local_models())
        from insidellms_ray.engines.transformers.registry import ModelRegistry

        engine = self._create_engine(ModelRegistry(placement), *sources)
        engine.load()
        return engine

    def attach(self, engine: Any) -> Engine:
        sources = _create_sources(self._get_local_models())
        attached = self._create_engine(engine.registry, *sources)
        # Without room, its first request loads it, after earlier models have run.
        if len(sources) == 1 and (sources[0].is_transient or engine.registry.has_room()):
            attached.load()
        return attached


class HuggingFaceModel(_RegistryModel, LocalModel):
    """A causal language model on transformers. docs/engine.md describes the arguments.

    `model_name` may be a loaded model, and `tokenizer` is then its tokenizer. Neither is modified.
    """

    engine_name = "transformers"

    def __init__(
        self,
        model_name: Any,
        revision: str | None = None,
        dtype: str | None = "auto",
        device: str | int | None = "auto",
        adapter: str | os.PathLike[str] | None = None,
        chat_template: str | None = None,
        trust_remote_code: bool = False,
        token: str | None = None,
        max_length: int | None = None,
        name: str | None = None,
        temperature: float | None = None,
        max_tokens: int | None = None,
        max_new_tokens: int | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        tokenizer: Any = None,
        quantization: str | Mapping[str, Any] | None = None,
    ) -> None:
        generation = {
            "temperature": temperature,
            "max_tokens": max_tokens,
            "max_new_tokens": max_new_tokens,
            "top_p": top_p,
            "top_k": top_k,
        }
        self._loaded_model = self._loaded_tokenizer = None
        self.is_in_memory = hasattr(model_name, "named_parameters")
        if self.is_in_memory:
            check_argument(tokenizer is not None, "tokenizer", "given with an in-memory model")
            unsupported = {"revision": revision, "adapter": adapter, "quantization": quantization}
            for key, value in {**unsupported, "device": device not in ("auto", None)}.items():
                check_argument(not value, key, "omitted for an in-memory model, which runs as it is")
            self._loaded_model = model_name
            model_name = getattr(model_name, "name_or_path", None) or type(model_name).__name__
            tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # Of a multimodal processor.
            if hasattr(tokenizer, "get_vocab"):
                self._loaded_tokenizer, tokenizer = tokenizer, None
        super().__init__(
            model_name,
            revision=revision,
            dtype=dtype,
            adapter=adapter,
            chat_template=chat_template,
            trust_remote_code=trust_remote_code,
            token=token,
            max_length=max_length,
            name=name,
            generation=generation,
            tokenizer=tokenizer,
        )
        if isinstance(device, int):  # As in transformers' pipelines.
            device = "cpu" if device < 0 else f"cuda:{device}"
        self.device = str(device or "auto")
        is_valid_device = re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", self.device)
        check_argument(is_valid_device, "device", f"auto, cpu, mps, cuda or cuda:N, not {self.device!r}")
        self.uses_gpu = self.device not in ("cpu", "mps") and not self.is_in_memory
        check_argument(
            isinstance(quantization, str | None)
            or (isinstance(quantization, Mapping) and get_method(quantization)),
            "quantization",
            "a method such as nf4, or a transformers quantization config with `quant_method`",
        )
        self.quantization = quantization

    def resolve_checkpoints(self) -> tuple[Checkpoint, Checkpoint | None]:
        if not self.is_in_memory:
            return super().resolve_checkpoints()
        if (key := (self.model_name, None, True)) not in self._pinned:
            self._pinned[key] = InMemoryCheckpoint.pin(self.name, self._loaded_model, self._loaded_tokenizer)
        return self._pinned[key], None

    def resolve_quantization(self) -> Mapping[str, Any] | None:
        if not self.quantization:
            return None
        return resolve_quantization(
            self.quantization, self.resolve_checkpoints()[0].read_quantization_method()
        )

    def resolve_files(self) -> CheckpointFiles:
        files, (weights, _) = super().resolve_files(), self.resolve_checkpoints()
        return weights.bind_files(files) if isinstance(weights, InMemoryCheckpoint) else files

    def get_engine_key(self) -> str:
        """Models with the same base weights, such as several LoRAs, share a worker and one copy of them."""
        if self.shared_engine_key:
            return self.shared_engine_key
        version = self.resolve_checkpoints()[0].get_weights_version()
        return f"transformers/{version}/{self.resolve_dtype()}/{self.device}/{self.resolve_quantization()}"

    def send_request(self, request: Request) -> Reply:
        if self.is_in_memory:  # It may have been trained since the last call.
            self.refresh_identity()
        return super().send_request(request)

    def _get_local_models(self) -> Sequence[LocalModel]:
        return [self]

    def _create_engine(self, registry: Any, *sources: Any) -> Any:
        from insidellms_ray.engines.transformers.engine import TransformersEngine

        return TransformersEngine(registry, *sources)


class ModelPair(_RegistryModel):
    """Two models in one worker. It answers divergence requests, so that logits never leave the device."""

    fingerprinted = True

    def __init__(self, base: Any, derivative: Any, name: str | None = None) -> None:
        super().__init__(name or derivative.name)
        self.base, self.derivative = base, derivative
        self.uses_gpu = any(getattr(model, "uses_gpu", False) for model in (base, derivative))
        self.is_in_memory = any(getattr(model, "is_in_memory", False) for model in (base, derivative))

    def get_skip_reason(self) -> str | None:
        """Return why KL divergence cannot be measured between the two models, or None if it can."""
        for model in (self.base, self.derivative):
            if not isinstance(model, LocalModel):
                return f"{model.name} has no local weights, so its distributions cannot be read"
            if skip_reason := model.get_divergence_skip_reason():
                return skip_reason
        if self.base.hash_vocabulary() != self.derivative.hash_vocabulary():
            return "the two vocabularies differ, so their distributions are over different tokens"
        return None

    def identity(self) -> Mapping[str, Any]:
        if skip_reason := self.get_skip_reason():
            raise ConfigError(f"KL divergence cannot be measured: {skip_reason}.")
        return {"engine": "pair", "base": self.base.identity(), "derivative": self.derivative.identity()}

    def get_secrets(self) -> Sequence[str]:
        return [*self.base.get_secrets(), *self.derivative.get_secrets()]

    def share_pool(self) -> None:
        """Run both models and this pair on the same workers, so that each worker loads each model once."""
        if isinstance(self.base, HuggingFaceModel) and isinstance(self.derivative, HuggingFaceModel):
            self.shared_engine_key = self.derivative.shared_engine_key = self.base.get_engine_key()

    def _get_local_models(self) -> Sequence[LocalModel]:
        return [self.base, self.derivative]

    def _create_engine(self, registry: Any, *sources: Any) -> Any:
        from insidellms_ray.engines.transformers.pair_engine import PairEngine

        return PairEngine(registry, *sources)


def _create_sources(models: Sequence[LocalModel]) -> list[Any]:
    """Return the ModelSource of each model. Missing files and libraries are reported before the slow imports."""
    all_files = [model.resolve_files() for model in models]
    for method in filter(None, (files.quantization_method for files in all_files)):
        require_packages(method, LIBRARIES.get(method, ()))
    from insidellms_ray.engines.transformers.registry import ModelSource

    return [
        ModelSource(
            files,
            getattr(model, "device", "auto"),
            model.is_transient,
            model.resolve_tokenizer_checkpoint().hash_tokenizer() if model.is_transient else None,
        )
        for model, files in zip(models, all_files, strict=True)
    ]
