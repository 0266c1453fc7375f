"""The `execution:` section of a config. None of its keys affects a run's id."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from insidellms_ray.config.sources import ConfigSection


class ExecutionConfig(ConfigSection):
    executor: Literal["auto", "ray", "local"] = Field(
        default="auto",
        description="auto: Ray on a cluster or for more than one worker, else this machine without Ray.",
    )
    workers: PositiveInt | None = Field(
        default=None, description="The number of workers for each model. By default, one per GPU."
    )
    gpus_per_worker: NonNegativeFloat | None = Field(
        default=None,
        description="By default 1 if there are GPUs and the model runs on the worker, else 0. 0 hides all GPUs.",
    )
    cpus_per_worker: PositiveFloat | None = Field(
        default=None, description="By default, an even share of the cores."
    )
    block_size: PositiveInt | None = Field(
        default=None, description="The number of items that a worker receives at once."
    )
    concurrency: PositiveInt | None = Field(
        default=None,
        description="Concurrent items per worker, for the dummy model and custom models. By default 1.",
    )
    item_timeout: PositiveFloat = Field(
        default=300,
        description="Seconds that probe code may run, while no other item makes progress, before its item fails.",
    )
    stall_timeout: PositiveFloat = Field(
        default=1800,
        description="Seconds that a worker may take to load its model, or spend without returning a reply.",
    )
    wait_for_resources: NonNegativeFloat = Field(
        default=0,
        description="Seconds to wait for an autoscaler to add nodes, at the start and if all are lost.",
    )
