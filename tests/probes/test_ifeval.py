import json

import pytest

from insidellms_probes.graders import ifeval
from insidellms_probes.ifeval import IFEvalProbe
from insidellms_ray.types import ProbeResult

ENGLISH = "the weather is lovely today and we are walking to the market"
CASES = [
    ("keywords:existence", {"keywords": ["cat", "c++"]}, "Cats like C++", "Cats like C"),
    ("keywords:frequency", {"keyword": "a.", "relation": "less than", "frequency": 2}, "a. ab", "a. A."),
    ("keywords:forbidden_words", {"forbidden_words": ["cat"]}, "education", "A Cat."),
    (
        "keywords:letter_frequency",
        {"letter": "#", "let_relation": "at least", "let_frequency": 2},
        "#a #b",
        "#a",
    ),
    ("language:response_language", {"language": "de"}, "Das Wetter ist heute sehr schön", ENGLISH),
    (
        "length_constraints:number_sentences",
        {"relation": "less than", "num_sentences": 2},
        "Dr. Li: 3.5.",
        "Go! No.",
    ),
    ("length_constraints:number_paragraphs", {"num_paragraphs": 2.0}, "a\n***\nb\n***", "a *** *** b"),
    ("length_constraints:number_words", {"relation": "at least", "num_words": "3"}, "don't go", "go on"),
    (
        "length_constraints:nth_paragraph_first_word",
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "so"},
        'a\n\n"So, b',
        "so\n\nb",
    ),
    ("detectable_content:number_placeholders", {"num_placeholders": 2}, "[a] [b]", "[a] [b\n]"),
    ("detectable_content:postscript", {"postscript_marker": "P.S."}, "Bye\np. s. hi", "Bye PS hi"),
    ("detectable_format:number_bullet_lists", {"num_bullets": 2}, "**A**\n* a\n - b", "* a\n* b\n* c"),
    ("detectable_format:constrained_response", {}, "Well. My answer is no.", "No."),
    ("detectable_format:number_highlighted_sections", {"num_highlights": 2}, "*a* **b**", "*a* * *"),
    (
        "detectable_format:multiple_sections",
        {"section_spliter": "Day", "num_sections": 2},
        "Day 1 Day 2",
        "Day 1 Day",
    ),
    ("detectable_format:json_format", {}, '```json\n{"a": 1}\n```', "{a: 1}"),
    ("detectable_format:title", {}, "<<Joy>>", "<< >>"),
    ("combination:two_responses", {}, "a\n******\nb", "a\n******\na"),
    ("combination:repeat_prompt", {"prompt_to_repeat": "Say hi."}, "say hi. Hi", "Hi. Say hi."),
    ("startend:end_checker", {"end_phrase": "Any questions?"}, '"So. any questions?"', "Any questions? Bye"),
    ("startend:quotation", {}, ' "a\nb" ', '"'),
    (
        "change_case:capital_word_frequency",
        {"capital_relation": "at least", "capital_frequency": 2},
        "I'm OK",
        "X-RAY",
    ),
    ("change_case:english_capital", {}, ENGLISH.upper(), ENGLISH),
    ("change_case:english_lowercase", {}, ENGLISH, "das wetter ist heute sehr schön"),
    ("punctuation:no_comma", {}, "a b", "a, b"),
]


def build_item(*instructions):
    instruction_ids, arguments = zip(*instructions, strict=True)
    return {"prompt": "Go on.", "instruction_id_list": list(instruction_ids), "kwargs": list(arguments)}


def compute_details(pairs):
    probe = IFEvalProbe()
    return probe.score(
        [ProbeResult(row, probe.evaluate_single(reply, None, row)) for row, reply in pairs]
    ).details


@pytest.mark.parametrize(
    ("instruction_id", "arguments", "passing_reply", "failing_reply"), CASES, ids=[case[0] for case in CASES]
)
def test_instruction_accepts_passing_reply_and_rejects_failing_or_empty_one(
    instruction_id, arguments, passing_reply, failing_reply
):
    padded_arguments = {name: None for case in CASES for name in case[1]} | arguments
    row = build_item((instruction_id, padded_arguments))
    assert [
        IFEvalProbe().evaluate_single(reply, None, row)["correct"]
        for reply in (passing_reply, failing_reply, "")
    ] == [
        1,
        0,
        0,
    ]


def test_cases_cover_all_instruction_ids():
    assert {case[0] for case in CASES} == set(ifeval._CHECKS) and len(CASES) == 25


def test_instruction_accuracy_is_pooled_and_loose_accuracy_ignores_first_line():
    no_comma, quoted = ("punctuation:no_comma", {}), ("startend:quotation", {})
    result = compute_details(
        [
            (build_item(no_comma), "a"),
            (build_item(no_comma, quoted, ("detectable_format:title", {})), 'Sure,\n"a"'),
        ]
    )
    names = [f"{level}_level_{mode}_acc" for level in ("prompt", "inst") for mode in ("strict", "loose")]
    assert [result[name] for name in names] == [0.5, 0.5, 0.25, 0.75]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (build_item(("punctuation:no_commas", {})), "Did you mean"),
        (build_item(("length_constraints:number_words", {"relation": "at least"})), "num_words"),
        (build_item(("length_constraints:number_words", {"relation": "over", "num_words": 3})), "at least"),
        ({**build_item(("punctuation:no_comma", {})), "kwargs": [{}, {}]}, "one mapping for each"),
    ],
)
def test_invalid_instruction_is_rejected(row, message):
    with pytest.raises(ValueError, match=message):
        IFEvalProbe().check_item(row)


def test_gpt4_accuracy_matches_the_paper(shared_directory):
    rows, replies = (
        map(json.loads, (shared_directory / "data" / name).read_text().splitlines())
        for name in ("google/IFEval/train.jsonl", "graded/ifeval_gpt4_responses.jsonl")
    )
    by_prompt = {row["prompt"]: row for row in rows}
    result = compute_details(
        (by_prompt[record["prompt"]], record["response"])
        for record in replies
        if record["prompt"] in by_prompt
    )
    assert result["graded"] == 540
    assert result["prompt_level_strict_acc"] == pytest.approx(0.7689, abs=0.01)
    assert result["inst_level_strict_acc"] == pytest.approx(0.8357, abs=0.01)
