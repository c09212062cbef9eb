import asyncio
import gc
import json
import math
from pathlib import Path

import pytest

import vfnb
from tests.endpoint import completion
from tests.support import Policy, calls_tools, files_in, resume, says
from tests.test_loading import write
from tests.v1 import script
from tests.v1.peer import PACKAGES
from vfnb import v1 as vf

PACKAGE = """
import verifiers.v1 as vf

class Data(vf.TaskData):
    answer: str = "2"

class Tools(vf.Toolset):
    @vf.tool
    def ping(self) -> str:
        "Ping."
        return "pong"

class Base(vf.Task[Data]):
    @vf.reward
    async def correct(self, task, trace):
        return trace.last_reply == task.answer

class Task(Base):
    {task}

class Taskset(vf.Taskset[Task]):
    def load(self):
        yield Task(Data(prompt="1 + 1", {data}), self.config.task)

{more}
__all__ = ["Taskset", *{{"Env"}} & set(globals())]
"""


def package(task="pass", data="", more=""):
    return write("package.py", PACKAGE.format(task=task, data=data, more=more))


def env_that(body):
    return f"class Env(vf.SingleAgentEnv):\n    async def run(self, task, agents):\n        {body}"


FIRST = "await agents.agent.run(task); "


@pytest.mark.parametrize(
    ("parts", "config", "message"),
    [
        ({"task": "async def setup(self, runtime): str(runtime.host_url('a'))"}, {}, "host_url is not supported"),
        ({"more": "class Mine(vf.ACPHarness): pass"}, {}, "ACPHarness, which Mine derives from"),
        ({}, {"env": {"agent": {"harness": {"id": "codex"}}}}, "'codex' is not supported.*`command`"),
        ({}, {"env": {"agent": {"harness": {"id": "bsah"}}}}, "Did you mean 'bash'"),
        ({}, {"env": {"agent": {"runtime": {"memroy": 1}}}}, "Did you mean 'memory'"),
        ({}, {"env": {"agent": {"runtime": {"type": "custom"}}}}, "import_path"),
        *(
            ({}, {"env": {"agent": {"runtime": {"type": name, "region": "us"}}}}, f"no {name} runtime.*of your own")
            for name in ("prime", "modal", "e2b", "apptainer")
        ),
        ({"task": "async def score(self, trace): pass"}, {}, "Overriding score"),
        ({"task": "@vf.reward\n    @vf.metric\n    async def r(self): pass"}, {}, "r is a metric already"),
        ({"task": "toolsets = classmethod(lambda *_: [Tools(vf.ToolsetConfig(colocated=True))])"}, {}, "colocated"),
        ({"task": "judge = vf.ReferenceJudge()"}, {}, "needs a base_url"),
        ({"more": "class Env(vf.Env): pass"}, {}, "Env has no role"),
        ({}, {"env": {"agent": {"harness": {"tool_timout": 1}}}}, "Did you mean 'tool_timeout'"),
        ({}, {"env": {"id": "best-of-n-judge"}}, "See vfnb.RankedBestOfN"),
        ({}, {"env": {"id": "user_simm"}}, "Did you mean 'user-sim'"),
        ({}, {"env": {"n": 3}}, "no setting 'n'"),
        ({}, {"tsak": {}}, "Did you mean 'task'"),
        ({}, {"system_prompt": "Be brief."}, "path of a text file"),
        ({}, {"task": {"judges": [{"id": "decision"}]}}, "hosted service"),
        ({}, {"task": {"judges": [{"id": "reference", "model": "m"}]}}, "needs a base_url"),
        ({}, {"task": {"judges": [{"id": "reference"}] * 2}}, "one name"),
        ({}, {"task": {"rewards": {"x": {"fn": "gone.py:f"}}}}, "cannot be imported"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_before_any_model_call(parts, config, message):
    policy = Policy()
    with pytest.raises(vfnb.ConfigError, match=message):
        await vfnb.load(package(**parts), **config).run(policy.model, progress=False)
    assert (policy.prompts, list(Path().glob("runs/*"))) == ([], [])


ASKS = "@vf.reward\n    async def asks(self): return await vf.Judge().complete('Right?')"


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"task": ASKS}, "needs a base_url"),
        ({"more": env_that(FIRST + "task.defer_scoring()")}, "Task.defer_scoring is not supported"),
        ({"more": env_that(FIRST + "await agents.agent.run(task, collect_artifacts=True)")}, "collect_artifacts"),
    ],
)
async def test_what_only_shows_as_the_code_runs_gives_an_error_and_no_score(parts, message):
    [episode] = await vfnb.load(package(**parts)).run(says("2"), progress=False)
    assert math.isnan(episode.reward)
    assert message in episode.last_error.message


async def test_a_user_can_override_a_default_that_we_cannot_honour():
    role = "vf.AgentConfig(harness={'id': 'codex'}, max_turns=3)"
    more = f"class Config(vf.EnvConfig):\n    solver: vf.AgentConfig = {role}\n"
    file = package(more=more + env_that("await agents.solver.run(task)").replace("SingleAgentEnv", "Env[Config]"))
    with pytest.raises(vfnb.ConfigError, match="'codex' is not supported"):
        vfnb.load(file)
    [episode] = await vfnb.load(file, env={"solver": {"harness": {"id": "null"}}}).run(says("2"), progress=False)
    assert (episode.reward, episode.traces[0].agent.config["max_turns"]) == (1, 3)


class Numbers(vf.Taskset):
    def load(self):
        return [vf.Task(vf.TaskData(name=f"n{n}", prompt=str(n), system_prompt="own")) for n in range(10)]


def test_select_and_the_system_prompt_file():
    tasks = Numbers(vf.TasksetConfig(system_prompt=write("prompt.txt", "from the file")))
    config = vf.SelectConfig(include={"idx": "0:6", "names": ["n9"]}, exclude={"idx": [1]}, skip=1, limit=5)
    assert [task.data.idx for task in tasks.select(config)] == [2, 3, 4, 5, 9]
    assert list(tasks.select(vf.SelectConfig(shuffle=True, seed=3))) == list(tasks.shuffle(3))
    assert (tasks[0].data.system_prompt, tasks[0].with_system_prompt("x").data.system_prompt) == ("from the file", "x")


def test_a_configs_repr_leaves_out_what_may_be_a_key():
    harness, client = vf.HarnessConfig(id="bash", env={"A": "hush"}), {"headers": {"A": "hush"}, "base_url": "u"}
    shown = repr(vf.AgentConfig(harness=harness, client=client))
    assert shown == "AgentConfig(harness=HarnessConfig(id='bash'), client=EvalClientConfig(base_url='u'))"


async def test_a_judges_schema_is_sent_in_strict_form(serve):
    class Part(vf.BaseConfig):
        default: int | None = None

    class Grade(vf.BaseConfig):
        parts: list[Part]

    endpoint = serve(lambda body: '{"parts": [{"default": 1}]}')
    response = await vf.Judge(vf.JudgeConfig(model="m", base_url=endpoint.url)).complete("Right?", schema=Grade)
    part = endpoint.bodies[0]["response_format"]["json_schema"]["schema"]["$defs"]["Part"]
    assert (part["required"], list(part["properties"]["default"])) == (["default"], ["anyOf", "title"])
    assert response.parsed.parts[0].default == 1


def test_loaders(monkeypatch):
    monkeypatch.syspath_prepend(PACKAGES)
    author = {"max_turns": 9, "sampling": {"top_k": 5}}
    config = vf.resolve_env_config({"taskset": {"id": "review", "sizes": [5]}, "author": author})
    env = vf.load_environment(config)
    assert (type(env), type(config)) == (vf.environment_class("review"), vf.env_config_type("review"))
    assert (config.author.max_turns, config.author.sampling.temperature, config.author.sampling.top_k) == (9, 0.3, 5)
    assert [(type(task), task.data.answer) for task in env.taskset] == [(vf.task_type("review"), "10")]
    assert len(vf.load_taskset(vf.TasksetConfig(id="someone/Review@1"))) == 2
    assert vf.environment_class("guarded") is vf.SingleAgentEnv
    assert vf.load_judge(vf.JudgeConfig(id="reference")).config.choices == ("yes", "no")


async def test_by_default_agents_take_turns_and_tool_calls_run_in_order():
    busy, overlaps = set(), []

    async def occupy():
        overlaps.append(len(busy))
        busy.add(token := object())
        for _ in range(20):
            await asyncio.sleep(0)
        busy.remove(token)

    class Waiting(vf.Toolset):
        @vf.tool
        @staticmethod
        async def wait(state):
            "Wait."
            await occupy()
            return state

    class Task(vf.Task):
        @classmethod
        def toolsets(cls, config):
            return [Waiting(vf.ToolsetConfig())]

    async def model(messages):
        await occupy()
        call = vf.ToolCall(name="waiting_wait", arguments={"state": "Ohio"})
        return (
            messages[-1].text
            if messages[-1].role == "tool"
            else vf.AssistantMessage(tool_calls=[call, call.model_copy()])
        )

    flow = vf.environment_class("", "best-of-n")({"n": 2})
    env = vfnb.Env([Task(vf.TaskData(prompt="go"))], rewards=[lambda reply: reply == "Ohio"], flow=flow)
    [episode] = await env.run(vfnb.Model.from_function(model), progress=False)
    assert (episode.reward, overlaps) == (1, [0] * 8)


async def test_a_task_built_anew_keeps_the_shared_tools_and_an_agent_tells_of_its_config_and_traces():
    more = """
Taskset.toolsets = classmethod(lambda *_: [Tools(vf.SharedToolsetConfig())])
class Env(vf.SingleAgentEnv):
    async def run(self, task, agents):
        anew = Task(task.data.model_copy(update={"answer": "pong"}), task.config)
        await agents.agent.run(anew, on_trace=lambda trace: trace.info.update(model=agents.agent.config.model))
"""
    [episode] = await vfnb.load(package(more=more)).run(calls_tools(("tools_ping", {}), then="pong"), progress=False)
    [trace] = episode.traces
    assert (trace.reward, trace.tool_messages[0].text, trace.info) == (1, "pong", {"model": "caller"})


async def test_a_toolset_that_changes_its_module_is_warned_of():
    more = "seen = []\nclass Noting(Tools):\n    async def setup(self): seen.append(1)"
    file = package(task="toolsets = classmethod(lambda *_: [Noting(vf.ToolsetConfig())])", more=more)
    with pytest.warns(vfnb.VfnbWarning, match="The module of Noting had its seen changed"):
        await vfnb.load(file).run(says("2"), progress=False)
        gc.collect()


@pytest.mark.slow
async def test_run_serves_a_toolset_and_url_connects_to_it():
    from tests.support import python_command

    source = f"import vfnb.v1 as vf\nvf.import_taskset({str(PACKAGES / 'atlas')!r}).Atlas.run()"
    server = await asyncio.create_subprocess_exec(*python_command(source), stdout=asyncio.subprocess.PIPE)
    try:
        env = vfnb.load(PACKAGES / "atlas", atlas={"url": (await server.stdout.readline()).decode().strip()})
        [episode] = await env.run(calls_tools(("capital", {"item": "Peru"})), n=1, progress=False)
        assert (episode.traces[0].tool_messages[0].text, episode.traces[0].metrics) == ("Lima", {"served_before": -1})
    finally:
        server.kill()
        await server.wait()


async def test_an_agent_of_ones_own_and_scoring_its_trace_again(serve):
    class Data(vf.TaskData):
        answer: str

    class Task(vf.Task[Data]):
        @vf.reward
        async def correct(self, task, trace):
            return int(trace.last_reply) == int(task.answer)

    task, begun = Task(Data(prompt="1 + 1", answer="2")), []
    async with vf.make_agent(vf.AgentConfig(model="m", client={"base_url": serve().url})) as agent:
        trace = await agent.run(task, on_trace=begun.append)
    assert (trace.reward, begun) == (1, [trace])
    with pytest.raises(vfnb.ConfigError, match="send them with `turn`"):
        await agent.interaction(task).send("Hurry.")
    await task.with_data(answer="3").rescore(trace)
    assert trace.reward == 0
    with pytest.raises(vf.TaskError, match="invalid literal"):
        await task.with_data(answer="two").rescore(trace)
    assert trace.status == "unscored"
    with pytest.raises(vfnb.ConfigError, match="needs a `model`"):
        vf.Agent(vf.AgentConfig(model="m"))


async def test_a_resume_refuses_a_changed_setting_of_the_env():
    await resume(vfnb.load(package(), env={"id": "best-of-n", "n": 2}), says("2"))
    with pytest.raises(vfnb.ResumeError, match="the flow's run"):
        await resume(vfnb.load(package(), env={"id": "best-of-n", "n": 3}), says("2"))


def judged(url, **entry):
    return vfnb.load(package(), task={"judges": [{"id": "reference", "model": "judge", "base_url": url} | entry]})


@pytest.mark.parametrize(
    ("entry", "verdict"),
    [
        ({}, "Perhaps."),
        ({}, completion("Yes, at first sight, but", finish="length")),
        ({"id": "rubric"}, '{"verdicts": [{"name": "clear", "reason": "", "verdict": "good"}]}'),
        ({"id": "rubric", "structured_output": True}, "{}"),
    ],
)
async def test_a_judge_with_no_verdict_leaves_the_episode_unscored(entry, verdict, serve):
    entry = entry and entry | {"path": PACKAGES / "graded/rubric.toml"}
    [episode] = await judged(serve(lambda body: verdict).url, **entry).run(says("2"), progress=False)
    [trace] = episode.traces
    assert (episode.status, len(trace.info["judge_calls"]), len(trace.extra_usage)) == ("unscored", 1, 1)


async def test_a_judges_prompt_is_filled_once_and_a_resume_follows_its_edits(serve, monkeypatch):
    monkeypatch.setenv("PRIME_API_KEY", "not-for-this-endpoint")
    endpoint, policy = serve(script.respond), Policy(lambda prompt: "{answer}")
    entry = {"prompt": "prompt.txt", "headers": {"X-Team": "hush-hush-hush"}, "sampling": {"temperature": 0}}
    for text in ("{response} is {answer}? {other}", "{response} is {answer}? {other}", "2 + 1"):
        write("prompt.txt", text)
        env = judged(endpoint.url, **entry)
        run = await resume(env, policy.model)
    assert [body["messages"][0]["content"] for body in endpoint.bodies] == ["{answer} is 2? {other}", "2 + 1"]
    assert (len(policy.prompts), run[0].traces[0].rewards["reference"].score) == (1, 0)
    headers = endpoint.headers[0]
    assert (endpoint.bodies[0]["temperature"], headers["X-Team"], headers.get("Authorization")) == (
        0,
        "hush-hush-hush",
        None,
    )
    shown = json.dumps(env._origin) + repr(env.tasks.config) + str(env.tasks.config)
    assert b"hush" not in b"".join(files_in(run.path).values()) + shown.encode()
