import json
from urllib.parse import quote

import pytest

from insidellms_ray.diagnostics.redaction import find_secrets, mask_secrets, redact_secrets


@pytest.mark.parametrize("secret", ["x", "42", "abc", "secret", "a\\b\"c'd", "p@ss/w+rd", "sk-" + "0" * 40])
@pytest.mark.parametrize("encode", [str, repr, json.dumps, lambda text: quote(text, safe="")])
def test_secret_of_any_length_is_redacted_in_each_encoding(secret, encode):
    message = redact_secrets(f"max_tokens=1420, key={encode(secret)}", [secret, ""])
    assert message.replace("'", "").replace('"', "") == "max_tokens=1420, key=[secret]"
    assert redact_secrets(message, [secret]) == message


def test_secret_that_contains_another_is_redacted_completely():
    assert redact_secrets("abcd-efgh", ["abcd", "abcd-efgh"]) == "[secret]"


def test_find_secrets_reads_keys_variables_headers_and_urls(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "t1")
    config = {
        "models": [{"api_key": "k1", "password": 1234, "note": "uses ${MY_TOKEN}", "max_tokens": 5}],
        "headers": {"Authorization": "Bearer b1"},
        "url": "s3://user:p%2F1@bucket/path?access_token=q1",
    }
    assert set(find_secrets(config)) == {"k1", "1234", "t1", "b1", "user:p%2F1", "p/1", "q1"}


def test_mask_secrets_keeps_variable_references():
    config = {"api_key": "k", "token": "${HF_TOKEN}", "urls": ["s3://user:p@bucket"], "max_tokens": 5}
    assert mask_secrets(config) == config | {"api_key": "[secret]", "urls": ["s3://[secret]@bucket"]}
