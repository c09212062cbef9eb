"""The explorer's half in the kernel. test_explorer_in_browser.py has the other."""

import itertools
import json
import random

import pytest

import vfnb as vf
from tests.kernel import Kernel
from tests.support import says, scripted, until
from tests.views.test_html import Page, Snapshot
from vfnb.views.explorer import explorer as module


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    started = Kernel(tmp_path_factory.mktemp("kernel"))
    started.run("import asyncio, itertools, vfnb as vf\nfrom tests.support import *")
    yield started
    started.close()


def shown(kernel, source):
    """Runs a cell that makes `explorer`, shows it, and gives its panel."""
    output = kernel.run(source + "\n        explorer")
    assert all(set(item["data"]) == {"text/html", "text/plain"} for item in output.of_type("display_data"))
    return kernel.panels("search")[-1]


def choose(kernel, panel, filters, text="", open=()):
    kernel.tell(panel, "choose", choice={"filters": filters, "text": text, "open": list(open)})


def column(message, name):
    [part] = (part for part in message["columns"] if part["name"] == name and part["kind"] != "key")
    return {row: part["values"][code - 1] for row, code in zip(message["rows"], part["codes"], strict=True) if code}


def test_search_covers_every_message_call_and_reasoning_and_nothing_else(kernel):
    source = r"""
        def look(place: str):
            return {"found": "naïve \"coin\"\nin a jar"} if place == "attic" else "dust"

        def model(messages):
            number = int(messages[0].text[-1])
            if len(messages) > 1:
                return vf.AssistantMessage(content="done", reasoning_content="A Secret Plan" * (number == 0))
            place = ["hall", "attic", "ÉTAGE\\2"][number]
            return vf.AssistantMessage(tool_calls=[vf.ToolCall(name="look", arguments={"place": place})])

        env = vf.Env(["go 0", "go 1", "go 2"], tools=[look], rewards=[lambda idx: vf.Score(1, f"because {idx}")])
        explorer = (await env.run(vf.Model.from_function(model), progress=False)).explore()"""
    panel = shown(kernel, source)
    expected = {
        "secret plan": [0],
        'naïve "coin"\nin': [1],
        "étage\\2": [2],
        "look(": [0, 1, 2],
        "dust": [0, 2],
        "because 1": [1],
        "GO 2": [2],
        "assistant": [],
        "finish_reason": [],
    }
    assert {text: kernel.ask(panel, "search", text=text, since=0) for text in expected} == expected


def test_the_selection_and_the_open_episode_come_back(kernel):
    panel = shown(kernel, "\n        explorer = scripted([[1, 0], [0, 0], [1, 1]]).filter('reward == 0').explore()")
    assert kernel.value("len(explorer.selection), explorer.episode") == "3 None"
    message = kernel.ask(panel, "rows", since=0, more=False)
    assert (message["about"]["total"], list(column(message, "reward").values())) == (3, [1, 0, 0, 0])
    choose(kernel, panel, {"place:rollout": {"values": [1]}}, open=[0])
    chosen = "[(e.task.data.idx, e.rollout) for e in explorer.selection], explorer.episode.reward"
    assert kernel.value(chosen) == "[(0, 1), (1, 1)] 1.0"
    choose(kernel, panel, {"place:rollout": {"values": [1]}}, text="TASK 1")
    assert kernel.value("[(e.task.data.idx, e.rollout) for e in explorer.selection]") == "[(1, 1)]"
    choose(kernel, panel, {"score:reward": {"low": 0.5, "high": 2}})
    assert kernel.value("len(explorer.selection)") == "0"


def test_a_live_run_sends_only_what_changed_and_a_row_keeps_its_number(kernel):
    source = """
        allowed = 1

        async def reply(prompt):
            while int(prompt) >= allowed:
                await asyncio.sleep(0.01)
            return prompt

        env = vf.Env(list("0123"), rewards=[lambda reply: int(reply)])
        run = env.start(Policy(reply).model, concurrency=2, progress=False)
        until(lambda: len(run) == 1)
        explorer = run.explore()"""
    panel = shown(kernel, source)
    until(lambda: len(kernel.ask(panel, "rows", since=0, more=False)["rows"]) == 3)
    first = kernel.ask(panel, "rows", since=0, more=False)
    assert (column(first, "status"), column(first, "reward")) == ({0: "scored", 1: "running", 2: "running"}, {0: 0})
    assert "running" in Page(kernel.ask(panel, "document", number=1)).text

    choose(kernel, panel, {"facet:status": {"values": ["scored"]}})
    kernel.run("allowed = 2\nuntil(lambda: len(run) == 2)")
    assert kernel.value("len(explorer.selection)") == "2"
    second = kernel.ask(panel, "rows", since=first["version"], more=False)
    assert (0 in second["rows"], column(second, "reward")) == (False, {1: 1})

    kernel.run("run.stop()")
    last = kernel.ask(panel, "rows", since=second["version"], more=False)
    assert (last["about"]["state"], column(last, "status")) == ("stopped", {0: "scored", 1: "scored"})
    assert kernel.ask(panel, "rows", since=last["version"], more=False)["rows"] == []


def test_a_taskset_that_raises_says_so_and_does_not_pass_for_a_shorter_one(kernel):
    source = """
        class Flaky(vf.Taskset):
            INFINITE, has_failed = True, False

            def load(self):
                for number in itertools.count():
                    if number == 250 and not Flaky.has_failed:
                        Flaky.has_failed = True
                        raise OSError("the disk is gone")
                    yield vf.Task(vf.TaskData(prompt=f"task {number}"))

        explorer = Flaky().explore()"""
    panel = shown(kernel, source)
    assert kernel.ask(panel, "rows", since=1, more=True) == "OSError: the disk is gone"
    assert list(column(kernel.ask(panel, "rows", since=1, more=True), "task").values()) == list(range(400))
    assert kernel.value("len(explorer.selection)") == "400"


def test_an_infinite_taskset_is_read_only_as_far_as_it_is_shown():
    made = itertools.count()
    vf.Taskset.from_rows((f"task {next(made)}" for _ in itertools.count()), infinite=True).explore()._repr_html_()
    assert next(made) == 200


def test_a_snapshot_keeps_to_its_size_and_stores_what_rollouts_share_once(monkeypatch):
    monkeypatch.setattr(module, "NOTEBOOK_BYTES", 150_000)
    noise = random.Random(0)
    env = vf.Env([str(number) for number in range(20)], system_prompt=noise.randbytes(50_000).hex())
    assert len(Snapshot(vf.wait(env.run(says("x"), progress=False)).explore()._repr_html_()).documents) == 20
    model = vf.Model.from_function(lambda messages: noise.randbytes(20_000).hex())
    markup = vf.wait(env.run(model, progress=False)).explore()._repr_html_()
    assert (len(markup) < 330_000, 2 <= len(Snapshot(markup).documents) <= 5) == (True, True)


def test_fields_of_any_kind_become_columns_that_json_can_hold():
    values = [2**70, True, 1, [1, {"a": None}], float("inf"), "x" * 500, None, "\ud800"]
    rows = [{"prompt": "?", "reward": number, "value": value} for number, value in enumerate(values)]
    env = vf.Env(rows, rewards={"reward": lambda: 0.5, "other": lambda: 1})
    columns = Snapshot(vf.wait(env.run(says("x"), progress=False)).explore()._repr_html_()).columns
    assert columns["value"][:4] == [str(2**70), "True", 1, '[1, {"a": null}]']
    assert (columns["reward"], columns["reward (unweighted)"]) == ([1.5] * 8, [0.5] * 8)
    assert columns["task_reward"] == list(range(8))
    for shown_columns in (columns, Snapshot(env.tasks.explore()._repr_html_()).columns):
        json.dumps(shown_columns, allow_nan=False)


def test_tasks_are_told_apart_as_groups_tells_them():
    run = scripted([[1, 1], [0, 1], [0, 0.5], [1, None]])
    kinds = Snapshot(run.explore()._repr_html_()).columns["group"][::2]
    assert kinds == ["always right", "mixed", "always wrong", None]
    assert [kind.replace(" ", "_") for kind in kinds[:3]] == run.groups().to_frame().kind.tolist()[:3]
