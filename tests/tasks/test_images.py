import base64
import io
import json
import random

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import vfnb as vf
from tests.support import calls_tools, needs_package, resume, says

COLOURS = {(255, 0, 0): "red", (0, 0, 255): "blue", (0, 128, 0): "green"}


def picture(colour):
    return Image.new("RGB", (8, 8), colour)


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def opened(part):
    return Image.open(io.BytesIO(base64.b64decode(part.image_url.url.partition(",")[2])))


def seen(message):
    """Each part's text, or the name of its colour."""
    if isinstance(message.content, str):
        return [message.content]
    return [
        part.text if part.type == "text" else COLOURS[opened(part).convert("RGB").getpixel((0, 0))]
        for part in message.content
    ]


def task_of(row, **options):
    return vf.Taskset.from_rows([row], **options)[0]


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


RED, BLUE, GREEN = map(picture, ("red", "blue", "green"))
ROWS = [{"image": picture(colour), "question": "Which?", "answer": colour} for colour in ("red", "blue")]
LOOKS = vf.Model.from_function(lambda messages: seen(messages[-1])[0], name="looks")
RED_URL = f"data:image/png;base64,{base64.b64encode(file_of(RED)).decode()}"
TEXT, PLACE = {"type": "text", "text": "Q"}, {"type": "image", "text": None}


@pytest.mark.parametrize(
    ("row", "prompt", "expected"),
    [
        ({"question": "Q", "image": RED}, None, ["red", "Q"]),
        ({"question": "Q", "Photo": file_of(RED, "TIFF")}, None, ["red", "Q"]),
        ({"question": "Q", "image": RED_URL}, None, ["red", "Q"]),
        ({"question": "Q", "pages": [RED, {"bytes": file_of(BLUE), "path": None}]}, None, ["red", "blue", "Q"]),
        ({"question": "Q", "image": None, "images": []}, None, ["Q"]),
        ({"question": "Q", "image": RED, "answer": BLUE}, None, ["red", "Q"]),
        ({"question": "Q", "image": RED}, "{question}!", ["red", "Q!"]),
        ({"question": "Q", "image": RED}, lambda row: row["question"], ["red", "Q"]),
        ({"question": "Q", "image": RED}, "{question}\n{image} Say.", ["Q", "red", "Say."]),
        ({"a": RED, "b": BLUE, "solution": GREEN}, "{b} or {a}", ["blue", "or", "red"]),
        (
            {"pages": [RED, BLUE], "info": {"cover": GREEN}},
            "{pages[1]}{info.cover}{pages}",
            ["blue", "green", "red", "blue"],
        ),
        ({"a": RED, "b": None}, lambda row: [BLUE, row["b"], "Q"], ["blue", "Q"]),
        ({"image": RED, "label": 1}, "image", ["red"]),
        ({"messages": user(TEXT, PLACE, PLACE), "images": [RED, BLUE]}, None, ["Q", "red", "blue"]),
        ({"messages": user(PLACE | {"index": 1}, PLACE | {"index": 0}), "images": [RED, BLUE]}, None, ["blue", "red"]),
        ({"messages": user(TEXT, {"type": "image", "image": RED}), "image": RED}, None, ["Q", "red"]),
        ({"messages": user("Q", BLUE), "image": RED}, None, ["red", "Q", "blue"]),
        ({"messages": user({"type": "image", "url": RED_URL})}, None, ["red"]),
        (
            {"messages": [*user("Eg"), {"role": "assistant", "content": "A"}, *user(TEXT)], "image": RED},
            None,
            ["red", "Q"],
        ),
        ([RED, "Q"], None, ["red", "Q"]),
        (vf.TaskData(prompt=[vf.UserMessage(content=["Q", RED])]), None, ["Q", "red"]),
    ],
)
def test_a_rows_images_are_its_prompts_content(row, prompt, expected):
    task = task_of(row, prompt=prompt)
    assert seen(vf.UserMessage(content=task.prompt) if isinstance(task.prompt, str) else task.prompt[-1]) == expected
    frame = vf.Taskset.from_rows([task]).to_frame()
    [again] = vf.Taskset.from_frame(frame)
    assert (again.key, again.prompt) == (task.key, task.prompt)
    assert "iVBOR" not in frame[["prompt"]].to_csv()


@pytest.mark.parametrize(
    ("rows", "prompt", "message"),
    [
        ([{"question": "Q", "a": RED, "b": BLUE}], None, "several columns hold images: 'a', 'b'.*template"),
        ([{"question": "Q", "a": RED}, {"question": "Q", "b": BLUE}], "{question}?", "Row 1: several columns"),
        ([{"messages": user(PLACE, PLACE), "image": RED}], None, "has 2 of .* has 1"),
        ([{"messages": user(PLACE)}], None, "has 1 of .* has 0"),
        ([{"messages": user({"type": "image", "image": "cat.png"})}], None, "PIL.Image.open"),
        ([{"question": "Q", "image": file_of(RED)[:45]}], None, "Row 0: an image cannot be read"),
        ([{"question": "Q", "image": {"bytes": None, "path": "gone.png"}}], None, "'gone.png' cannot be read"),
        ([{"info": {"cover": RED}}], "{info}!", "images among other values"),
    ],
)
def test_an_image_that_cannot_be_placed_is_an_error(rows, prompt, message):
    with pytest.raises(vf.ConfigError, match=message):
        vf.Taskset.from_rows(rows, prompt=prompt)


def test_the_key_is_of_the_pixels(tmp_path):
    def key(image):
        return task_of({"question": "Q", "image": image}).key

    striped = picture("red")
    striped.putpixel((0, 0), (0, 0, 255))
    exif = Image.Exif()
    exif[0x0112] = 3
    striped.save(tmp_path / "a.png", compress_level=0)
    same = [
        striped.convert("RGBA"),
        striped.convert("P"),
        Image.open(tmp_path / "a.png"),
        file_of(striped, "BMP"),
        file_of(striped.rotate(180), exif=exif),
        {"bytes": None, "path": str(tmp_path / "a.png")},
    ]
    assert {key(image) for image in same} == {key(striped)}
    assert len({key(image) for image in (striped, RED, BLUE, RED.resize((4, 16)))}) == 4
    # Saved runs depend on this value.
    assert key(RED) == "67d9c10c9089597cf822f408cfec6ba019af2ddcf5a4941d7c7e0d0468c9a7b1"


def test_a_file_is_sent_as_it_is_and_wide_pixels_are_scaled():
    jpeg = file_of(RED, "JPEG")
    assert task_of([jpeg, "Q"]).prompt[0].content[0].image_url.url.endswith(base64.b64encode(jpeg).decode())
    deep = Image.new("I;16", (2, 1), 60_000)
    deep.putpixel((0, 0), 20_000)
    assert list(opened(task_of([deep]).prompt[0].content[0]).tobytes()) == [77, 233]


@pytest.mark.slow
def test_every_source_gives_the_same_tasks():
    needs_package("datasets")
    import datasets

    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_parquet("a.parquet")
    dataset.save_to_disk("saved")
    sources = [
        dataset,
        dataset.cast_column("image", datasets.Image(decode=False)),
        dataset.with_format("numpy"),
        dataset.to_iterable_dataset(),
        dataset.to_pandas(),
        pd.DataFrame(ROWS),
        "a.parquet",
        "saved",
    ]
    expected = [(task.key, seen(task.prompt[0])) for task in vf.Taskset.from_rows(ROWS)]
    for source in sources:
        assert [(task.key, seen(task.prompt[0])) for task in vf.Env(source).tasks] == expected
    dataset = datasets.Dataset.from_list([{"messages": user(PLACE, TEXT), "images": [RED]}])
    for source in (dataset, dataset.to_pandas()):
        assert seen(vf.Env(source).tasks[0].prompt[0]) == ["red", "Q"]


async def test_an_endpoint_gets_only_what_its_api_knows(serve):
    endpoint = serve(lambda body: "red")
    await vf.Env(ROWS[:1], rewards=[vf.graders.exact]).run(vf.Model("m", base_url=endpoint.url), progress=False)
    content = [{"type": "image_url", "image_url": {"url": RED_URL}}, {"type": "text", "text": "Which?"}]
    assert endpoint.bodies[0]["messages"] == [{"role": "user", "content": content}]


def scribbles(image, solution):
    corners = image.getpixel((0, 0)), solution.getpixel((0, 0))
    image.putpixel((0, 0), (1, 1, 1))
    return corners[0] in COLOURS and COLOURS[corners[1]] == "green"


def solved_env():
    rows = [row | {"solution": GREEN} for row in ROWS]
    return vf.Env(rows, prompt="{image} {question}", rewards=[vf.graders.exact, scribbles])


async def test_images_last_through_resume_replay_and_a_saved_run():
    env = solved_env()
    run = await resume(env, LOOKS, rollouts=2)
    assert run.episodes.reward.tolist() == [2] * 4
    unused = vf.Model.from_function(lambda messages: 1 / 0, name="looks")
    assert (await resume(solved_env(), unused, rollouts=2)).episodes.episode_id.equals(run.episodes.episode_id)
    saved = vf.Env(vf.open_run(run.path), rewards=[vf.graders.exact, scribbles])
    assert [task.key for task in saved.tasks] == [task.key for task in env.tasks]
    unrelated = vf.Env(["other"], rewards=[vf.graders.exact, scribbles])
    for later in (
        env.replay(run, progress=False),
        unrelated.replay(run, progress=False),
        saved.run(LOOKS, progress=False),
    ):
        assert (await later).summary().mean == 2


async def test_a_saved_field_comes_back_as_it_was_held():
    jpeg = file_of(RED, "JPEG")
    row = {"image": {"bytes": jpeg, "path": "a.jpg"}, "raw": [file_of(BLUE)], "damaged": jpeg[:20]}
    run = await vf.Env([row], prompt="{image}", rewards=[lambda: 1]).run(says("a"), progress=False)
    [task] = vf.Env(vf.open_run(run.path)).tasks
    assert (task.task_image, task.raw, task.key) == (row["image"], row["raw"], run[0].task.key)


@pytest.mark.slow
async def test_images_reach_workers_a_server_and_an_exported_package():
    env = solved_env()
    keys = [task.key for task in env.tasks]
    run = await env.run(LOOKS, executor=vf.Processes(1), progress=False)
    assert (run.summary().mean, run.episodes.task_key.tolist()) == (2, keys)
    with env.serve(LOOKS, address="tcp://127.0.0.1:0") as server:
        assert (await env.run(LOOKS, executor=vf.Remote(server.address), progress=False)).summary().mean == 2
    for name, original in {"placed": env, "attached": vf.Env(ROWS, rewards=[vf.graders.exact])}.items():
        export = original.export(name)
        assert export.ok and "pickle" not in repr(export)
        loaded = vf.load(export.path)
        assert [task.key for task in loaded.tasks] == [task.key for task in original.tasks]
        assert (await loaded.run(LOOKS, progress=False)).summary().mean == len(original.rewards)


async def test_bytes_are_not_saved_again_for_a_field_or_a_judge_and_never_shown():
    noise = Image.frombytes("RGB", (16, 16), random.Random(0).randbytes(768))
    rewards = [vf.Judge(says("GRADE: C"), "{prompt} {image} {transcript}")]
    env = vf.Env([{"question": "Q", "image": noise, "answer": GREEN}], rewards=rewards)
    run = await env.run(says("a"), progress=False)
    url = env.tasks[0].prompt[0].content[0].image_url.url
    by_url = await vf.Env([user({"type": "image_url", "image_url": url})], rewards=[lambda: 1]).run(
        says("a"), progress=False
    )
    copies = [(one.path / "traces.jsonl").read_text().count(url) for one in (run, by_url)]
    assert run[0].reward == 1 and copies[0] == copies[1]
    frames = [getattr(run, name).to_csv() for name in ("episodes", "tasks", "messages")]
    cards = [shown._repr_html_() for shown in (env, env.tasks, env.tasks[0], run[0])]
    for text in (*frames, env.tasks.to_frame().to_csv(), repr(env.tasks[0].data), *cards):
        assert "iVBOR" not in text.replace(f'src="{url}"', "")


def watching(reply):
    """A model, and what it saw in each call's user messages."""
    calls = []

    def respond(messages):
        calls.append([item for message in messages if message.role == "user" for item in seen(message)])
        return reply

    return vf.Model.from_function(respond), calls


def colours(call):
    return [item for item in call if item in COLOURS.values()]


RUBRIC = json.dumps({"verdicts": [{"name": "a", "verdict": "yes"}]})


@pytest.mark.parametrize(
    ("make", "reply", "expected"),
    [
        (lambda model: vf.Judge(model, "{reply}"), "GRADE: C", []),
        (lambda model: vf.Judge(model, "{info} {image} {reply} {prompt}"), "GRADE: C", ["green", "red", "red"]),
        (lambda model: vf.Judge(model, "{transcript}"), "GRADE: C", ["red", "blue"]),
        (vf.ReferenceJudge, "GRADE: C", ["red"]),
        (vf.PairwiseJudge, "GRADE: A", ["red"]),
        (lambda model: vf.RubricJudge(model, [{"name": "a", "text": "Like {info}."}]), RUBRIC, ["red", "green"]),
    ],
)
async def test_a_judge_sees_the_images_of_what_it_is_shown(make, reply, expected):
    def zoom():
        """Look closer."""
        return BLUE

    model, calls = watching(reply)
    env = vf.Env(
        [ROWS[0] | {"info": {"solution": GREEN}}], prompt="{image} {question}", tools=[zoom], rewards=[make(model)]
    )
    run = await env.run(calls_tools(("zoom", {})), progress=False)
    assert run[0].status == "scored" and calls
    assert all(colours(call) == expected and "PIL" not in "".join(call) for call in calls)


async def test_a_transcripts_images_are_inside_its_fence():
    model, calls = watching("GRADE: C")
    await vf.Env(ROWS[:1], rewards=[vf.Judge(model, "{transcript}")]).run(says("a"), progress=False)
    [[before, image, after]] = calls
    assert before.startswith("<untrusted-") and '"images": [1]' in before and before.endswith("Image 1:")
    assert image == "red" and after.startswith("</untrusted-")


@pytest.mark.parametrize(("canvas", "expected"), [(BLUE, ["blue"]), (RED_URL, [])])
async def test_a_judge_sees_an_image_in_the_state_but_text_there_stays_text(canvas, expected):
    def draw(state):
        """Draw."""
        state.canvas = canvas

    model, calls = watching("GRADE: C")
    env = vf.Env(["Q"], tools=[draw], rewards=[vf.Judge(model, "{reply} {state}")])
    await env.run(calls_tools(("draw", {})), progress=False)
    assert colours(calls[0]) == expected


async def test_a_ranking_judge_and_a_simulated_user_see_the_prompts_images():
    judge, rankings = watching('{"tiers": [[1], [2]]}')
    person, turns = watching("###DONE###")
    for flow in (vf.RankedBestOfN(judge, n=2), vf.SimulatedUser(user={"model": person})):
        await vf.Env(ROWS[:1], rewards=[vf.graders.exact], flow=flow).run(says("a"), progress=False)
    assert (colours(rankings[0]), colours(turns[0])) == (["red"], ["red"])


@pytest.mark.parametrize("value", [np.zeros((8, 8, 3), np.uint8), io.BytesIO(b"")])
def test_an_image_that_would_not_be_sent_is_refused(value):
    with pytest.raises(vf.ConfigError, match=r"PIL\.Image\.fromarray"):
        vf.Taskset.from_rows([{"question": "q", "image": value}])[0]
