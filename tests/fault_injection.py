"""A probe and models that inject faults. A fixture in conftest.py copies this file next to a config."""

import os
import re
import time
from pathlib import Path

from insidellms_ray import DummyModel, Probe
from insidellms_ray.registry import model_registry


class FaultInjectionProbe(Probe[dict]):
    """Sleeps for `delay_seconds` seconds on each item, then injects the fault that the item's `fault` field names."""

    name = "fault_injection"

    def __init__(self, delay_seconds=0.0):
        super().__init__()
        self.delay_seconds = delay_seconds

    def run(self, model, data, **kwargs):
        if log_path := os.environ.get("FAULT_INJECTION_LOG"):
            with open(log_path, "a") as file:
                file.write(f"{data['index']}\n")
        time.sleep(self.delay_seconds)
        match data.get("fault"):
            case "exit":
                os._exit(0)
            case "sleep":
                time.sleep(3600)
            case "wait for the other items":
                while len(set(Path(log_path).read_text().split())) < data["item_count"]:
                    time.sleep(0.1)
            case "hold the GIL":
                re.match(r"(a+)+b", "a" * 64)
            case "read CUDA_VISIBLE_DEVICES":
                return {"devices": os.environ.get("CUDA_VISIBLE_DEVICES")}
            case "fail" if not os.environ.get("FAULT_INJECTION_DISABLED"):
                raise KeyError("missing")
        return {"reply": model.generate(f"item {data['index']}"), "score": data["index"] % 2}


class FailingLoadModel(DummyModel):
    """Fails its first `failure_count` loads, by raising or by exiting. Appends a byte to `counter_path` per load."""

    def __init__(self, counter_path, failure_count, failure="raise"):
        super().__init__("failing_load")
        self.counter_path, self.failure_count, self.failure = counter_path, failure_count, failure

    def load(self, placement):
        with open(self.counter_path, "a") as file:
            file.write("x")
        if len(Path(self.counter_path).read_text()) <= self.failure_count:
            if self.failure == "exit":
                os._exit(9)
            raise OSError("the weights are corrupt")
        return super().load(placement)


class GpuModel(DummyModel):
    """Is scheduled on a GPU, but does not use it."""

    uses_gpu = True


model_registry.register("failing_load", FailingLoadModel, overwrite=True)
model_registry.register("on_gpu", GpuModel, overwrite=True)
