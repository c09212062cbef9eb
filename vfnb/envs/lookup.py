"""A shop's orders behind three tools: a Toolset with settings and typed state.

Each answer is a random code that only the last tool gives, so it cannot be guessed, remembered or read in the prompt.
"""

import itertools
import random
from dataclasses import dataclass

import vfnb as vf

SYSTEM_PROMPT = "Find the tracking code with the tools, then give it alone in <answer></answer>."
FIRST_NAMES = ["Ada", "Bo", "Chidi", "Dana", "Emil", "Farah", "Goran", "Hana", "Ivo", "June"]
LAST_NAMES = ["Abe", "Brandt", "Costa", "Diaz", "Eze", "Fox", "Gill", "Haas", "Ito", "Jung"]
ITEMS = ["lamp", "kettle", "tent", "clock", "rug", "radio", "mirror", "blanket"]


@dataclass(frozen=True)
class Order:
    """A row of the shop's database."""

    id: int
    customer_id: int
    customer: str
    item: str
    code: str


def make_orders(seed: int) -> list[Order]:
    """Three for each of 100 customers. The generator is its own, since the global one is everybody's."""
    rng = random.Random(seed)
    ids = iter(rng.sample(range(100_000, 1_000_000), 400))
    orders = []
    for first, last in itertools.product(FIRST_NAMES, LAST_NAMES):
        customer_id = next(ids)
        for item in rng.sample(ITEMS, 3):
            code = "".join(rng.choices("BCDFGHJKLMNPQRSTVWXZ", k=8))
            orders.append(Order(next(ids), customer_id, f"{first} {last}", item, code))
    rng.shuffle(orders)
    return orders


class ShopConfig(vf.ToolsetConfig):
    """The toolset's settings."""

    seed: int = 0


class Usage(vf.State):
    """One episode's use of the shared toolset. It is saved, so a replay can read it."""

    lookups: int = 0


class Shop(vf.Toolset[ShopConfig, Usage]):
    """The model sees each tool's name, signature and docstring, and is told of a ToolError."""

    SHARED = True  # The tools only read the orders, so one copy serves the whole run.

    def setup(self) -> None:
        self.orders = make_orders(self.config.seed)

    @vf.tool
    def find_customer(self, name: str) -> int:
        """Give the id of the customer with this full name."""
        return self._where("customer", name.strip().title())[0].customer_id

    @vf.tool
    def list_orders(self, customer_id: int) -> list[dict[str, int | str]]:
        """List a customer's orders."""
        return [{"order_id": order.id, "item": order.item} for order in self._where("customer_id", customer_id)]

    @vf.tool
    def track(self, order_id: int) -> str:
        """Give an order's tracking code."""
        return self._where("id", order_id)[0].code

    def _where(self, field: str, value: object) -> list[Order]:
        found = [order for order in self.orders if getattr(order, field) == value]
        if not found:
            raise vf.ToolError(f"nothing was found for {value!r}")
        self.state.lookups += 1
        return found


def lookups(state: Usage) -> int:
    """Calls that found something; three are enough. As a reward, thrift would pay a model for not trying."""
    return state.lookups


def load(*, size: int = 100, seed: int = 0, max_turns: int = 8) -> vf.Env:
    """The reward is 1 for the right tracking code, else 0.

    Args:
        size: How many questions, up to 300.
        seed: Decides the ids, the orders and the codes.
        max_turns: The model's replies. It needs four.
    """
    orders = make_orders(seed)
    if not 1 <= size <= len(orders):
        raise vf.ConfigError(f"size must be from 1 to {len(orders)}, the number of orders, not {size}.")
    rows = [
        {
            "prompt": f"What is the tracking code of the {order.item} that {order.customer} ordered?",
            "answer": order.code,
        }
        for order in orders[:size]
    ]
    return vf.Env(
        rows,
        tools=[Shop({"seed": seed})],
        rewards={"correct": vf.graders.exact},
        metrics=[lookups],
        system_prompt=SYSTEM_PROMPT,
        agent={"max_turns": max_turns},
        name="lookup",
    )
