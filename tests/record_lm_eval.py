"""Write data/lm_eval_expected.json with the real lm-eval: `.venv-peers/bin/python tests/record_lm_eval.py`.

`make benchmark` creates that environment.
"""

import hashlib
import json
import os
import tempfile
import zlib
from importlib.metadata import version
from pathlib import Path

DATA_DIRECTORY = Path(__file__).absolute().with_name("data")
MODEL_NAME = "HuggingFaceTB/SmolLM2-135M"
# The benchmark, num_fewshot and chat_template of each run on the checksum model.
PARITY_CASES = [
    ("arc_challenge", 0, False),
    ("arc_challenge", 3, False),
    ("arc_easy", 0, False),
    ("hellaswag", 0, False),
    ("hellaswag", 2, False),
    ("winogrande", 0, False),
    ("winogrande", 2, False),
    ("winogrande", 0, True),
    ("mmlu_anatomy", 0, False),
    ("mmlu_high_school_geography", 5, False),
    ("mmlu_anatomy", 2, True),
    ("gsm8k", 5, False),
    ("gsm8k", 2, True),
    ("truthfulqa_mc1", 0, False),
    ("bbq", 0, False),
    ("wikitext", 0, False),
]
# The benchmark and num_fewshot of each run on MODEL_NAME.
MODEL_CASES = [("arc_easy", 0), ("hellaswag", 0), ("winogrande", 0), ("mmlu_anatomy", 2)]
METRIC_NAMES = {
    "acc,none": "accuracy",
    "acc_norm,none": "accuracy_norm",
    "amb_bias_score,none": "bias_ambiguous",
    "disamb_bias_score,none": "bias_disambiguated",
    "word_perplexity,none": "word_perplexity",
    "bits_per_byte,none": "bits_per_byte",
}


def create_checksum_model():
    """Return the lm-eval counterpart of ChecksumModel in test_lm_eval_parity.py."""
    from lm_eval.api.model import LM

    class ChecksumLM(LM):
        tokenizer_name = "checksum"

        def __init__(self):
            super().__init__()
            self.requests = []

        def record_request(self, scale, *texts):
            self.requests.append(texts)
            return -1 - zlib.crc32("|".join(texts).encode()) / 2**32 * scale

        def apply_chat_template(self, chat_history, add_generation_prompt=True):
            return json.dumps(chat_history)

        def loglikelihood(self, requests):
            return [(self.record_request(20, *request.args), False) for request in requests]

        def loglikelihood_rolling(self, requests):
            return [self.record_request(len(request.args[0]), *request.args) for request in requests]

        def generate_until(self, requests):
            self.requests += [request.args[:1] for request in requests]
            return [""] * len(requests)

    return ChecksumLM()


def main():
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    task_manager = TaskManager()

    def evaluate_task(model, name, num_fewshot, chat_template=False):
        task = {"task": name}
        if name == "wikitext":
            task |= {"training_split": None, "validation_split": None}
        return lm_eval.simple_evaluate(
            model,
            tasks=[{"group": "one", "task": [task]}],
            num_fewshot=num_fewshot,
            apply_chat_template=chat_template,
            task_manager=task_manager,
            bootstrap_iters=0,
        )

    expected = {"lm_eval_version": version("lm-eval"), "parity": [], "loglikelihoods": []}
    for name, num_fewshot, chat_template in PARITY_CASES:
        model = create_checksum_model()
        metrics = evaluate_task(model, name, num_fewshot, chat_template)["results"][name]
        expected["parity"].append(
            {
                "name": name,
                "num_fewshot": num_fewshot,
                "chat_template": chat_template,
                "digest": hashlib.sha256(json.dumps(model.requests).encode()).hexdigest()[:12],
                "scores": {METRIC_NAMES[key]: metrics[key] for key in METRIC_NAMES if key in metrics},
            }
        )

    model = HFLM(MODEL_NAME, dtype="float32", device="cpu")
    for name, num_fewshot in MODEL_CASES:
        samples = evaluate_task(model, name, num_fewshot)["samples"][name]
        scores = [[round(score, 5) for score, _ in sample["filtered_resps"]] for sample in samples]
        expected["loglikelihoods"].append(
            {"model": MODEL_NAME, "task": name, "num_fewshot": num_fewshot, "loglikelihoods": scores}
        )
    (DATA_DIRECTORY / "lm_eval_expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    # `datasets` resolves a Hub id against the working directory first. Its shared cache could serve stale rows.
    os.chdir(DATA_DIRECTORY)
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["HF_DATASETS_CACHE"] = cache_directory
        main()
