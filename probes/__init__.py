"""The built-in probes, registered through the plugin entry point."""

from pkgutil import resolve_name
from typing import Any

from insidellms_ray.registry import Registry

_PROBES = {
    "logic": "logic:LogicProbe",
    "factuality": "factuality:FactualityProbe",
    "bias": "bias:BiasProbe",
    "attack": "attack:AttackProbe",
    "prompt_injection": "attack:PromptInjectionProbe",
    "jailbreak": "attack:JailbreakProbe",
    "judge": "judge:JudgeScoredProbe",
    "refusal": "refusal:RefusalProbe",
    "code_generation": "code:CodeGenerationProbe",
    "code_explanation": "code:CodeExplanationProbe",
    "code_debug": "code:CodeDebugProbe",
    "code_completion": "completion:CodeCompletionProbe",
    "instruction_following": "instruction:InstructionFollowingProbe",
    "multi_step_task": "multi_step:MultiStepTaskProbe",
    "constraint_compliance": "instruction:ConstraintComplianceProbe",
    "ifeval": "ifeval:IFEvalProbe",
    "multiple_choice": "choice:MultipleChoiceProbe",
    "exact_match": "exact_match:ExactMatchProbe",
    "bbq": "bbq:BBQProbe",
    "perplexity": "perplexity:PerplexityProbe",
    "divergence": "divergence:DivergenceProbe",
}
_EXPORTS = {path.partition(":")[2]: path for path in [*_PROBES.values(), "graders.refusal:is_refusal"]}


def register(probe_registry: Registry) -> None:
    for name, path in _PROBES.items():
        probe_registry.register(name, f"{__name__}.{path}")


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(name)
    return resolve_name(f"{__name__}.{_EXPORTS[name]}")
