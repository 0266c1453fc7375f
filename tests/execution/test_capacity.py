import pytest

from insidellms_ray import ConfigError, DummyModel, HuggingFaceModel
from insidellms_ray.config.execution import ExecutionConfig
from insidellms_ray.execution.capacity import Capacity, Node, get_local_capacity
from insidellms_ray.models.hosted import OllamaModel

GPU_CLUSTER = Capacity([Node(4, 0), Node(32, 4), Node(16, 3)], "the cluster")
CPU_CLUSTER = Capacity([Node(0, 0), Node(8, 0), Node(4, 0)], "the cluster")
LOCAL_MODEL = HuggingFaceModel("some/model")


@pytest.mark.parametrize(
    ("capacity", "model", "execution", "gpus", "max_workers"),
    [
        (GPU_CLUSTER, LOCAL_MODEL, {}, 1, 7),
        (GPU_CLUSTER, LOCAL_MODEL, {"gpus_per_worker": 2}, 2, 3),
        (GPU_CLUSTER, LOCAL_MODEL, {"gpus_per_worker": 0.5}, 0.5, 14),
        (GPU_CLUSTER, DummyModel(), {}, 0, 1),
        (CPU_CLUSTER, LOCAL_MODEL, {}, 0, 2),
        (CPU_CLUSTER, DummyModel(), {"workers": 16}, 0, 16),
        (CPU_CLUSTER, OllamaModel("m", concurrency=2), {"workers": 4}, 0, 2),
    ],
)
def test_request_is_sized_by_the_model_and_the_cluster(capacity, model, execution, gpus, max_workers):
    request = capacity.create_request([model], ExecutionConfig(**execution))
    assert (request.gpus, request.max_workers) == (gpus, max_workers)


def test_worker_cannot_span_nodes():
    with pytest.raises(ConfigError, match="has 7 GPU"):
        GPU_CLUSTER.create_request([LOCAL_MODEL], ExecutionConfig(gpus_per_worker=5))


def test_cpus_are_divided_so_that_every_worker_fits():
    assert [CPU_CLUSTER.divide_cpus(count, 0) for count in (1, 2, 3, 12, 16)] == [8, 4, 4, 1, 0.5]


def test_hidden_gpus_are_not_counted(tmp_path, monkeypatch):
    nvidia_smi = tmp_path / "nvidia-smi"
    nvidia_smi.write_text("#!/bin/sh\necho 'GPU 0: A'; echo '  MIG 1g'; echo 'GPU 1: B'; echo 'GPU 2: C'")
    nvidia_smi.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert get_local_capacity().gpus == 3
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,2")
    assert get_local_capacity().gpus == 2
