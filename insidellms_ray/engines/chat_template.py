"""Applies a chat template reproducibly, and without losing system messages."""

from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any

from insidellms_ray.engines.contract import Messages, SamplingParams
from insidellms_ray.errors import ItemError

TEMPLATE_DATE = datetime(2024, 7, 26)
"""The date that a template sees, so that a run sends the same prompts on any day."""


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: str) -> None:
        self._tokenizer, self._source = tokenizer, _pin_template_date(source)
        self._keeps_system_text = lru_cache(256)(self._check_system_text)

    def render(self, messages: Messages, settings: SamplingParams) -> str:
        """Return the prompt for the next assistant turn. Raises ItemError if the template rejects `messages`."""
        try:
            roles = tuple(message["role"] for message in messages)
            if "system" in roles and not self._keeps_system_text(roles):
                messages = _merge_system_messages(messages)
            return self._apply_template(
                messages, settings.continue_final_message, **settings.template_variables
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise ItemError(f"The chat template rejected these messages: {error}") from None

    def _apply_template(self, messages: Messages, is_continued: bool = False, /, **variables: Any) -> str:
        return self._tokenizer.apply_chat_template(
            list(messages),
            chat_template=self._source,
            add_generation_prompt=not is_continued,
            continue_final_message=is_continued,
            tokenize=False,
            **variables,
        )

    def _check_system_text(self, roles: tuple[str, ...]) -> bool:
        """Return whether a conversation with these `roles` renders, with all its system messages."""
        messages = [{"role": role, "content": f"marker{index}marker"} for index, role in enumerate(roles)]
        with suppress(Exception):
            text = self._apply_template(messages)
            return all(message["content"] in text for message in messages if message["role"] == "system")
        return False


def _merge_system_messages(messages: Messages) -> Messages:
    """Prepend each system message to the next user message, or append it to the conversation if none follows."""
    merged: list[Any] = []
    system_texts: list[str] = []
    for message in messages:
        if message["role"] == "system":
            system_texts += filter(None, [message["content"]])
        elif message["role"] == "user" and system_texts:
            merged.append({**message, "content": "\n\n".join([*system_texts, message["content"]])})
            system_texts = []
        else:
            merged.append(message)
    if system_texts:
        previous = [merged.pop()["content"]] if merged and merged[-1]["role"] == "user" else []
        merged.append({"role": "user", "content": "\n\n".join([*previous, *system_texts])})
    return merged


def _pin_template_date(source: str) -> str:
    """Shadow `strftime_now` with a macro, since transformers passes no functions to a template."""
    if "strftime_now" not in source:
        return source
    codes = [f"%{code}" for code in (*"aAbBcCdDeFhHIjmMpRSTuUVwWxXyYzZ", "-d", "-m", "-H", "-I")]
    filters = "".join(f"|replace('{code}', '{TEMPLATE_DATE.strftime(code)}')" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source
