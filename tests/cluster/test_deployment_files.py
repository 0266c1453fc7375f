import re
from importlib.metadata import version
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml

from insidellms_ray.config.schema import Config

CLUSTER = Path(__file__).parents[2] / "cluster"


def read_cluster_file(name):
    return yaml.safe_load((CLUSTER / name).read_text())


def build_object_schema(required, **fields):
    return {"type": "object", "required": required, "properties": fields, "additionalProperties": False}


# No Python package ships KubeRay's CRD. These are the fields that we use, with the names and types that
# ray-operator/apis/ray/v1/{rayjob,raycluster}_types.go give them.
STRING, COUNT, OBJECT = {"type": "string"}, {"type": "integer", "minimum": 0}, {"type": "object"}
GROUP_FIELDS = {"rayStartParams": {"type": "object", "additionalProperties": STRING}, "template": OBJECT}
WORKER_GROUP_SCHEMA = build_object_schema(
    ["groupName", "minReplicas", "maxReplicas", "template"],
    groupName=STRING,
    replicas=COUNT,
    minReplicas=COUNT,
    maxReplicas=COUNT,
    **GROUP_FIELDS,
)
RAY_JOB_SCHEMA = build_object_schema(
    ["apiVersion", "kind", "metadata", "spec"],
    apiVersion={"const": "ray.io/v1"},
    kind={"const": "RayJob"},
    metadata=build_object_schema(["name"], name=STRING),
    spec=build_object_schema(
        ["entrypoint", "rayClusterSpec"],
        entrypoint=STRING,
        shutdownAfterJobFinishes={"type": "boolean"},
        ttlSecondsAfterFinished=COUNT,
        backoffLimit=COUNT,
        rayClusterSpec=build_object_schema(
            ["headGroupSpec"],
            rayVersion=STRING,
            authOptions=build_object_schema([], mode={"enum": ["disabled", "token"]}),
            headGroupSpec=build_object_schema(["template"], **GROUP_FIELDS),
            workerGroupSpecs={"type": "array", "items": WORKER_GROUP_SCHEMA},
        ),
    ),
)


def test_rayjob_matches_kuberay_and_pod_schemas():
    job = read_cluster_file("rayjob.yaml")
    jsonschema.validate(job, RAY_JOB_SCHEMA)
    cluster = job["spec"]["rayClusterSpec"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "node"}, **group["template"]}
        kubernetes_validate.validate(pod, kubernetes_validate.latest_version(), strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(
            {**pod, "spec": {**pod["spec"], "volume": []}}, kubernetes_validate.latest_version(), strict=True
        )


def test_aws_config_matches_ray_schema():
    from ray.autoscaler._private.util import validate_config

    config = read_cluster_file("aws.yaml")
    validate_config(config)
    with pytest.raises(jsonschema.ValidationError):
        validate_config({**config, "max_worker": 2})


def test_cluster_files_match_pinned_versions():
    constraints = (CLUSTER.parent / "constraints.txt").read_text()
    minimum_versions = dict(re.findall(r"^([\w-]+)[=>]=([\d.]+)", constraints, re.MULTILINE))
    assert read_cluster_file("rayjob.yaml")["spec"]["rayClusterSpec"]["rayVersion"] == minimum_versions["ray"]
    cuda_version = re.search(r"FROM nvidia/cuda:([\d.]+)-devel", (CLUSTER / "Dockerfile").read_text())[1]
    assert minimum_versions["cuda-toolkit"].startswith(cuda_version)
    for name in ("rayjob.yaml", "aws.yaml", "Dockerfile"):
        assert f"REGISTRY/insidellms-ray:{version('insidellms-ray')}" in (CLUSTER / name).read_text()


def test_sweep_config_is_valid_and_writes_to_object_storage():
    assert Config.model_validate(read_cluster_file("sweep.yaml")).output_dir.startswith("s3://")
