"""Deliberate misuses of vLLM's API, which are type-checked and never run.

mypy treats a class that it cannot resolve as `Any`, and then accepts every use of it. If that happens to
one of these classes, its `type: ignore` comment becomes unused, and check_api.sh fails.
"""

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.inputs import tokens_input
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest
from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM


def misuse_api(llm: AsyncLLM, output: RequestOutput, args: AsyncEngineArgs) -> None:
    print(llm.vllm_config.use_v2_model_runner)  # type: ignore[attr-defined]  # Removed in vLLM 0.34.
    print(llm.vllm_config.model_config.unknown)  # type: ignore[attr-defined]
    print(llm.unknown)  # type: ignore[attr-defined]
    print(output.outputs[0].unknown)  # type: ignore[attr-defined]
    args.unknown = 1  # type: ignore[attr-defined]
    AsyncEngineArgs(unknown=1)  # type: ignore[call-arg]
    SamplingParams(unknown=1)  # type: ignore[call-arg]
    LoRARequest("name", 1, unknown=1)  # type: ignore[call-arg]
    PEFTHelper.from_local_dir("path", None, unknown=1)  # type: ignore[call-arg]
    tokens_input([1], unknown=1)  # type: ignore[call-arg]
