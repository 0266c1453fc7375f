"""The Python API: the base classes of probes, and the entry points that run a probe or a config."""
