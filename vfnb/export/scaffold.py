"""The files of a new environment."""

from vfnb.export.project import instructions, project_name, pyproject

_HEAD = '''\
"""The {name} environment: products of two numbers. Replace the tasks and the reward with your own."""

{standard_imports}import random

{other_imports}import vfnb as vf


def make_rows(size: int, seed: int) -> list[dict[str, object]]:
    """A row for each task. Rewards ask for its columns by name."""
    rng = random.Random(seed)
    pairs = rng.sample([(a, b) for a in range(12, 100) for b in range(12, 100)], size)
    return [{{"prompt": f"What is {{a}} times {{b}}?", "answer": a * b}} for a, b in pairs]


def correct(reply: str, answer: int) -> float:
    """The reply's final number is the answer."""
    return vf.graders.number(reply, answer)
'''

_TOOL = '''

def multiply(a: int, b: int) -> int:
    """Multiply two whole numbers."""
    return a * b
'''

_ANSWER = '''

async def answer(client: openai.AsyncOpenAI, messages: list) -> None:
    """Add the model's reply to the conversation."""
    completion = await client.chat.completions.create(model="any", messages=messages)
    messages.append(completion.choices[0].message)
'''

_ANSWER_WITH_TOOL = '''

NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a", "b"]}
TOOLS = [{"type": "function", "function": {"name": "multiply", "description": multiply.__doc__, "parameters": NUMBERS}}]


async def answer(client: openai.AsyncOpenAI, messages: list) -> None:
    """Add the model's reply to the conversation. A harness runs its own tools."""
    while True:
        completion = await client.chat.completions.create(model="any", messages=messages, tools=TOOLS)
        messages.append(reply := completion.choices[0].message)
        if not reply.tool_calls:
            return
        for call in reply.tool_calls:
            try:
                arguments = json.loads(call.function.arguments)
                result = multiply(int(arguments["a"]), int(arguments["b"]))
            except (ValueError, TypeError, KeyError) as error:
                result = f"Error: {error!r}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
'''

_HARNESS = '''

class CheckAgain(vf.Harness):
    """Your own loop around the model. Each call to `endpoint` goes to the run's model, and onto the trace."""

    APPENDS_SYSTEM_PROMPT = True

    async def launch(self, endpoint: str, secret: str, data: vf.TaskData) -> None:
        messages = [{"role": "system", "content": data.system_prompt}, {"role": "user", "content": data.prompt}]
        async with openai.AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
            await answer(client, messages)
            messages.append({"role": "user", "content": "Check your work, then give your final answer."})
            await answer(client, messages)
'''

_LOAD = '''

def load(size: int = 50, seed: int = 0) -> vf.Env:
    """These are the settings, as in `vf.load("{name}", size=10)`."""
    return vf.Env(
        make_rows(size, seed),
        rewards=[correct],{extras}
        system_prompt="End your reply with the number.",
        name="{name}",
    )
'''

_TEST = """\
import vfnb as vf

from {module} import load


def test_the_right_answer_is_rewarded_and_doing_nothing_is_not():
    assert vf.wait(load(size=5).validate(progress=False)).ok


def test_no_worthless_reply_earns_the_reward():
    assert vf.wait(load(size=5).audit(progress=False)).ok


def test_a_model_that_knows_the_answers_scores_1(tmp_path):
    env = load(size=5)
    answers = {{task.prompt: str(task.answer) for task in env.tasks}}
    model = vf.Model.from_function(lambda messages: answers[messages[1].text])
    run = vf.wait(env.run(model, output_dir=tmp_path, progress=False))
    assert run.episodes.reward.tolist() == [1] * 5
"""


def scaffold(module: str, *, with_tool: bool, with_harness: bool) -> dict[str, bytes]:
    name = project_name(module)
    imports = {
        "standard_imports": "import json\n" * (with_tool and with_harness),
        "other_imports": "import openai\n" * with_harness,
    }
    code, extras = _HEAD.format(name=name, **imports) + _TOOL * with_tool, "\n        tools=[multiply]," * with_tool
    if with_harness:
        code += (_ANSWER_WITH_TOOL if with_tool else _ANSWER) + _HARNESS
        extras = '\n        agent={"harness": CheckAgain, "max_turns": 8},'
    code += _LOAD.format(name=name, extras=extras)
    about = f"A vfnb environment. Its tasks and reward are in `{module}/environment.py`."
    texts = {
        "pyproject.toml": pyproject(module),
        "README.md": f"# {name}\n\n{about}\n\n{instructions(module)}",
        f"{module}/__init__.py": 'from .environment import load\n\n__all__ = ["load"]\n',
        f"{module}/environment.py": code,
        f"tests/test_{module}.py": _TEST.format(module=module),
    }
    return {path: text.encode() for path, text in texts.items()}
