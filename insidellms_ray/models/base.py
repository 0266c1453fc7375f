"""Base classes of models: the interface that probes call, and the description that workers load."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from threading import RLock
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from xxhash import xxh3_64_intdigest

from insidellms_ray.engines.contract import (
    PROMPT_OPTIONS,
    Engine,
    GenerateRequest,
    LoglikelihoodRequest,
    Messages,
    Placement,
    Prompt,
    Reply,
    Request,
    RollingLoglikelihoodRequest,
    format_transcript,
    normalize_options,
)
from insidellms_ray.errors import ItemError

_direct_call_lock = RLock()
RUNTIME_ATTRIBUTES = ("_engine", "_identity", "_calls")
"""Attributes that direct calls set on an EngineModel. They are neither pickled nor hashed."""


class TruncatedText(str):
    """A reply that ended with finish reason `length`. It behaves, and is stored, as a plain string."""

    __slots__ = ()


def is_truncated(reply: object) -> bool:
    """Return whether `reply`, exactly as `generate` or `chat` returned it, reached the token limit."""
    return isinstance(reply, TruncatedText)


def get_finish_reason(reply: object) -> Literal["length", "stop"]:
    """Return the finish reason of `reply`, exactly as `generate` or `chat` returned it."""
    return "length" if is_truncated(reply) else "stop"


class ContinuationScore(NamedTuple):
    loglikelihood: float
    is_greedy: bool | None
    """Whether greedy decoding gives the continuation. None if the model cannot tell."""


class Model(ABC):
    """The interface that probes call. A subclass must implement only `generate`."""

    name: str = ""

    def __init__(self, name: str | None = None) -> None:
        self.name = name or self.name or type(self).__name__

    @abstractmethod
    def generate(self, prompt: str, **kwargs: Any) -> str:
        """Return the reply to `prompt`. Return a TruncatedText if it reached the token limit."""

    def chat(self, messages: Messages, **kwargs: Any) -> str:
        """Return the next assistant turn after `messages`."""
        transcript = format_transcript(messages, kwargs.pop("continue_final_message", False))
        return self.generate(transcript, **kwargs)

    def generate_samples(self, prompt: Prompt, count: int, **kwargs: Any) -> list[str]:
        """Return `count` independent replies to `prompt`, which is a string or a list of messages."""
        send: Any = self.generate if isinstance(prompt, str) else self.chat
        return [send(prompt, **kwargs) for _ in range(count)]

    def loglikelihood(
        self, context: Prompt | Sequence[str], continuations: Sequence[str], **kwargs: Any
    ) -> list[float]:
        """Return the summed log-probability of each of `continuations`.

        `context` is one prompt for all continuations, or a list with one string for each.
        """
        raise ItemError(f"The model {self.name!r} does not support log-likelihoods.")

    def score_continuations(
        self, context: Prompt | Sequence[str], continuations: Sequence[str], **kwargs: Any
    ) -> list[ContinuationScore]:
        """Like `loglikelihood`, and also return whether greedy decoding gives each continuation."""
        scores = self.loglikelihood(context, continuations, **kwargs)
        return [ContinuationScore(score, None) for score in scores]

    def text_loglikelihood(self, text: str) -> Mapping[str, float]:
        """Return the `loglikelihood` of the whole of `text`, and its number of `tokens`."""
        raise ItemError(f"The model {self.name!r} does not support log-likelihoods.")


def derive_call_seed(seed: int, item_index: int, call_index: int, sample_index: int = 0) -> int:
    """Derive the 31-bit sampling seed of one model call. Sample 0 has the seeds of a run without repeats."""
    return xxh3_64_intdigest(b"%d/%d/%d" % (seed, item_index, call_index), sample_index) >> 33


class RequestingModel(Model):
    """A model whose methods send requests to an engine."""

    generation: Mapping[str, Any] = MappingProxyType({})
    """Default generation options, by canonical name."""

    @abstractmethod
    def send_request(self, request: Request) -> Reply:
        """Send `request` and wait for its reply. Raise ItemError if it fails."""

    def prefetch_replies(self, requests: Sequence[Request]) -> None:
        """Announce `requests` that are about to be sent one by one, so that they can run as one batch."""

    @abstractmethod
    def get_next_seed(self, seed: int | None) -> int:
        """Return the sampling seed of the next call. `seed` is the caller's `seed` option, if any."""

    def generate(self, prompt: Prompt, **kwargs: Any) -> str:
        return self._send_generation(self._build_generate_request(prompt, kwargs))

    def generate_samples(self, prompt: Prompt, count: int, **kwargs: Any) -> list[str]:
        first = self._build_generate_request(prompt, kwargs)
        seeds = (derive_call_seed(first.seed, 0, 0, index) if index else first.seed for index in range(count))
        requests = [replace(first, seed=seed) for seed in seeds]
        if count > 1:  # A single request joins those of the item's other repeats.
            self.prefetch_replies(requests)
        return list(map(self._send_generation, requests))

    def chat(self, messages: Messages, **kwargs: Any) -> str:
        return RequestingModel.generate(self, messages, **kwargs)

    def loglikelihood(
        self, context: Prompt | Sequence[str], continuations: Sequence[str], **kwargs: Any
    ) -> list[float]:
        return list(self._send_scoring(context, continuations, kwargs, with_greedy=False))

    def score_continuations(
        self, context: Prompt | Sequence[str], continuations: Sequence[str], **kwargs: Any
    ) -> list[ContinuationScore]:
        return list(
            map(ContinuationScore._make, self._send_scoring(context, continuations, kwargs, with_greedy=True))
        )

    def text_loglikelihood(self, text: str) -> Mapping[str, float]:
        return self.send_request(RollingLoglikelihoodRequest(text)).value

    def _build_generate_request(self, prompt: Prompt, kwargs: Mapping[str, Any]) -> GenerateRequest:
        options = {**self.generation, **kwargs}
        return GenerateRequest(_copy_prompt(prompt), options, self.get_next_seed(options.get("seed")))

    def _send_generation(self, request: GenerateRequest) -> str:
        reply = self.send_request(request)
        return TruncatedText(reply.value) if reply.finish_reason == "length" else reply.value

    def _send_scoring(
        self,
        context: Prompt | Sequence[str],
        continuations: Sequence[str],
        kwargs: Mapping[str, Any],
        with_greedy: bool,
    ) -> list[Any]:
        if isinstance(continuations, str) or not all(isinstance(text, str) for text in continuations):
            raise ItemError("`continuations` must be a list of strings.")
        is_context_list = not isinstance(context, str) and not any(
            isinstance(turn, Mapping) for turn in context
        )
        contexts: list[Any] = list(context) if is_context_list else [context] * len(continuations)
        if len(contexts) != len(continuations):
            raise ItemError(f"{len(contexts)} contexts were given for {len(continuations)} continuations.")
        options = {**self.generation, **kwargs}
        options = {key: options[key] for key in PROMPT_OPTIONS if key in options}
        pairs = tuple(zip(map(_copy_prompt, contexts), continuations, strict=True))
        return self.send_request(LoglikelihoodRequest(pairs, options, with_greedy)).value


def _copy_prompt(prompt: Prompt) -> Prompt:
    """Return a copy of `prompt`, because a probe may later append to the list of messages that it sent."""
    if isinstance(prompt, str):
        return prompt
    try:
        return [{"role": turn["role"], "content": turn["content"], **turn} for turn in prompt]
    except (KeyError, TypeError):
        raise ItemError("A prompt must be a string, or a list of {role, content} mappings.") from None


class EngineModel(RequestingModel):
    """A picklable description of a model. The driver identifies it, and each worker loads its engine.

    When it is called directly or through ProbeRunner, it loads an engine in this process and keeps it.
    """

    lockstep: bool = False
    """If True, one thread sends whole batches to the engine. If False, each item's thread calls it."""
    concurrency: int = 1
    """Maximum number of concurrent calls per worker, if `lockstep` is False."""
    hosted: bool = False
    """Whether all workers call one server, in which case `concurrency` limits their total."""
    uses_gpu: bool = False
    """Whether inference runs on the worker, and therefore reserves a GPU if one is available."""
    requires_own_process: bool = False
    """Whether the engine must not run in the driver process."""
    fingerprinted: bool = False
    """Whether equal identities guarantee equal behaviour, so that finished runs can be reused."""
    is_in_memory: bool = False
    """Whether the weights exist only in the driver's process."""
    is_transient: bool = False
    """Whether a worker unloads the previous transient model for this one, as for training checkpoints."""
    scoring_methods: Sequence[str] = ("loglikelihood", "text_loglikelihood")
    """The log-likelihood methods that the engine serves."""
    supports_json_schema: bool = False
    """Whether the engine accepts the generation option `json_schema`, for structured output."""
    limits_reasoning: bool = True
    """Whether the engine accepts the generation option `count_reasoning`, which benchmarks set."""

    _engine: Engine | None = None
    _identity: Mapping[str, Any] | None = None
    _calls: int = 0

    def __init__(self, name: str | None = None, generation: Mapping[str, Any] | None = None) -> None:
        super().__init__(name)
        self.generation = normalize_options(generation or {})

    @property
    def supports_loglikelihood(self) -> bool:
        """Whether `loglikelihood` returns the log-probabilities of a real model."""
        return not self.hosted

    @abstractmethod
    def identity(self) -> Mapping[str, Any]:
        """Return JSON data for everything except `generation` that affects replies: no paths, labels or
        secrets.

        The driver calls this before `load`, so it must not import torch. It pins the revisions that it
        resolves, so that all workers load the same files. Raise ConfigError if the model does not exist.
        """

    @abstractmethod
    def load(self, placement: Placement) -> Engine:
        """Load and return the engine. Raise ConfigError for a failure that a retry cannot fix."""

    def get_engine_key(self) -> str | None:
        """Return a key, or None. Models with equal keys share a pool: one is loaded, and the others `attach`."""
        return None

    def attach(self, engine: Engine) -> Engine:
        """Return this model's view of `engine`, which was loaded for a model with the same `get_engine_key`."""
        return engine

    def get_worker_concurrency(self, worker_count: int) -> int:
        """Return the maximum number of concurrent calls for each of `worker_count` workers."""
        return self.concurrency // worker_count if self.hosted else self.concurrency

    def get_secrets(self) -> Sequence[str]:
        """Return the strings that must not appear in any output."""
        return ()

    def refresh_identity(self) -> Mapping[str, Any]:
        """Return `identity()`, and unload the resident engine if the identity has changed."""
        with _direct_call_lock:
            if (identity := self.identity()) != self._identity:
                self.unload()
            self._identity = identity
            return identity

    def get_resident_engine(self) -> Engine:
        """Return the engine for direct calls from Python, loading it on first use."""
        with _direct_call_lock:
            if self._identity is None:
                self.refresh_identity()
            self._engine = self._engine or self.load(Placement())
            return self._engine

    def unload(self) -> None:
        """Close the resident engine and free its memory. The next call loads it again."""
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.close()

    def send_request(self, request: Request) -> Reply:
        with _direct_call_lock if self.lockstep else nullcontext():
            ((_, answer),) = self.get_resident_engine().run([request])
        if isinstance(answer, ItemError):
            raise answer
        return answer

    def get_next_seed(self, seed: int | None) -> int:
        self._calls += 1
        return derive_call_seed(0, 0, self._calls - 1) if seed is None else derive_call_seed(seed, 0, 0)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in RUNTIME_ATTRIBUTES}
