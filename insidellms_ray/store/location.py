"""Resolves `output_dir` to a location that outlives a Ray job."""

import os
from collections.abc import Callable
from pathlib import Path

from insidellms_ray.errors import ConfigError

_RESULTS_ROOT_VARIABLE = "INSIDELLMS_RESULTS_DIR"
_KUBERAY_VARIABLE = "RAY_USAGE_STATS_KUBERAY_IN_USE"
"""The KubeRay operator sets it in every Ray container, and `ray start` detects KubeRay by it."""
_UPLOAD_DIRECTORY = "working_dir_files"
"""Ray unpacks `--working-dir` to `<session>/runtime_resources/working_dir_files/<package>/`."""


def is_uri(location: str | os.PathLike[str]) -> bool:
    return "://" in str(location)


def resolve_output_path(
    output: str | os.PathLike[str], base_directory: Path, get_job_key: Callable[[], str]
) -> str | Path:
    """Return the path or URI at which to store the results for `output`, relative to `base_directory`.

    Ray deletes a job's working directory, and KubeRay deletes its pods. A path inside the former, or a relative
    path on the latter, is moved to `<results root>/<get_job_key()>/<relative path>`. The key separates the
    projects that share a cluster. Raises ConfigError on KubeRay if no results root is configured.
    """
    if is_uri(output):
        return str(output)
    configured_path = Path(output).expanduser()
    path = (base_directory / configured_path).absolute()
    on_kuberay = _KUBERAY_VARIABLE in os.environ
    if "runtime_resources" in path.parts and _UPLOAD_DIRECTORY in path.parts:
        relative_path = Path(*path.parts[path.parts.index(_UPLOAD_DIRECTORY) + 2 :])
    elif on_kuberay and not configured_path.is_absolute():
        relative_path = configured_path
    else:
        return path
    root = os.environ.get(_RESULTS_ROOT_VARIABLE)
    if on_kuberay and not root:
        raise ConfigError(
            f"output_dir {str(output)!r} is inside a KubeRay pod, so the results would be deleted with the pod. "
            f"Set output_dir or {_RESULTS_ROOT_VARIABLE} to an s3:// or gs:// URI, or to an absolute path on a "
            "persistent volume."
        )
    segments = [get_job_key(), *(s for s in Path(os.path.normpath(relative_path)).parts if s != "..")]
    address, separator, query = (root or "~/insidellms-results").partition("?")
    return "/".join([address.rstrip("/"), *segments]) + separator + query
