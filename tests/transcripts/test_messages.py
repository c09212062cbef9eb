import base64
import io
import json
import random

import datasets
import pyarrow.parquet
from PIL import Image

import vfnb as vf
from vfnb.records.episode import to_row
from vfnb.tasks.readers import streams

PICTURE = Image.frombytes("RGB", (30, 30), random.Random(0).randbytes(2700))
PICTURE.save(file := io.BytesIO(), "PNG")
DATA = base64.b64encode(file.getvalue()).decode()
URL = f"data:image/png;base64,{DATA}"
CALL = {"name": "look", "arguments": '{"at": "it"}'}

OPENAI = [
    {"role": "developer", "content": "Help."},
    {"role": "user", "content": [{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": URL}}]},
    {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": [{"id": "1", "function": CALL}]},
    {"role": "tool", "tool_call_id": "1", "content": "noise"},
    {"role": "assistant", "content": "Noise.", "refusal": None},
]
ANTHROPIC = [
    {"role": "system", "content": [{"type": "text", "text": "Help."}]},
    {
        "role": "user",
        "content": ["What?", {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}],
    },
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "Hm.", "signature": "signed"},
            {"type": "tool_use", "id": "1", "name": "look", "input": {"at": "it"}},
        ],
    },
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "noise", "is_error": True}]},
    {"role": "assistant", "content": [{"type": "text", "text": "Noise."}]},
]
RESPONSES = [
    {"role": "system", "content": "Help."},
    {"role": "user", "content": [{"type": "input_text", "text": "What?"}, {"type": "input_image", "image_url": URL}]},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
    {"type": "function_call", "call_id": "1", **CALL},
    {"type": "function_call_output", "call_id": "1", "output": "noise"},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Noise."}]},
]
PLACEHOLDER = {"role": "user", "content": [{"type": "text", "text": "What?"}, {"type": "image"}]}


def test_every_form_gives_the_same_conversation(load):
    rows = [{"messages": messages} for messages in (OPENAI, ANTHROPIC, RESPONSES)]
    rows.append({"messages": [OPENAI[0], PLACEHOLDER, *OPENAI[2:]], "images": [{"bytes": file.getvalue()}]})
    rows.append({"system": "Help.", "messages": ANTHROPIC[1:], "tools": [{"name": "look", "input_schema": {}}]})
    run = load(rows, task="messages")
    assert (len(run.tasks), len(list(run.path.glob("images/*"))), run[4].traces[0].tools[0].name) == (1, 1, "look")
    for episode in run:
        system, user, asking, result, reply = episode.traces[0].messages
        assert (system.role, system.text, user.text, user.content[1].image_url.url) == ("system", "Help.", "What?", URL)
        assert (asking.reasoning_content, asking.tool_calls) == ("Hm.", [vf.ToolCall(id="1", **CALL)])
        assert (result.tool_call_id, result.text, reply.text, episode.num_turns) == ("1", "noise", "Noise.", 2)
    assert run[1].traces[0].messages[2].provider_state[0]["signature"] == "signed"
    assert run[1].traces[0].tool_errors[0].signal == "tool/look"


def test_what_a_message_has_no_place_for_is_kept_and_no_file_is_read(load, tmp_path):
    PICTURE.save(tmp_path / "private.png")
    parts = [{"type": "input_audio", "input_audio": "…"}, {"type": "image", "image": str(tmp_path / "private.png")}]
    (trace,) = load([[{"role": "user", "content": parts, "name": "Ann"}]])[0].traces
    assert trace.messages[0].text == "[input_audio]\n[image]"
    assert trace.info["message_extras"] == {"0": {"content": parts, "name": "Ann"}}


def test_parquet_with_mixed_types_as_trl_writes_it(load, tmp_path):
    plain = [{"role": "user", "content": '{"a":1}'}, {"role": "assistant", "content": "4"}]
    for other in (OPENAI, [RESPONSES[1], plain[1]]):
        table = datasets.Dataset.from_dict({"messages": [plain, other]}, on_mixed_types="use_json").data.table
        pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
        assert load(tmp_path / "a.parquet").messages.content.equals(load([plain, other]).messages.content)


ODD = [None, "", "é\ud800\u2028", 0, -1.5, float("nan"), True, [], {}, ["x"], [{}], {"type": "text"}, "tool", "image"]


def mutated(value, chance):
    if chance.random() < 0.025:
        return chance.choice(ODD)
    if isinstance(value, dict):
        return {key: mutated(item, chance) for key, item in value.items() if chance.random() > 0.02}
    return [mutated(item, chance) for item in value] if isinstance(value, list) else value


def test_a_row_is_refused_with_its_place_or_saved_as_a_run_would_save_it(load, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "_CHUNK", 7)
    chance, accepted = random.Random(0), 0
    for number in range(200):
        row = {"task_id": 1, "reward": chance.choice([0.5, None]), "info": chance.choice(ODD), "id": chance.choice(ODD)}
        row["messages"] = mutated(chance.choice([OPENAI, ANTHROPIC, RESPONSES]), chance)
        source = tmp_path / chance.choice(["a.json", "a.jsonl"])
        source.write_text(json.dumps([row], indent=number % 2) if source.suffix == ".json" else json.dumps(row))
        try:
            run = load(source)
        except vf.ConfigError as error:
            assert "item 1: " in str(error) or "line 1: " in str(error)
            continue
        accepted += 1
        (episode,) = run
        with run._saved.reader.snapshot() as (entries, line_of):
            assert json.loads(line_of(entries[0])) == json.loads(to_row(episode))
        assert vf.Task(episode.task.data).hash == episode.task.hash
    assert 50 < accepted < 190


def test_sharegpt_messages(load):
    said = {"system": "Help.", "human": "2 + 2?", "gpt": "4"}
    conversation = [{"from": speaker, "value": text} for speaker, text in said.items()]
    for others in ({}, {"system": "Help."}):
        run = load([{"conversations": conversation} | others])
        assert run.messages[["role", "content", "sampled"]].values.tolist() == [
            ["system", "Help.", False],
            ["user", "2 + 2?", False],
            ["assistant", "4", True],
        ]
        assert run[0].task.data.prompt == "2 + 2?"
