"""Adapt a user-defined model object to the engine interface."""

from collections.abc import Mapping, Sequence
from typing import Any

from insidellms_ray.engines.contract import (
    Answers,
    Engine,
    GenerateRequest,
    LoglikelihoodRequest,
    Placement,
    Reply,
    Request,
    RollingLoglikelihoodRequest,
    format_transcript,
)
from insidellms_ray.engines.reasoning import separate_reasoning
from insidellms_ray.errors import ConfigError, EngineError, ItemError
from insidellms_ray.models.base import EngineModel, Model, is_truncated
from insidellms_ray.types import ResultStatus

_METHODS = ("generate", "chat", "loglikelihood", "score_continuations", "text_loglikelihood")


class AdaptedModel(EngineModel):
    """Calls the methods of `target`, serially unless it has a `concurrency` attribute above 1."""

    def __init__(self, target: Any, identity: Mapping[str, Any]) -> None:
        super().__init__(getattr(target, "name", None) or type(target).__name__)
        self.target, self._target_identity = target, identity
        self.concurrency = getattr(target, "concurrency", 1)
        self.hosted = isinstance(target, EngineModel) and target.hosted
        self.limits_reasoning = isinstance(target, EngineModel) and target.limits_reasoning
        self.scoring_methods = [
            name for name in EngineModel.scoring_methods if _implements_method(target, name)
        ]

    def identity(self) -> Mapping[str, Any]:
        return self._target_identity

    def load(self, placement: Placement) -> Engine:
        return _AdapterEngine(self.target)

    def get_secrets(self) -> Sequence[str]:
        return self.target.get_secrets() if isinstance(self.target, EngineModel) else ()


def needs_adapting(model: object) -> bool:
    """Return False only for an EngineModel that overrides none of the call methods.

    Raise ConfigError if `model` has no `generate` method.
    """
    if not callable(getattr(model, "generate", None)):
        raise ConfigError(f"A model needs a `generate(prompt)` method, and {type(model).__name__} has none.")
    return not isinstance(model, EngineModel) or not all(_is_inherited(model, name) for name in _METHODS)


def _is_inherited(model: object, name: str, base: type = EngineModel) -> bool:
    """Return whether the method `name` of `model` is that of `base`."""
    return getattr(getattr(model, name, None), "__func__", None) is getattr(base, name)


def _implements_method(model: Any, name: str) -> bool:
    """Return whether `model` serves the log-likelihood method `name`, rather than raising ItemError."""
    names = [name, "score_continuations"] if name == "loglikelihood" else [name]
    return any(
        name in model.scoring_methods
        if _is_inherited(model, candidate)
        else not _is_inherited(model, candidate, Model)
        for candidate in names
        if hasattr(model, candidate)
    )


class _AdapterEngine(Engine):
    def __init__(self, target: Any) -> None:
        self._target = target

    def run(self, requests: Sequence[Request]) -> Answers:
        for index, request in enumerate(requests):
            try:
                yield index, self._handle_request(request)
            except (ConfigError, EngineError):
                raise
            except Exception as error:
                yield index, convert_to_item_error(error)

    def _get_method(self, name: str) -> Any:
        """Return the target's method `name`, or Model's default implementation bound to the target."""
        target, method = self._target, getattr(self._target, name, None)
        if (
            name == "score_continuations"
            and _is_inherited(target, name)
            and not _is_inherited(target, "loglikelihood")
        ):
            method = None  # It would bypass the override.
        return method or getattr(Model, name).__get__(target)

    def _handle_request(self, request: Request) -> Reply:
        match request:
            case GenerateRequest(str(prompt), options):
                return _build_text_reply(self._target.generate(prompt, **options), prompt)
            case GenerateRequest(messages, options):
                text = self._get_method("chat")(messages, **options)
                return _build_text_reply(text, format_transcript(messages))  # type: ignore[arg-type]
            case LoglikelihoodRequest(pairs, options, with_greedy):
                score = self._get_method("score_continuations" if with_greedy else "loglikelihood")
                first_context = pairs[0][0] if pairs else ""
                if all(context == first_context for context, _ in pairs):
                    values = score(first_context, [text for _, text in pairs], **options)
                else:
                    values = [score(context, [text], **options)[0] for context, text in pairs]
                return Reply(
                    [[float(value), None if flag is None else bool(flag)] for value, flag in values]
                    if with_greedy
                    else list(map(float, values)),
                    first_context if isinstance(first_context, str) else format_transcript(first_context),
                )
            case RollingLoglikelihoodRequest(text):
                return Reply(self._get_method("text_loglikelihood")(text), text)
        raise ItemError("A custom model does not support KL divergence, which requires token distributions.")


def _build_text_reply(text: Any, prompt: str) -> Reply:
    reply = Reply(str(text), prompt, finish_reason="length") if is_truncated(text) else Reply(text, prompt)
    return separate_reasoning(reply) if isinstance(text, str) else reply


def convert_to_item_error(error: BaseException) -> ItemError:
    """Wrap an exception from user code in an ItemError, with status `timeout` for a TimeoutError."""
    if isinstance(error, ItemError):
        return error
    status = ResultStatus.TIMEOUT if isinstance(error, TimeoutError) else ResultStatus.ERROR
    item_error = ItemError(f"{type(error).__name__}: {error}", status)
    item_error.__cause__ = error
    return item_error
