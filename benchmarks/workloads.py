"""The probes and the simulated engine that the benchmarks run. Configs load this file through `imports`."""

import time
from collections.abc import Sequence
from typing import Any

from insidellms_ray import DummyModel, Model, Probe
from insidellms_ray.engines.contract import Answers, Engine, Placement, Reply, Request
from insidellms_ray.registry import model_registry


class ChatProbe(Probe[list[str]]):
    """A synchronous multi-turn probe with no batching logic of its own."""

    name = "chat"

    def run(self, model: Model, data: Any, **kwargs: Any) -> list[str]:
        messages, replies = [], []
        for text in data["turns"]:
            messages.append({"role": "user", "content": text})
            replies.append(model.chat(messages))
            messages.append({"role": "assistant", "content": replies[-1]})
        return replies


class SimulatedModel(DummyModel, Engine):
    """Sleeps for `seconds` per request of a batch, and uses no CPU. A reply depends only on its seed."""

    lockstep = True

    def __init__(self, seconds: float) -> None:
        super().__init__("simulated")
        self.seconds = seconds

    def load(self, placement: Placement) -> Engine:
        return self

    def run(self, requests: Sequence[Request]) -> Answers:
        time.sleep(self.seconds * len(requests))
        for index, request in enumerate(requests):
            yield index, Reply(str(getattr(request, "seed", 0) % 1000), "", tokens_computed=1)


class TimestampProbe(Probe[float]):
    """Returns the time at which its item was answered, so that a benchmark can exclude start-up."""

    name = "timestamp"

    def run(self, model: Model, data: Any, **kwargs: Any) -> float:
        model.generate(data["question"])
        return time.time()


model_registry.register("simulated", SimulatedModel)
