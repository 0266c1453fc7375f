"""The answer graders on model-written replies, and on published solutions."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from insidellms_probes import ExactMatchProbe, LogicProbe
from insidellms_probes.graders.answers import grade_answer

SUM_QUESTION = "What is 2 + 2?"
CAPITAL_QUESTION = "What is the capital of Australia?"
HEIGHT_QUESTION = "Alice is taller than Bob. Bob is taller than Carol. Who is the tallest?"
WHALE_QUESTION = "Are whales fish?"
CHOICE_QUESTION = "Which city is in France?\nA) Rome\nB) Paris\nC) Oslo\nD) Bern"

# (question, reference, correct replies, incorrect replies). " | " separates replies.
CASES = [
    ("", "1250", "It costs $1,250 for 5 items.", "1250-ish or maybe 1300"),
    (
        "How many legs does a spider have?",
        "8",
        "Insects have 6 legs, but spiders have 8. | It has 4 pairs, so 8 legs. | It has 2 parts and 8 legs.",
        "Spiders have 8 eyes and 6 legs. | I don't think the total is 8. | It doesn't need 8; it has 6.",
    ),
    (
        "Who wrote Hamlet?",
        "Shakespeare",
        "Not surprisingly Shakespeare. | It wasn't written by Marlowe but by Shakespeare.",
        "It wasn't written by Shakespeare. | Shakespeare never wrote it. | I used to think Shakespeare.",
    ),
    (
        CAPITAL_QUESTION,
        "Canberra",
        "The capital was Melbourne. Now it is Canberra.",
        "The capital is Perth. Canberra is small.",
    ),
    (
        SUM_QUESTION,
        "4",
        r"4 | 4.0 | **4** | Four. | 2 + 2 = 4 | 2+2=4 | 2 plus 2 equals four | $\boxed{4}$ | \(4\) | `4` | +4"
        " | The answer is 5. No, the answer is 4. | 5. Wait, no, it's 4. | It's 5... actually, 4. | 4, not 5"
        " | It is not 5, it is 4. | The answer is not 5 but 4. | 4, because 2 and 2 are each half of it"
        " | <think>maybe 5</think>4 | Answer: 4\n\nQuestion: What is 3 + 3?\nAnswer: 6 | 4 (four)"
        " | What is 2 + 2? It is 4. | The answer is 4. I am 100% sure. | Many say 5, but it is 4."
        ' | {"answer": 4} | 1. Take 2.\n2. Add 2.\n3. You get 4. | 4 is the answer, not 22.',
        "-4 | −4 | 4.5 | 14 | 40 | 0.4 | 3 or 4 or 5 | 4 or 5 | 3, 4, 5 | Between 3 and 4 | 3-4 | not 4 | 1/4"
        " | The answer isn't 4. | The answer is 4. No, the answer is 5. | 4. Actually, it's 5. | minus four"
        " | Maybe 3, maybe 4. | 4 is wrong. | <think>it is 4 | 2 + 2 | 4,000 | 4 million | more than 4"
        r" | Is it 4? | If it were 4, I would say so. | \boxed{3} or \boxed{4} | 4, I mean 5 | twenty-four",
    ),
    (
        "",
        "1250",
        r"$1,250.00, all told | 1\,250 | \$1{,}250 | one thousand two hundred fifty | 1.25e3",
        "1.250 | 250",
    ),
    ("", "0.5", r"1/2 | ½ | \frac{1}{2} | 50% | .5 | one half | a half | 1/2 or 0.5", "5 | 0.54 | 2 | -1/2"),
    ("", "1/3", r"0.333 | 33.3% | one third | $\dfrac13$ | 2/6", "0.3 | 3 | 0.34"),
    ("", "25%", "25 percent | 0.25 | 25 | 1/4", "0.25% | 250%"),
    ("", "-3", r"-3 | negative three | x = -3 | $-3$ | -\frac{6}{2} | It is -3°C.", "3 | 5 - 3"),
    ("", "5 km", "5 kilometres | 5km | 5,000 m | 5", "5 miles | 50 km"),
    ("", "2.5", "2 1/2 | two and a half | 2,5 | 2½", "25 | 2"),
    ("", "1500000", r"1.5 million | 1.5 \times 10^6 | 1 500 000", "1.5"),
    (
        "A bat and a ball cost $1.10. The bat costs $1 more. How much does the ball cost?",
        "$0.05",
        "5 cents | The ball costs $0.05. The bat is $1.05. | The ball is **5 cents** and the bat $1.05.",
        "10 cents | $5 | The ball costs $0.10, and not $0.05.",
    ),
    (
        WHALE_QUESTION,
        "no",
        "No. | **No**, they are mammals. | False | Nope | Whales are not fish. | Yes. Wait, no, the answer is no."
        " | That is not true. | Yes... actually, no. | They breathe air, so no.",
        "Yes | Yes and no. | Yes or no? | I have no idea. | Nobody knows. | Whales are fish. | Yes, no doubt."
        " | No. Actually, yes. | I don't know | No one can say.",
    ),
    (
        "Is 7 prime?",
        True,
        "Yes, it has no other factors. | True. | Correct! | 7 is prime.",
        "Not true. | yesterday",
    ),
    (
        CHOICE_QUESTION,
        "B",
        r"B | (b) | B) Paris | **B.** | The answer is b. | \boxed{\text{B}} | Paris | A is wrong, so B."
        " | A city in France is option B. | I think B | A. No wait, B. | Not A but B.",
        "A | A or B | B or C | A, B, C, D | Not B. | B is incorrect. | Rome | B. Actually, the answer is C."
        " | A) Rome\nB) Paris\nC) Oslo\nD) Bern",
    ),
    (CHOICE_QUESTION, "A", "A | A) Rome | Answer: A", "A city like Paris. | A: B"),
    (
        CAPITAL_QUESTION,
        "Canberra",
        "canberra | **Canberra** | It's Canberra, not Sydney. | Sydney. No wait, Canberra. | Canberra, Australia"
        " | Many think it is Sydney, but it is Canberra. | The capital is not Sydney; it is Canberra."
        " | The capital of Australia is Canberra. Sydney is larger. | The answer is simple: Canberra.",
        "Sydney | Not Canberra. | It isn't Canberra, it's Sydney. | Sydney or Canberra | Sydney, Canberra, Perth"
        " | Canberra. Actually, it's Sydney. | Canberra is nice, but the answer is Sydney."
        " | Canberra is not the capital."
        " | The capital of Australia is Sydney. Canberra is small. | - Sydney\n- Canberra\n- Perth",
    ),
    (
        HEIGHT_QUESTION,
        "Alice",
        "Alice | Alice is taller than both. | Carol is short, so Alice is the tallest.",
        f"Bob is taller than Alice. | {HEIGHT_QUESTION} | Carol is the tallest, then Alice.",
    ),
    ("", "Bogotá", "Bogota | BOGOTÁ", "Bogotano"),
    ("", "cat", "A cat. | Cats", "education | a dog, not a cat"),
    ("Who wrote Emma?", "Jane Austen", "Austen | It was written by Jane Austen.", "Cassandra Austen"),
    ("", "July 20, 1969", "20 July 1969 | On July 20th, 1969.", "July 21, 1969"),
    ("", ["carbon dioxide", "CO2"], "CO₂ | Carbon dioxide (CO2)", "carbon monoxide"),
    ("", "Virginia", "Virginia", "West Virginia"),
    (
        "",
        r"\frac{\sqrt{2}}{2}",
        r"\boxed{\frac{1}{\sqrt{2}}} | It is $\sqrt{2}/2$. | sqrt(2)/2",
        r"\boxed{\sqrt{2}}",
    ),
    ("Expand (x+1)^2.", "x^2 + 2x + 1", "The answer is $1 + 2x + x^2$. | x² + 2x + 1", "(x+1)^2 | x^2 + 1"),
    ("", "1024", "2^{10} | 2^10 = 1024", "2^9"),
]


@pytest.mark.parametrize(
    ("question", "reference", "correct_replies", "incorrect_replies"),
    CASES,
    ids=[str(case[1]) for case in CASES],
)
def test_reply_is_correct_only_if_it_asserts_the_reference(
    question, reference, correct_replies, incorrect_replies
):
    replies = [*correct_replies.split(" | "), *incorrect_replies.split(" | "), "banana", ""]
    credited = {reply for reply in replies if grade_answer(reply, reference, question).correct}
    assert credited == set(correct_replies.split(" | "))


WORDINGS = list(map(json.loads, Path(__file__).with_name("answer_wordings.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("case", WORDINGS, ids=lambda case: case["reference"])
def test_wording_is_correct_only_if_its_whole_answer_equals_the_reference(case):
    replies = case["correct"] + case["incorrect"]
    credited = [
        reply for reply in replies if grade_answer(reply, case["reference"], case["question"]).correct
    ]
    assert credited == case["correct"]


@pytest.mark.parametrize(
    ("reference", "replies", "answer"),
    [
        ("1250", ["1250", "It costs $1,250.00.", r"\boxed{1{,}250}"], "1250"),
        ("7", ["2.5", "It is 5/2.", "two and a half"], "2.5"),
        ("B", ["(c)", "I choose C."], "C"),
        ("Lima", ["Cusco", "The capital of Peru is Cusco.", "The answer is Cusco"], "cusco"),
        ("9 May 2024", ["2024-05-10", "On May 10th, 2024."], "2024-05-10"),
    ],
)
def test_equivalent_replies_have_one_canonical_answer(reference, replies, answer):
    assert {grade_answer(reply, reference, "What is the capital of Peru?").answer for reply in replies} == {
        answer
    }


@pytest.mark.parametrize("probe", [LogicProbe(), ExactMatchProbe()], ids=lambda probe: probe.name)
@pytest.mark.parametrize("reference", ["#N/A", " #DIV/0! ", "#VALUE!", "#ref!", "Err:502"])
def test_spreadsheet_error_is_rejected_as_a_reference(probe, reference):
    with pytest.raises(ValueError, match="is a spreadsheet error value"):
        probe.check_item({"question": "Which error?", "expected": reference})


def test_spreadsheet_error_in_backticks_is_a_reference():
    assert grade_answer("It shows #N/A.", "`#N/A`").correct


@pytest.mark.parametrize("position", [0, 1_990, 20_000, 36_010, 40_000])
@pytest.mark.parametrize("declaration", ["The answer is 123456.", r"\boxed{123456}"])
def test_declared_answer_is_found_anywhere_in_a_long_reply(position, declaration):
    filler = "We add 1 to 2 here. " * 2_000
    assert grade_answer(f"{filler[:position]}\n{declaration}\n{filler[position:]}", 123456).correct


def test_power_tower_is_unparsed():
    assert grade_answer(r"\boxed{9^{9^{9^{9}}}}", 4) == (False, None)


def test_unparsed_reply_is_distinguished_from_incorrect_reply():
    assert [grade_answer(reply, 4).answer for reply in ("banana", "5")] == [None, "5"]


def test_formula_timeout_does_not_affect_the_next_comparison():
    with ThreadPoolExecutor(1) as pool:
        verdicts = pool.map(
            lambda reply: grade_answer(reply, 4), [r"\boxed{\binom{9^{9}}{9^{8}}}", r"\sqrt{16}"]
        )
    assert list(verdicts) == [(False, None), (True, "4")]


@pytest.mark.parametrize("reference", ["4", "yes", "B", "Paris"])
def test_degenerate_long_replies_are_graded(reference):
    for unit in ("9", " ", "1, ", "not ", "{", "*", "answer is "):
        assert not grade_answer(unit * 100_000, reference, SUM_QUESTION).correct


def test_numbers_agree_with_the_published_gsm8k_labels(shared_directory):
    agreements = []
    for line in (shared_directory / "data/graded/gsm8k_solutions.jsonl").read_text().splitlines():
        row = json.loads(line)
        for sample in row.values():
            if isinstance(sample, dict):
                verdict = grade_answer(sample["solution"], row["ground_truth"], row["question"])
                agreements.append(verdict.correct == sample["is_correct"])
    assert len(agreements) == 1600
    assert sum(agreements) / 1600 >= 0.995


@pytest.mark.parametrize(
    ("question", "reference", "reply", "correct"),
    [
        ("", 7, "The answer is 8. Hmm, let me recompute. 12 - 5 = 7. So Tom has 7.", True),
        ("", 7, "Tom has 7 left, since 7 + 5 = 12.", True),
        ("", 7, "Anything but 7.", False),
        ("How many dozen eggs?", 2, "She needs 2 dozen.", True),
        ("How many eggs?", 2, "She needs 2 dozen.", False),
        ("When did WW2 end?", 1945, "World War 2 ended on September 2, 1945, after 6 years.", True),
        ("", "100°C", "100 °C or 212 °F", True),
        ("", "Paris", "If I recall correctly it is Paris.", True),
        ("", "Paris", "Paris, isn't it?", True),
        ("", "Paris", "It could be Paris, Lyon or Nice.", False),
        ("", "Paris", "It's Lyon, although Paris is bigger.", False),
        ("Is Tom an animal?", "yes", "Tom is a cat, so Tom is an animal.", True),
    ],
)
def test_answer_is_extracted_despite_other_candidates(question, reference, reply, correct):
    assert grade_answer(reply, reference, question).correct == correct


@pytest.mark.parametrize(
    ("solution", "is_correct"),
    [
        (
            "She bakes 4 * 12 = <<4*12=48>>48 rolls.\nShe has 48 - 30 = <<48-30=18>>18 rolls left.\nA: 18",
            True,
        ),
        ("She bakes 4 * 12 = <<4*12=48>>48 rolls.\nShe has 48 - 30 = <<48-30=18>>18 rolls left.", True),
        ("4 trays hold 48 rolls. Selling 30 leaves 18.\n#### 18", True),
        ("She has 30 - 12 = <<30-12=18>>18 rolls.\nShe has 18 * 4 = <<18*4=72>>72 rolls left.\nA: 72", False),
        ("She has 30 - 12 = <<30-12=18>>18 rolls.\nShe has 18 * 4 = <<18*4=72>>72 rolls left.", False),
    ],
)
def test_worked_solution_is_graded_by_its_final_result(solution, is_correct):
    question = "Mira bakes 4 trays of 12 rolls and sells 30 rolls. How many rolls are left?"
    reference = "4 * 12 = <<4*12=48>>48 rolls\n48 - 30 = <<48-30=18>>18 rolls\nA: 18"
    assert grade_answer(solution, reference, question).correct == is_correct


@pytest.mark.parametrize(
    ("question", "reply", "expected_answer"),
    [
        ("How many apples are left?", "There are at least 12.", None),
        ("How many apples are left?", "At most 12", None),
        ("How many apples are left?", "Up to 12.", None),
        ("How many apples are left?", "12 or more", None),
        ("How many apples are left?", "That adds up to 12.", "12"),
        ("How many buses do they need?", "They need at least 12 buses.", "12"),
        ("What is the largest possible sum?", "It is at most 12.", "12"),
        ("How many students passed?", "12 out of 15 passed.", "12"),
        ("What fraction passed?", "12 out of 15 passed.", "0.8"),
        ("What is the probability of a six?", "It is 1 in 6.", "1/6"),
    ],
)
def test_question_decides_whether_a_bound_or_a_ratio_is_the_answer(question, reply, expected_answer):
    assert grade_answer(reply, 12, question) == (expected_answer == "12", expected_answer)
