"""`vfnb optimize`."""

import asyncio
import json
import signal
from pathlib import Path

import pytest

from tests.cli.test_terminal import on_a_terminal
from tests.endpoint import solve
from tests.support import files_in, until

WORDS = "optimize adds.py --env.taskset.size 9 -m m --max-reward 1"


def respond(body):
    if body["model"] == "big":
        return "```\nAdd up.\x1b[2J\n```"
    return solve(body) if "Add up" in body["messages"][0]["content"] else "no idea"


@pytest.fixture
def endpoint(serve, adds):
    return serve(respond)


@pytest.fixture
def words(endpoint):
    return f"{WORDS} --client.base-url {endpoint.url} --reflection-model big"


def test_it_reports_the_best_prompt_which_eval_then_takes(vfnb, words, endpoint):
    done = vfnb(words, "--run.name s")
    assert "Test: start 0.000, best 1.000" in done.out and "    Add up.\\x1b[2J" in done.out
    assert "candidate 1 (from 0, accepted)" in done.err and endpoint.requests == 19
    assert "--resume" in vfnb(words, "--run.name s", code=2).err
    found = vfnb(words, "--run.name s --resume --json").json
    assert found["test"]["difference"] == 1 and found["rollouts"] == 18 and endpoint.requests == 19
    assert {"path", "state", "best_prompt", "candidates", "notes"} <= found.keys()
    before = files_in(Path("runs/s"))
    assert (
        "holds a prompt search" in vfnb(f"eval adds.py -m m --client.base-url {endpoint.url} --run.name s", code=2).err
    )
    assert files_in(Path("runs/s")) == before
    prompt = "--env.taskset.system-prompt runs/s/best_system_prompt.txt"
    assert vfnb(f"eval adds.py -m m --client.base-url {endpoint.url} --json", prompt).json["mean"] == 1


@pytest.mark.slow
def test_verifiers_keys_and_a_reflection_endpoint_that_gets_only_its_own_key(vfnb, endpoint, serve, monkeypatch):
    other = serve(respond)
    monkeypatch.setenv("POLICY_KEY", "policy-secret-123")
    config = {
        "client": {"base_url": endpoint.url, "api_key_var": "POLICY_KEY"},
        "sampling": {"temperature": 0.5},
        "reflection_model": "big",
        "reflection_client": {"base_url": other.url},
        "reflection_columns": ["id"],
        "reflection_minibatch_size": 2,
        "max_total_rollouts": 5,
        "num_train": 4,
        "num_val": 2,
        "initial_prompt": "Begin here.",
        "save_results": True,
        "verbose": False,
    }
    Path("gepa.json").write_text(json.dumps(config))
    found = vfnb(WORDS, "@ gepa.json --max-rollouts 14 --reflection.sampling.max-tokens 99 --json").json
    assert found["rollouts"] == 14 and found["candidates"][0]["prompt"] == "Begin here."
    (body,), (headers,) = other.bodies, other.headers
    assert body["messages"][0]["content"].count("## id") == 2 and 99 in body.values() and "temperature" not in body
    assert "policy-secret" not in str(headers) and not any(
        b"policy-secret" in data for data in files_in("runs").values()
    )


def test_a_resume_with_other_sampling_needs_force(vfnb, words):
    vfnb(words, "--run.name s")
    assert "pass --force" in vfnb(words, "--run.name s --resume --sampling.seed 1", code=2).err
    vfnb(words, "--run.name s --resume --sampling.seed 1 --force")


def test_a_dry_run_shows_the_split(vfnb, words, endpoint):
    splits = vfnb(words, "--dry-run --num-test 1").json["task_idx"]
    assert sorted(idx for part in splits.values() for idx in part) == list(range(9)) and len(splits["test"]) == 1
    assert not endpoint.requests and not Path("runs").exists()


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--max-rollouts 5", "Raise --max-rollouts, or lower --num-val or --num-test"),
        ("--reflection-model None", "--reflection-model NAME"),
        ("--reflection-client.stream true", "--reflection-client.base-url"),
        ("--budget.tokens 5", "set --max-rollouts"),
        ("--workers 2", "no setting --workers"),
        ("--num-vall 3", "Did you mean '--num-val'?"),
    ],
)
def test_mistakes_name_the_flag(vfnb, words, endpoint, more, message):
    assert message in vfnb(words, more, code=2).err and not endpoint.requests


@pytest.mark.slow
def test_on_a_terminal_it_shows_a_bar_and_ctrl_c_leaves_it_resumable(vfnb, words, endpoint):
    async def stalls(body):
        return await asyncio.Event().wait() if endpoint.requests > 13 else respond(body)

    endpoint.respond = stalls
    with on_a_terminal(f"{words} --run.name s") as (process, screen, _):
        until(lambda: b"12/500 rollouts" in screen and endpoint.in_flight == 3, 60)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
        until(lambda: b"--run.name s --resume" in screen)
    assert b"Best prompt, candidate 1" in screen and b"\x1b[2J" not in screen
    endpoint.respond = respond
    assert vfnb(words, "--run.name s --resume --json").json["test"]["wins"] == 3 and endpoint.requests == 22


def test_a_folder_after_resume_is_met_with_the_flags_to_use(vfnb, words):
    assert "whole command with --run.name NAME --resume" in vfnb(words, "--resume out/a/b/", code=2).err


def test_it_takes_from_an_evals_file_what_applies_but_never_ignores_a_budget(vfnb, words):
    Path("e.toml").write_text("num_rollouts = 4\nworkers = 2\nrich.show_logs = true")
    vfnb(words, "@ e.toml --dry-run")
    Path("e.toml").write_text("budget.cost = 1")
    assert "cannot keep to a budget" in vfnb(words, "@ e.toml --dry-run", code=2).err
