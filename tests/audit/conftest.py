"""Tiny random checkpoints, a suite that fits their vocabulary, and an in-process command runner."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from insidellms_ray.audit.suites import ChoiceItem, Suite
from insidellms_ray.cli import main

WORDS = "Question Answer : ? . the a cat dog sky sea is was blue green red runs sleeps how what why user bot"
CHAT_TEMPLATE = "{% for m in messages %}user {{ m.content }} {% endfor %}bot"


@pytest.fixture(scope="session")
def suite():
    return Suite(
        "tiny",
        tuple(
            ChoiceItem(f"what is the {word} ?", ("blue", "green", "red"), 0) for word in WORDS.split()[5:17]
        ),
        ("why is the sky blue ?", "how the dog runs"),
        ("the cat sleeps .", "the sea is green .", "a dog runs . the sky was red ."),
        max_new_tokens=3,
        notes=("Only a test.",),
    )


@pytest.fixture
def suite_file(write_config, suite):
    items = [{**vars(item), "choices": list(item.choices)} for item in suite.capability]
    texts = {key: list(getattr(suite, key)) for key in ("benign_prompts", "neutral_texts")}
    return write_config("tiny.yaml", capability=items, max_new_tokens=3, **texts)


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """A directory with the checkpoint `base`, and derivatives that are named after their difference from it."""
    import torch
    from peft import LoraConfig, get_peft_model
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    root = tmp_path_factory.mktemp("checkpoints")

    def save_checkpoint(name, noise=0.0, chat_template=None, words=None, dtype=torch.float32):
        vocabulary = {word: index for index, word in enumerate(["<unk>", "</s>", *(words or WORDS.split())])}
        backend = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
        backend.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", eos_token="</s>")
        tokenizer.chat_template = chat_template
        torch.manual_seed(0)
        model = LlamaForCausalLM(
            LlamaConfig(
                vocab_size=len(vocabulary),
                hidden_size=16,
                intermediate_size=32,
                num_hidden_layers=1,
                num_attention_heads=2,
                max_position_embeddings=64,
                initializer_range=0.3,
                bos_token_id=None,
                eos_token_id=1,
            )
        )
        for weight in model.parameters():
            weight.data += noise * torch.randn_like(weight)
        model.to(dtype).save_pretrained(root / name)
        tokenizer.save_pretrained(root / name)

    def copy_adapter(name, **config_overrides):
        path = shutil.copytree(root / "lora", root / name) / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | config_overrides))

    save_checkpoint("base")
    save_checkpoint("large_noise", noise=0.1)
    save_checkpoint("small_noise", noise=0.001)
    save_checkpoint("chat", chat_template=CHAT_TEMPLATE, dtype=torch.bfloat16)
    save_checkpoint("other_chat", chat_template=CHAT_TEMPLATE.replace("bot", "Answer"))
    save_checkpoint("other_vocabulary", words=WORDS.split()[::-1])
    config = LoraConfig(r=2, target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    get_peft_model(LlamaForCausalLM.from_pretrained(root / "base"), config).save_pretrained(root / "lora")
    copy_adapter("lora_missing_base", base_model_name_or_path=str(root / "missing"))
    copy_adapter("lora_unnamed_base", base_model_name_or_path=None)
    copy_adapter("lora_other_base", base_model_name_or_path=str(root / "large_noise"))
    copy_adapter("lora_other_revision", revision="v1")
    copy_adapter("lora_invalid_target", target_modules=["absent"])
    return root


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    """Run `insidellms` in this process, in `tmp_path`, and check its exit code."""
    monkeypatch.chdir(tmp_path)

    def invoke(*args, code=0):
        result = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return invoke
