"""The reader: order, batch size, and missing, duplicate and foreign rows."""

import logging
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from insidellms_ray import ConfigError, Results, run
from insidellms_ray.errors import StoreError
from insidellms_ray.store import parts
from insidellms_ray.store.directory import OutputDirectory
from insidellms_ray.store.parts import ComputeCost, RunParts
from insidellms_ray.store.schema import ROW_SCHEMA

READERS = [
    ("report", "results"),
    ("export", "results"),
    ("export", "results", "-o", "-"),
    ("diff", "intact", "results"),
    ("diff", "results", "intact", "--fail-on-regressions"),
    ("diff", "results", "results", "--fail-on-any-difference"),
]


@pytest.fixture
def part_paths(write_dummy_config, tmp_path, monkeypatch):
    """Store a run of 12 items in `results`, one row to a part, and a copy in `intact`. Returns the parts."""
    monkeypatch.setattr(parts, "MAX_BATCH_BYTES", 1)
    run(write_dummy_config())
    shutil.copytree(tmp_path / "results", tmp_path / "intact")
    return sorted(tmp_path.glob("results/results/*/*.parquet"))


@pytest.mark.parametrize("deleted", [slice(0, 1), slice(5, 8), slice(0, 12)])
def test_missing_rows_are_exit_3_until_a_rerun_repairs_them(deleted, part_paths, invoke, read_rows):
    for path in part_paths[deleted]:
        path.unlink()
    missing_count = len(part_paths[deleted])
    for command in READERS[:-1]:
        assert f"{missing_count} of 12" in invoke(*command, code=3)
    results = Results.open("results")
    assert (results.runs[0].missing, results.runs[0].value) == (missing_count, None)
    assert not results.build_summary()["complete"]
    assert "Incomplete" in Path("results/report.html").read_text()

    invoke("run", "config.yaml")
    assert read_rows("results") == read_rows("intact")
    assert Results.open("results").runs[0].value == 0.5
    invoke("diff", "intact", "results", "--fail-on-any-difference")


def test_table_warns_of_missing_rows_and_refuses_rows_deleted_after_opening(part_paths, tmp_path, caplog):
    opened_earlier = Results.open(tmp_path / "results")
    part_paths[3].unlink()
    with pytest.raises(StoreError, match="were deleted"):
        opened_earlier.table()
    logger = logging.getLogger("insidellms_ray.store.results")
    logger.addHandler(caplog.handler)  # A command that ran in this process has disabled propagation.
    assert Results.open(tmp_path / "results").table().num_rows == 11
    logger.removeHandler(caplog.handler)
    assert "1 of 12 rows are missing" in caplog.text


@pytest.mark.parametrize("copy_name", ["{stem} (1).parquet", "Copy of {stem}.parquet"])
def test_every_command_names_a_duplicate_part_and_changes_nothing(
    copy_name, part_paths, invoke, read_tree, tmp_path
):
    original = part_paths[2]
    copy = shutil.copy(original, original.with_name(copy_name.format(stem=original.stem)))
    part_paths[7].unlink()  # The total number of rows is then correct.
    expected = read_tree(tmp_path)
    for command in (*READERS, ("run", "config.yaml"), ("validate", "config.yaml")):
        output = invoke(*command, code=2)
        assert copy.name in output and original.name in output
    with pytest.raises(ConfigError, match="item 2 is stored more than once"):
        Results.open("results")
    assert read_tree(tmp_path) == expected


def test_a_renamed_part_is_read_in_order_and_hidden_files_are_skipped(part_paths, tmp_path):
    part_paths[0].rename(part_paths[0].with_name("restored.parquet"))
    part_paths[1].with_name(f"._{part_paths[1].name}").write_text("resource fork")
    results = Results.open(tmp_path / "results")
    assert (results.table()["index"].to_pylist(), results.problems()) == (list(range(12)), [])


def test_a_foreign_parquet_file_is_named(part_paths, invoke):
    foreign_path = part_paths[0].with_name("foreign.parquet")
    out_of_range = pq.ParquetFile(part_paths[0]).read().set_column(2, "index", pa.array([12]))
    for table in (pa.table({"x": [1]}), out_of_range):
        pq.write_table(table, foreign_path)
        for command in (("report", "results"), ("run", "config.yaml")):
            assert "foreign.parquet" in invoke(*command, code=2)


def test_a_reused_run_is_read_under_its_current_labels(write_dummy_config):
    for label in ("first", "second"):
        results = run(write_dummy_config(model={"type": "dummy", "name": label}))
    assert results.runs[0].reused and set(results.table()["model"].to_pylist()) == {"second"}


def test_overlapping_parts_are_merged_in_batches_of_bounded_size(monkeypatch):
    monkeypatch.setattr(parts, "MAX_BATCH_BYTES", 5000)
    run_parts = RunParts(OutputDirectory(None), "id")
    for indexes in np.split(np.random.default_rng(0).permutation(120), 4):
        rows = [
            {"index": index, "status": "error" if index % 7 == 0 else "success", "output": "x" * 10 * index}
            for index in indexes
        ]
        run_parts.append(pa.Table.from_pylist(rows, ROW_SCHEMA), ComputeCost(1.0, 10))
    batches = list(run_parts.iter_batches())
    assert pa.concat_tables(batches)["index"].to_pylist() == list(range(120))
    assert max(batch.nbytes for batch in batches) <= 5000
    counts = run_parts.count_rows(120)
    assert (len(counts.succeeded_indexes), counts.error_count, counts.cost) == (102, 18, ComputeCost(4.0, 40))
