"""Importing 100,000 transcripts, against one pass of a JSON parser over the same file."""

import json
import random
import shutil
import time
from pathlib import Path

from pydantic_core import from_json

import vfnb as vf

TRANSCRIPTS = 100_000


def write_rows(file, tool_turns, transcripts=TRANSCRIPTS):
    """Four rollouts of each task, with a prompt of 40 words and a last reply of 80."""
    chance = random.Random(0)
    words = [chance.randbytes(3).hex() for _ in range(5000)]
    texts = {size: [" ".join(chance.choices(words, k=size)) for _ in range(1000)] for size in (20, 40, 80)}
    with file.open("w") as lines:
        for number in range(transcripts):
            task = number // 4
            messages = [{"role": "user", "content": f"{task} {texts[40][task % 1000]}"}]
            for turn in range(tool_turns):
                function = {"name": "search", "arguments": json.dumps({"query": chance.choice(texts[20])})}
                call = {"id": f"call_{turn}", "type": "function", "function": function}
                messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": chance.choice(texts[80])})
            messages.append({"role": "assistant", "content": chance.choice(texts[80])})
            row = {"task_id": task, "trial": number % 4, "reward": chance.random(), "messages": messages}
            lines.write(json.dumps(row) + "\n")


def parse(file):
    with file.open("rb") as lines:
        for line in lines:
            from_json(line)


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def race(bench):
    import_run = vf.import_run  # Its first use imports modules.
    file, runs = Path(bench.folder) / "transcripts.jsonl", Path(bench.folder) / "imported"
    for title, tool_turns in (("one turn", 0), ("22 messages", 10)):
        write_rows(file, tool_turns)
        times = {"parser": [], "import_run": []}
        for _ in range(3):
            times["parser"].append(seconds(lambda: parse(file)))
            times["import_run"].append(seconds(lambda: import_run(file, output_dir=runs)))
            shutil.rmtree(runs)
        best = {name: min(values) for name, values in times.items()}
        bench.show(f"Importing {TRANSCRIPTS:,} transcripts of {title}, {file.stat().st_size / 1e6:,.0f} MB", best, "s")
        bench.judge("passes of the parser", best["import_run"] / best["parser"], 10)
    file.unlink()
