"""Models behind an HTTP API: OpenAI, OpenAI-compatible servers and Anthropic."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar
from urllib.parse import urlsplit

from insidellms_ray.diagnostics.redaction import find_secrets
from insidellms_ray.engines.contract import Engine, Placement, SamplingParams
from insidellms_ray.engines.hosted import (
    AnthropicEngine,
    EndpointConfig,
    HostedEngine,
    OpenAIEngine,
    OpenRouterEngine,
)
from insidellms_ray.engines.vllm_server import VLLMServerEngine
from insidellms_ray.errors import ConfigError, ItemError
from insidellms_ray.models.base import EngineModel


class HostedModel(EngineModel):
    """A model on a server. The driver reads the key and the URL, so workers need no environment variables.

    `timeout` is in seconds, for one attempt. `concurrency` limits the requests in flight over all workers.
    A vendor's environment variables are sent only to the vendor, or to the URL in `base_url_variable`.
    """

    hosted = True
    scoring_methods: Sequence[str] = ()
    supports_json_schema = True
    engine_class: ClassVar[type[HostedEngine]] = OpenAIEngine
    vendor_domain: ClassVar[str] = ""
    """The domain of the vendor's own service, which requires a key."""
    default_base_url: ClassVar[str] = ""
    default_path: ClassVar[str] = ""
    """Appended to a `base_url` that has no path."""
    api_key_variable: ClassVar[str]
    base_url_variable: ClassVar[str] = ""
    headers_variable: ClassVar[str] = ""
    """The SDK's variable for extra headers. Empty for a type that uses another vendor's SDK."""

    def __init__(
        self,
        model_name: str,
        api_key: str | None = None,
        base_url: str | None = None,
        timeout: float = 300,
        max_retries: int = 6,
        concurrency: int = 8,
        temperature: float | None = None,
        max_tokens: int | None = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(model_name, str) or not model_name.strip():
            raise ConfigError(f"`model_name` must be the model's name on its server, not {model_name!r}.")
        super().__init__(name or model_name, {"temperature": temperature, "max_tokens": max_tokens})
        try:
            SamplingParams.from_options(self.generation)
        except ItemError as error:
            raise ConfigError(str(error)) from None
        if type(timeout) not in (int, float) or not 0 < timeout <= 86_400:
            raise ConfigError(f"`timeout` must be above 0 and at most 86400 seconds, not {timeout!r}.")
        for argument, value, minimum in (("max_retries", max_retries, 0), ("concurrency", concurrency, 1)):
            if type(value) is not int or not minimum <= value <= 1000:
                raise ConfigError(f"`{argument}` must be an integer from {minimum} to 1000, not {value!r}.")

        self.model_name = model_name
        self.concurrency = concurrency
        environment_url = os.environ.get(self.base_url_variable) or self.default_base_url
        url = _normalize_base_url(base_url or environment_url, self.default_path)
        trusted = self._is_vendor_url(url)
        with suppress(ConfigError):  # An invalid variable does not matter if `base_url` overrides it.
            trusted = trusted or url == _normalize_base_url(environment_url, self.default_path)
        if trusted:
            api_key = api_key or os.environ.get(self.api_key_variable)
            hint = f"Set {self.api_key_variable} or `api_key`."
        else:
            hint = f"Set `api_key`: {self.api_key_variable} is not sent to this `base_url`."
        self._endpoint = EndpointConfig(
            model_name=model_name,
            base_url=url,
            api_key=_normalize_api_key(api_key or ""),
            api_key_hint=hint,
            send_environment_headers=trusted and bool(self.headers_variable),
            timeout=timeout,
            max_retries=max_retries,
        )

    @property
    def base_url(self) -> str:
        return self._endpoint.base_url

    def identity(self) -> Mapping[str, Any]:
        if not self._endpoint.api_key and self._is_vendor_url(self.base_url):
            raise ConfigError(f"The model {self.name!r} needs an API key. {self._endpoint.api_key_hint}")
        return {"engine": self.engine_class.sdk_name, "model": self.model_name, "base_url": self.base_url}

    def get_secrets(self) -> Sequence[str]:
        lines = (line.partition(":") for line in os.environ.get(self.headers_variable, "").splitlines())
        headers = {name.strip(): value.strip() for name, _, value in lines}
        return list(filter(None, [self._endpoint.api_key, *find_secrets(headers)]))

    def load(self, placement: Placement) -> Engine:
        return self.engine_class(self._endpoint)

    def _is_vendor_url(self, url: str) -> bool:
        """Subdomains count, because regional endpoints such as eu.api.openai.com are the vendor's."""
        parts = urlsplit(url)
        in_domain = bool(self.vendor_domain) and f".{parts.hostname}".endswith(f".{self.vendor_domain}")
        return in_domain and parts.scheme == "https"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model_name!r}, base_url={self.base_url!r})"


class OpenAIModel(HostedModel):
    """A model of OpenAI or, with `base_url`, of any OpenAI-compatible server."""

    vendor_domain = "api.openai.com"
    default_base_url = "https://api.openai.com/v1"
    api_key_variable = "OPENAI_API_KEY"
    base_url_variable = "OPENAI_BASE_URL"
    headers_variable = "OPENAI_CUSTOM_HEADERS"


class OpenRouterModel(HostedModel):
    """A model behind OpenRouter."""

    engine_class = OpenRouterEngine
    vendor_domain = "openrouter.ai"
    default_base_url = "https://openrouter.ai/api/v1"
    api_key_variable = "OPENROUTER_API_KEY"


class OllamaModel(HostedModel):
    """A model served by Ollama."""

    vendor_domain = "ollama.com"
    default_base_url = "http://localhost:11434/v1"
    default_path = "/v1"
    api_key_variable = "OLLAMA_API_KEY"


class VLLMServerModel(HostedModel):
    """A model behind `vllm serve`."""

    engine_class = VLLMServerEngine
    scoring_methods = ("loglikelihood",)
    default_path = "/v1"
    api_key_variable = "VLLM_API_KEY"


class AnthropicModel(HostedModel):
    """A model behind Anthropic's Messages API."""

    engine_class = AnthropicEngine
    vendor_domain = "api.anthropic.com"
    default_base_url = "https://api.anthropic.com"
    api_key_variable = "ANTHROPIC_API_KEY"
    base_url_variable = "ANTHROPIC_BASE_URL"
    headers_variable = "ANTHROPIC_CUSTOM_HEADERS"


def _normalize_base_url(url: str, default_path: str) -> str:
    """Return `url` without a trailing slash. Errors do not quote it, because it may contain a secret."""
    try:
        parts = urlsplit(str(url).strip())
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ConfigError("`base_url` must be a URL such as http://localhost:8000/v1.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ConfigError(
            "`base_url` is stored with the results, so it may contain no password or query. Use `api_key`."
        )
    return parts._replace(path=parts.path.rstrip("/") or default_path).geturl()


def _normalize_api_key(key: str) -> str:
    """Return `key` stripped. An invalid header value is rejected here, because HTTP clients would quote it."""
    if not isinstance(key, str) or not (key.isascii() and key.strip().isprintable()):
        raise ConfigError("The API key must be one line of ASCII text. In YAML, put it in quotes.")
    return key.strip()
