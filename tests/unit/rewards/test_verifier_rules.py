import random
from functools import cache

import pytest

from mm_rl.rewards.catalog import BUILT_IN
from mm_rl.rewards.verifier import RewardInput
from mm_rl.rewards.verifiers.grounding import find_boxes


def judge(name, response, answer="42", **more):
    return BUILT_IN[name].judge(RewardInput(response, answer, **more))


TAGGED = "<think>a</think>\n<answer>\\boxed{42}</answer>"
HALF, ROOT = r"\frac{1}{2}", r"2 \sqrt { 3 }"
# Verifier, score, and the responses that earn it: against the answer 42, or as (response, answer).
RULES = [
    ("acc_for_dapo_strict", 1, [
        "Answer: 42", "answer :42", "Answer:\n42", r"Answer: $\boxed{42}$", "Answer: x = 42", "Answer: 7\nAnswer: 42",
        ("Answer: 1,234", "1234"), (r"Answer: \frac12", HALF), (r"Answer: 2\sqrt3", ROOT), (r"Answer: 30^\circ", "30"),
        ("Answer: 5 square units", "5"), "Answer: 42\n" + "x" * 289, r"Answer: so $42$ or $7$", r"Answer: \textbf{42}",
    ]),
    ("acc_for_dapo_strict", -1, [
        r"\boxed{42}", "The answer is 42", "Answer: 42.", "Answer: 42.0", "**Answer:** 42", "Answer: 42</answer>",
        ("Answer: -1,234", "-1234"), ("Answer: 0.5", HALF), "Answer: 42\n" + "x" * 290,
    ]),
    ("acc_for_dapo_strict_box", 1, [r"\boxed{42}" + "x" * 90]),
    ("acc_for_dapo_strict_box", -1, [r"\boxed{42}" + "x" * 91, r"\boxed{ 42}", "Answer: 42"]),
    ("geo3k", 1.0, [r"<think>a</think> \boxed{42}", "<think>\n</think>\n\\boxed{42}\nDone."]),
    ("geo3k", 0.9, [
        r" <think>a</think>\boxed{42}", r"\boxed{42}", r"\boxed{42.0}", r"\boxed{x=42}", (r"\boxed{0.5}", HALF),
        (r"\boxed{2\sqrt{3}}", ROOT), (r"\boxed{\sqrt{12}}", ROOT), (r"\boxed{30^\circ}", "30"), (r"\boxed{5 cm}", "5"),
        (r"\boxed{\frac{32}{2}}", "32 / 2"),
    ]),
    ("geo3k", 0.1, [r"<think>a</think>\boxed{41}"]),
    ("geo3k", 0.0, ["Answer: 42", r"\boxed{42} \boxed{7}", (r"\boxed{3.46}", ROOT), (r"\boxed{\frac{2}{4}}", HALF)]),
    ("math_17k_acc", 1, [r"\boxed{42.0}"]),
    ("math_17k_acc", 0, ["Answer: 42", r"\boxed{42"]),
    ("acc_for_ppo", 1, [r"\boxed{42.0}"]),
    ("acc_for_ppo", 0, [r"\boxed{41}"]),
    ("base_acc", 1, [TAGGED]),
    ("base_acc", 0, [TAGGED + ".", r"\boxed{42}", (TAGGED, "41"), TAGGED.replace("42", "84/2")]),
    ("math_verify_reward", 1, [TAGGED, TAGGED.replace("42", "84/2")]),
    ("math_verify_reward", 0, [r"\boxed{42}", (TAGGED, "41")]),
    ("math_agent", 1, [r"\boxed{42}", r"\boxed{7}</think>\boxed{42}"]),
    ("math_agent", 0, [r"\boxed{42}</think>Answer: 42"]),
    ("format", 1, [TAGGED, TAGGED + "\nmore", "<think></think><answer></answer>"]),
    ("format", 0, [" " + TAGGED, TAGGED + ".", "<think>a</think>so<answer>b</answer>", "<think>a</think><answer>b"]),
    ("strict_format", 1, [TAGGED]),
    ("strict_format", -0.5, [
        TAGGED + "\n", TAGGED.replace(">a<", r">\boxed{1}<"), r"<think>\boxed{1}</think><answer>1</answer>",
        "<think>" + TAGGED,
    ]),
    ("step", 0, ["It is 1. Then - done"]),
    ("step", 1 / 3, ["1. a 2. b", "Step 12: a"]),
    ("step", 2 / 3, ["a\n- b\n* c"]),
    ("step", 1, ["First, a. Second, b. Next, c. Finally, d."]),
    ("gsm8k", 1, ["#### 7\n#### 42", ("#### -1,234 eggs", "-1234"), ("#### 42", "6 * 7\n#### 42"), ("#### 42", 42.0)]),
    ("gsm8k", 0, ["#### 42.", "#### 42.0", "#### $42", "####42", "42", "#### 42" + " " * 294]),
    ("gsm8k_flexible", 1, ["6 times 7 is 42 eggs, I think."]),
    ("gsm8k_flexible", 0, ["42 or 7", "none"]),
    ("accuracy", 1, [
        "#### 7\nfinal answer: $42.00001", "Therefore 7\n#### 42", "答案是\uff1a42\n7", "7, then 42",
        ("Final Answer: 1,234%", "1234"), ("Final Answer: YES", "yes"),
    ]),
    ("accuracy", 0, ["Final Answer: 7\nFinal Answer: 42", "Therefore 6 * 7 = 42", "Final Answer: 42.001", ""]),
    ("accuracy", 0, [("Final Answer: 5 west", "5 east"), ("Final Answer: 1:3", "1:2")]),
    ("length_penalty", 1, ["42".rjust(1024)]),
    ("length_penalty", 0.8, ["42".rjust(3072)]),
    ("length_penalty", 0, ["41".rjust(3072)]),
    ("step_bonus", 1.2, ["a\nb\n42"]),
    ("step_bonus", 0.5, ["\n" * 9 + "41"]),
    ("step_penalty", 0.9, ["a\nb\n42"]),
    ("step_penalty", 0, ["\n" * 30 + "42", "\n41"]),
    ("first_number", 1, [
        (" 4.", "4"), ("There are Four circles, not 5.", 4), "forty-two", "Forty two of them", ("1,234 dots", 1234),
        ("Someone often sees 3", 3), ("seventeen", 17), ("a hundred and five", 105), ("-2", -2), ("4.0", "four"),
        ("two thousand three hundred twenty-one", 2321), ("Hmm...5", 5), ("1,2,3", 1), ("item-3", 3), ("4,5678", 4),
    ]),
    ("first_number", 0, [("14", 4), ("4.5", 4), ("3 or 4", 4), ("fourteen", 4), ("fourth", 4), ("-4", 4), ("", 0)]),
    ("chart_relaxed_accuracy", 1, [
        ("105", "100"), ("95", 100), ("Answer: -1.04", "-1"), (r"\boxed{41\%}", "0.4"), ("41%", "40"), ("0", 0),
        ("<think>7</think><answer>$1,040 million</answer>", "1 billion"), ("yes.", "Yes"), ("2010", 2010),
        ("Spain", ["España", "spain"]), ("1,010, Peru", "[1000, peru]"), ("41", {"label": ["40"]}),
    ]),
    ("chart_relaxed_accuracy", 0, [
        ("105.01", "100"), ("94.99", "100"), ("0.001", "0"), ("2011", "2010"), ("No", "Yes"), ("1", "-1"),
        ("5 km", "5 cm"), ("20% decrease", "20% increase"), ("22 March", "21 March"), ("40 west", "40"),
        ("[1000]", "[1000, peru]"), ("40 or 80", "40"), ("", "0"),
    ]),
    ("ocr_edit_distance", 1, [("<think>x</think> cafe\u0301\n  bar", "café bar"), ("b", ["a", "b"]), ("", "")]),
    ("ocr_edit_distance", 4 / 7, [("<answer>kitten</answer>", {"text": "sitting"})]),
    ("ocr_edit_distance", 0, [("", "abc"), ("ABC", "abc"), ("<think>abc", "abc")]),
]  # fmt: skip


@pytest.mark.parametrize(("name", "score", "cases"), RULES, ids=[f"{name}={score:.2g}" for name, score, _ in RULES])
def test_scores(name, score, cases):
    for case in cases:
        assert judge(name, *([case] if isinstance(case, str) else case)).score == pytest.approx(score), case


def test_correctness_ignores_format_and_shaping():
    assert judge("geo3k", r"\boxed{42}").correct
    assert not judge("geo3k", r"<think></think>\boxed{41}").correct
    assert not judge("step_bonus", "\n" * 9 + "41").correct
    assert judge("step_penalty", "\n" * 30 + "42").correct
    assert not judge("ocr_edit_distance", "a" * 99, "a" * 100).correct


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_failure_scores_like_an_empty_response(name):
    answer = [0, 0, 1, 1] if name.startswith("box") else "42"
    assert judge(name, "", answer, image_sizes=((9, 9),)).score == BUILT_IN[name].wrong_score


ANSWERS = {"box_iou": "[0, 0, 9, 9]", "box_iou_1000": "[0, 0, 1000, 1000]", "ocr_edit_distance": "42"}
READ_NO_ANSWER = {"format", "strict_format", "step", "llm_judge", "none"}
NEED_TAGS = {"base_acc", "math_verify_reward"}


@pytest.mark.parametrize("name", sorted(BUILT_IN.keys() - READ_NO_ANSWER))
def test_an_answer_inside_the_reasoning_does_not_count(name):
    text = ANSWERS.get(name, "#### 42\nFinal Answer: \\boxed{42}")
    answer = [0, 0, 9, 9] if name.startswith("box") else "42"

    def correct(response, **more):
        return judge(name, response, answer, image_sizes=((9, 9),), **more).correct

    assert correct(f"<think>7</think><answer>{text}</answer>" if name in NEED_TAGS else f"<think>7</think>{text}")
    for thinking in (f"<think>{text}", f"<think>{text}</think>", f"{text}</think>", f"<think>a</think><think>{text}"):
        assert correct(thinking.replace("</think>", "\n</think>")) == ("_strict" in name), thinking
    assert not correct(f"<think>{text}</think><answer>\\boxed{{}}</answer>") or "_strict" in name
    # With a tokenizer whose tags are special tokens, only the raw response shows them.
    assert correct(text, raw_response=f"<think>{text}<|im_end|>") == ("_strict" in name)


@pytest.mark.parametrize(("name", "nothing"), [("box_iou", []), ("ocr_edit_distance", "")])
def test_reasoning_that_is_cut_off_does_not_say_that_nothing_is_there(name, nothing):
    assert judge(name, "", nothing).score == 1
    assert judge(name, "<think>Let me look", nothing).score == 0


@pytest.mark.parametrize("name", ["gsm8k", "gsm8k_flexible", "accuracy", "first_number", "chart_relaxed_accuracy"])
def test_part_of_a_value_is_not_the_value(name):
    start = "" if name.startswith("chart") else "#### "
    assert judge(name, start + "3 apples", "3").correct
    for given in ("3/4", "4/3", "3:30", "3^2", "2^3", "3 million", "3e5", r"3\sqrt{2}", "3 1/2", "3-5"):
        assert not judge(name, start + given, "3").correct, given
    assert not judge(name, start + "3/5", "3/4").correct


def test_edit_distance_matches_its_definition():
    @cache
    def distance(a, b):
        if not a or not b:
            return len(a + b)
        return min(distance(a[1:], b) + 1, distance(a, b[1:]) + 1, distance(a[1:], b[1:]) + (a[0] != b[0]))

    generator = random.Random(0)
    for _ in range(100):
        a, b = ("".join(generator.choices("ab字", k=generator.randint(1, 70))) for _ in range(2))
        assert judge("ocr_edit_distance", a, b).score == pytest.approx(1 - distance(a, b) / max(len(a), len(b)))


@pytest.mark.parametrize(
    "text",
    [
        '```json\n[{"bbox_2d": [1, 2, 30, 40.5], "label": "2 cats"}]\n```',
        "<|object_ref_start|>cat<|object_ref_end|><|box_start|>(1,2),(30,40.5)<|box_end|>",
        "[[1, 2], [30, 40.5]]",
        "<box>1, 2, 30, 40.5</box>",
        '{"x1": 1, "y1": 2, "x2": 30, "y2": 40.5}',
        "not [1, 2, 3] or [1, 2, 3, 4, 5] but (1, 2, 30, 40.5)",
    ],
)
def test_box_notations(text):
    assert find_boxes(text) == [(1, 2, 30, 40.5)]
    assert judge("box_iou", text, text).score == 1


def test_iou_matches_counting_pixels():
    generator = random.Random(0)

    def box():
        (x1, x2), (y1, y2) = (sorted(generator.sample(range(12), 2)) for _ in range(2))
        return [x1, y1, x2, y2], {(x, y) for x in range(x1, x2) for y in range(y1, y2)}

    for _ in range(200):
        (a, in_a), (b, in_b) = box(), box()
        expected = len(in_a & in_b) / len(in_a | in_b)
        verdict = judge("box_iou", str(a), b)
        assert (verdict.score, verdict.correct) == (pytest.approx(expected), expected >= 0.5)


def test_boxes_are_scaled_to_the_file():
    sizes = {"image_sizes": ((10, 10), (1120, 280)), "resized_image_sizes": ((28, 28), (280, 140))}
    second = {"extra_info": {"image_index": 1}, **sizes}
    answer = {"bbox_2d": [112, 28, 560, 140]}
    assert judge("box_iou", "", answer, raw_response="<|box_start|>28,14,140,70<|box_end|>", **second).score == 1
    assert judge("box_iou_1000", "[100, 100, 500, 500]", answer, **second).score == pytest.approx(1)
    assert judge("box_iou", "[28, 14, 140, 70]", answer, **sizes).score == 0


def test_spare_missing_and_repeated_boxes_cost():
    a, b = [0, 0, 10, 10], [20, 20, 30, 30]
    cases = [([b, a], [a, b], 1), ([a], [a, b], 0.5), ([a, a], [a, b], 0.5), ([a, b, b, b], [a], 0.25), ([], [], 1)]
    for given, answer, score in [*cases, ([a], [], 0), ([[10, 10, 0, 0]], [a], 0)]:
        verdict = judge("box_iou", f"<think>{b}</think>{given}", answer)
        assert (verdict.score, verdict.correct) == (score, score == 1)


@pytest.mark.parametrize("answer", ["cat", [1, 2, 3], [5, 5, 2, 2], [0, 0, float("inf"), 1], {"label": "cat"}, None])
def test_an_answer_that_is_no_box_is_an_error(answer):
    with pytest.raises(ValueError, match="for a box"):
        judge("box_iou", "[1, 2, 3, 4]", answer)
