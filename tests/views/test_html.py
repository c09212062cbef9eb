"""Reprs, transcripts, explorers and the report, as far as they can be checked without a browser."""

import asyncio
import itertools
import subprocess
import sys
from html.parser import HTMLParser

import pytest

import vfnb as vf
from tests.support import Policy, calls_tools, says, scripted, until
from vfnb.records.trace import add_history

HOSTILE = '<script>alert(1)</script><img src="http://127.0.0.1:9/x" onerror=alert(1)></pre>$x$\x1b[31m'


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.text, self.tags = "", []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data * (self.lasttag != "style")


def text_of(item):
    return Page(item._repr_html_()).text


@pytest.fixture
async def everything():
    def echo(text: str, trace):
        trace.info[HOSTILE] = HOSTILE
        return [
            text,
            vf.ImageUrlContentPart(image_url="http://127.0.0.1:9/y"),
            vf.ImageUrlContentPart(image_url='data:image/png;base64,"><script>'),
        ]

    def fails(idx):
        if idx:
            raise ValueError(HOSTILE)
        return {HOSTILE: 1}

    echo.__doc__ = fails.__doc__ = HOSTILE
    rows = [{"prompt": HOSTILE + str(number), "answer": HOSTILE, "name": HOSTILE} for number in range(2)]
    env = vf.Env(rows, rewards=[fails], tools=[echo], system_prompt=HOSTILE, name=HOSTILE)
    model = calls_tools(
        ("echo", {"text": HOSTILE}),
        (HOSTILE, HOSTILE),
        then=vf.AssistantMessage(content=HOSTILE, reasoning_content=HOSTILE),
    )
    model.name = HOSTILE
    run = await env.run(model, rollouts=2)
    results = run.summary(), run.groups(), vf.compare(run, run, reward=HOSTILE)
    return run, [env, env.tasks, env.tasks[0], model, run, run[0], run[2], run[0].traces[0], *results]


def test_model_text_stays_text_in_every_view(everything, capfd):
    run, objects = everything
    explorers = [run.explore(), objects[1].explore()]
    panes = [pane.value for explorer in explorers for pane in (explorer._glance, explorer._detail)]
    stills = [explorer._repr_mimebundle_()["text/html"] for explorer in explorers]
    for markup in [*(item._repr_html_() for item in objects), *panes, *stills, run.export("a.html").read_text()]:
        for tag, attributes in Page(markup).tags:
            assert tag != "script"
            assert not any(name.startswith("on") or name == "href" for name in attributes)
            assert attributes.get("src", "data:image/png;base64,iVBOR").startswith("data:image/png;base64,iVBOR")
        assert ("mathjax_ignore" in markup, "\x1b" in markup) == (True, False)
    assert "<script>alert(1)</script>" in text_of(run[0])
    assert "\x1b" not in "".join([*map(repr, objects), *map(str, objects), *capfd.readouterr()])
    assert all(len(repr(item)) < 300 and "\n" not in repr(item) for item in objects)


async def test_a_transcript_shows_reasoning_tools_images_scores_and_tracebacks():
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}

    def weigh(item: str):
        return "3 kg"

    rewards = {"right": vf.reward(lambda: 0.5, weight=4), "broken": lambda: 1 / 0}
    env = vf.Env(
        [[{"role": "user", "content": [picture]}]], tools=[weigh], rewards=rewards, metrics={"size": lambda: 7}
    )
    [episode] = await env.run(calls_tools(("weigh", {"item": "cat"}), then="<think>it is heavy</think>Three."))
    page = Page(episode._repr_html_())
    assert ("img", {"src": picture["image_url"]["url"], "alt": "image"}) in page.tags
    for expected in (
        'weigh({"item": "cat"})→\n3 kg',
        "Reasoning, 11 characters",
        "right0.50042.000",
        "brokenmissing",
        "size7",
        "Traceback",
        "ZeroDivisionError",
        "2 turns",
    ):
        assert expected in page.text


def test_a_transcript_shows_each_agent_and_branch():
    task = {"type": "Task", "data": {"idx": 0}}
    solver, judge = (
        vf.Trace(task=task, agent={"name": name, "trainable": name == "solver"}) for name in ("solver", "judge")
    )
    for text in ("before", "after"):
        add_history(solver, [vf.UserMessage(content="q"), vf.AssistantMessage(content=text)])
    text = text_of(vf.Episode(task=task, traces=[solver, judge]))
    assert all(part in text for part in ("Branch 1 of 2", "before", "Branch 2 of 2", "after", "judge", "not trained"))


def test_a_runs_card_groups_errors_by_cause_and_shows_no_home_folder():
    text = text_of(scripted([[1, None, None], [0, None, "fail"]], name="a"))
    assert all(
        part in text
        for part in (
            "6 of 6 episodes",
            "3 × TaskError: reward score: returned None",
            "1 × ProviderError",
            "saved in runs/a",
        )
    )


def listed(explorer):
    return [tuple(label.split()[:2]) for label, _ in explorer._list.options]


def test_the_run_explorer_filters_sorts_pages_and_opens():
    explorer = scripted([[1, 0.5], [None, 0], ["fail", 0.25], *[[1, 1]] * 5]).explore()
    assert (len(listed(explorer)), "1–10 of 16" in explorer._counter.value) == (10, True)
    explorer._next.click()
    assert (listed(explorer)[0], "Task 5, rollout 0" in explorer._detail.value, explorer._next.disabled) == (
        ("5", "0"),
        True,
        True,
    )
    explorer._order.value = "lowest reward first"
    assert listed(explorer)[:3] == [("1", "1"), ("2", "1"), ("0", "1")]
    explorer._range.value = (0.25, 0.5)
    assert listed(explorer) == [("2", "1"), ("0", "1")]
    explorer._together.value = True
    assert all(f"Task 2, rollout {rollout}" in explorer._detail.value for rollout in (0, 1))
    explorer._range.value = (0, 1)
    explorer._stop.value = "provider_error"
    assert listed(explorer) == [("2", "0")]
    explorer._status.value = "unscored"
    assert (listed(explorer), "Nothing matches" in explorer._detail.value) == ([], True)
    explorer._stop.index = explorer._status.index = 0
    explorer._search.value = "RETURN missing"
    assert listed(explorer) == [("1", "0")]


@pytest.mark.parametrize("order", ["longest reply first", "most turns first", "slowest first"])
def test_the_run_explorer_copes_with_one_value_no_score_and_no_episode(order):
    for run in (scripted([[-7]]), scripted([[None, "fail"]]), scripted([[1]]).filter("reward > 1")):
        explorer = run.explore()
        explorer._order.value, explorer._search.value = order, "task"
        assert (len(listed(explorer)), 'vf-note vf-failed">KeyError' in explorer._detail.value) == (len(run), False)


def test_the_rewards_slider_hides_nothing_at_its_full_range_and_keeps_near_values_together():
    explorer = scripted([[0, 0.1 + 0.2, 0.3, 0.99999, 1, None]]).explore()
    assert len(listed(explorer)) == 6
    explorer._range.index = (1, 1)
    assert listed(explorer) == [("0", "1"), ("0", "2")]


def test_refresh_keeps_the_chosen_range_of_rewards():
    explorer = scripted([[0, 0.25, 0.5, 1]]).explore()
    explorer._range.index = (1, 2)
    explorer.children[5].children[-1].click()
    assert listed(explorer) == [("0", "1"), ("0", "2")]


def test_duplicate_prompts_are_listed_next_to_each_other():
    explorer = vf.Taskset.from_rows(["a", "b", "c", "A", "B"]).explore()
    explorer._kind.value = "duplicates"
    assert [int(idx) for idx, _ in listed(explorer)] == [0, 3, 1, 4]


def test_the_card_of_an_env_does_not_wait_for_pandas():
    source = "import sys, vfnb; vfnb.Env(['a'])._repr_html_(); sys.exit('pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", source]).returncode == 0


def test_the_run_explorer_works_on_a_live_run():

    allowed = [2]

    async def reply(prompt):
        while int(prompt) >= allowed[0]:
            await asyncio.sleep(0.01)
        return prompt

    run = vf.Env(list("0123"), rewards=[lambda reply: int(reply)]).start(Policy(reply).model)
    until(lambda: len(run) == 2)
    explorer = run.explore()
    assert (len(listed(explorer)), "so far" in explorer._glance.value) == (2, True)
    allowed[0] = 4
    vf.wait(run)
    explorer.children[5].children[-1].click()
    assert (len(listed(explorer)), explorer._range.value) == (4, (0, 3))


def test_the_task_explorer_shows_duplicates_and_empty_prompts_and_filters_by_field():
    rows = [("Add 1", 1, "sums"), ("add  1", 2, "sums"), ("", 10, "none"), ("A long question", 3, "long sums")]
    explorer = vf.Taskset.from_rows(
        [dict(zip(("prompt", "level", "topic"), row, strict=True)) for row in rows]
    ).explore()

    def shown(**controls):
        for name, value in controls.items():
            getattr(explorer, f"_{name}").value = value
        return [int(idx) for idx, _ in listed(explorer)]

    assert all(
        part in Page(explorer._glance.value).text for part in ("4 tasks", "1 duplicate", "1 empty", "sums · 50%")
    )
    assert (shown(kind="duplicates"), shown(kind="empty prompts"), shown(kind="", search="QUESTION")) == (
        [0, 1],
        [2],
        [3],
    )
    assert "A long question" in explorer._detail.value
    assert (shown(search="", field="level", value=">2"), shown(value="1")) == ([2, 3], [0])
    assert (shown(field="topic", value="sums"), shown(value="sum", order="longest first")) == ([0, 1], [3, 1, 0])


def test_the_task_explorer_reads_an_infinite_taskset_in_batches():
    made = itertools.count()
    explorer = vf.Taskset.from_rows((f"task {next(made)}" for _ in itertools.count()), infinite=True).explore()
    explorer._more.click()
    assert (next(made), "the first 400 tasks of an infinite" in explorer._glance.value) == (400, True)


async def test_the_report_is_one_file_with_plots_and_transcripts():
    run = await vf.Env(["first question", "second"], rewards=[lambda idx: idx]).run(says("a reply"), rollouts=2)
    markup = run.export("report.html").read_text(encoding="utf-8")
    page = Page(markup)
    assert [attributes["alt"] for tag, attributes in page.tags if tag == "img"][:2] == [
        "Reward distribution",
        "Reward by task and rollout",
    ]
    assert (page.text.count("a reply"), "default-src 'none'" in markup, "runs/" in markup) == (4, True, False)
