"""Hugging Face Hub requests that models and datasets share."""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any

from insidellms_ray.diagnostics.verbosity import is_verbose
from insidellms_ray.errors import ConfigError

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10
_MAX_ATTEMPTS = 4
_MAX_RETRY_AFTER_SECONDS = 60
_COMMIT_HASH = re.compile("[0-9a-f]{40}")


def fetch_repo_info(
    repo_id: str, revision: str | None, token: str | None = None, repo_type: str = "model"
) -> Any:
    """Return the ModelInfo or DatasetInfo of a revision, or None if the caller should use the cache.

    The cache is used if HF_HUB_OFFLINE is set or no connection can be opened. A transient failure is retried
    and then raises ConfigError, because the cached commit may be outdated, unless `revision` is a commit
    hash. Permanent failures, such as RepositoryNotFoundError and HFValidationError, propagate.
    """
    import httpx2
    from huggingface_hub import HfApi, errors

    for attempt in count(1):
        delay = 2 ** (attempt - 1)
        try:
            with silence_hub_output():
                return HfApi(token=token).repo_info(
                    repo_id, revision=revision, repo_type=repo_type, timeout=_TIMEOUT_SECONDS
                )
        except errors.OfflineModeIsEnabled:
            return None
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError):
            log.warning("Cannot connect to the Hub. Using the cache for %s, which may be outdated.", repo_id)
            return None
        except httpx2.TransportError as error:
            failure = type(error).__name__
        except errors.HfHubHTTPError as error:
            if not is_transient_status(error.response.status_code):
                raise
            failure = f"HTTP {error.response.status_code}"
            if (retry_after := error.response.headers.get("retry-after", "")).isdecimal():
                delay = int(retry_after)
        if attempt == _MAX_ATTEMPTS or delay > _MAX_RETRY_AFTER_SECONDS:
            break
        log.info("The Hub request for %s failed (%s). Retrying in %d s.", repo_id, failure, delay)
        time.sleep(delay)
    if _COMMIT_HASH.fullmatch(revision or ""):
        return None
    raise ConfigError(
        f"Cannot resolve revision {revision or 'main'!r} of the {repo_type} {repo_id!r}: the Hub request "
        f"failed with {failure} (attempts: {attempt}). Try again later, set HF_TOKEN for a higher rate limit, "
        "or set HF_HUB_OFFLINE=1 to use the cached commit."
    )


def is_transient_status(status_code: int) -> bool:
    return status_code in (408, 429) or status_code >= 500


@contextmanager
def silence_hub_output() -> Iterator[None]:
    """Hide huggingface_hub's warnings and progress bars unless verbose. Restore its settings on exit."""
    from huggingface_hub import utils

    with ExitStack() as stack:
        if not is_verbose():
            stack.callback(utils.logging.set_verbosity, utils.logging.get_verbosity())
            utils.logging.set_verbosity_error()
            if not utils.are_progress_bars_disabled():
                stack.callback(utils.enable_progress_bars)
                utils.disable_progress_bars()
        yield
