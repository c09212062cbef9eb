"""Makes the README's picture: `python -m tests.save_screenshot`. Its model is scripted."""

import tempfile
from pathlib import Path

from playwright.sync_api import expect

from tests.browser import chromium, command, jupyterlab, output_of, view_of
from tests.support import ROOT

SETUP = '''
import contextlib, random, sqlite3
import vfnb as vf

dice = random.Random(3)
CITIES = ["Lagos", "Lima", "Oslo", "Pune", "Quito", "Riga", "Seoul", "Tunis", "Turin", "Varna", "Wuhan", "York"]
ORDERS = [(dice.choice(CITIES), dice.randint(5, 90), dice.random() < 0.2) for _ in range(400)]
TOPICS = {"revenue": "SUM(price)", "orders": "COUNT(*)", "top price": "MAX(price)"}

def query(sql: str):
    """Run SQL on the shop's database."""
    with contextlib.closing(sqlite3.connect(":memory:")) as shop:
        shop.execute("CREATE TABLE orders (city, price, refunded)")
        shop.executemany("INSERT INTO orders VALUES (?, ?, ?)", ORDERS)
        return {"rows": shop.execute(sql).fetchall()}

def statement(topic, city, table="orders", kept=" AND NOT refunded"):
    return f"SELECT {TOPICS[topic]} FROM {table}\\nWHERE city = '{city}'{kept}"

def analyst(messages):
    row = next(row for row in rows if row["prompt"] == messages[0].text)
    last = messages[-1].text
    if last.startswith("{"):
        said = f"The **{row['topic']}** for {row['city']} comes from the `orders` table."
        return f"{said}\\n\\nAnswer: {last.strip('{}').partition('[[')[2].strip(']')}"
    table = "sales" if len(messages) == 1 and dice.random() < 0.4 else "orders"
    kept = " AND NOT refunded" * (dice.random() < 0.65)
    call = vf.ToolCall(name="query", arguments={"sql": statement(row["topic"], row["city"], table, kept)})
    return vf.AssistantMessage(tool_calls=[call])

def correct(reply, answer):
    found = reply.rpartition(" ")[2]
    return vf.Score(found == str(answer), f"said {found}; the answer is {answer}")

rows = [
    {"prompt": f"{city}: give the {topic}, without refunds.", "topic": topic, "city": city,
     "answer": query(statement(topic, city))["rows"][0][0]}
    for city in CITIES for topic in TOPICS
]
env = vf.Env(rows, tools=[query], rewards=[correct], name="Shop analyst")
model = vf.Model.from_function(analyst, name="a scripted model")
run = await env.run(model, rollouts=4, concurrency=1, progress=False)
'''

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chromium() as browser, jupyterlab(browser, Path(folder)) as lab:
        lab.write("shop.ipynb", SETUP, "run.explore()")
        page = lab.open("shop.ipynb")
        page.set_viewport_size({"width": 1400, "height": 900})
        command(page, "notebook:run-all-cells")
        view = view_of(page, 1)
        expect(view).to_contain_text("explorer.selection")
        view.get_by_role("group", name="group").get_by_title("mixed").click()
        view.get_by_role("grid").focus()
        while not (view.locator(".vf-result.vf-failed").count() and view.get_by_text("reward 0.000").count()):
            page.keyboard.press("ArrowDown")
            page.wait_for_timeout(100)
        page.mouse.move(0, 0)
        output_of(page, 1).locator("[data-key]").screenshot(path=ROOT / "docs/screenshot.png")
