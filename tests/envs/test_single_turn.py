import importlib
import inspect
import json
from functools import partial

import pytest

import vfnb as vf
from tests.envs.playing import assert_sound, hub_with, play, policy, rewards
from tests.shared import shared_file, shared_rows
from tests.support import ROOT, run_python, says
from vfnb.envs import BUNDLED, gsm8k, math, trivia
from vfnb.envs.trivia import QUESTIONS

WORD_PROBLEMS = [
    {"question": "Tom has 3 bags of 4 pears. How many pears?", "answer": "3 * 4 = <<3*4=12>>12\n#### 12"},
    {"question": "A bus costs $600. What do two cost?", "answer": "600 * 2 = <<600*2=1200>>1,200\n#### 1,200"},
]
PROBLEMS = [
    {"problem": "Halve one.", "solution": r"It is $\boxed{\frac{1}{2}}$.", "level": "Level 1"},
    {"problem": "Simplify the root of eight.", "solution": r"So $\boxed{2\sqrt{2}}$.", "level": "Level 2"},
]


def written(tmp_path, rows):
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def knows(replies):
    return policy(lambda messages: replies[messages[-1].text])


@pytest.mark.parametrize("id", BUNDLED)
def test_each_id_is_a_documented_module_with_typed_keyword_settings(id):
    load = importlib.import_module(f"vfnb.envs.{id.replace('-', '_')}").load
    manual = (ROOT / "docs" / "bundled.md").read_text(encoding="utf-8")
    assert f"| `{id}` |" in manual
    for name, setting in inspect.signature(load).parameters.items():
        assert setting.kind is setting.KEYWORD_ONLY and setting.annotation is not setting.empty
        assert f"{name}: " in load.__doc__ and f"`{name}" in manual


def test_listing_imports_no_environment_and_a_missing_library_gives_its_install_line():
    done = run_python("""
        import vfnb.envs
        assert not [name for name in sys.modules if name.startswith("vfnb.envs.")]
        sys.modules["textarena"] = sys.modules["reasoning_gym"] = None
        from vfnb.envs import reasoning_gym, textarena
        for module in (reasoning_gym, textarena):
            try:
                module.load()
            except ImportError as error:
                print(error)
    """)
    assert "vfnb[reasoning-gym]" in done.stdout and "vfnb[textarena]" in done.stdout


async def test_trivia_pays_each_accepted_answer_and_not_a_list_of_them_all():
    for pick in (0, -1):
        right = knows({question: f"The answer is {answers[pick]}." for question, answers in QUESTIONS})
        assert rewards(await play(trivia.load, right)) == [[1.0]] * 24
    everything = ", ".join(["Rome", *(answers[0] for _, answers in QUESTIONS)])
    assert rewards(await play(trivia.load, says(everything))) == [[0.0]] * 24
    await assert_sound(trivia.load())


@pytest.mark.parametrize(
    ("task", "reply", "paid"),
    [
        (0, "The capital of France is Paris, a vibrant city known for its", True),
        (0, "<think>Lyon?</think> **Paris**", True),
        (0, "Let me think. Paris.", True),
        (0, "Paris is lovely.", True),
        (0, "Good question. Paris.", True),
        (0, "Hmm, that's an easy one! The answer is Paris, France.", True),
        (0, "France is a lovely country. Its capital is Paris.", True),
        (0, "It's not Lyon. It's Paris.", True),
        (0, "No problem! Paris. Lyon is the third largest city.", True),
        (0, "1. Paris", True),
        (0, "Paris. Lyon. Marseille.", False),
        (0, "Paris Lyon Berlin", False),
        (0, "Paris, yellow, giraffe", False),
        (0, "Paris. On reflection I would go with Lyon.", False),
        (0, "Paris. After giving it a good deal more thought, the answer is Lyon.", False),
        (0, "Paris. No, wait.", False),
        (0, "Paris? No.", False),
        (0, "Paris. Actually, I take that back.", False),
        (0, "Paris is wrong.", False),
        (0, "Paris. It is not Paris.", False),
        (0, "Paris or Grenoble", False),
        (0, "Paris. Or is it?", False),
        (0, "The capital of France is Grenoble. Paris is bigger.", False),
        (0, "It is Grenoble, near Paris.", False),
        (1, "A ripe banana is a yellow fruit.", True),
        (1, "Yellow and green.", False),
        (6, "Eight (8).", True),
        (12, "Ottawa, Ontario. There are several other large cities, including Toronto and Montreal.", True),
        (16, "Unlike Sydney, Canberra is the capital.", True),
        (23, "The month after March is April, before May.", True),
        (0, "yellow or Paris", False),
        (0, "Paris or Lyon", False),
        (0, "Paris. Or maybe Lyon.", False),
        (0, "Paris isn't the capital.", False),
        (0, "It is not Paris.", False),
        (0, "<think>Paris", False),
        (0, "", False),
        (1, "A ripe banana is typically a bright yellow color with brown spots", True),
        (4, "The largest ocean is none other than the Pacific Ocean.", True),
        (4, "The largest ocean in the world is the Pacific.", True),
        (4, "The Pacific Ocean is the largest.", True),
        (4, "The Atlantic Ocean is larger than the Pacific.", False),
        (4, "The Pacific Ocean or the Atlantic Ocean", False),
        (6, "Spiders have eight legs, with each leg having two claws", True),
        (6, "8.5", False),
        (6, "-8", False),
        (10, "The only insect that makes honey is the Honey Bee.", True),
        (10, "The honey bee is the sole producer of honey.", True),
    ],
)
def test_a_trivia_reply_gets_one_guess(task, reply, paid):
    assert trivia.correct(reply, *QUESTIONS[task]) == paid


@pytest.mark.parametrize("between", [" ", ", ", ". ", " and ", "/", " is ", " (", " in France ", "\n", " rather than "])
@pytest.mark.parametrize("opening", ["", "The capital of France is "])
def test_no_trivia_reply_is_paid_for_two_guesses(opening, between):
    reply = f"{opening}Lyon{between}Paris"
    assert sum(trivia.correct(reply, QUESTIONS[0][0], [city]) for city in ("Lyon", "Paris")) <= 1


async def test_gsm8k_from_a_file(tmp_path):
    load = partial(gsm8k.load, path=written(tmp_path, WORD_PROBLEMS))
    right = knows({WORD_PROBLEMS[0]["question"]: r"\boxed{12}", WORD_PROBLEMS[1]["question"]: r"So \boxed{1200}."})
    assert rewards(await play(load, right)) == [[1.0], [1.0]]
    assert rewards(await play(load, says(r"\boxed{3}"))) == [[0.0], [0.0]]
    assert rewards(await play(load, says("It is 12."))) == [[0.0], [0.0]]
    assert rewards(await play(partial(load, require_box=False), says("It is 12."))) == [[1.0], [0.0]]
    await assert_sound(load())


async def test_math_from_a_file_of_solutions(tmp_path):
    load = partial(math.load, path=written(tmp_path, PROBLEMS))
    right = knows({PROBLEMS[0]["problem"]: r"\boxed{0.5}", PROBLEMS[1]["problem"]: r"\boxed{\sqrt{8}}"})
    assert rewards(await play(load, right)) == [[1.0], [1.0]]
    assert rewards(await play(load, says(r"\boxed{3}"))) == [[0.0], [0.0]]
    await assert_sound(load())


def test_math_says_what_has_no_answer(tmp_path):
    unboxed = {"problem": "Add one and one.", "solution": "Two."}
    with pytest.warns(vf.VfnbWarning, match="1 of 3"):
        env = math.load(path=written(tmp_path, [unboxed, *PROBLEMS]))
    assert [task.answer for task in env.tasks] == [r"\frac{1}{2}", r"2\sqrt{2}"]
    with pytest.raises(vf.ConfigError, match="No problem has an answer"):
        math.load(path=written(tmp_path, [unboxed]))
    with pytest.raises(vf.ConfigError, match='"test" or "train"'):
        math.load(split="dev")


@pytest.mark.parametrize(
    ("module", "split", "rows", "asked"),
    [
        (gsm8k, None, WORD_PROBLEMS, ("openai/gsm8k", "main", "test")),
        (gsm8k, "train", WORD_PROBLEMS, ("openai/gsm8k", "main", "train")),
        (math, None, PROBLEMS, ("HuggingFaceH4/MATH-500", None, "test")),
        (math, "train", PROBLEMS, ("DigitalLearningGmbH/MATH-lighteval", None, "train")),
    ],
)
def test_what_is_asked_of_the_hub(monkeypatch, module, split, rows, asked):
    calls = hub_with(rows, monkeypatch)
    assert (len(module.load(split=split).tasks), calls) == (2, [asked])


@pytest.mark.slow
async def test_the_real_gsm8k():
    file = "data/gsm8k/test.jsonl"
    load = partial(gsm8k.load, path=shared_file(file))
    right = knows({row["question"]: rf"\boxed{{{row['answer'].split('#### ')[1]}}}" for row in shared_rows(file)})
    assert rewards(await play(load, right)) == [[1.0]] * 1319
    await assert_sound(load(), n=50)


@pytest.mark.slow
async def test_the_real_math_500():
    file = "data/math500/test.jsonl"
    load, rows = partial(math.load, path=shared_file(file)), shared_rows(file)
    assert rewards(await play(load, knows({row["problem"]: row["solution"] for row in rows}))) == [[1.0]] * 500
    await assert_sound(load(), n=50)


async def test_math_does_not_pay_for_copying_what_was_to_be_simplified(tmp_path):
    load = partial(math.load, path=written(tmp_path, [{"problem": r"Simplify $\dfrac{6}{8}$.", "answer": r"\frac34"}]))
    replies = [r"\boxed{\frac{6}{8}}", r"\boxed{\frac{3}{4}}", r"\boxed{0.75}"]
    assert [rewards(await play(load, says(reply))) for reply in replies] == [[[0.0]], [[1.0]], [[1.0]]]
    await assert_sound(load())
