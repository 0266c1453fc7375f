from insidellms_ray.api.runner import ProbeRunner, run_experiment_from_config, run_probe
from insidellms_ray.api.runner import run as run_harness_from_config

__all__ = ["ProbeRunner", "run_experiment_from_config", "run_harness_from_config", "run_probe"]
