"""Benchmarks defined in YAML: a dataset, prompt templates and a probe."""
