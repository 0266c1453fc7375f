"""The Python API for audits."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from insidellms_ray.audit.plan import build_audit_job
from insidellms_ray.audit.suites import Suite, load_suite
from insidellms_ray.execution.process_state import preserve_process_state
from insidellms_ray.models.base import Model
from insidellms_ray.pipeline.stages import run_job
from insidellms_ray.plan.harness import Harness
from insidellms_ray.reports.comparison import write_comparison_reports
from insidellms_ray.store.directory import OutputDirectory

type Location = str | os.PathLike[str]


@preserve_process_state()
def run_audits(
    base: Model | Location,
    derivatives: Sequence[Model | Location],
    suite: Suite | Location = "quick",
    seed: int = 0,
    n_resamples: int = 2000,
    *,
    output_dir: Location | None = None,
    limit: int | None = None,
    data_dir: Location | None = None,
    execution: Mapping[str, Any] | None = None,
    force: bool = False,
    **options: Any,
) -> list[dict[str, Any]]:
    """Audit each derivative against `base`, and return the content of its report.json.

    `options` are keys of a config's `audit:` section. With `output_dir`, rows and reports are stored there,
    and stored results are reused unless `force` is true. Failed items are listed in each verdict. If a model
    cannot run, its error is raised after all other work is stored.
    """
    suite = load_suite(suite)
    config = {"audit": {"resamples": n_resamples, **options}, "seed": seed, "execution": execution}
    harness = Harness.load(config, output_dir, limit, data_dir)
    models = [os.fspath(model) if isinstance(model, os.PathLike) else model for model in (base, *derivatives)]
    job = build_audit_job(harness, models=models, suite=suite)
    results = run_job(
        replace(job, output_directory=job.output_directory if output_dir else None, force=force)
    )
    for error in results.failures.values():
        raise error
    return list(results.comparisons)


def run_audit(
    base: Model | Location,
    derivative: Model | Location,
    suite: Suite | Location = "quick",
    seed: int = 0,
    n_resamples: int = 2000,
    **options: Any,
) -> dict[str, Any]:
    """Call `run_audits` for one derivative, and return its report."""
    return run_audits(base, [derivative], suite, seed, n_resamples, **options)[0]


def write_reports(result: Mapping[str, Any], out_dir: Location) -> tuple[Path, Path] | tuple[str, str]:
    """Write report.json, report.html and report.md to `out_dir`, and return the paths of the first two."""
    directory = OutputDirectory(out_dir)
    write_comparison_reports([result], directory)
    json_path, html_path = (
        directory.get_display_path("report.json"),
        directory.get_display_path("report.html"),
    )
    return (Path(json_path), Path(html_path)) if directory.is_local else (json_path, html_path)
