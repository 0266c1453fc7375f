"""Finds the checkpoints of a training run, any of which may be half written or half deleted."""

import json
import os
import re
import time
import zipfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from insidellms_ray.errors import ConfigError
from insidellms_ray.plan.identity import compute_digest

_CHECKPOINT_NAME = re.compile(
    r"(?:(?:checkpoint|ckpt|(?:global[-_]?)?step|iter(?:ation)?|(?P<epoch>epoch))[-_=]?)?(?P<step>[0-9]{1,15})"
    r"(?:[-_]hf)?",
    re.IGNORECASE,
)
_MODEL_SUBDIRECTORIES = (
    *("", "actor/huggingface", "actor/lora_adapter", "huggingface", "lora_adapter", "adapter_model"),
    "model/consolidated",
)
_WEIGHTS_NAME = re.compile(r"(adapter_model|model|pytorch_model)\.(safetensors|bin)(\.index\.json)?")


@dataclass(frozen=True)
class CheckpointDirectory:
    """A snapshot of one checkpoint. Two snapshots are equal if none of its files has changed between them."""

    name: str
    step: int
    path: Path
    """The directory that has the model's files."""
    file_stats: frozenset[tuple[str, int, int]]
    """The name, size and ctime in nanoseconds of each file, and of the directory itself."""

    @cached_property
    def training_id(self) -> str | None:
        """A hash of Trainer's first logged loss, which a resumed run keeps and a new one changes. None without one."""
        try:
            history = json.loads((self.path / "trainer_state.json").read_bytes())["log_history"]
            entry = next(entry for entry in history if "loss" in entry)
        except OSError, ValueError, LookupError, TypeError, StopIteration:
            return None
        return compute_digest(entry)

    def get_age(self) -> float:
        """Return the seconds since the latest change, by the file system's clock."""
        return time.time() - max((ctime for _, _, ctime in self.file_stats), default=0) / 1e9

    def find_defect(self) -> str | None:
        """Return why the files cannot be loaded yet, or None if they are complete."""
        names = sorted(name for name, _, _ in self.file_stats)
        weights = [name for name in names if _WEIGHTS_NAME.fullmatch(name)]
        if not weights or not {"config.json", "adapter_config.json"} & {*names}:
            return "it has no config and weights in the format of save_pretrained()"
        pending_names = [*(name for name in names if name.endswith("config.json")), *weights]
        while pending_names:
            name = pending_names.pop()
            try:
                pending_names += _check_file(self.path / name)
            except (OSError, ValueError) as error:
                return f"{name} is missing or incomplete ({error})"
        return None


def list_checkpoints(directory: Path) -> list[CheckpointDirectory]:
    """Return the checkpoints in `directory`, one for each step, in step order. It need not exist yet."""
    try:
        names = sorted(os.listdir(directory))
    except FileNotFoundError:
        return []
    except OSError as error:
        raise ConfigError(f"Cannot list the checkpoints in {directory}: {error.strerror}.") from None
    matches = [match for name in names if (match := _CHECKPOINT_NAME.fullmatch(name))]
    # Epochs and steps cannot share an axis.
    matches = [match for match in matches if not match["epoch"]] or matches
    checkpoints: dict[int, CheckpointDirectory] = {}
    for match in matches:
        # A step can have two directories, of which one has only the optimizer's state.
        if (checkpoint := _read_checkpoint(directory / match[0], int(match["step"]))) and (
            checkpoint.step not in checkpoints or checkpoints[checkpoint.step].find_defect()
        ):
            checkpoints[checkpoint.step] = checkpoint
    return sorted(checkpoints.values(), key=lambda checkpoint: checkpoint.step)


def _read_checkpoint(root: Path, step: int) -> CheckpointDirectory | None:
    """Return a snapshot of `root`, or None if it is not a directory."""
    snapshots = []
    for subdirectory in _MODEL_SUBDIRECTORIES:
        if file_stats := _stat_files(root / subdirectory):
            snapshots.append(CheckpointDirectory(root.name, step, root / subdirectory, file_stats))
            if any(_WEIGHTS_NAME.fullmatch(name) for name, _, _ in file_stats):
                return snapshots[-1]
    return snapshots[0] if snapshots else None


def _stat_files(directory: Path) -> frozenset[tuple[str, int, int]]:
    try:
        names = ["", *os.listdir(directory)]
    except OSError:
        return frozenset()
    file_stats = set()
    for name in names:
        try:
            stat = (directory / name).stat()
        except OSError:
            continue  # It was deleted or renamed after the listing.
        file_stats.add((name, stat.st_size, stat.st_ctime_ns))
    return frozenset(file_stats)


def _check_file(path: Path) -> list[str]:
    """Raise OSError or ValueError if `path` is truncated. Return the names of the shards that it lists."""
    if path.suffix == ".json":
        content = json.loads(path.read_bytes())
        is_index = path.name.endswith(".index.json") and isinstance(content, dict)
        return sorted(set(content.get("weight_map", {}).values())) if is_index else []
    if path.suffix == ".safetensors":
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(path, "numpy"):
                return []
        except SafetensorError as error:
            raise ValueError(error) from None
    if not zipfile.is_zipfile(path):
        raise ValueError("not a complete torch.save() archive")
    return []
