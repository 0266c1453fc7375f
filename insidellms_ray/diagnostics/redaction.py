"""Detection of secrets in configs, and their removal from stored configs and error messages."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

MASK = "[secret]"
VARIABLE_REFERENCE = re.compile(r"\$\{(\w+)\}")

_SECRET_NAME = re.compile(
    r"(^|[_-])(apikey|key|token|secret|password|auth|authorization|credentials?)$", re.IGNORECASE
)
_CREDENTIAL_NAME = re.compile(
    r"(^|[_-])(api_?key|(access|secret)_key|(api|auth|access|hf)_token|password|authorization)$",
    re.IGNORECASE,
)
_URL_CREDENTIALS = re.compile(
    r"://([^/@\s]+)@|[?&][\w-]*(?:key|token|secret|password)=([^&\s]+)", re.IGNORECASE
)
_AUTHORIZATION_SCHEME = re.compile(r"^(bearer|basic) +", re.IGNORECASE)
_MIN_SUBSTRING_LENGTH = 4
"""Shorter secrets match as whole words only, so that the key `x` leaves `max_tokens` readable."""


def is_credential_name(name: str) -> bool:
    """Return whether an argument called `name` is certainly a credential, which a run id must not hash.

    Masking uses a wider pattern: `answer_key` is masked as a precaution, but it can change results.
    """
    return bool(_CREDENTIAL_NAME.search(name))


def find_secrets(config: Any, key: str = "") -> Iterator[str]:
    """Yield the secrets in `config`, which is the value of `key`, with `${NAME}` references expanded.

    Secrets are the values of keys and variables with names such as `api_key`, and the credentials in URLs.
    """
    if isinstance(config, Mapping):
        for child_key, child in config.items():
            yield from find_secrets(child, str(child_key))
    elif isinstance(config, list | tuple):
        for child in config:
            yield from find_secrets(child, key)
    elif isinstance(config, str):
        for variable in filter(_SECRET_NAME.search, VARIABLE_REFERENCE.findall(config)):
            yield os.environ.get(variable, "")
        value = VARIABLE_REFERENCE.sub(lambda match: os.environ.get(match[1], ""), config)
        if _SECRET_NAME.search(key):
            yield _AUTHORIZATION_SCHEME.sub("", value)
        for user_info, query_value in _URL_CREDENTIALS.findall(value):
            yield user_info or query_value
            yield unquote(user_info.partition(":")[2] or query_value)
    elif type(config) is int and is_credential_name(key):
        yield str(config)


def mask_secrets(config: Any, key: str = "") -> Any:
    """Return a copy of `config`, which is the value of `key`, with MASK in place of each literal secret."""
    if isinstance(config, Mapping):
        return {child_key: mask_secrets(child, str(child_key)) for child_key, child in config.items()}
    if isinstance(config, list | tuple):
        return [mask_secrets(child, key) for child in config]
    if _SECRET_NAME.search(key) and config is not None and not VARIABLE_REFERENCE.fullmatch(str(config)):
        return MASK
    if isinstance(config, str):
        return _URL_CREDENTIALS.sub(lambda match: match[0].replace(match[1] or match[2], MASK), config)
    return config


def redact_secrets(message: str, secrets: Iterable[str]) -> str:
    """Replace each secret in `message` with MASK, also where it is escaped by `repr`, JSON or a URL.

    This is for error messages. A short secret also matches ordinary text, so it would corrupt a reply.
    """
    spellings = {MASK}  # An existing mask matches itself, so redacting twice changes nothing.
    for secret in filter(None, map(str.strip, secrets)):
        url_encoded = quote(secret, safe="", errors="replace")
        spellings |= {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], url_encoded}
    patterns = (
        re.escape(text) if len(text) >= _MIN_SUBSTRING_LENGTH else rf"(?<![^\W_]){re.escape(text)}(?![^\W_])"
        for text in sorted(spellings, key=len, reverse=True)
    )
    return re.sub("|".join(patterns), MASK, message)
