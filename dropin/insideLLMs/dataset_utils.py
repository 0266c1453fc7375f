from insidellms_ray.datasets.loaders import (
    load_csv_dataset,
    load_hf_dataset,
    load_huggingface_dataset,
    load_jsonl_dataset,
)

__all__ = ["load_csv_dataset", "load_hf_dataset", "load_huggingface_dataset", "load_jsonl_dataset"]
