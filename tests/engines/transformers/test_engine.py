"""A reply depends on neither the other requests, the available memory nor the checkpoint's sampling settings."""

import json
import random

import numpy as np
import pytest
import torch
import transformers

from insidellms_ray.engines.contract import (
    GenerateRequest,
    LoglikelihoodRequest,
    Placement,
    RollingLoglikelihoodRequest,
)
from insidellms_ray.errors import ConfigError, ItemError

EXAMPLES = "Question: zq xv jk?\nAnswer: the cat sat\n\n" * 16


def build_score(context, *continuations, **options):
    return LoglikelihoodRequest(tuple((context, item) for item in continuations or [" yes no"]), options)


def build_generate(prompt, seed=0, **options):
    return GenerateRequest(prompt, {"max_new_tokens": 6, **options}, seed)


def get_values(replies):
    return [pytest.approx(r.value, abs=1e-4) if isinstance(r.value, list) else r.value for r in replies]


def test_a_prefix_is_computed_once_across_choices_items_and_calls(llama, run_requests):
    engine = llama.load_engine()
    requests = [build_score(f"{EXAMPLES}Question: {n}?\nAnswer:", " A", " B") for n in range(12)]
    spans = [span for job in engine.load()[0].encode_requests(requests) for span in job.spans]
    distinct = {tuple(tokens[:end]) for tokens, _ in spans for end in range(1, len(tokens))}
    replies = run_requests(engine, requests[:6]) + run_requests(engine, requests[6:])
    assert len(distinct) <= sum(reply.tokens_computed for reply in replies) <= 1.05 * len(distinct)


def test_batched_generation_equals_unbatched(llama, run_requests):
    engine = llama.load_engine({"max_sequences": 4})
    requests = [build_generate(EXAMPLES + "zq" * n, max_new_tokens=2 + 7 * n % 40) for n in range(10)]
    requests += [build_generate("the cat", n, temperature=0.9, top_p=0.8, top_k=50) for n in (1, 2, 1)]
    together = get_values(run_requests(engine, requests))
    assert together == [run_requests(engine, [request])[0].value for request in requests]
    assert together[-3] == together[-1] != together[-2]


@pytest.mark.parametrize("model_type", ["llama", "bloom"])
def test_only_end_tokens_are_taken_from_the_generation_config(create_checkpoint, run_requests, model_type):
    checkpoint = create_checkpoint(model_type)
    new_ids = checkpoint.generate_greedy(checkpoint.tokenizer.encode("the cat"), 6)
    settings = {
        "do_sample": True,
        "temperature": 5.0,
        "repetition_penalty": 9.0,
        "suppress_tokens": new_ids[:1],
    }
    (checkpoint.directory / "generation_config.json").write_text(json.dumps(settings))
    assert run_requests(checkpoint.load_engine(), [build_generate("the cat")])[
        0
    ].value == checkpoint.tokenizer.decode(new_ids)
    (checkpoint.directory / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [1, new_ids[3]]})
    )
    (reply,) = run_requests(checkpoint.load_engine(), [build_generate("the cat")])
    assert (reply.value, reply.finish_reason) == (
        checkpoint.tokenizer.decode(new_ids[: new_ids.index(new_ids[3])]),
        "stop",
    )


def test_a_bad_request_fails_alone(llama, run_requests):
    engine, long = llama.load_engine(max_length=32), "the cat" + " cat" * 40
    requests = [
        build_score("a"),
        build_score(long),
        build_generate(long),
        build_generate("\ud800"),
        build_generate("a", top_p=7),
        build_generate(""),
    ]
    replies = run_requests(engine, requests)
    assert [isinstance(reply, ItemError) for reply in replies] == [False, True, True, True, True, False]
    assert all("42" in str(error) and "32" in str(error) for error in replies[1:3])
    scored, generated = run_requests(
        engine, [build_score(long, truncate=True), build_generate(long, truncate=True)]
    )
    assert scored.value == pytest.approx(
        [llama.score_span(llama.tokenizer.encode(long + " yes no")[11:], 31)], abs=1e-4
    )
    assert (scored.truncated_tokens, generated.truncated_tokens, generated.prompt_tokens) == (11, 16, 26)


@pytest.mark.parametrize("model_type", ["llama", "bloom"])
def test_running_out_of_memory_changes_no_answer(create_checkpoint, run_requests, model_type):
    checkpoint = create_checkpoint(model_type)
    requests = [make(f"{n} the cat") for n in range(16) for make in (build_score, build_generate)]
    expected, engine = get_values(run_requests(checkpoint.load_engine(), requests)), checkpoint.load_engine()
    faulty_token = checkpoint.tokenizer.encode("~")[0]

    def raise_if_too_large(module, arguments):
        if len(arguments[0]) > 4 or arguments[0].numel() > 40 or faulty_token in arguments[0]:
            raise torch.OutOfMemoryError("CUDA out of memory")

    engine.load()[1].model.get_input_embeddings().register_forward_pre_hook(raise_if_too_large)
    assert [reply.value for reply in run_requests(engine, requests)] == expected
    limits = engine.load()[1].limits
    first, huge = run_requests(engine, [requests[0], build_score("~" * 50)])
    assert first.value == expected[0]
    assert "does not fit in memory" in str(huge)
    assert engine.load()[1].limits == limits


def test_nan_fails_only_the_items_that_cause_it(create_checkpoint, run_requests):
    checkpoint = create_checkpoint()
    requests = [
        build_score("the cat"),
        build_generate("the dog"),
        build_score("the ~ cat"),
        build_generate("the ~ cat"),
    ]
    expected = get_values(run_requests(checkpoint.load_engine(), requests[:2]))
    checkpoint.model.get_input_embeddings().weight.data[checkpoint.tokenizer.encode("~")[0]] = torch.nan
    checkpoint.save()
    replies = run_requests(checkpoint.load_engine(), requests)
    assert [reply.value for reply in replies[:2]] == expected
    assert all("NaN" in str(error) for error in replies[2:])


def test_a_long_text_is_scored_in_rolling_windows(llama, run_requests):
    text = "the cat sat on the mat and then the dog ran"
    tokens = [0, *llama.tokenizer.encode(text)]
    assert len(tokens) == 12
    expected = (
        llama.score_span(tokens[:5], 1) + llama.score_span(tokens[4:9], 1) + llama.score_span(tokens[7:], 2)
    )
    whole, empty = run_requests(
        llama.load_engine(max_length=4), [RollingLoglikelihoodRequest(text), RollingLoglikelihoodRequest("")]
    )
    assert whole.value == {"loglikelihood": pytest.approx(expected, abs=1e-4), "tokens": 11}
    assert empty.value == {"loglikelihood": 0, "tokens": 0}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_results_are_close_to_float32(llama, run_requests, dtype):
    requests = [
        build_score(EXAMPLES),
        build_generate(EXAMPLES + "a"),
        build_generate(EXAMPLES + "b"),
        build_generate(EXAMPLES + "c"),
    ]
    engine = llama.load_engine(dtype=dtype)
    assert type(engine.load()[1]).__name__ == "PagedRunner"
    actual, exact = run_requests(engine, requests), run_requests(llama.load_engine(), requests)
    assert actual[0].value == pytest.approx(exact[0].value, abs=0.2)
    assert sum(a.value == b.value for a, b in zip(actual[1:], exact[1:], strict=True)) >= 2


def test_load_errors_name_their_cause(create_checkpoint, llama):
    with pytest.raises(ConfigError, match="not a causal"):
        create_checkpoint("bert").load_engine()
    with pytest.raises(ConfigError, match="no device cuda:99"):
        type(llama.create_model())(llama.directory, device="cuda:99").generate("a")
    checkpoint = create_checkpoint()
    config = checkpoint.directory / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "num_hidden_layers": 3}))
    with pytest.raises(ConfigError, match="missing"):
        checkpoint.load_engine()
    (checkpoint.directory / "model.safetensors").write_bytes(b"torn")
    with pytest.raises(ConfigError, match="Cannot load"):
        checkpoint.load_engine()


def test_worker_without_its_assigned_gpu_fails(llama, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ConfigError, match=r"assigned 0\.5 GPU"):
        type(llama.create_model())(llama.directory).load(Placement(gpus=0.5))


def test_loading_and_sampling_leave_process_state_unchanged(llama, run_requests):
    def get_state():
        random_states = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        logging = transformers.logging
        return (
            random_states,
            torch.get_num_threads(),
            logging.get_verbosity(),
            logging.is_progress_bar_enabled(),
        )

    expected = get_state()
    engine = llama.create_model().load(Placement(threads=2))
    run_requests(engine, [build_generate("the cat", temperature=1.0), build_score("the cat")])
    assert get_state() == expected


def test_abandoned_run_leaves_no_sequences_behind(llama, run_requests):
    engine = llama.load_engine()
    requests = [build_generate(f"{n} the cat", max_new_tokens=2 + 9 * n) for n in range(4)]
    expected = get_values(run_requests(engine, requests))
    answers = engine.run(requests)
    next(answers)
    answers.close()
    assert get_values(run_requests(engine, requests[:2])) == expected[:2]
