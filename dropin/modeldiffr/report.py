from insidellms_ray.audit.api import write_reports

__all__ = ["write_reports"]
