"""Functions that load a whole dataset into a list. `options` are the keys of a config's `dataset` section."""

from pathlib import Path
from typing import Any

from insidellms_ray.config.sources import DatasetConfig
from insidellms_ray.config.validation import validate_model
from insidellms_ray.datasets.sources import open_dataset


def load_jsonl_dataset(path: str | Path, **options: Any) -> list[Any]:
    return _load_items(format="jsonl", path=path, **options)


def load_csv_dataset(path: str | Path, **options: Any) -> list[Any]:
    return _load_items(format="csv", path=path, **options)


def load_huggingface_dataset(
    name: str, split: str | None = None, subset: str | None = None, **options: Any
) -> list[Any]:
    """Load from the option `data_dir` or INSIDELLMS_DATA_DIR if either is set, and otherwise from the Hub."""
    return _load_items(format="huggingface", name=name, split=split, subset=subset, **options)


load_hf_dataset = load_huggingface_dataset


def _load_items(data_dir: str | Path | None = None, **options: Any) -> list[Any]:
    config = validate_model(DatasetConfig, options, "dataset options")
    return [item for _, item in open_dataset(config, Path(), Path(data_dir) if data_dir else None).read()]
