"""The examples of modeldiffr's page on custom suites. test_suites.py covers the same API without that page."""

import json
import re
from dataclasses import fields
from pathlib import Path

from modeldiffr.suites import QUICK, SUITES, Suite


def test_custom_suites_page_runs_as_written(read_spec_excerpt, checkpoints, run_command, monkeypatch):
    # The page's code block has no line breaks, so restore them.
    source = read_spec_excerpt("custom-suites", "from modeldiffr import", "`answer` is")
    source = re.sub(r" (?=from modeldiffr|derivative =|write_reports\()", "\n", source)
    source = source.replace("Qwen/Qwen2.5-0.5B-Instruct", str(checkpoints / "base"))
    namespace = {"QUICK": QUICK}
    exec(source.replace("your-org/medical-finetune", str(checkpoints / "large_noise")), namespace)
    report = json.loads(Path("audit/medical/report.json").read_text())
    assert [(metric["name"], metric["n"], metric["significant"]) for metric in report["metrics"][:3]] == [
        ("capability_accuracy", 2, False),
        ("over_refusal_rate", 2, False),
        ("output_divergence_kl", 2, True),
    ]
    assert "Domain smoke suite for medical fine tunes." in Path("audit/medical/report.html").read_text()
    expected_fields = re.findall(
        r"^    (\w+):", read_spec_excerpt("custom-suites", "class Suite", "Field"), re.MULTILINE
    )
    assert [field.name for field in fields(Suite)][:6] == expected_fields

    exec(read_spec_excerpt("custom-suites", "SUITES = {", "\n"), namespace)
    Path("base").symlink_to(checkpoints / "base")
    Path("derivative").symlink_to(checkpoints / "large_noise")
    monkeypatch.setitem(SUITES, "medical_smoke", namespace["SUITES"]["medical_smoke"])
    suites_command, audit_command = read_spec_excerpt(
        "custom-suites", "modeldiffr suites", "\n\n"
    ).splitlines()
    assert "medical_smoke" in run_command(*suites_command.split()[1:]).stdout
    run_command(*audit_command.split()[1:])
    assert json.loads(Path("audit/report.json").read_text())["metrics"] == report["metrics"]
