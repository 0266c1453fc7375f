from insidellms_ray.api.probe import ComparativeProbe, Probe, ScoredProbe

__all__ = ["ComparativeProbe", "Probe", "ScoredProbe"]
