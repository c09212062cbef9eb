"""What a run's folder holds: each image once, its source, no key, and nothing that cannot be read again."""

import base64
import json
import os
import random
import shutil
import subprocess
import urllib.parse
from pathlib import Path

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import vfnb as vf
from tests.endpoint import completion, tool_call
from tests.support import Policy, calls_tools, cell, files_in, read_with_verifiers, resume, rows_in, says
from tests.views.test_html import Snapshot

FORMAT_2 = Path(__file__).with_name("format-2")


def noise(seed):
    return Image.frombytes("RGB", (64, 64), random.Random(seed).randbytes(64 * 64 * 3))


def pictured():
    def zoom():
        """Zoom."""
        return noise(1)

    def is_it(image):
        return image.tobytes() == noise(0).tobytes()

    rows = [{"prompt": ["What is this?", noise(0)], "picture": noise(0)}]
    return vf.Env(rows, tools=[zoom], rewards={"same": lambda picture: is_it(picture)})


def urls_in(episode):
    parts = (
        part for message in episode.traces[0].messages if type(message.content) is list for part in message.content
    )
    return [part.image_url.url for part in parts if part.type == "image_url"]


async def test_an_image_is_stored_once_and_comes_back_wherever_the_run_is_read():
    env, model = pictured(), calls_tools(("zoom", {}))
    live = await env.debug(model)
    await resume(env, model, rollouts=8)
    await resume(env, model, rollouts=2)
    Path("runs").rename("moved")
    run = await resume(env, model, rollouts=8, output_dir="moved")
    others = [
        await env.replay(run),
        await vf.Env(run).replay(run, rewards=env.rewards),
        await env.run(model, reuse=run),
    ]
    for one in (run, *others):
        assert (len(list(one.path.glob("images/*"))), one.summary().mean, urls_in(one[0])) == (2, 1, urls_in(live))
        assert not any(b"base64" in content for content in files_in(one.path).values())
        assert json.loads((one.path / "vfnb.json").read_text())["format"] == 2
    assert urls_in(live)[1] in Snapshot(run.export("report.html").read_text()).documents[7]
    assert "Reused 2 calls" in others[2]._repr_html_()


async def test_a_missing_or_swapped_image_is_a_warning_and_no_other_file_is_read():
    run = await pictured().run(says("a"))
    [image] = run.path.glob("images/*")
    Path("private").write_text("private")
    image.unlink()
    image.symlink_to(Path("private").resolve())
    with pytest.warns(vf.VfnbWarning, match="An image is missing"):
        assert urls_in(vf.open_run(run.path)[0])[0].startswith("vfnb-image~")


async def test_text_that_only_looks_like_an_image_comes_back_as_it_was():
    texts = ["data:image/png;base64," + "A" * 4001, "data:image/png;base64," + "A" * 4002 + "B=", 'x "vfnb-image~a']
    texts += ['"data:image/png;base64,' + "A" * 4000]
    run = await vf.Env([str(number) for number in range(4)]).run(Policy(lambda prompt: texts[int(prompt)]).model)
    assert list(vf.open_run(run.path).episodes.reply) == texts


async def test_a_run_with_no_image_keeps_format_1_and_verifiers_reads_it():
    judge = vf.Judge(says("GRADE: C"), "Good? {reply}")

    async def inside(reply):
        return await judge(reply=reply)

    run = await vf.Env(["q"], rewards=[judge, inside]).run(says("a"))
    assert json.loads((run.path / "vfnb.json").read_text())["format"] == 1
    assert "other_replies" in rows_in(run.path / "traces.jsonl")[0]
    assert len(read_with_verifiers(run.path)) == 1


async def test_the_pinned_run_of_format_2_opens_and_goes_on_from_its_journal():
    shutil.copytree(FORMAT_2, "runs")
    made = cell((FORMAT_2 / "made_by.py").read_text("utf-8"))
    saved = vf.open_run("runs/pictures")
    assert (len(saved), saved.state, "def zoom" in saved.source) == (1, "stopped", True)
    assert base64.b64decode(urls_in(saved[0])[0].partition(",")[2]) == next(FORMAT_2.glob("*/images/*")).read_bytes()
    made["env"].tasks = vf.Env(saved).tasks  # Another Pillow may encode the picture otherwise.
    run = await made["env"].run(made["model"], rollouts=2, reuse=saved)
    assert (list(run.episodes.reward), made["ASKED"]) == ([1, 1], [3])


NUMBERS = st.one_of(st.floats(), st.integers(-(10**400), 10**400), st.booleans(), st.none(), st.just("7"))
TEXTS = st.text(st.characters() | st.sampled_from("\ud800\udfff\n\u2028\x00"), max_size=8)
VALUES = st.recursive(
    NUMBERS | TEXTS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXTS, inner, max_size=2)
)


@pytest.mark.filterwarnings("ignore::vfnb.VfnbWarning")
def test_whatever_is_written_can_be_read(serve):
    sent = {}

    def respond(body):
        if body.get("tools") and body["messages"][-1]["role"] == "user":
            reply = tool_call("note", json.dumps({"text": sent["text"]}), id=sent["text"], usage=sent["usage"])
        else:
            reply = completion(sent["text"] + "\nGRADE: C", usage=sent["usage"], reasoning_content=sent["text"])
        return web.Response(text=json.dumps(reply), content_type="application/json")

    def note(text: str, trace, state):
        """Note."""
        trace.info["kept"] = state.kept = sent["value"]
        return text

    model = vf.Model("m", base_url=serve(respond).url, retries=0)
    judge = vf.Judge(model, "Good? {reply}")

    async def inside(reply):
        return await judge(reply=reply)

    counts = st.one_of(st.integers(1, 99), NUMBERS)
    details = st.fixed_dictionaries({"cached_tokens": counts})
    keys = {"prompt_tokens": counts, "completion_tokens": counts, "cost": NUMBERS, "prompt_tokens_details": details}

    @given(text=TEXTS, value=VALUES, score=NUMBERS, usage=st.fixed_dictionaries(keys))
    def check(**drawn):
        sent.update(drawn)
        rows = [{"prompt": "q", "field": drawn["value"]}]
        env = vf.Env(rows, tools=[note], rewards=[judge, inside], metrics=[lambda: sent["score"]])
        written = vf.wait(env.run(model, progress=False))
        run = vf.open_run(written.path)
        for name in ("episodes", "traces", "rewards", "tasks", "messages", "calls", "errors"):
            getattr(run, name)
        assert (len(run), len(run.episodes), "damaged" in run._repr_html_(), run.cost < 0) == (1, 1, False, False)
        again = vf.wait(env.run(model, reuse=run, progress=False))
        assert again[0].status == run[0].status
        assert run[0].status != "scored" or again.cost == 0

    check()


KEYS = {"SEARCH_API_KEY": "srch/0123+456789=", "DB_PASSWORD": "hunter22", "GITHUB_PAT": "0a1b2c3d4e5f"}
LEAKS = [
    *KEYS.values(),
    urllib.parse.quote_plus(KEYS["SEARCH_API_KEY"]),
    "postgres://admin:letmein99@db/shop",
    "https://0token0login0@example.com/x",
    "/search?q=a&apikey=inquery12&page=2",
    "sk-0123456789abcdefghijklmn",
]
SECRETS = [*LEAKS[:4], "letmein99", "0token0login0", "inquery12", LEAKS[-1]]


@pytest.mark.parametrize("options", [{}, {"executor": vf.Processes(1)}], ids=["here", "in a worker"])
async def test_no_key_in_an_exception_is_saved_or_shown_to_the_model(monkeypatch, options):
    for name, value in (KEYS | {"MAX_TOKENS": "100000", "TOKENIZER_NAME": "some/model"}).items():
        monkeypatch.setenv(name, value)
    Path("leaks").write_text(" ".join([*LEAKS, "100000 some/model"]))

    def search(kind: str):
        """Search."""
        raise {"told": vf.ToolError, "raised": ValueError}[kind](Path("leaks").read_text())

    def judge():
        try:
            search("raised")
        except ValueError as error:
            raise RuntimeError("it failed") from error

    def explained():
        return vf.Score(0, os.environ["SEARCH_API_KEY"])

    env = vf.Env(["q"], tools=[search], rewards=[judge, vf.reward(judge, name="apart", process=True), explained])
    run = await env.run(calls_tools(("search", {"kind": "told"}), ("search", {"kind": "raised"})), **options)
    run.export(run.path / "report.html")
    saved = b"".join(files_in(run.path).values()).decode()
    assert [secret for secret in SECRETS if secret in saved] == []
    assert all("page=2" in one.text and "100000 some/model" in one.text for one in run[0].traces[0].tool_messages)


SOURCE = """
import re, pandas
import vfnb as vf
API_KEY, LIMIT, PRICES = "abcd1234efgh5678", 3, {"jam": 2, "accessToken": "zzzz9999yyyy0000"}
DSN, SERP = "host=db password=opensesame", "0123456789abcdef" * 2
def words(text):
    return len(re.findall("[a-z]+", text))
def brief(reply):
    pandas, API_KEY, DSN, SERP, dict(password="swordfish")
    return words(reply) < LIMIT
class Shop(vf.Toolset):
    @vf.tool
    def price(self, item: str):
        "The price."
        return PRICES[item]
async def twice(task, agents):
    await agents.agent.run(task)
judge = vf.Judge(vf.Model.from_function(lambda messages: "GRADE: C"), "Is it <b>kind</b>?\\n{reply}")
env = vf.Env(["q"], rewards=[brief, judge, vf.graders.number], tools=[Shop], flow=twice)
env.tasks = vf.Taskset.from_rows([{"prompt": "q", "answer": 1}])
"""


def env_in_a_file(name, text):
    Path(name).write_text(text)
    namespace = {"__name__": "__main__", "__file__": name}
    exec(compile(text, str(Path(name).resolve()), "exec"), namespace)
    return namespace["env"]


async def test_a_run_keeps_its_source_and_commit_without_keys():
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "a"], check=True)
    commit = subprocess.run([*git, "rev-parse", "HEAD"], check=True, capture_output=True, text=True).stdout.strip()
    run = await env_in_a_file("one.py", SOURCE).run(says("a"))
    replayed = await vf.Env(run).replay(run, rewards=[lambda: 12345])
    source = vf.open_run(run.path).source
    wanted = ["def words(text):", "LIMIT = 3", "class Shop(", "'jam': 2", "def twice(", "<b>kind</b>?\n{reply}", commit]
    assert [
        text for text in [*wanted, "vfnb's number", "pandas ", f"vfnb {vf.__version__}"] if text not in source
    ] == []
    assert [key for key in ("abcd1234", "zzzz9999", "swordfish", "opensesame", "9abcdef0") if key in source] == []
    assert ("class Shop(" in replayed.source, "12345" in replayed.source, "def brief" in replayed.source) == (1, 1, 0)


async def test_a_comparison_shows_a_reward_that_kept_its_name_as_a_diff():
    edited = SOURCE.replace("[a-z]", "[A-Z]").replace("<b>kind", "<b>rude")
    a, same, b = [
        await env_in_a_file(f"{n}.py", text).run(says("a")) for n, text in enumerate([SOURCE, SOURCE, edited])
    ]
    diff, page = vf.compare(a, b).diff, vf.compare(a, b)._repr_html_()
    assert [line for line in diff.splitlines() if line[0] != " "] == [
        "@@ reward brief @@",
        '-    return len(re.findall("[a-z]+", text))',
        '+    return len(re.findall("[A-Z]+", text))',
        "@@ reward judge @@",
        '-prompt = """Is it <b>kind</b>?',
        '+prompt = """Is it <b>rude</b>?',
    ]
    assert (vf.compare(a, same).diff, "&lt;b&gt;rude" in page, "<b>rude" in page) == ("", True, False)


async def test_source_is_never_the_text_of_a_file_that_was_edited_after_it_was_loaded():
    env = env_in_a_file("one.py", SOURCE)
    Path("one.py").write_text(SOURCE.replace("[a-z]", "[A-Z]"))
    source = (await env.run(says("a"))).source
    assert ("[A-Z]" in source, "The source of words was not found" in source) == (False, True)


async def test_a_key_in_a_global_is_hidden_in_the_exceptions_of_the_code_that_reads_it():
    notebook = cell("API_KEY = 'from' + 'afile12345'\ndef look(): raise RuntimeError(f'401 for {API_KEY}')")
    run = await vf.Env(["q"], tools=[notebook["look"]]).run(calls_tools(("look", {})))
    assert b"afile12345" not in b"".join(files_in(run.path).values())
