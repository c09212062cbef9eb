import json
import sys
import textwrap
from pathlib import Path

import pytest

import vfnb as vf
from tests.support import Policy, files_in, says
from tests.v1.conftest import forget_loaded_packages  # noqa: F401
from vfnb.envs import BUNDLED
from vfnb.loading import load_config
from vfnb.models.model import describe_model

SOURCE = """
from __future__ import annotations
from pathlib import Path
from typing import TYPE_CHECKING, Literal
import vfnb as vf

if TYPE_CHECKING:
    from somewhere import Unknown

def correct(reply, answer):
    return reply == answer

def load(count: int = 2, split: Literal["train", "test"] = "train", sizes: list[int] | None = None, hard=False,
         scale=1, label: str = "", file: Path | None = None, other: Unknown = None, api_key: str = ""):
    env = vf.Env([{"prompt": f"{n} + 1", "answer": str(n + 1)} for n in range(count)], rewards=[correct],
                 agent={"max_turns": 7}, config={"rewards": {"correct": {"priority": 3}}})
    env.given = dict(split=split, sizes=sizes, hard=hard, scale=scale, label=label, file=file, other=other)
    return env
"""


def write(path, source=SOURCE):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return path


@pytest.fixture
def adding():
    return write("adding.py")


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder on the import path, as if what is in it were installed."""
    (tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "site")
    yield tmp_path / "site"
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.mark.parametrize(
    ("file", "given"),
    [
        ("my env.py", "my env.py"),
        ("json.py", Path("json.py")),
        ("my_env/__init__.py", "my_env"),
        ("my_env/__init__.py", "./my_env/__init__.py"),
        ("my-env/my_env/__init__.py", "my-env/"),
        ("project/src/my_env/__init__.py", "./project"),
        ("site/my_env/__init__.py", "someone/My-Env@1.2"),
        ("site/my_env.py", "my-env"),
        ("my_env.py", "my-env"),
    ],
)
async def test_a_file_a_folder_or_an_installed_package_loads_and_its_origin_works_anywhere(
    file, given, site, monkeypatch
):
    write(file)
    origin = json.loads(json.dumps(vf.load(given, count=3)._origin))
    assert sys.modules["json"] is json
    monkeypatch.chdir(site)
    run = await load_config(origin).run(Policy().model, progress=False)
    assert list(run.episodes.reward) == [1, 1, 1]


def test_a_folder_is_read_afresh_and_two_of_one_name_stay_apart():
    for folder, count in (("old", 1), ("new", 2)):
        write(f"{folder}/counting/size.py", f"COUNT = {count}")
        source = "import vfnb\ndef load():\n    from counting.size import COUNT\n    return vfnb.Env(['x'] * COUNT)"
        write(f"{folder}/counting/__init__.py", source)
    assert [len(vf.load(f"{folder}/counting").tasks) for folder in ("old", "new", "old")] == [1, 2, 1]
    write("old/counting/size.py", "COUNT = 5")
    assert len(vf.load("old/counting").tasks) == 5


def test_what_a_notebook_could_import_from_beside_it_is_saved_by_its_path(adding, monkeypatch):
    monkeypatch.syspath_prepend("")
    assert vf.load("adding")._origin == {"taskset": {"id": str(adding.resolve())}}


def test_an_unknown_id_lists_what_there_is():
    with pytest.raises(vf.ConfigError, match="Did you mean 'trivia'") as caught:
        vf.load("trivai")
    assert all(name in str(caught.value) for name in BUNDLED)


@pytest.mark.parametrize("missing", ["import not_installed", "from . import nothing", "import broken.gone"])
def test_a_modules_own_import_error_is_not_an_unknown_id(missing, site):
    write(site / "broken/__init__.py", missing)
    with pytest.raises(ImportError) as caught:
        vf.load("broken")
    assert not isinstance(caught.value, vf.ConfigError)


@pytest.mark.parametrize(
    ("file", "source", "given", "message"),
    [
        ("adding.py", SOURCE, "addin.py", "no file or folder .*addin.py"),
        ("rows.jsonl", "{}", "rows.jsonl", "not a .py file"),
        ("empty/notes.txt", "", "empty", "holds none"),
        ("tasks/task.toml", "", "tasks", "harbor --env.taskset.path"),
        ("a.py", "x = 1", "a.py", "neither `def load"),
        ("a.py", "def load(): return []", "a.py", "return a vf.Env, not list"),
        ("a.py", "def load(data): pass", "a.py", "needs a value for: data"),
        ("a.py", "def load_environment(): pass", "a.py", "verifiers 0.1"),
        (
            "a.py",
            "import verifiers as vf\nvf.SingleTurnEnv",
            "a.py",
            "verifiers.SingleTurnEnv belongs to verifiers 0.1",
        ),
        ("a.py", "", 3, "id or path, not int"),
        ("a.py", "", "", "is not set"),
    ],
)
def test_what_is_no_environment_says_why(file, source, given, message):
    write(file, source)
    with pytest.raises(vf.ConfigError, match=message):
        vf.load(given)


def test_text_is_converted_to_each_settings_type(adding):
    text = {"count": "3", "sizes": "[1, 2]", "hard": "false", "scale": "0.5", "label": "007", "file": "a.txt"}
    env = vf.load(adding, **text, other="1")
    expected = {"sizes": [1, 2], "hard": False, "scale": 0.5, "label": "007", "file": Path("a.txt"), "other": "1"}
    assert (len(env.tasks), env.given) == (3, expected | {"split": "train"})
    typed = vf.load(adding.resolve(), count=3, **expected)
    assert env._origin == typed._origin
    assert env._origin["taskset"]["file"] == str(Path("a.txt").resolve())
    assert vf.load(adding, sizes="None", label="None").given.items() >= {"sizes": None, "label": "None"}.items()


CLIENT = {"base_url": "http://127.0.0.1:1/v1"}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"cuont": 1}, "no setting 'cuont'. Did you mean 'count'"),
        ({"count": "many"}, "count: .*integer"),
        ({"split": "dev"}, "split: .*'train' or 'test'"),
        ({"id": "best-of-n"}, "first argument"),
        ({"system_prompt": "Be brief."}, "path of a text file"),
        ({"task": {"reward": {}}}, "Did you mean 'rewards'"),
        ({"env": {"agnet": {}}}, "Did you mean 'agent'"),
        ({"env": {"agent": 3}}, "env.agent must be a table"),
        ({"env": {"agent": {"max_turn": 1}}}, "Did you mean 'max_turns'"),
        ({"env": {"agent": {"max_turns": "0"}}}, "max_turns"),
        ({"env": {"agent": {"harness": {"id": "codex"}}}}, "codex"),
        ({"env": {"agent": {"harness": {"dialect": "responses"}}}}, "set the dialect on the model"),
        ({"env": {"agent": {"harness": {"mcp_header_env": {"a": {}}}}}}, "mcp_header_env"),
        ({"env": {"agent": {"runtime": {"type": "prime"}}}}, "prime"),
        ({"env": {"agent": {"client": CLIENT}}}, "needs `model`"),
        ({"env": {"agent": {"model": "m", "client": {"api_key_var": "KEY"}}}}, "no default endpoint"),
        ({"env": {"agent": {"model": "m", "client": CLIENT | {"type": "teach"}}}}, "and not 'teach'"),
        ({"env": {"agent": {"model": "m", "client": CLIENT | {"timeout": {"pool": 3}}}}}, "pool is not supported"),
        ({"env": {"id": "best-of-m"}}, "Did you mean 'best-of-n'"),
        ({"env": {"id": "best-of-n", "n": "0"}}, "n must be"),
        ({"env": {"id": "best-of-n-judge"}}, "env.id may be best-of-n, user-sim, agentic-judge, not"),
        ({"env": {"id": "agentic-judge", "task": {"prompt": "x"}}}, "env.task.hint"),
        ({"env": {"id": "agentic-judge", "agent": {}}}, "no setting 'agent'. It has: solver"),
        ({"env": {"id": "user-sim", "agent": {}}}, "no setting 'agent'. It has: assistant, user"),
        ({"env": {"timeout": {"episode": 0}}}, "env.timeout.episode: .*greater than 0"),
        ({"env": {"retries": {"include": ["ProviderError"]}}}, "no setting 'include'"),
        ({"env": {"max_concurrent_agents": 0}}, "above 0"),
        ({"env": {"interception": {"type": "static"}}}, "the proxy has no settings"),
    ],
)
def test_a_setting_that_is_unknown_or_cannot_be_honoured_is_an_error(adding, config, message):
    with pytest.raises(vf.ConfigError, match=message):
        vf.load(adding, **config)


async def test_the_env_table_sets_the_flow_its_roles_the_prompt_and_the_signals(adding, monkeypatch, tmp_path):
    write("prompt.txt", "Be brief.")
    write("extra.py", "def length(reply): return len(reply)")
    task = {"rewards": {"correct": {"weight": "2"}}, "metrics": {"size": {"fn": "extra.py:length"}}}
    role = {"sampling": {"temperature": "0.5", "top_k": "3", "stop": "END"}, "harness": {"id": "null"}}
    table = {"id": "best-of-n", "n": "3", "agent": role, "max_concurrent_agents": "2"}
    origin = vf.load(adding, count=1, system_prompt="prompt.txt", task=task, env=table)._origin
    monkeypatch.chdir(tmp_path.parent)
    env = load_config(origin)
    [episode] = await env.run(Policy().model, progress=False, output_dir=tmp_path / "runs")
    assert [(trace.reward, trace.metrics["size"]) for trace in episode.traces] == [(2, 1)] * 3
    trace = episode.traces[0]
    assert (trace.messages[0].text, trace.agent.config["max_turns"]) == ("Be brief.", 7)
    assert trace.calls[0].sampling == {"temperature": 0.5, "top_k": 3, "stop": "END"}
    assert (env.flow.max_concurrent_agents, env.config["rewards"]["correct"].priority) == (2, 3)


async def test_a_role_names_a_model_at_the_runs_endpoint_or_at_its_own(adding, serve):
    run_endpoint, own = serve(lambda body: "1"), serve(lambda body: "Hello.")
    client = {"base_url": own.url, "headers": {"X-Team": "hush-hush-hush"}}
    roles = {"assistant": {"model": "other"}, "user": {"model": "person", "client": client, "max_turns": 1}}
    env = vf.load(adding, count=1, env={"id": "user-sim", **roles})
    run = await env.run(vf.Model("policy", base_url=run_endpoint.url), progress=False)
    assert (run[0].reward, run_endpoint.bodies[0]["model"], own.bodies[0]["model"]) == (1, "other", "person")
    assert own.headers[0]["X-Team"] == "hush-hush-hush"
    assert b"hush" not in b"".join(files_in(run.path).values()) + json.dumps(env._origin).encode()
    with pytest.raises(vf.ConfigError, match="Give the value of X-Team again"):
        load_config(env._origin)


def test_a_roles_train_client_keeps_tokens():
    client = CLIENT | {"type": "train", "renderer_model_name": "base"}
    model = vf.load("trivia", env={"agent": {"model": "m", "client": client}}).flow.agent.model
    assert describe_model(model).items() >= {"dialect": "vllm_tokens", "tokenizer": "base"}.items()


WITH_VARIABLES = {"env": {"agent": {"harness": {"id": "bash", "env": {"A": "b"}}}}}


@pytest.mark.parametrize(
    "config",
    [{"other": object()}, {"api_key": "sk-1"}, {"scale": float("inf")}, {"env": {"agent": says("1")}}, WITH_VARIABLES],
)
def test_there_is_no_origin_for_an_object_or_a_key(adding, config):
    assert vf.load(adding, **config)._origin is None


async def test_retries_and_a_timeout_apply_to_whole_episodes():
    source = """
        import asyncio
        import vfnb as vf
        tries = []

        async def flow(task, agents):
            tries.append(1)
            if len(tries) == 1:
                raise ValueError("not yet")
            if task.prompt == "hang":
                await asyncio.Event().wait()
            await agents.agent.run(task)

        def load(prompt):
            return vf.Env([prompt], rewards=[lambda: 1], flow=flow)
    """
    file = write("flaky.py", source)
    [retried] = await vf.load(file, prompt="go", env={"retries": {"max_retries": "1"}}).run(says("x"), progress=False)
    assert (retried.reward, len(retried.errors)) == (1, 1)
    table = {"retries": 1, "timeout": {"episode": "0.01"}}
    [late] = await vf.load(file, prompt="hang", env=table).run(says("x"), progress=False)
    assert (late.status, late.is_timeout) == ("failed", True)


def test_a_flow_of_the_environments_own_takes_settings_and_is_not_replaced():
    source = """
        import vfnb as vf

        class Debate(vf.Flow):
            pro, con, rounds = vf.Role(max_turns=2), vf.Role(), 1
            async def run(self, task, agents): ...

        def load():
            return vf.Env(["x"], flow=Debate)
    """
    file = write("debate.py", source)
    flow = vf.load(file, env={"rounds": "3", "pro": {"trainable": "false"}}).flow
    assert (flow.rounds, flow.pro.max_turns, flow.pro.trainable, type(flow).rounds) == (3, 2, False, 1)
    with pytest.raises(vf.ConfigError, match="would replace this environment's own flow, Debate"):
        vf.load(file, env={"id": "best-of-n"})


async def test_a_bundled_environment_takes_the_same_table():
    env = vf.load("trivia", task={"rewards": {"correct": {"weight": 3}}}, env={"id": "best-of-n", "n": 2})
    [episode] = await load_config(env._origin).run(says(env.tasks[0].answer[0]), n=1, progress=False)
    assert [trace.reward for trace in episode.traces] == [3, 3]
