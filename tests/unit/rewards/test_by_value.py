import json
import random
import subprocess
import sys
from fractions import Fraction
from itertools import product
from pathlib import Path

import pytest
from support.material import REFERENCE

from mm_rl.rewards.catalog import BUILT_IN
from mm_rl.rewards.verifier import RewardInput

DATA = REFERENCE / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the GSM8K and Geometry3K files in ../shared are absent")


def accepts(response, answer):
    verdict = BUILT_IN["acc_for_dapo"].judge(RewardInput(response, answer))
    assert verdict.score == (1 if verdict.correct else -1)
    return verdict.correct


def rows(path):
    return [json.loads(line) for line in (DATA / path).read_text().splitlines()]


@needs_data
def test_agrees_with_the_gsm8k_labels():
    agreed = []
    for row in rows("gsm8k/example_model_solutions.jsonl"):
        answer = row["ground_truth"].rpartition("A:")[2]
        for model in (value for value in row.values() if isinstance(value, dict)):
            working, _, last = model["solution"].rpartition("\n")
            agreed.append(accepts(f"{working}\nAnswer: {last.removeprefix('A:')}", answer) == model["is_correct"])
    assert (sum(agreed), len(agreed)) == (5276, 5276)


@needs_data
@pytest.mark.parametrize("form", ["Answer: {}", "So it is $\\boxed{{{}}}$."])
def test_geometry3k_answers_are_accepted_and_other_choices_rejected(form):
    problems = rows("geometry3k/train.jsonl") + rows("geometry3k/test.jsonl")
    assert len(problems) == 200
    for problem in problems:
        answer = problem["answer"]
        assert [accepts(form.format(choice), answer) for choice in problem["choices"]] == [
            choice == answer for choice in problem["choices"]
        ], problem
        # Written otherwise, so that equal strings cannot decide it.
        assert accepts(form.format(f"{problem['answer_value']:.9f}"), answer), problem


SAME = [
    ("042", "42"), ("27.0", 27), ("27", 27.0), ("-1,234", "-1234"), (r"1\,234", "1234"), ("1{,}234", "1234"),
    (r"\$18", "18"), ("18 dollars a day", "18"), ("The cost is $18.", "18"), ("x = 42", "42"), ("42", "x=42"),
    (r"5 \text{ cm}^2", "5"), (r"2\sqrt{3} cm", r"2 \sqrt { 3 }"), (r"30^\circ", "30"), ("30°", r"30^{\circ}"),
    (r"50\%", "0.5"), ("50%", "50"), ("0.333333", "1/3"), ("1 1/2", "1.5"), (r"\dfrac{2}{4}", "0.5"),
    ("√12", r"2\sqrt3"), ("2π", r"2\pi"), ("sqrt(12)", r"2\sqrt3"), (r"\{2,1\}", r"\{1,2\}"), ("2(3)", "6"),
    ("x^2+2x+1", "(x+1)^2"), (r"3\left(\frac{1}{3}\right)", "1"), ("1.5 million", "1500000"), ("0.0000001", 1e-7),
    (r"1.5\times10^{-9}", "0.0000000015"), ("\u22123", "-3"), ("four", "4"), ("Yes", "yes"), ("5个", "5"),
    ("(B) 60", "60"), (r"m\angle A = 30°", "30"), (r"\log_2(8)", "3"), ("8", ["7", "8"]), ("8", {"answer": 8}),
    ("72", "48 + 24 = 72\n#### 72"), ("72", r"Adding gives $\boxed{72}$."), ("e^{1}", "e"), ("04:30", "4:30"),
]  # fmt: skip
DIFFERENT = [
    ("1 2", "3"), ("2(3)", "5"), (r"12 \sqrt { 3 }", r"6 \sqrt { 3 }"), ("3 or 4", "4"), ("3, 4", "4"), ("1,2", "12"),
    (r"3 \text{ or } 4", "3"), ("2ab", "2"), ("2t", "2"), ("2 theta", "2"), ("it is not 3", "3"), ("x<3", "3"),
    ("1.8 billion", "1.8"), (r"5 \text{ million}", "5"), ("3 and a half", "3"), ("3.46", r"2\sqrt3"), ("-3", "3"),
    ("0.33", "1/3"), ("0.0000001", "0.0000002"), (r"2\times10^{-20}", r"3\times10^{-20}"), ("1/0", "2/0"),
    ("4:30", "2:15"), ("3!", "3"), ("2^{100}+1", "2^{100}"), ("listen", "silent"), ("(1,2)", "(2,1)"), ("5万", "5"),
    ("50%", "0.5%"), ("y=3", "x=3"), ("", "0"), (r"\frac{", "1"),
]  # fmt: skip


@pytest.mark.parametrize(("given", "answer"), SAME)
def test_one_value_written_in_two_ways(given, answer):
    assert accepts(f"Answer: {given}", answer)
    assert accepts(f"\\boxed{{{given}}}", answer)


@pytest.mark.parametrize(("given", "answer"), DIFFERENT)
def test_other_values_and_hedges(given, answer):
    assert not accepts(f"Answer: {given}", answer)
    assert not accepts(f"\\boxed{{{given}}}", answer)


def labelled_pairs():
    """(kind, reference, answer, whether it is right) for each answer in answer_pairs.txt."""
    for line in Path(__file__).with_name("answer_pairs.txt").read_text(encoding="utf-8").splitlines():
        mark, _, text = line.partition(" ")
        if mark == "##":
            kind = text
        elif mark == "@":
            reference = text
        elif mark in ("+", "-"):
            yield from ((kind, reference, given, mark == "+") for given in text.split(" ;; "))


@pytest.mark.parametrize("kind", sorted({pair[0] for pair in labelled_pairs()}))
def test_answers_of_each_kind(kind):
    misjudged = [
        (reference, form % given, right)
        for pair_kind, reference, given, right in labelled_pairs()
        for form in ("Answer: %s", r"So it is $\boxed{%s}$.")
        if pair_kind == kind and accepts(form % given, reference) != right
    ]
    assert misjudged == []


@needs_data
def test_the_collected_faults():
    cases = [row for path in (REFERENCE / "cases/answers").glob("*.jsonl") for row in rows(path)]
    if not cases:
        pytest.skip("needs cases/answers of the reference material")
    assert [row for row in cases if accepts(row["response"], row["answer"]) != row["expected_correct"]] == []


# A, B and C are different numbers, P and Q different letters, and W is a word with an opposite.
# No form is symmetric in A and B, so that each change below changes its meaning.
FORMS = {
    "number": ["A.B", "A/B", r"\frac{A}{B}", r"A \times 10^{B}", "A%", r"0.A\overline{B}", "A.0000B1"],
    "quantity": ["A W", "A.B W", "A% W", r"A\text{ W}"],
    "expression": ["AP - BQ", r"\frac{P}{Q} + A", r"A\sqrt{B} + P", r"\pi(P^{A} - Q^{B})", "P^A Q^B", "A + Bi"],
    "relation": ["P = AQ + B", "AP + BQ = C", "P > A", r"-A < P \le B"],
    "tuple": ["(A, B)", "(A, B, C)", "[A, B)", "(P, AQ)", r"\begin{pmatrix} A \\ B \end{pmatrix}", "P = A, Q = B"],
    "set": [r"\{A, -B, 100\}", "A, -B"],
    "ratio": ["A:B", "A:B:C", "A:1B", "A:1B:0C"],
    "date or range": ["202C-0A-0B", "A/B/202C", "A0-B0", "A W 202B"],
    "label": ["1A_{1B}", "C_AH_B", r"\angle XYZ", "W A"],
    "choice or text": ["(D) A", "the W side", "W"],
}
OPPOSITES = [("east", "west"), ("cm", "km"), ("increase", "decrease"), ("March", "April"), ("hours", "minutes")]
STYLES = ["%s", r"\mathbf{%s}", "$%s$", r"\color{blue}{%s}", "%s."]


def fill(form, values):
    # In `C_AH_B` the C is carbon.
    return "".join(str(values.get(sign, sign)) if form[at : at + 2] != "C_" else sign for at, sign in enumerate(form))


@pytest.mark.parametrize("kind", FORMS)
def test_a_change_of_meaning_is_never_paid(kind):
    generator = random.Random(kind)
    for form in FORMS[kind] * 6:
        a, b, c, other = generator.sample(range(2, 10), 4)
        p, q = generator.sample("kmnrtuvxy", 2)
        word, opposite = generator.sample(generator.choice(OPPOSITES), 2)
        values = {"A": a, "B": b, "C": c, "P": p, "Q": q, "W": word}
        reference = fill(form, values)
        changed = {
            "swap": fill(form, values | {"A": b, "B": a}),
            "swap of letters": fill(form, values | {"P": q, "Q": p}).replace("XYZ", "YXZ"),
            "sign": fill(form, values | {"A": -a}),
            "case": fill(form, values | {"P": p.upper()}).replace("XYZ", "xyz"),
            "digit": fill(form, values | {generator.choice("AB"): other}),
            "word": fill(form, values | {"W": opposite}),
            "added word": f"{reference} {generator.choice(['million', 'thirds', 'or more', 'squared', 'south'])}",
        }
        style = generator.choice(STYLES)
        assert accepts(f"\\boxed{{{style % reference}}}", reference), (style, reference)
        for change, given in changed.items():
            assert given == reference or not accepts(f"\\boxed{{{style % given}}}", reference), (
                change,
                given,
                reference,
            )


def test_boxes_that_are_joined_are_one_answer():
    assert accepts(r"$x = \boxed{5}$ or $x = \boxed{-2}$", "-2, 5")
    assert accepts(r"\(\boxed{1}\), \(\boxed{2}\), and \(\boxed{3}\)", r"\{1, 2, 3\}")


def test_fractions_agree_with_exact_arithmetic():
    for top, bottom, answer in product(range(-4, 5), range(1, 5), ["-0.5", "0", "0.75", "2"]):
        for given in (f"{top}/{bottom}", f"\\frac{{{top}}}{{{bottom}}}", f"\\frac{{{top} + 0}}{{{bottom}}}"):
            assert accepts(f"Answer: {given}", answer) == (Fraction(top, bottom) == Fraction(answer)), given


@pytest.mark.parametrize(
    "form", ["{}", "({})", "{}.", "**{}**", "\\text{{({})}}", "{}) 60", "{}. a cat", "Option {}", "The answer is {}"]
)
def test_choice_letters(form):
    # sympy knows E and I as constants.
    for given, answer in product("ABEIb", "ABEI"):
        assert accepts("Answer: " + form.format(given), answer) == (given.upper() == answer), (given, answer)


@pytest.mark.parametrize("given", ["A or B", "A, B", "AB", "A cat", "(A) 1 (B) 2", "A. or B.", "(A) or (B)", "1"])
def test_no_single_choice(given):
    assert not accepts(f"Answer: {given}", "A")


@pytest.mark.parametrize(
    ("response", "graded"),
    [
        ("Answer: 7\nAnswer: 42", "42"),
        ("\\boxed{7}\nAnswer: 42", "42"),
        ("Answer: 7\nNo, \\boxed{42}", "42"),
        ("\\boxed{42} \\boxed{7}", "7"),
        ("Answer: $\\boxed{42}$, not 7", "42"),
        ("\\boxed{\\text{Answer: } 42}", "42"),
        ("**Final Answer:** 42.", "42"),
        ("**answer**:\n\n$$\n42\n$$", "42"),
        ("<answer>Answer: 42</answer>", "42"),
        ("Answer: 42\n" + "x" * 1000, "42"),
        ("Answer: 42\n\\boxed{7", "42"),
        ("\\boxed{42}\nAnswer:", "42"),
        ("It is 42", None),
        ("\\boxed{42}\nTo check the answer: 7 fails.", "42"),
        ("Answer: 42\nI like this answer: 7 was too small.", "42"),
        ("Here is the answer: 42", "42"),
        ("\\boxed{7} Wait, the correct answer: 42", "42"),
        ("\\boxed{7}\n### Final Answer:\n42", "42"),
        ("$\\boxed{7}$ or $\\boxed{42}$", None),
        ("\\boxed{42} \\text{ and } \\boxed{42}", "42"),
        ("<think>\\boxed{7}</think>Answer: 42<think>Answer: 7", "42"),
        ("Answer: 42\n<think>Answer: 7</think>", "42"),
    ],
)
def test_the_later_of_line_and_box_counts(response, graded):
    assert [answer for answer in ("7", "42") if accepts(response, answer)] == ([graded] if graded else [])


@pytest.mark.parametrize("answer", [None, "", " ", [], float("nan"), {"colour": "red"}])
def test_an_unusable_answer_is_an_error_and_not_a_wrong_response(answer):
    with pytest.raises(ValueError, match="the row's answer"):
        accepts("no answer line", answer)


def test_short_answers_need_no_sympy():
    program = """
import sys
from mm_rl.config.settings.reward import RewardSettings
from mm_rl.rewards.equality import same_value
from mm_rl.rewards.registry import check_verifiers
check_verifiers(RewardSettings())
pairs = [("3", "3.0"), ("3", "4"), ("B", "C"), ("(B)", "B"), ("B", "3"), ("3", "B"), ("3 cats", "3"), ("1/2", ".5")]
print([int(same_value(*pair)) for pair in pairs], "sympy" in sys.modules)
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert output == "[1, 0, 0, 1, 0, 0, 1, 1] False\n"


def test_model_text_never_reaches_the_python_compiler(monkeypatch):
    import builtins

    from math_verify import parse

    sources = []

    def recording(function):
        return lambda source, *args, **kwargs: sources.append(str(source)) or function(source, *args, **kwargs)

    accepts(r"Answer: \sqrt{12}", r"2\sqrt3")
    for name in ("eval", "compile"):
        monkeypatch.setattr(builtins, name, recording(getattr(builtins, name)))

    def compiled_expressions():
        # sympy reads a lone run of digits through `eval`; anything more would be the model's expression.
        lone = ("Integer (7001 )", "Integer (7002 )")
        return [text for text in sources if ("7001" in text or "marker" in text) and text not in lone]

    for given in (
        "(7001+7002)*3",
        "__import__('marker').run()",
        r"\sum_{n=1}^{\infty} \frac{1}{n^3+7001}",
        r"\text{marker{}()} + \sqrt{2}",
        r"x_{marker(7001)} + \operatorname{marker}(1)",
    ):
        assert not accepts(f"Answer: {given}", r"\sqrt{2}")
    assert compiled_expressions() == []
    parse("(7001+7002)*3", parsing_timeout=None)
    assert compiled_expressions(), "the probe must see the library's default route, which does evaluate text"
