import datetime
import decimal
import hashlib
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from insidellms_ray.config.limits import MAX_ROW_BYTES
from insidellms_ray.config.sources import DatasetConfig
from insidellms_ray.datasets.loaders import load_jsonl_dataset
from insidellms_ray.datasets.sources import open_dataset
from insidellms_ray.errors import ConfigError
from insidellms_ray.registry import dataset_registry

deterministic = settings(derandomize=True, database=None, deadline=None, max_examples=200)


def load_items(directory, limit=None, **options):
    return [item for _, item in open_dataset(DatasetConfig(**options), directory, None, limit).read()]


@pytest.fixture(scope="module")
def read_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("files")

    def read_content(name, content, **options):
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_items(directory, path=name, **options)

    return read_content


INVALID_FILES = [
    ("a.jsonl", '{}\n"' + "x" * MAX_ROW_BYTES, "line 2: the row is over the limit"),
    ("a.jsonl", "{}\n\n{'a': 1}\n", "line 3: not valid JSON"),
    ("a.jsonl", '{"a": 1, "a": 2}', "duplicate key"),
    ("a.jsonl", '[{"a": 1}, {"a": 2}]\n', "one JSON array"),
    ("a.jsonl", '{"a":' * 65 + "1" + "}" * 65, "64 levels"),
    ("a.jsonl", "[" * 100_000, "line 1"),
    ("a.parquet", "a,b\n", "cannot be read as Parquet"),
]


@pytest.mark.parametrize(("name", "content", "message"), INVALID_FILES, ids=range(len(INVALID_FILES)))
def test_invalid_file_is_rejected_with_the_cause(read_file, name, content, message):
    with pytest.raises(ConfigError, match=f"{name}.*{message}"):
        read_file(name, content)


def test_jsonl_preserves_values_and_skips_blank_lines(read_file):
    rows = read_file("a.JSONL", '\ufeff{"n": 123456789012345678901234567890}\r\n\r\n"a\u2028b"\n')
    assert rows == [{"n": 123456789012345678901234567890}, "a\u2028b"]


@deterministic
@given(st.lists(st.dictionaries(st.text(), st.text() | st.integers() | st.none()) | st.text(), min_size=1))
def test_jsonl_round_trips(read_file, read_rows):
    assert (
        read_file("a.jsonl", "\n".join(json.dumps(row, ensure_ascii=False) for row in read_rows)) == read_rows
    )


@deterministic
@given(
    st.sampled_from(["a.csv", "a.jsonl"]),
    st.text('ab1 ,;\t\r\n"{}[]:\\', max_size=40) | st.binary(max_size=20),
)
def test_arbitrary_content_is_read_or_raises_config_error(read_file, name, content):
    try:
        assert read_file(name, content)
    except ConfigError as error:
        assert name in str(error)


def test_parquet_rows_contain_only_json_values(tmp_path):
    columns = {
        "Prompt": ["a"],
        "day": [datetime.date(2024, 1, 2)],
        "price": [decimal.Decimal("1.10")],
        "ids": [[1]],
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    expected = [{"Prompt": "a", "day": "2024-01-02", "price": "1.10", "ids": [1]}]
    assert load_items(tmp_path, path="a.parquet") == expected


def test_field_lookup_ignores_case_and_prefers_an_exact_match(tmp_path):
    (row,) = load_items(tmp_path, items=[{" Prompt": 1, "PROMPT": 2, "prompt ": 3}])
    assert (row["prompt"], row["PROMPT"], row.get("Prompt"), row.get("other", 4)) == (1, 2, 1, 4)
    assert "prompt" in row and "other" not in row and 1 not in row


def test_smaller_limit_applies_and_later_lines_are_not_parsed(tmp_path):
    (tmp_path / "a.jsonl").write_text("1\n2\n3\ninvalid\n")
    assert load_items(tmp_path, 2, path="a.jsonl", max_examples=3) == [1, 2]
    assert load_jsonl_dataset(tmp_path / "a.jsonl", max_examples=1) == [1]
    assert load_items(tmp_path, 3, items=["a", "b", "c"], max_examples=1) == ["a"]


def test_stale_hash_is_rejected_with_both_hashes(read_file):
    old_hash, new_hash = (f"sha256:{hashlib.sha256(text).hexdigest()}" for text in (b'"a"', b'"b"'))
    assert read_file("a.jsonl", '"a"', dataset_hash=old_hash) == ["a"]
    with pytest.raises(ConfigError, match=f"{new_hash}.*{old_hash}"):
        read_file("a.jsonl", '"b"', dataset_hash=old_hash)


def test_missing_file_error_suggests_a_similar_name(tmp_path):
    (tmp_path / "test.jsonl").write_text("1")
    with pytest.raises(ConfigError, match=r"does not exist. Did you mean 'test.jsonl'"):
        load_items(tmp_path, path="tset.jsonl")


def test_registered_loader_receives_the_resolved_path_and_extra_keys(tmp_path, request):
    def load_words(path, separator="|"):
        with open(path) as file:
            yield from ({"Prompt": word} for word in file.read().split(separator))

    dataset_registry.register("words", load_words)
    request.addfinalizer(lambda: dataset_registry.unregister("words"))
    (tmp_path / "a.xyz").write_text("a/b/c")
    rows = load_items(tmp_path, 2, format="words", path="a.xyz", separator="/")
    assert [row["prompt"] for row in rows] == ["a", "b"]
    with pytest.raises(ConfigError, match="no argument 'seperator'"):
        load_items(tmp_path, format="words", path="a.xyz", seperator="/")
    with pytest.raises(ConfigError, match="'words' failed"):
        load_items(tmp_path, format="words", path="b.xyz")
    with pytest.raises(ConfigError, match="Did you mean 'jsonl'"):
        load_items(tmp_path, format="jsnol", path="a.xyz")
