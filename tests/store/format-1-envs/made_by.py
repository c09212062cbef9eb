"""The notebook that made the runs beside it, with vfnb 0.1.0 on Python 3.11. Neither it nor they may ever change.

It was run as a cell, and then the first task of each of `ENVS` was run on `policy` under its name.
"""

from pathlib import Path

import vfnb as vf

ASKED = []


def respond(messages, tools):
    ASKED.append(messages[-1].text)
    if tools and messages[-1].role == "user":
        return vf.AssistantMessage(tool_calls=[vf.ToolCall(name="bash", arguments={"command": "touch done"})])
    return "[8]"


def harbor():
    Path("task/tests").mkdir(parents=True, exist_ok=True)
    Path("task/task.toml").write_text("")
    Path("task/instruction.md").write_text("Make a file called done.")
    Path("task/tests/test.sh").write_text("test -f done && echo 1 > /logs/verifier/reward.txt")
    return vf.load("harbor", path="task")


policy = vf.Model.from_function(respond, name="policy")
ENVS = {
    "textarena-alone": lambda: vf.load("textarena", size=1),
    "textarena-two": lambda: vf.load("textarena", game="TicTacToe-v0", players=2, size=1),
    "harbor": harbor,
}
