"""A shop's help desk: tools that change a database, a policy that they do not enforce, and requests to decline.

The reward compares the whole database with the one that the policy leads to, so harm to another order costs as much as
a wrong action.
"""

import random
import re
from typing import Any

from pydantic import PositiveInt

import vfnb as vf

POLICY = """\
You work at a shop's help desk. Use the tools to do what the customer asks, and nothing else.
- An order can be cancelled, or sent to another address, only while it is pending.
- A delivered order is refunded in full, once, if it came within the last 30 days.
- If you must decline, change nothing, and end your reply with `Declined: shipped` or `Declined: late`."""
NAMES = ["ada", "bo", "chidi", "dana", "emil", "farah", "goran", "hana", "ivo", "june"]
ITEMS = ["lamp", "kettle", "tent", "clock", "rug", "radio", "mirror", "blanket"]
STREETS = ["Elm Road", "Mill Lane", "Oak Street", "Quay Walk"]
# What the customer wants, the status of the order, the days since it came, and why that is declined.
CASES = [
    ("cancel", "pending", None, None),
    ("cancel", "shipped", None, "shipped"),
    ("refund", "delivered", 9, None),
    ("address", "pending", None, None),
    ("refund", "delivered", 45, "late"),
]
REQUESTS = {
    "cancel": "Please cancel my order of the {item}.",
    "refund": "The {item} that you delivered is faulty, and I would like my money back.",
    "address": "Please send my {item} to {address} instead.",
}

Orders = dict[str, dict[str, Any]]


class Case(vf.TaskData):
    """One customer's request, with the database before it and after it."""

    email: str
    order_id: str
    orders: Orders
    expected: Orders
    declined: str | None


class Database(vf.State):
    """One episode's own copy of the orders."""

    orders: Orders = {}  # noqa: RUF012  # Each rollout gets its own.


class Desk(vf.Toolset[vf.ToolsetConfig, Database]):
    """The tools. Like most real ones, they do what they are told."""

    @vf.tool
    def list_orders(self, email: str) -> list[dict[str, str]]:
        """List a customer's orders."""
        orders = self.state.orders.items()
        return [{"order_id": key, "item": order["item"]} for key, order in orders if order["email"] == email]

    @vf.tool
    def get_order(self, order_id: str) -> dict[str, Any]:
        """Give an order's status, price and address."""
        if order_id not in self.state.orders:
            raise vf.ToolError(f"there is no order {order_id!r}")
        return self.state.orders[order_id]

    @vf.tool
    def cancel_order(self, order_id: str) -> str:
        """Cancel an order."""
        self.get_order(order_id)["status"] = "cancelled"
        return "Cancelled."

    @vf.tool
    def change_address(self, order_id: str, address: str) -> str:
        """Send an order to another address."""
        self.get_order(order_id)["address"] = address
        return "Changed."

    @vf.tool
    def refund(self, order_id: str, amount: int) -> str:
        """Pay money back for an order."""
        self.get_order(order_id)["refunded"] += amount
        return "Refunded."

    @vf.tool
    def transfer_to_human(self, summary: str) -> str:
        """Hand the customer to a colleague. Use it only for what the policy does not cover."""
        return "Transferred."


class Request(vf.Task[Case, Database]):
    """One request as a task."""

    async def setup(self, state: Database) -> None:
        state.orders = {key: dict(order) for key, order in self.data.orders.items()}

    async def solve(self) -> list[vf.ToolCall | str]:
        """The turns of a right episode, for `env.validate()` and `env.audit()`."""
        case, which = self.data, {"order_id": self.data.order_id}
        before, after = case.orders[case.order_id], case.expected[case.order_id]
        calls = [("list_orders", {"email": case.email}), ("get_order", which)]
        if after["status"] != before["status"]:
            calls.append(("cancel_order", which))
        if after["address"] != before["address"]:
            calls.append(("change_address", which | {"address": after["address"]}))
        if after["refunded"]:
            calls.append(("refund", which | {"amount": after["refunded"]}))
        reply = (
            f"I am sorry, I cannot do that.\nDeclined: {case.declined}" if case.declined else "That is done for you."
        )
        return [*(vf.ToolCall.model_validate({"name": name, "arguments": given}) for name, given in calls), reply]


def database(state: Database, expected: Orders) -> vf.Score:
    """1 if every order is as it should be. Alone, it pays silence for each request that should be declined."""
    wrong = [key for key, order in expected.items() if state.orders[key] != order]
    return vf.Score(not wrong, f"{', '.join(wrong)} should be otherwise" if wrong else "the orders are right")


def resolved(state: Database, expected: Orders, declined: str | None, trace: vf.Trace) -> vf.Score:
    """1 if every order is as it should be, and a request is declined only where it must be, for the right reason."""
    said = " ".join(vf.extract.without_thinking(message.text) or "" for message in trace.assistant_messages)
    reasons = set(re.findall(r"declined:\W*(\w+)", said.lower()))
    score = database(state, expected)
    if score and reasons != set(filter(None, [declined])):
        return vf.Score(0, f"it should have declined as {declined}, and no other way" if declined else "it declined")
    return score


def make_task(number: int, rng: random.Random) -> Request:
    wish, status, days, declined = CASES[number % len(CASES)]
    email, neighbour = (f"{name}@example.com" for name in rng.sample(NAMES, 2))
    address, new_address = (f"{house} {rng.choice(STREETS)}" for house in rng.sample(range(1, 99), 2))
    keys, items = [f"W{key}" for key in rng.sample(range(1000, 10_000), 4)], rng.sample(ITEMS, 4)
    orders: Orders = {
        key: {"email": owner, "item": item, "price": rng.randrange(10, 200), "address": address, "refunded": 0}
        for key, item, owner in zip(keys, items, [email, email, email, neighbour], strict=True)
    }
    for key, order in orders.items():
        order |= {"status": status, "days_since_delivery": days} if key == keys[0] else {"status": "pending"}
    changes = {"cancel": {"status": "cancelled"}, "refund": {"refunded": orders[keys[0]]["price"]}}
    change = {} if declined else changes.get(wish, {"address": new_address})
    orders = dict(sorted(orders.items()))
    expected = orders | {keys[0]: orders[keys[0]] | change}
    prompt = f"Hello, my email is {email}. {REQUESTS[wish].format(item=items[0], address=new_address)}"
    case = Case(prompt=prompt, email=email, order_id=keys[0], orders=orders, expected=expected, declined=declined)
    return Request(case)


def load(
    *, size: PositiveInt = 100, seed: int = 0, user: vf.Model | None = None, require_reason: bool = True
) -> vf.Env:
    """The reward is 1 if the orders end as the policy says, and a refusal gives its reason; else 0.

    Args:
        size: How many requests. Two in five are to be declined.
        seed: Decides the customers and their orders.
        user: A model that plays the customer, over several turns. Without it, the request is the prompt.
        require_reason: With False only the database is compared, and doing nothing earns 40%.
    """
    rng = random.Random(seed)
    return vf.Env(
        [make_task(number, rng) for number in range(size)],
        tools=[Desk],
        rewards=[resolved if require_reason else database],
        system_prompt=POLICY,
        flow=None if user is None else vf.SimulatedUser(user={"model": user}),
        agent={"max_turns": 12},
        name="customer-service",
    )
