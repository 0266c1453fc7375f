"""No command changes or deletes a file that this package did not write."""

import json
import shutil
from pathlib import Path

import pytest

from insidellms_ray import ConfigError, run
from insidellms_ray.audit.api import write_reports

USER_FILES = {
    "report.md": "### Findings\n\nbase → tuned\n\nMy own notes.\n",
    "report.html": "<!doctype html><title>Mine</title>",
    "report.json": '{"format": 1, "metrics": []}',
    "summary.json": '{"runs": []}',
}


@pytest.mark.parametrize("name", USER_FILES)
def test_run_validate_and_diff_refuse_a_directory_with_a_user_file(
    name, invoke, write_dummy_config, read_tree, tmp_path
):
    invoke("run", write_dummy_config(), "--output-dir", "stored")
    user_file = tmp_path / "results" / name
    user_file.parent.mkdir()
    user_file.write_text(USER_FILES[name])
    for command in ("run config.yaml", "validate config.yaml", "diff stored stored --out results"):
        assert str(user_file) in invoke(*command.split(), code=2)
    assert read_tree(user_file.parent) == {user_file: USER_FILES[name].encode()}


def test_a_user_file_beside_a_manifest_is_kept(invoke, write_dummy_config, read_tree, tmp_path):
    results = run(write_dummy_config())
    (tmp_path / "results/report.html").write_text(USER_FILES["report.html"])
    expected = read_tree(tmp_path / "results")
    for command in (("run", "config.yaml"), ("report", results.directory.location)):
        assert "report.html was not written by" in invoke(*command, code=2)
    assert read_tree(tmp_path / "results") == expected


def test_own_reports_are_replaced_until_the_user_edits_them(invoke, write_dummy_config, tmp_path):
    invoke("run", write_dummy_config())
    for _ in range(2):
        invoke("diff", "results", "results", "--out", "diff")
    report = tmp_path / "diff/report.md"
    edited = report.read_text().replace("\n\n", "\n\nA note.\n\n", 1)
    report.write_text(edited)
    assert "has been edited" in invoke("diff", "results", "results", "--out", "diff", code=2)
    with pytest.raises(ConfigError, match=r"report\.md"):
        write_reports(json.loads((tmp_path / "diff/report.json").read_text()), "diff")
    assert report.read_text() == edited


def test_unrelated_files_survive_runs(write_dummy_config, tmp_path):
    names = ["notes.md", ".unfinished-thoughts", "records.jsonl", "results/table.parquet"]
    (tmp_path / "results/results").mkdir(parents=True)
    for name in names:
        (tmp_path / "results" / name).write_text("mine")
    for _ in range(2):
        assert run(write_dummy_config()).runs[0].value == 0.5
    assert [(tmp_path / "results" / name).read_text() for name in names] == ["mine"] * len(names)


def test_a_lock_file_with_content_is_kept(write_dummy_config, tmp_path):
    (tmp_path / ".lock").write_text("mine")
    with pytest.raises(ConfigError, match=r"\.lock was not written"):
        run(write_dummy_config(), output_dir=tmp_path)
    assert (tmp_path / ".lock").read_text() == "mine"


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv", "rows.md", "rows.jsonl.gz"])
def test_export_replaces_an_earlier_export(name, invoke, write_dummy_config, tmp_path):
    sizes = []
    for item_count in (2, 12):
        invoke("run", write_dummy_config(item_count=item_count))
        invoke("export", "results", "-o", name)
        sizes.append((tmp_path / name).stat().st_size)
    assert sizes[0] < sizes[1]


def test_export_replaces_no_other_file(invoke, write_dummy_config, read_tree, tmp_path):
    invoke("run", write_dummy_config())
    (tmp_path / "results/records.jsonl").write_text('{"index": 0, "model": "mine"}\n')
    expected = read_tree(tmp_path)
    assert "records.jsonl exists" in invoke("export", "results", code=2)
    for target in ("config.yaml", "results/manifest.json", next(Path().glob("results/results/*/*"))):
        assert f"{target} exists" in invoke("export", "results", "-o", target, code=2)
    assert read_tree(tmp_path) == expected


def test_reports_of_version_0_1_0_are_recognised(invoke, tmp_path):
    fixtures = Path(__file__).parent
    shutil.copytree(fixtures / "format-1-diff", tmp_path / "diff")
    invoke("diff", fixtures / "format-1", fixtures / "format-1", "--out", "diff")
    assert (tmp_path / "diff/report.md").read_text() != (fixtures / "format-1-diff/report.md").read_text()
