"""Envs that were made in a real kernel."""

import shutil

import pytest

import vfnb as vf
from tests.export.exporting import assert_same_scores, scores, source_of

pytestmark = pytest.mark.slow

CORRECT = '''\
# The last number counts.
@vf.reward(weight=2)
def correct(reply, answer):
    """Ends on the answer."""
    found = NUMBER.findall(squash(reply))  # All of them.
    return found[-1] == answer
'''


def test_what_was_built_over_several_cells_becomes_a_package_that_scores_the_same(notebook):
    notebook.write("words.txt", "alpha\nthe\n")
    notebook.write("textkit.py", "import spacing\n\ndef squash(text):\n    return spacing.GAP.join(text.split())\n")
    notebook.write("spacing.py", "GAP = ' '\n")
    notebook.run(
        """
        import asyncio, functools, re
        import xml.dom.minidom
        from textkit import squash
        NUMBER = re.compile(r"-?\\d+")
        COMMON = {"the", "a"}  # Words that earn nothing.
        PRICES = {}
        for number in range(3):
            PRICES[f"item {number}"] = number * 2
        await asyncio.sleep(0)
        """,
        "%time PRICES['late'] = 9",
        CORRECT,
        """
        %%time
        def shorter_than(limit):
            def short(reply):
                return len(reply) < limit
            return short

        def has(word):
            pattern = re.compile(word)
            def reward(reply):
                return bool(pattern.search(reply))
            reward.__name__ = f"has_{word}"
            return reward

        def known(reply):
            with open("words.txt") as file:
                return sum(word in reply for word in file.read().split() if word not in COMMON)

        def unused(reply):
            return "never exported"
        """,
        """
        class ShopState(vf.State):
            looks: int = 0

        class ShopConfig(vf.ToolsetConfig):
            markup: int = 1

        class Shop(vf.Toolset[ShopConfig, ShopState]):
            FEE = 3

            @vf.tool
            def total(self) -> str:
                "Add up the prices."
                self.state.looks += 1
                return xml.dom.minidom.parseString("<a/>").firstChild.tagName * self.FEE + str(
                    sum(PRICES.values()) * self.config.markup
                )
        """,
        """
        Shop.FEE = 4
        env = vf.Env(
            [{"question": "?" * number, "answer": str(number % 4)} for number in range(1, 6)],
            rewards=[
                correct,
                vf.reward(shorter_than(22), weight=0.1),
                has("alpha"),
                known,
                *[lambda reply, digit=digit: digit in reply for digit in "12"],
                functools.partial(vf.graders.number, tolerance=1),
                vf.Judge(vf.Model.from_function(lambda messages: "GRADE: A"), "{reply}", grades={"A": 0.5, "B": 0}),
            ],
            metrics={"looks": lambda state: state.looks},
            tools=[Shop({"markup": 2})],
            stops=[lambda state: state.looks > 3],
            system_prompt="Be brief.",
            agent={"max_turns": 4},
            config={"rewards": {"known": {"weight": 0.3}}},
        )
        """,
    )
    export, theirs = notebook.export("word-shop"), notebook.value("scores(env)")
    assert export.ok, export
    assert "A fresh process loads the same Env." in repr(export)
    source = source_of(export)
    assert CORRECT in source and 'COMMON = {"the", "a"}  # Words that earn nothing.' in source
    assert "make_short(limit=22)" in source and "never exported" not in source

    moved = shutil.move(export.path, "elsewhere")
    shutil.rmtree(notebook.folder)
    assert_same_scores(scores(vf.load(f"./{moved}")), theirs)
    assert len({reward for _, _, _, reward, *_ in theirs}) > 1


CLASSES = """
class SumData(vf.TaskData):
    answer: int
    bonus: float = {bonus}

class SumTask(vf.Task[SumData]):
    @vf.reward
    def right(self, reply):
        return reply.endswith(str(self.data.answer)) + self.data.bonus * {factor}
"""


def test_the_version_that_the_env_holds_is_exported_and_not_the_latest(notebook):
    notebook.run(
        CLASSES.format(bonus=0.25, factor=1),
        "def extra(reply, weight=0.5):\n    return weight  # first",
        "env = vf.Env([SumTask(SumData(prompt='?' * n, answer=n)) for n in (1, 2, 3)], rewards=[extra])",
        CLASSES.format(bonus=0.75, factor=2),
        "def extra(reply, weight=0.125):\n    return weight  # second",
    )
    assert notebook.kernel.collect(notebook.kernel.send("1 / 0\nclass SumData(vf.TaskData):\n    other: int")).error
    export = notebook.export_faithfully("first-version")
    source = source_of(export)
    assert "0.25" in source and "# first" in source and "0.75" not in source and "# second" not in source


def test_two_versions_of_one_name_are_both_kept(notebook):
    notebook.run(
        "def score(reply): return 1",
        "first = score",
        "def score(reply): return 2",
        "def doubled(reply): return 2 * score(reply)",
        "env = vf.Env(['?'], rewards=[first, doubled])",
    )
    assert scores(vf.load(notebook.export_faithfully("two-versions").path))[0][-1] == {"score": 1, "doubled": 4}


def test_what_a_definition_took_from_a_global_that_has_changed_since_is_kept(notebook):
    notebook.run(
        """
        WEIGHT, LIMIT, CHECKS = 0.5, 3, {}
        def register(function):
            CHECKS[function.__name__] = function
            return function

        @register
        def some(reply, limit=LIMIT):
            return limit

        @vf.reward(weight=WEIGHT)
        def total(reply):
            return sum(check(reply) for check in CHECKS.values())
        """,
        "WEIGHT, LIMIT = 7, 9\nenv = vf.Env(['?'], rewards=[total])",
    )
    assert scores(vf.load(notebook.export_faithfully("moved-on").path))[0][3] == 1.5


def test_postponed_annotations_and_definitions_inside_blocks_keep_their_meaning(notebook):
    notebook.run(
        "from __future__ import annotations\nfrom typing import Literal\nUnit = Literal['kg', 'g']",
        '''
        if True:
            def weigh(unit: Unit = "kg") -> str:
                """Weigh it."""
                return """two
                lines""" + unit
        ''',
        "env = vf.Env(['?'], rewards=[lambda reply: len(reply)], tools=[weigh])",
    )
    assert "from __future__ import annotations" in source_of(notebook.export_faithfully("in-blocks"))


def test_helper_modules_are_copied_and_must_be_as_their_files_make_them(notebook):
    notebook.write("kit/__init__.py", "")
    notebook.write("kit/limits.txt", "3")
    notebook.write(
        "kit/limits.py",
        """
        from pathlib import Path
        LIMIT = int((Path(__file__).parent / "limits.txt").read_text())
        """,
    )
    notebook.write("late.py", "BONUS = 0.5\n")
    notebook.run(
        """
        import kit.limits
        def limit(reply):
            from late import BONUS
            return kit.limits.LIMIT + BONUS
        env = vf.Env(["?"], rewards=[limit])
        """
    )
    assert "with_helpers/kit/limits.txt" in notebook.export_faithfully("with-helpers").files
    notebook.run("kit.limits.LIMIT = 4")
    assert "`kit.limits.LIMIT`" in notebook.export("changed-helper").problems[0]


def test_classes_written_with_verifiers_names_are_carried(notebook):
    notebook.run(
        """
        import vfnb.v1 as v1

        class EchoTask(v1.Task):
            @v1.reward
            async def length(self, trace):
                return len(trace.last_reply)

        class Echoes(v1.Taskset[EchoTask]):
            def load(self):
                return [EchoTask(v1.TaskData(idx=0, prompt="?"), self.config.task)]

        env = vf.Env(Echoes)
        """
    )
    assert "import vfnb.v1 as v1" in source_of(notebook.export_faithfully("their-names"))


def test_a_magic_in_a_function_and_a_value_that_was_awaited_are_named(notebook):
    notebook.run(
        """
        import asyncio, socket
        async def connect():
            return socket.socketpair()[0]
        link = await connect()

        def shell(reply):
            lines = !echo 1
            return len(lines) + link.fileno()
        env = vf.Env(["?"], rewards=[shell])
        """
    )
    problems = "\n".join(notebook.export("needs-kernel").problems)
    assert "shell uses a magic" in problems and "`link` could not be carried" in problems
