"""Reprs, transcripts and the report, as far as they can be checked without a browser."""

import base64
import gzip
import json
import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest

import vfnb as vf
from tests.endpoint import refusal
from tests.support import calls_tools, says, scripted, until
from vfnb.records.trace import add_history
from vfnb.views import html
from vfnb.views.panel import script_of

HOSTILE = '<script>alert(1)</script><img src="http://127.0.0.1:9/x" onerror=alert(1)></pre>$x$\x1b[31m'


VIEWERS_SCRIPT = f'<script type="module">{script_of("explorer")[1]}</script>'


class Snapshot:
    """What is saved with an explorer's output: its rows by column, and its documents' HTML."""

    def __init__(self, markup):
        data = base64.b64decode(re.search(r'data-saved="([^"]*)"', markup)[1])
        self.message, *lines = map(json.loads, gzip.decompress(data).split(b"\n"))
        self.columns = {
            part["name"]: [part["values"][code - 1] if code else None for code in part["codes"]]
            for part in self.message["columns"]
        }
        self.documents, pieces = {}, []
        for number, markup, texts in lines:
            pieces += [piece for piece in (*markup, *texts) if isinstance(piece, str)]
            self.documents[number] = "".join(piece if isinstance(piece, str) else pieces[piece] for piece in markup)


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.text, self.tags = "", []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data * (self.lasttag not in ("style", "script"))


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
    explorers = [item.explore()._repr_html_() for item in (run, objects[1], objects[-1])]
    pages = [page.replace(VIEWERS_SCRIPT, "") for page in (*explorers, run.export("a.html").read_text())]
    documents = [document for page in pages for document in Snapshot(page).documents.values()]
    assert len(documents) == 18
    for markup in [*(item._repr_html_() for item in objects), *pages, *map(html.root, map(html.Markup, documents))]:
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
        'weigh({"item": "cat"})\n3 kg',
        "Reasoning, 26 characters",
        "right 0.500 × 4 = 2.000",
        "broken missing",
        "size 7",
        "ended: the model finished",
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


def test_the_card_of_an_env_does_not_wait_for_pandas():
    source = "import sys, vfnb; vfnb.Env(['a'])._repr_html_(); sys.exit('pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", source]).returncode == 0


async def test_the_report_is_one_file_with_plots_and_transcripts():
    run = await vf.Env(["first question", "second"], rewards=[lambda idx: idx]).run(says("a reply"), rollouts=2)
    markup = run.export("report.html").read_text(encoding="utf-8")
    page = Page(markup)
    assert [attributes["alt"] for tag, attributes in page.tags if tag == "img"][:2] == [
        "Reward distribution",
        "Reward by task and rollout",
    ]
    assert ("default-src 'none'" in markup, "runs/" in markup) == (True, False)
    assert ["a reply" in document for document in Snapshot(markup).documents.values()] == [True] * 4


def test_a_reward_has_no_colour_and_a_run_is_titled_in_words():
    run = scripted([[0]])
    pills = [found["class"] for _, found in Page(run[0]._repr_html_()).tags if "vf-pill" in found.get("class", "")]
    assert (pills, text_of(run).startswith("tasks with model finished")) == (["vf-pill vf-reward"], True)
    assert text_of(scripted([[0]], name="mine")).startswith("mine finished")


def test_a_comparison_with_a_replay_names_no_winner():
    run = scripted([[0]] * 8)
    rescored = vf.wait(vf.Env(run).replay(run, rewards=[lambda: 1], progress=False))
    comparison = vf.compare(run, rescored)
    assert "the same replies, scored again" in text_of(comparison)
    assert not re.search("ahead|win", text_of(comparison) + repr(comparison))
    assert "b is ahead" in text_of(vf.compare(run, scripted([[1]] * 8)))


def test_a_stopped_card_says_why_the_endpoint_failed_and_how_to_resume(serve):
    endpoint = serve(lambda body: refusal(503, "the engine is loading"))
    run = vf.Env(["?"]).start(vf.Model("m", base_url=endpoint.url), name="a", progress=False)
    until(lambda: len(endpoint.bodies) > 1)
    run.stop()
    text = text_of(vf.open_run(run.path))
    assert ("the engine is loading" in text, "call env.run as before, with name='a', resume=True" in text) == (
        True,
        True,
    )
