import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from insidellms_ray.config.limits import MAX_YAML_BYTES
from insidellms_ray.config.sources import BenchmarkEntry, DatasetConfig, GenerationSection
from insidellms_ray.config.validation import validate_model
from insidellms_ray.config.yaml_file import read_yaml
from insidellms_ray.errors import ConfigError


@pytest.fixture(scope="module")
def parse_yaml(tmp_path_factory):
    path = tmp_path_factory.mktemp("yaml") / "config.yaml"

    def parse_content(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_yaml(path)

    return parse_content


@pytest.mark.parametrize(
    "text",
    [
        "no",
        "on",
        "Yes",
        "007",
        "1.10",
        "12:30",
        "2024-01-02",
        "1e3",
        "0x1F",
        "1_000",
        "+4",
        ".5",
        "NULL",
        "4",
        "1.5",
    ],
)
def test_inline_value_prints_as_written(parse_yaml, text):
    (item,) = parse_yaml(f"dataset:\n  items:\n    - expected: {text}\n      args: [{text}]")["dataset"][
        "items"
    ]
    assert str(item["expected"]) == str(item["args"][0]) == text


def test_settings_are_parsed_as_numbers_and_booleans(parse_yaml):
    config = parse_yaml(
        "generation: {temperature: 0.70, top_p: 1e-3, stop: [1.10, no]}\n"
        "args: {trust_remote_code: true, revision: 12e3456, canned_response: no}\n"
        "dataset: {ratio: 0.50, items: [{min_words: 50}]}"
    )
    assert config == {
        "generation": {"temperature": 0.7, "top_p": 0.001, "stop": ["1.10", "no"]},
        "args": {"trust_remote_code": True, "revision": "12e3456", "canned_response": "no"},
        "dataset": {"ratio": 0.5, "items": [{"min_words": 50}]},
    }


def test_schema_converts_strings_to_field_types(parse_yaml):
    entry = validate_model(
        BenchmarkEntry, parse_yaml("{name: 1.10, chat_template: no, sample: 1_000}"), "config.yaml"
    )
    assert (entry.name, entry.chat_template, entry.sample) == ("1.10", False, 1000)


def test_quoted_generation_settings_are_converted(parse_yaml):
    content = parse_yaml('generation: {truncate: "false", max_tokens: "8", temperature: "0.5", stop: "1"}')
    expected = {"truncate": False, "max_new_tokens": 8, "temperature": 0.5, "stop": "1"}
    assert validate_model(GenerationSection, content, "config.yaml").generation == expected


def test_bom_and_crlf_do_not_change_the_content(parse_yaml):
    text = "a: |\n  café\n  b\nc: &c {d: 1, e: 2}\nf: {<<: *c, e: 3}\n"
    assert parse_yaml("\ufeff" + text.replace("\n", "\r\n")) == yaml.safe_load(text)


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40))
ALIAS_CHAIN = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(100))
INVALID_DOCUMENTS = {
    "a: 1\nb: 2\na: 3": "line 3: duplicate key 'a'",
    "a:\n\tb: 1": "line 2.*tab",
    "a: 1\napi_key: SECRET: x": "line 2",
    'a: "SECRET\nb: 1': "from line 1",
    "args: {trust_remote_code: no}": "ambiguous",
    "a: !!python/object/apply:os.getcwd []": "tags are not supported",
    "a: {{ question }}": "Quote a value",
    "```yaml\na: 1\n```": "line 1.*Markdown fence",
    "a: 1\nb:\xa0SECRET\nc: 3": "line 2.*no-break space",
    "items:\n  - question:\xa0Why?": "line 2.*no-break space",
    "items: [{expected:\xa04}]": "line 1.*no-break space",
    "a: 1\n---\nb: 2": "single document",
    "a: &a [*a]": "recursive alias",
    "a: 1\nb: \x00": "line 2.*UTF-8",
    "a: café".encode("cp1252"): "not UTF-8",
    "[" * 100 + "]" * 100: "64 levels",
    "[" * 100_000: "nesting",
    ALIAS_CHAIN: "64 levels",
    ALIAS_BOMB: "aliases expanded",
    f"a: &a {'x' * 100_000}\nb: [{'*a,' * 1000}]": "aliases expanded",
    "#" * (MAX_YAML_BYTES + 1): "16 MiB",
}


@pytest.mark.parametrize(("content", "message"), INVALID_DOCUMENTS.items(), ids=range(len(INVALID_DOCUMENTS)))
def test_invalid_yaml_is_rejected_with_its_line(parse_yaml, content, message):
    with pytest.raises(ConfigError, match=f"config.yaml.*{message}") as caught:
        parse_yaml(content)
    assert "SECRET" not in str(caught.value)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9).map(lambda x: round(x, 3)) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=8), inner, max_size=4),
    max_leaves=10,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(VALUES)
def test_dumped_items_round_trip(parse_yaml, value):
    assert json.dumps(parse_yaml(yaml.safe_dump({"items": value}, sort_keys=False))) == json.dumps(
        {"items": value}
    )


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*"a1:-[]{}&*!|>'\"#?,% \t\n", ": ", "<<", "&a ", "*a", "!!int ", "é"])))
def test_arbitrary_text_is_parsed_or_raises_config_error(parse_yaml, pieces):
    try:
        json.dumps(parse_yaml("".join(pieces)))
    except ConfigError as error:
        assert "config.yaml, line" in str(error)


class Config(GenerationSection):
    dataset: DatasetConfig | None = None
    benchmarks: list[str | BenchmarkEntry] = []


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"datset": {}}, "config.yaml: unknown key 'datset'. Did you mean 'dataset'"),
        (
            {"benchmarks": [{"name": "a", "subset": "SECRET"}]},
            r"benchmarks\[0\]: unknown key 'subset'.*'subsets'",
        ),
        (
            {"benchmarks": [{"name": "a", "sample": "SECRET"}]},
            r"benchmarks\[0\].sample: should be a valid integer",
        ),
        ({"dataset": {"format": "csv", "pth": "SECRET"}}, "dataset: unknown key 'pth'. Did you mean 'path'"),
        ({"dataset": {"format": "csv"}}, "dataset: the format csv needs `path`"),
        ({"dataset": {"path": "a.jsonl", "split": "test"}}, "`split` does not apply"),
        ({"dataset": {"path": "a.xlsx"}}, "set `format`"),
        ({"api_key:SECRET": None}, "unknown key 'api_key:...'"),
        ({"generation": {"truncate": "SECRET"}}, "generation: `truncate`: should be a valid boolean"),
        (None, "expected a mapping.*empty"),
        (["SECRET"], "expected a mapping"),
    ],
)
def test_validation_error_names_the_key_and_omits_the_value(data, message):
    with pytest.raises(ConfigError, match=message) as caught:
        validate_model(Config, data, "config.yaml")
    assert "SECRET" not in str(caught.value)
    assert caught.value.__context__ is None
