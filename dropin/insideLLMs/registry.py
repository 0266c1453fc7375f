from insidellms_ray.registry import dataset_registry, model_registry, probe_registry

__all__ = ["dataset_registry", "model_registry", "probe_registry"]
