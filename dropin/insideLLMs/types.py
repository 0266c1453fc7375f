from insidellms_ray.types import ProbeCategory, ProbeResult, ProbeScore, ResultStatus

__all__ = ["ProbeCategory", "ProbeResult", "ProbeScore", "ResultStatus"]
