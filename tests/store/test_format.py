"""Version 0.1.0 wrote the fixtures format-1 and format-1-diff. They are never regenerated."""

import json
import re
import shutil
from pathlib import Path

import pytest

from insidellms_ray import Results, run
from insidellms_ray.store.schema import ROW_SCHEMA
from insidellms_ray.store.values import Codec


@pytest.fixture
def output_directory(tmp_path):
    return shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "old")


def test_format_1_opens_with_all_rows_and_scores(output_directory):
    results = Results.open(output_directory)
    assert [(score.probe, score.n, score.errors, score.value) for score in results.runs] == [
        ("fixture", 4, 1, 2 / 3),
        ("multiple_choice", 1, 0, 1),
    ]
    first, _, failed, _, choice = results.table().to_pylist()
    assert (first["item_id"], first["cluster"], first["prompts"]) == ("first", "a", ["é0"])
    output = Codec().decode(first["output"], first["output_typed"])
    assert output == {"response": "[DummyModel] You said: é0", "span": (0, float("inf")), "score": 0}
    assert (failed["status"], failed["error"]) == ("error", "ValueError: a failed item")
    assert len(json.loads(choice["output"])["loglikelihoods"]) == 2


def test_format_1_can_be_reported_exported_compared_and_extended(output_directory, run_cli, read_rows):
    run_cli("report", output_directory)
    assert len(run_cli("export", output_directory, "-o", "-").stdout.splitlines()) == 5
    run_cli("diff", output_directory, output_directory)
    results = run(
        {"model": "dummy", "probe": "logic", "dataset": {"items": ["Why?"]}}, output_dir=output_directory
    )
    assert (len(results.manifest.earlier_runs), len(read_rows(output_directory))) == (2, 6)


def test_every_column_is_documented():
    page = (Path(__file__).parents[2] / "docs/results.md").read_text()
    assert set(ROW_SCHEMA.names) <= set(re.findall(r"`(\w+)`", page))
