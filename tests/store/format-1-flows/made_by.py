"""The notebook that made the runs beside it, with vfnb 0.1.0 on Python 3.11. Neither it nor they may ever change.

It was run as a cell, and then each of `envs()` was run on `policy` under its name.
"""

import vfnb as vf

ASKED = []
ROWS = [{"prompt": "What does jam cost?", "answer": 3}]


def price(item: str) -> int:
    """Look a price up."""
    return len(item)


def respond(messages, tools):
    ASKED.append(messages[-1].text)
    if messages[-1].role == "user" and any(tool.name == "price" for tool in tools):
        return vf.AssistantMessage(tool_calls=[vf.ToolCall(name="price", arguments={"item": "jam"})])
    return "3"


def customer(messages):
    ASKED.append(messages[-1].text)
    return "###DONE###" if len(messages) > 2 else "What does jam cost?"


policy = vf.Model.from_function(respond, name="policy")


def envs():
    shop = {"tools": [price], "rewards": [vf.graders.number]}
    user = {"model": vf.Model.from_function(customer, name="customer")}
    return {
        "simulated-user": vf.Env(ROWS, flow=vf.SimulatedUser(user=user), **shop),
        "best-of-n": vf.Env(ROWS, flow=vf.BestOfN(2), **shop),
        "guess-number": vf.load("guess-number"),
        "tic-tac-toe": vf.load("tic-tac-toe"),
        "lookup": vf.load("lookup"),
    }
