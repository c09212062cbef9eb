"""What the tests of `Env.export` share."""

import json
import textwrap
from pathlib import Path

import pytest

import vfnb as vf
from vfnb.export.export import Export

SCORES = '''
def scores(env):
    """Every score that a scripted model earns. It calls each tool that takes no arguments, then counts on."""
    import vfnb as vf

    def reply(messages, tools):
        if messages[-1].role != "tool" and (free := [tool for tool in tools if not tool.parameters.get("required")]):
            return vf.AssistantMessage(tool_calls=[vf.ToolCall(name=tool.name, arguments={}) for tool in free])
        heard = " ".join(message.text for message in messages if message.role in ("user", "tool"))
        return f"alpha {heard} so {len(heard) % 4}"

    run = vf.wait(env.run(vf.Model.from_function(reply), n=4, concurrency=1, progress=False))
    return [
        [trace.status, trace.agent.name, trace.last_reply, trace.reward, trace.metrics]
        + [{name: reward and reward.score for name, reward in trace.rewards.items()}]
        for episode in sorted(run, key=lambda episode: episode.task.hash)
        for trace in sorted(episode.traces, key=lambda trace: trace.agent.name)
    ]
'''
_shared = {}
exec(SCORES, _shared)
scores = _shared["scores"]


class Notebook:
    """A real kernel, in a folder of its own."""

    def __init__(self, kernel, folder):
        self.kernel, self.folder = kernel, folder
        kernel.run(f"__import__('os').chdir({str(folder)!r})")
        kernel.run(f"import json, warnings, vfnb as vf\nwarnings.simplefilter('ignore', vf.VfnbWarning)\n{SCORES}")

    def run(self, *cells):
        for cell in cells:
            self.kernel.run(textwrap.dedent(cell).lstrip("\n"))

    def write(self, name, text):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(text))

    def value(self, expression):
        return json.loads(self.kernel.value(f"json.dumps({expression}, default=str)"))

    def export(self, name):
        fields = self.value(f"vars(env.export({name!r}))")
        return Export(**fields | {"path": Path(fields["path"])})

    def export_faithfully(self, name):
        """Exports `env`, and checks from this process, in another folder, that the package scores the same."""
        export = self.export(name)
        assert export.ok, export
        assert_same_scores(scores(vf.load(export.path)), self.value("scores(env)"))
        return export


def assert_same_scores(ours, theirs):
    assert ours and all(status == "scored" for status, *_ in ours), ours
    assert ours == theirs


def export_faithfully(env, name):
    export = env.export(name)
    assert export.ok, export
    assert_same_scores(scores(vf.load(export.path)), scores(env))
    return export


def export_incomplete(env, name):
    with pytest.warns(vf.VfnbWarning, match="is incomplete"):
        export = env.export(name)
    assert not export.ok and not export
    return export


def source_of(export):
    return (export.path / export.name.replace("-", "_") / "environment.py").read_text()


def all_text(export):
    return "\n".join(file.read_bytes().decode("latin-1") for file in export.path.rglob("*") if file.is_file())
