from insidellms_ray.audit.backend import HFBackend

__all__ = ["HFBackend"]
