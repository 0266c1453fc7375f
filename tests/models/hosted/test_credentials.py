"""Which servers receive a vendor's environment variables, and where a key must not appear."""

import pickle

import pytest

from insidellms_ray.errors import ConfigError, ItemError

CANARY = "from-environment"
VARIABLES = [
    *("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_WEBHOOK_SECRET"),
    *("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_WORKSPACE_ID", "ANTHROPIC_ORGANIZATION_ID"),
    *("OPENROUTER_API_KEY", "OLLAMA_API_KEY", "VLLM_API_KEY"),
]


@pytest.fixture
def vendor_environment(monkeypatch):
    for name in VARIABLES:
        monkeypatch.setenv(name, f"{CANARY}-{name}")
    for name in ("OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS"):
        monkeypatch.setenv(name, f"X-Gateway-Token: {CANARY}-{name}\nUser-Agent: {CANARY}")


@pytest.mark.parametrize("explicit_key", [None, "explicit-key"])
@pytest.mark.parametrize("model_type", ["openai", "anthropic", "openrouter", "ollama", "vllm"])
def test_other_base_url_receives_no_vendor_variables(
    make_model, server, vendor_environment, monkeypatch, model_type, explicit_key
):
    for prefix in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{prefix}_BASE_URL", f"{server.url}/other-route")
        monkeypatch.setenv(f"{prefix}_CUSTOM_HEADERS", f"X-Token: {CANARY}\nAuthorization: Bearer {CANARY}")
    assert make_model(model_type, api_key=explicit_key).generate("Hi") == "Hello."
    assert CANARY not in "".join(server.request_headers)
    assert f"Bearer {explicit_key or 'no-key'}" in server.request_headers[-1]


@pytest.mark.parametrize("repeat_url", [False, True])
def test_base_url_variable_receives_only_its_vendors_variables(
    make_model, server, vendor_environment, monkeypatch, vendor, repeat_url
):
    monkeypatch.setenv(f"{vendor.upper()}_BASE_URL", f"{server.url}/")
    make_model(vendor, api_key=None, base_url=server.url if repeat_url else None).generate("Hi")
    headers = server.request_headers[-1]
    assert f"{vendor.upper()}_API_KEY" in headers and f"{vendor.upper()}_CUSTOM_HEADERS" in headers
    assert ("OPENAI_ORG_ID" in headers, "ANTHROPIC_" in headers) == (vendor == "openai", vendor != "openai")


def test_redirect_to_other_server_carries_no_credentials(
    make_model, server, start_server, vendor_environment, monkeypatch, vendor
):
    target = start_server()
    path = "/v1/messages" if vendor == "anthropic" else "/chat/completions"
    server.set_responses((307, {}, {"Location": target.url + path}))
    monkeypatch.setenv(f"{vendor.upper()}_BASE_URL", server.url)
    assert make_model(vendor, api_key=None).generate("Hi") == "Hello."
    assert CANARY not in "".join(target.request_headers)


@pytest.mark.parametrize(
    ("model_type", "base_url", "reads_variable"),
    [
        ("openai", None, True),
        ("openai", "https://eu.api.openai.com/v1", True),
        ("openai", "http://api.openai.com/v1", False),
        ("openai", "https://api.openai.com.example/v1", False),
        ("anthropic", None, True),
        ("anthropic", "https://openrouter.ai/api", False),
        ("openrouter", None, True),
        ("ollama", None, True),
        ("ollama", "https://ollama.com", True),
    ],
)
def test_key_variable_is_read_only_for_vendor_urls(
    make_model, monkeypatch, model_type, base_url, reads_variable
):
    """The constructor opens no connection."""
    monkeypatch.setenv(f"{model_type.upper()}_API_KEY", CANARY)
    assert make_model(model_type, api_key=None, base_url=base_url).get_secrets() == [CANARY] * reads_variable


@pytest.mark.parametrize("model_type", ["openai", "anthropic", "openrouter"])
def test_vendor_url_requires_key(make_model, model_type):
    with pytest.raises(ConfigError, match=f"Set {model_type.upper()}_API_KEY"):
        make_model(model_type, api_key=None, base_url=None).identity()


def test_rejected_key_error_says_that_variable_was_not_sent(make_model, server, vendor_environment):
    server.set_responses((401, {"error": {"message": "No key."}}))
    with pytest.raises(ConfigError, match="Set `api_key`: OPENAI_API_KEY is not sent"):
        make_model(api_key=None).generate("Hi")


def test_key_is_read_on_driver_and_is_not_in_identity_or_repr(make_model, server, monkeypatch, api_key):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", f"{api_key}\n")
    model = make_model(api_key=None)
    monkeypatch.delenv("OPENAI_API_KEY")
    pickle.loads(pickle.dumps(model)).generate("Hi")
    assert f"Bearer {api_key}" in server.request_headers[-1]
    assert model.get_secrets() == [api_key]
    assert api_key not in f"{model.identity()} {model!r} {vars(model)}"
    assert model.identity() == make_model(api_key="other", concurrency=2, timeout=5).identity()


@pytest.mark.parametrize("api_key", ["7", "k9", "quota", "it's\\me"])
def test_short_key_is_redacted_from_errors_but_not_from_replies(make_model, server, vendor, api_key):
    server.set_responses((400, {"error": {"message": f"Invalid for {api_key}."}}), f"It is {api_key}.")
    model = make_model(vendor)
    with pytest.raises(ItemError, match=r"Invalid for \[secret\]\."):
        model.generate("Hi")
    assert model.generate("Hi") == f"It is {api_key}."


def test_long_key_is_redacted_from_replies(make_model, server, vendor, api_key):
    server.set_responses(f"Your key is {api_key}.")
    assert make_model(vendor).generate("Hi") == "Your key is [secret]."
