import fcntl
import tempfile

import pytest

from insidellms_ray.engines.contract import Placement
from insidellms_ray.models.gpu_lock import lock_shared_gpu


@pytest.fixture(autouse=True)
def use_private_lock_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def test_fractional_gpu_is_locked_per_device_until_the_engine_has_started(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with lock_shared_gpu(Placement(gpus=0.5)):
        [lock_path] = tmp_path.iterdir()
        with lock_path.open() as lock_file, pytest.raises(BlockingIOError):
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
        with lock_shared_gpu(Placement(gpus=0.5)):
            assert len(list(tmp_path.iterdir())) == 2
    with lock_path.open() as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@pytest.mark.parametrize("gpus", [0, 1, 2])
def test_whole_gpus_are_not_locked(tmp_path, gpus):
    with lock_shared_gpu(Placement(gpus=gpus)):
        assert not list(tmp_path.iterdir())
