"""The files of a model or an adapter, pinned to a Hub commit or to their content."""

import json
import math
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from blake3 import blake3

from insidellms_ray.engines.prompt_encoder import to_token_id_list
from insidellms_ray.engines.quantization import get_method
from insidellms_ray.errors import ConfigError
from insidellms_ray.models import gguf
from insidellms_ray.models.hub_files import download_hub_file, fetch_safetensors_header, list_hub_files

_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
# In the order in which transformers and peft search for them.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_VOCABULARY_FILES = ("tokenizer.json", "*.model", "*.tiktoken", "tekken.json", "vocab.*")
_TOKENIZER_FILES = (
    *(*_VOCABULARY_FILES, "tokenizer*", "chat_template.*"),
    *("special_tokens_map.json", "added_tokens.json", "merges.txt"),
)
_OTHER_FILES = (
    *(*_TOKENIZER_FILES, _CONFIG, _ADAPTER_CONFIG, "generation_config.json"),
    # vLLM reads these: ModelOpt, GPTQ and AWQ settings, and the processor of a multimodal model.
    *("hf_quant_config.json", "quantize_config.json", "quant_config.json", "*processor_config.json"),
)
_SAFETENSORS_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}

_FileStat = tuple[int, int, int, int]
"""The inode, size, mtime and ctime of a file."""


@dataclass(frozen=True)
class Checkpoint:
    """A pinned set of files. It is picklable, and reading it imports neither torch nor transformers."""

    source: str
    """A Hub id, or the absolute path of a directory."""
    version: str
    """The Hub commit, or the hash of the files."""
    files: tuple[str, ...]
    """The names of the files that an engine reads."""
    token: str | None = field(default=None, repr=False, compare=False)
    file_stats: tuple[_FileStat, ...] = field(default=(), repr=False, compare=False)

    @classmethod
    def resolve(
        cls,
        name: str,
        revision: str | None = None,
        token: str | None = None,
        include_code: bool = False,
        include_weights: bool = True,
    ) -> "Checkpoint":
        """Pin a result of `normalize_model_name`. `include_code` also pins Python files. Raises ConfigError."""
        with _convert_os_error(name):
            if not os.path.isabs(name):
                repo_id, selector = gguf.split_hub_name(name)
                checkpoint = cls(repo_id, *list_hub_files(repo_id, revision, token), token)
            else:
                is_gguf_file = name.endswith(gguf.SUFFIX) and os.path.isfile(name)
                directory, selector = os.path.split(name) if is_gguf_file else (name, None)
                if not os.path.isdir(directory):
                    raise ConfigError(
                        f"There is no model directory at {name}. Give the directory that contains {_CONFIG}, "
                        "a GGUF file, or a Hub id."
                    )
                file_names = tuple(entry.name for entry in os.scandir(directory) if entry.is_file())
                checkpoint = cls(directory, "", file_names)
            files = checkpoint._select_files(selector, include_code, include_weights)
            checkpoint = replace(checkpoint, files=files)
            if checkpoint.is_local:
                return replace(
                    checkpoint, file_stats=checkpoint._stat_files(), version=checkpoint._hash_content()
                )
            return checkpoint

    @property
    def is_local(self) -> bool:
        return os.path.isabs(self.source)

    @property
    def is_adapter(self) -> bool:
        return not (self.gguf_file or any(name in self.files for name in _WEIGHTS))

    @property
    def gguf_file(self) -> str | None:
        """The name of the checkpoint's only file, if it is in the GGUF format."""
        return self.files[0] if len(self.files) == 1 and self.files[0].endswith(gguf.SUFFIX) else None

    @cached_property
    def gguf_metadata(self) -> gguf.GGUFMetadata | None:
        return gguf.read_metadata(self._fetch_file(self.gguf_file), self.version) if self.gguf_file else None

    @property
    def has_tokenizer(self) -> bool:
        return bool(_filter_names(self.files, _VOCABULARY_FILES))

    def get_identity(self) -> dict[str, str]:
        if self.is_local:
            return {"content": self.version}
        return {"hub": self.source, "commit": self.version} | (
            {"file": self.gguf_file} if self.gguf_file else {}
        )

    def get_weights_version(self) -> str:
        """Return a string that differs between weights. One Hub commit can have several GGUF files."""
        return f"{self.version}/{self.gguf_file}" if self.gguf_file and not self.is_local else self.version

    def fetch_directory(self) -> Path:
        """Return the local directory that has exactly the pinned files, after any download."""
        if not self.is_local:
            (snapshot,) = {self._fetch_file(name).parent for name in self.files}
            return snapshot
        if not all(self._fetch_file(name).is_file() for name in self.files):
            raise ConfigError(
                f"This worker cannot see the model directory {self.source}. Put it at that path on every node, "
                "for example on a shared disk, or use a Hub id."
            )
        with _convert_os_error(self.source):
            has_changed = self._stat_files() != self.file_stats and self._hash_content() != self.version
        if has_changed:
            raise ConfigError(
                f"This worker's files in {self.source} differ from those that the run started with. "
                "Give every node the same files, and run again once they have stopped changing."
            )
        return Path(self.source)

    def read_json(self, name: str) -> dict[str, Any]:
        """Return the content of the JSON file `name`, or an empty dict if the checkpoint has no such file."""
        if name not in self.files:
            return {}
        try:
            return {**json.loads(self._fetch_file(name).read_bytes())}
        except ConfigError:
            raise
        except (OSError, ValueError, TypeError) as error:
            raise ConfigError(f"Cannot read {name} of {self.source}: {error}. Save it again.") from None

    def read_dtype(self) -> str:
        """Return the dtype that config.json names, or else the most common one in the first weights file."""
        sections = self._read_config_sections()
        dtypes = (section.get(key) for section in sections for key in ("dtype", "torch_dtype"))
        return next(filter(None, dtypes), None) or self._weights_dtype

    def read_chat_template(self) -> str | None:
        if self.gguf_metadata:
            return self.gguf_metadata.chat_template
        if "chat_template.jinja" in self.files:
            with _convert_os_error(self.source):
                return self._fetch_file("chat_template.jinja").read_text(encoding="utf-8")
        configs = map(
            self.read_json, ("tokenizer_config.json", "chat_template.json", "processor_config.json")
        )
        template = next(filter(None, (config.get("chat_template") for config in configs)), None)
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        return template

    def read_eos_token_ids(self) -> list[int]:
        if self.gguf_metadata:
            return self.gguf_metadata.eos_token_ids
        return to_token_id_list(self.read_json("generation_config.json").get("eos_token_id"))

    def read_quantization_method(self) -> str | None:
        if self.gguf_file:
            return "gguf"
        sections = self._read_config_sections()
        return next(
            filter(None, (get_method(item.get("quantization_config") or {}) for item in sections)), None
        )

    def _read_config_sections(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return config.json and its `text_config`, which a multimodal checkpoint has for its language model."""
        config = self.read_json(_CONFIG)
        return config, config.get("text_config") or {}

    def read_tokens(self) -> dict[int, str]:
        """Return the token of each id, or an empty dict if the vocabulary is not in a JSON or GGUF file."""
        if self.gguf_metadata:
            return self.gguf_metadata.tokens
        tokenizer = self.read_json("tokenizer.json")
        vocabulary = tokenizer.get("model", {}).get("vocab") or self.read_json("vocab.json")
        if isinstance(vocabulary, list):  # Unigram lists (token, score) in the order of the ids.
            tokens = {token_id: token for token_id, (token, _) in enumerate(vocabulary)}
        else:
            tokens = {token_id: token for token, token_id in vocabulary.items()}
        added = self.read_json("tokenizer_config.json").get("added_tokens_decoder", {})
        tokens |= {int(token_id): entry["content"] for token_id, entry in added.items()}
        tokens |= {entry["id"]: entry["content"] for entry in tokenizer.get("added_tokens", ())}
        return tokens if vocabulary else {}

    def hash_vocabulary(self) -> str:
        """Return a hash of the mapping from token ids to tokens."""
        if tokens := self.read_tokens():
            return blake3(json.dumps(sorted(tokens.items())).encode()).hexdigest()
        added = self.read_json("tokenizer_config.json").get("added_tokens_decoder", {})
        added_tokens = sorted((token_id, entry["content"]) for token_id, entry in added.items())
        return (
            self._hash_small_files(_VOCABULARY_FILES) + blake3(json.dumps(added_tokens).encode()).hexdigest()
        )

    def hash_tokenizer(self) -> str:
        """Return a hash of the files that define the tokenizer."""
        return self._hash_small_files((*_TOKENIZER_FILES, "*.py")) if self.has_tokenizer else self.version

    def _hash_small_files(self, patterns: Iterable[str]) -> str:
        digest = blake3()
        with _convert_os_error(self.source):
            for name in _filter_names(self.files, patterns):
                digest.update(name.encode() + b"\0" + self._fetch_file(name).read_bytes())
        return digest.hexdigest()

    @cached_property
    def _weights_dtype(self) -> str:
        element_counts: Counter[str] = Counter()
        for name in _filter_names(self.files, ["*.safetensors"])[:1]:
            for dtype, shape in self._read_tensor_types(name):
                if dtype in _SAFETENSORS_DTYPES:
                    element_counts[_SAFETENSORS_DTYPES[dtype]] += math.prod(shape)
        return max(element_counts, key=element_counts.__getitem__, default="float32")

    def _read_tensor_types(self, name: str) -> list[tuple[str, list[int]]]:
        """Return the dtype and shape of each tensor in a safetensors file."""
        from safetensors import SafetensorError, safe_open

        if not self.is_local and (
            header := fetch_safetensors_header(self.source, name, self.version, self.token)
        ):
            return [(tensor.dtype, tensor.shape) for tensor in header.tensors.values()]
        try:
            with safe_open(self._fetch_file(name), "numpy") as tensors:
                return [
                    (item.get_dtype(), item.get_shape()) for item in map(tensors.get_slice, tensors.keys())
                ]
        except (OSError, SafetensorError) as error:
            raise ConfigError(f"Cannot read {name} of {self.source}: {error}. Save it again.") from None

    def _select_files(
        self, selector: str | None, include_code: bool, include_weights: bool
    ) -> tuple[str, ...]:
        """Return the subset of `files` that an engine reads. `selector` picks a GGUF file. Raises ConfigError."""
        other_files = _filter_names(self.files, (*_OTHER_FILES, "*.py") if include_code else _OTHER_FILES)
        if not include_weights:
            if not self.has_tokenizer:
                raise ConfigError(f"{self.source} has no tokenizer. Give a directory with tokenizer.json.")
            return tuple(sorted(other_files))
        weights = []
        for config, names in ((_CONFIG, _WEIGHTS), (_ADAPTER_CONFIG, _ADAPTER_WEIGHTS)):
            if config in self.files:
                weights += [name for name in names if name in self.files][:1]
        if selector or (not weights and _filter_names(self.files, [f"*{gguf.SUFFIX}"])):
            return (gguf.select_file(self.source, self.files, selector),)
        if not weights:
            raise ConfigError(
                f"{self.source} lacks a model's files: {_CONFIG} with {_WEIGHTS[0]} or {_WEIGHTS[2]}, or a "
                "peft adapter. Give a directory that save_pretrained() wrote, or a Hub model in transformers "
                "format. Offline, its weights must be in the cache."
            )
        if weights[0].endswith(".index.json"):
            weights += self.read_json(weights[0]).get("weight_map", {}).values()
        if missing := sorted(set(weights) - set(self.files)):
            raise ConfigError(f"{self.source} lacks the weights {missing[0]}. Copy or download it again.")
        return tuple(sorted({*weights, *other_files}))

    def _fetch_file(self, name: str) -> Path:
        """Return the local path of the file `name`, which is downloaded if it is not in the cache."""
        if self.is_local:
            return Path(self.source, name)
        return download_hub_file(self.source, name, self.version, self.token)

    def _stat_files(self) -> tuple[_FileStat, ...]:
        """Programs cannot set ctime, so this detects a write that preserves the size and mtime."""
        stats = (self._fetch_file(name).stat() for name in self.files)
        return tuple((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats)

    def _hash_content(self) -> str:
        digest = blake3()
        for name, file_stat in zip(self.files, self._stat_files(), strict=True):
            # Timestamps are coarse, so a recent file can change again without a new ctime. Do not cache it.
            cacheable = time.time_ns() - file_stat[-1] > 3e9
            hasher = _hash_file if cacheable else _hash_file.__wrapped__
            digest.update(name.encode() + b"\0" + hasher(self._fetch_file(name), file_stat))
        return digest.hexdigest()


def normalize_model_name(name: str | os.PathLike[str]) -> str:
    """Return an absolute path if `name` is a directory or cannot be a Hub id, and otherwise the Hub id."""
    text = os.path.expanduser(name)
    repo_id, _ = gguf.split_hub_name(text)
    is_file = repo_id.endswith(gguf.SUFFIX) or (text.endswith(gguf.SUFFIX) and os.path.isfile(text))
    is_path = (
        not isinstance(name, str) or text.startswith(".") or repo_id.count("/") > 1 or os.path.isdir(text)
    )
    return os.path.abspath(text) if is_file or is_path else text


@contextmanager
def _convert_os_error(source: str) -> Iterator[None]:
    """A training run can delete a checkpoint at any time."""
    try:
        yield
    except OSError as error:
        raise ConfigError(f"Cannot read the files of {source}: {error}") from None


@cache
def _hash_file(path: Path, file_stat: _FileStat) -> bytes:
    """Return the hash of a file. `file_stat` is only part of the cache key."""
    try:
        return blake3(max_threads=blake3.AUTO).update_mmap(path).digest()
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error}. Check its permissions.") from None


def _filter_names(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]
