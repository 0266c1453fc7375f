"""The model that a probe receives. It answers calls from the cache or through the batcher, and records them."""

import json
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from insidellms_ray.engines.contract import (
    Answers,
    Engine,
    GenerateRequest,
    Prompt,
    Reply,
    Request,
    is_sampled,
)
from insidellms_ray.engines.reasoning import separate_reasoning
from insidellms_ray.errors import ItemError
from insidellms_ray.execution.batcher import Batcher, InFlightItem
from insidellms_ray.execution.blocks import ModelSpec
from insidellms_ray.execution.request_keys import compute_request_key, compute_seeded_key, derive_repeat_key
from insidellms_ray.models.base import RequestingModel, derive_call_seed
from insidellms_ray.store.replies import ReplyIndex, ReplyReader
from insidellms_ray.store.values import to_json_value

type Call = tuple[str, str, int | None, str, Reply]
"""An answered request: the prompt, the reply as text, the cache key, the kind of that text, and the reply."""


class LazyEngine(Engine):
    """Calls `load` on the first request, and raises the same error for every request if that failed."""

    def __init__(self, load: Callable[[], Engine]) -> None:
        self._load, self._lock = load, threading.Lock()
        self._engine: Engine | None = None
        self._load_error: Exception | None = None
        self.unaccounted_load_seconds = 0.0
        """The time that requests waited for `load`, which the worker subtracts from their cost."""

    def ensure_loaded(self, is_request_waiting: bool = False) -> Engine:
        with self._lock:
            if self._load_error:
                raise self._load_error
            if self._engine is None:
                start_time = time.monotonic()
                try:
                    self._engine = self._load()
                except Exception as error:
                    self._load_error = error
                    raise
                self.unaccounted_load_seconds = time.monotonic() - start_time if is_request_waiting else 0.0
            return self._engine

    def run(self, requests: Sequence[Request]) -> Answers:
        return (self._engine or self.ensure_loaded(is_request_waiting=True)).run(requests)

    def run_continuous(self, poll_requests: Callable[[], Sequence[Request]]) -> Answers:
        return (self._engine or self.ensure_loaded(is_request_waiting=True)).run_continuous(poll_requests)

    def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.close()


@dataclass(eq=False)
class ModelClient:
    """A worker's connection to one model, which accepts `max_concurrency` calls at once."""

    spec: ModelSpec
    engine: LazyEngine
    max_concurrency: int
    semaphore: threading.Semaphore | None = None

    def __post_init__(self) -> None:
        self.lockstep = self.spec.model.lockstep
        self.is_adapted = self.spec.original is not self.spec.model

    def limit_concurrency(self, thread_count: int) -> None:
        """Prepare for calls from `thread_count` threads."""
        needs_limit = thread_count > self.max_concurrency and not self.lockstep
        self.semaphore = threading.Semaphore(self.max_concurrency) if needs_limit else None


class CallLog:
    """Sends the requests of one item to its models, and records them for the item's row."""

    __slots__ = (
        *("_batcher", "_in_flight_item", "_reply_reader", "_replies_by_key", "_replayed_replies"),
        *("_prefetched_answers", "_first_sample_prompts", "sample_index", "sample_count"),
        *("item_index", "seed_count", "tokens_computed", "calls", "text_length"),
    )

    def __init__(
        self,
        batcher: Batcher[Any, Any],
        in_flight_item: InFlightItem,
        reply_reader: ReplyReader,
        item_index: int,
    ) -> None:
        self._batcher, self._in_flight_item, self._reply_reader = batcher, in_flight_item, reply_reader
        self._replies_by_key: dict[int, Reply] = {}
        self._replayed_replies: dict[int, Reply] | None = None
        self._prefetched_answers: dict[int, Reply | ItemError] = {}
        self._first_sample_prompts: dict[int, Prompt] = {}
        self.item_index, self.seed_count, self.tokens_computed = item_index, 0, 0
        self.sample_index, self.sample_count = 0, 1
        self.calls: list[Call] = []
        self.text_length = 0
        """The number of characters in `calls`."""

    def restart(self) -> None:
        """Prepare to run the item again. Requests that were already answered get the same replies."""
        self._replayed_replies, self._replies_by_key = self._replies_by_key, {}
        self.sample_index, self.seed_count, self.calls, self.text_length = 0, 0, [], 0

    def start_next_sample(self) -> None:
        """Prepare to run the probe once more on a repeated item."""
        self.sample_index, self.seed_count = self.sample_index + 1, 0
        self._batcher.record_progress()

    def is_common_prompt(self, prompt: Prompt) -> bool:
        """Return whether the item's later samples are expected to send `prompt` too, as their same call.

        That holds for the first call, which no reply has influenced, and for one on which two samples agree.
        """
        if not self.sample_index:
            self._first_sample_prompts[self.seed_count] = prompt
            return self.seed_count == 1
        return (
            self.sample_index == 1 < self.seed_count
            and self._first_sample_prompts.get(self.seed_count) == prompt
        )

    def prefetch_replies(
        self, client: ModelClient, reply_index: ReplyIndex | None, requests: Sequence[Request]
    ) -> None:
        """Send those of `requests` that have no reply yet as one batch, so that a shared prompt is prefilled once."""
        if not client.spec.model.fingerprinted:  # Servers and custom models take one request at a time.
            return
        missing = {
            key: request
            for request in requests
            if (key := compute_request_key(client.spec.digest, request)) not in self._prefetched_answers
            and key not in self._replies_by_key
            and self._find_reply(client.spec, reply_index, key, request) is None
        }
        if missing:
            self._prefetched_answers.update(
                zip(missing, self._call_engine(client, [*missing.values()]), strict=True)
            )

    def send_request(self, client: ModelClient, reply_index: ReplyIndex | None, request: Request) -> Reply:
        """Return the reply to `request`, from `reply_index` if it is there. Raises ItemError if it failed."""
        key = compute_request_key(client.spec.digest, request)
        # A model without a fingerprint may answer a repeated request differently, even without a temperature.
        while key in self._replies_by_key and not client.spec.model.fingerprinted:
            key = derive_repeat_key(key)
        reply = (
            self._prefetched_answers.pop(key, None)
            or self._find_reply(client.spec, reply_index, key, request)
            or self._call_engine(client, [request])[0]
        )
        if isinstance(reply, ItemError):
            # The probe may be written to catch the very exception that the user's model raised.
            raise reply.__cause__ if client.is_adapted and reply.__cause__ else reply
        self._replies_by_key[key] = reply

        value = reply.value
        if type(request) is GenerateRequest and isinstance(value, str):
            kind, text, is_lossless = "text", value, value.isascii() or _is_valid_unicode(value)
        else:  # A user's model can return any object.
            kind, text = "json", json.dumps(to_json_value(value))
            is_lossless = not client.is_adapted or repr(json.loads(text)) == repr(value)
        prompt = str(reply.prompt)
        self.calls.append((prompt, text, key if is_lossless else None, kind, reply))
        self.text_length += len(prompt) + len(text)
        return reply

    def _find_reply(
        self, spec: ModelSpec, reply_index: ReplyIndex | None, key: int, request: Request
    ) -> Reply | None:
        """Return the reply from before a restart, or else the cached one, if any."""
        if self._replayed_replies and key in self._replayed_replies:
            return self._replayed_replies[key]
        if reply_index is None:
            return None
        reply = self._reply_reader.get_reply(reply_index, key, self.item_index, from_any_item=spec.trusted)
        if reply is None and type(request) is GenerateRequest:
            key = compute_seeded_key(spec.digest, request)
            reply = self._reply_reader.get_reply(reply_index, key, self.item_index, from_any_item=False)
            if reply and reply.finish_reason == "length" and (reply.reasoning or not reply.value):
                return None  # That limit counted the reasoning.
            if reply and isinstance(reply.value, str):
                return separate_reasoning(
                    reply
                )  # Version 0.1 knew fewer formats, and counted no reasoning tokens.
        return reply

    def _call_engine(self, client: ModelClient, requests: Sequence[Request]) -> list[Reply | ItemError]:
        batcher, in_flight_item = self._batcher, self._in_flight_item
        if client.lockstep:
            answers = batcher.send_batched(in_flight_item, len(self.calls), client.engine, requests)
        elif client.semaphore is None:
            answers = batcher.send_directly(in_flight_item, client.engine, requests, client.is_adapted)
        else:
            with client.semaphore:
                answers = batcher.send_directly(in_flight_item, client.engine, requests, client.is_adapted)
        for answer in answers:
            if not isinstance(answer, ItemError):
                self.tokens_computed += answer.tokens_computed
        return answers


def _is_valid_unicode(text: str) -> bool:
    """Return whether `text` has no lone surrogates, which the store escapes."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


class ModelHandle(RequestingModel):
    """A proxy for a model during one item. Other attributes are read from the model itself."""

    def __init__(
        self,
        client: ModelClient,
        reply_index: ReplyIndex | None,
        generation: Mapping[str, Any],
        seed: int,
        call_log: CallLog,
    ) -> None:
        self._client, self._reply_index, self._seed, self._call_log = client, reply_index, seed, call_log
        self.generation = generation
        self.name = client.spec.model.name
        self.reasoning_token_count: int | None = None
        """The total over the replies so far, or None if none had reasoning."""

    def send_request(self, request: Request) -> Reply:
        call_log = self._call_log
        if (
            call_log.sample_count > 1
            and type(request) is GenerateRequest
            and call_log.is_common_prompt(request.prompt)
            and is_sampled(request.options)
        ):
            indices = range(call_log.sample_index, call_log.sample_count)
            seeds = (self._derive_seed(request.options.get("seed"), index) for index in indices)
            self.prefetch_replies([replace(request, seed=seed) for seed in seeds])
        reply = call_log.send_request(self._client, self._reply_index, request)
        if reply.reasoning_tokens is not None:
            self.reasoning_token_count = (self.reasoning_token_count or 0) + reply.reasoning_tokens
        return reply

    def prefetch_replies(self, requests: Sequence[Request]) -> None:
        self._call_log.prefetch_replies(self._client, self._reply_index, requests)

    def get_next_seed(self, seed: int | None) -> int:
        self._call_log.seed_count += 1
        return self._derive_seed(seed, self._call_log.sample_index)

    def _derive_seed(self, seed: int | None, sample_index: int) -> int:
        """Return the seed that the current call has in the sample `sample_index`."""
        call_log = self._call_log
        return derive_call_seed(
            self._seed if seed is None else seed, call_log.item_index, call_log.seed_count - 1, sample_index
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._client.spec.original, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> ModelHandle:
        return self
