from insidellms_ray.audit.api import run_audit

__all__ = ["run_audit"]
