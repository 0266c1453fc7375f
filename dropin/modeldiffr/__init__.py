"""The import paths of modeldiffr. Re-exports only."""

from insidellms_ray.audit.api import run_audit, run_audits

__all__ = ["run_audit", "run_audits"]
