"""The dtype, chat template and adapter base of each model in an audit, and how they are reported."""

import json
from pathlib import Path

import pytest

from insidellms_ray.errors import ConfigError
from insidellms_ray.models.dummy import DummyModel
from insidellms_ray.reports.rendering import escape_markdown
from insidellms_ray.store.results import Results
from modeldiffr import run_audit, run_audits
from modeldiffr.backend import HFBackend

RAW_PROMPT = "why is the sky blue ?"
CHAT_PROMPT, OTHER_CHAT_PROMPT = f"user {RAW_PROMPT} bot", f"user {RAW_PROMPT} Answer"


def read_first_prompts(output_directory):
    """Return the first refusal prompt of each run, in the order of the runs."""
    results = Results.open(output_directory)
    runs = [run for run in results.runs if run.probe == "over_refusal_rate"]
    return [results.table(run)["prompts"][0].as_py()[0] for run in runs]


@pytest.mark.parametrize(
    ("base", "derivative", "option", "expected_prompts", "expected_message"),
    [
        ("other_chat", "chat", None, [OTHER_CHAT_PROMPT, CHAT_PROMPT], "each model used its own"),
        ("other_chat", "chat", "base", [OTHER_CHAT_PROMPT] * 2, "other_chat instead of its own"),
        ("other_chat", "chat", "derivative", [CHAT_PROMPT] * 2, "/chat instead of its own"),
        ("base", "chat", None, [CHAT_PROMPT] * 2, "/chat because it has none"),
        ("base", "chat", "base", [CHAT_PROMPT] * 2, "/chat because it has none"),
        ("chat", "base", None, [CHAT_PROMPT] * 2, "/chat because it has none"),
        ("chat", "other_vocabulary", None, [CHAT_PROMPT, RAW_PROMPT], "no chat template was shared"),
        ("base", "chat", None, [CHAT_PROMPT] * 2, "/chat ran in float32 instead of its own dtype, bfloat16"),
        ("base", "lora_missing_base", None, [RAW_PROMPT] * 2, "was not found, so it was applied to"),
        ("base", "lora_unnamed_base", None, [RAW_PROMPT] * 2, "names no base model"),
        ("base", "lora_other_base", None, [RAW_PROMPT] * 2, "was applied to its own base"),
        ("base", "lora_other_revision", None, [RAW_PROMPT] * 2, "instead of the revision that it names, v1"),
    ],
)
def test_substitution_is_applied_and_shown_in_every_output(
    run_command, checkpoints, suite_file, base, derivative, option, expected_prompts, expected_message
):
    options = ["--suite", suite_file, "--limit", 1, *(["--chat-template", option] if option else [])]
    result = run_command("audit", checkpoints / base, checkpoints / derivative, *options)
    assert read_first_prompts("audit") == expected_prompts
    substitutions = json.loads(Path("audit/report.json").read_text())["substitutions"]
    (message,) = [message for message in substitutions if expected_message in message]
    assert message in result.stdout
    assert escape_markdown(message) in Path("audit/report.md").read_text()
    assert expected_message in Path("audit/report.html").read_text()
    assert message in run_command("report", "audit", "--json").stderr


def test_matching_models_have_no_substitutions(checkpoints, suite):
    reports = run_audits(
        checkpoints / "base", [checkpoints / "large_noise", checkpoints / "lora"], suite, limit=1
    )
    assert [report["substitutions"] for report in reports] == [[], []]


def test_explicit_dtype_of_one_model_applies_to_both_and_is_reported(checkpoints, suite):
    base, derivative = (
        HFBackend(checkpoints / "base", dtype="bfloat16"),
        HFBackend(checkpoints / "other_chat"),
    )
    report = run_audit(base, derivative, suite, limit=1)
    assert {model["dtype"] for model in report["compared"]["models"].values()} == {"bfloat16"}
    assert f"{derivative.name} ran in bfloat16 instead of its own dtype, float32." in report["substitutions"]
    assert (base.chat_template, derivative.dtype) == (None, "auto")


def test_each_pair_gets_its_templates_regardless_of_other_derivatives(checkpoints, suite, tmp_path):
    derivatives = [checkpoints / name for name in ("chat", "large_noise", "other_chat")]
    reports = run_audits(checkpoints / "base", derivatives, suite, output_dir=tmp_path)
    assert read_first_prompts(tmp_path) == [CHAT_PROMPT] * 2 + [RAW_PROMPT] * 2 + [OTHER_CHAT_PROMPT] * 2
    assert [run.probe for run in Results.open(tmp_path).runs].count("capability_accuracy") == 4
    assert reports[2]["metrics"][1]["outputs_changed"] == 0


def test_sharing_a_template_requires_local_models(checkpoints, suite):
    with pytest.raises(ConfigError, match="needs local models, and hosted is not one"):
        run_audit(checkpoints / "chat", DummyModel("hosted"), suite, chat_template="base")
