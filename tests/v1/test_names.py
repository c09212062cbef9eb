import base64
import importlib
import inspect
import io
import pickle
import random

import pytest

import vfnb as vf
from tests.v1.peer import ask_verifiers
from vfnb import v1
from vfnb.v1.plugins import ADVICE
from vfnb.v1.utils import image_data_url

HELPERS = {
    "extract_boxed_answer": [
        ([r"\boxed{1} or \boxed{\frac{1}{2}}."], r"\frac{1}{2}"),
        (["no box"], "no box"),
        ([r"\boxed{open", True], ""),
    ],
    "parse_judge_choice": [
        (["A or B? Final verdict: b\nFinal Answer is C, not A"], "C"),
        (["A is poor.\nVerdict: B rather than C"], "B"),
        ([r"Verdict: A \boxed{c}"], "C"),
        (["<think>yes</think>No, not yes-man: no", ["yes", "no"]], "no"),
        (["<think>A"], None),
        (["CAB"], None),
        ([None], None),
    ],
    "compare_stdout_results": [
        (["1  2\n\n3\n", "1 2 3"], True),
        (["1.0005", "1"], True),
        (["1.01", "1"], False),
        (["a 1.0005", "a 1"], False),
        (["inf", "Infinity"], False),
    ],
    "parse_pytest_outcomes": [
        (
            ["\x1b[32mPASSED\x1b[0m t.py::a\nFAILED t.py::b[x - y] - Error: no\nSKIPPED [1] t.py:3: later\n== 3 =="],
            {"t.py::a": "PASSED", "t.py::b[x - y]": "FAILED"},
        )
    ],
}
MATH = [
    ([r"So \boxed{0.5}", r"\frac{1}{2}"], 1),
    ([r"\boxed{3}", r"It is \boxed{2}."], 0),
    (["2", "2"], 0),
    ([r"<think>\boxed{2}", "2"], 0),
]
PIECES = {
    "extract_boxed_answer": ["\\boxed{", "{", "}", "a", " "],
    "parse_judge_choice": [
        *("A", "b", "C", "Final", "verdict", "answer", "Judgment", "is", ":", "-", " ", " ", " ", "\n", "\n", "x"),
        *("<think>", "</think>", "\\boxed{", "}"),
    ],
    "compare_stdout_results": ["1", "1.0", ".0004", " ", "\n", "nan", "x"],
    "parse_pytest_outcomes": ["PASSED ", "FAILED ", "XFAIL ", "t::a", "[", "]", " - ", " ", "\n", "\x1b[1m"],
}


@pytest.mark.parametrize(("name", "cases"), HELPERS.items(), ids=HELPERS)
def test_helpers(name, cases):
    assert [getattr(v1, name)(*arguments) for arguments, _ in cases] == [result for _, result in cases]


@pytest.mark.slow
def test_the_real_verifiers_has_the_same_names_and_its_helpers_agree_on_random_text():
    chance = random.Random(0)

    def text(name):
        return "".join(chance.choices(PIECES[name], k=chance.randint(0, 3 if name.startswith("compare") else 12)))

    calls = [
        (name, [text(name) for _ in range(1 + name.startswith("compare"))]) for name in PIECES for _ in range(5000)
    ]
    calls += [
        (name, given) for name, cases in {**HELPERS, "verify_boxed_math_answer": MATH}.items() for given, _ in cases
    ]
    source = (
        "import json, sys, verifiers.v1 as vf\n"
        "print(json.dumps([vf.__all__, *(getattr(vf, name)(*given) for name, given in json.load(sys.stdin))]))"
    )
    names, *results = ask_verifiers(source, calls)
    assert sorted([*v1.__all__, *ADVICE]) == sorted(names)
    for (name, arguments), theirs in zip(calls, results, strict=True):
        assert getattr(v1, name)(*arguments) == theirs, (name, arguments)
    assert [v1.verify_boxed_math_answer(*given) for given, _ in MATH] == [score for _, score in MATH]


@pytest.mark.slow
def test_a_reply_that_is_too_slow_to_compare_scores_0_and_the_next_is_still_checked():
    assert v1.verify_boxed_math_answer(r"\boxed{9^{9^{9^{9}}}}", "2", timeout_seconds=1) == 0
    assert v1.verify_boxed_math_answer(r"\boxed{1+1}", "2", timeout_seconds=1) == 1


@pytest.mark.parametrize("name", ["PrimeConfig", "ACPHarness", "capture_patch", "DecisionJudge"])
def test_a_name_that_we_lack_says_what_to_do(name):
    with pytest.raises(vf.ConfigError, match=f"verifiers.v1.{name} is not supported") as caught:
        getattr(v1, name)()
    assert ADVICE[name] in str(caught.value)


def test_such_a_name_can_annotate_but_not_be_subclassed():
    assert v1.Client in (v1.Client | None).__args__
    with pytest.raises(vf.ConfigError, match="Harness, which Mine derives from, is not supported"):

        class Mine(v1.ACPHarness[v1.HarnessConfig]): ...


def test_the_classes_are_our_own():
    assert (v1.Trace, v1.Episode, v1.State, v1.Request) == (vf.Trace, vf.Episode, vf.State, vf.Request)
    pairs = {v1.Env: vf.Flow, v1.Task: vf.Task, v1.Taskset: vf.Taskset, v1.Toolset: vf.Toolset, v1.Agent: vf.Agent}
    assert all(issubclass(*pair) for pair in pairs.items())
    for module in ("types", "errors", "utils.image", "utils.score"):
        module = importlib.import_module(f"vfnb.v1.{module}")
        assert all(getattr(module, name) is getattr(v1, name, getattr(module, name)) for name in module.__all__)


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("SubprocessConfig", "runtimes"),
        ("Taskset", "taskset"),
        ("Harness", "harness"),
        ("RubricJudge", "judges"),
        ("parse_pytest_outcomes", "utils.score"),
    ],
)
def test_a_name_keeps_the_module_that_saved_versions_hold(name, module):
    value = getattr(v1, name)
    assert (value.__module__, pickle.loads(pickle.dumps(value))) == (f"vfnb.v1.{module}", value)
    assert name in inspect.getsource(value)


def test_an_image_becomes_a_data_url():
    from PIL import Image

    kind, _, data = image_data_url(Image.new("RGB", (3, 2))).partition(",")
    assert (kind, Image.open(io.BytesIO(base64.b64decode(data))).size) == ("data:image/png;base64", (3, 2))
