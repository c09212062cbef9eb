"""Packages written for verifiers get the same scores here, unedited."""

import contextlib
from dataclasses import dataclass

import pytest

import vfnb as vf
from tests.endpoint import Endpoint
from tests.shared import SHARED, shared_file
from tests.support import read_with_verifiers, rows_in
from tests.v1 import script
from tests.v1.peer import ON_THIS_MACHINE, PACKAGES, run_verifiers
from vfnb.loading import load_config

NAN = float("nan")


@dataclass
class Case:
    """`rewards` are the episodes'. URL in the table stands for the endpoint."""

    env: dict
    rewards: list
    roles: tuple = ("agent",)
    concurrency: int = 4
    harness: str | None = "null"
    """None leaves it to each library's default."""

    def config(self, url):
        """For verifiers."""
        table, usual = self.table(url), ON_THIS_MACHINE | ({"harness": {"id": self.harness}} if self.harness else {})
        roles = {role: usual | table.get(role, {}) for role in self.roles}
        return {"env": table | roles, "max_concurrent": self.concurrency}

    def table(self, url):
        def filled(value):
            if isinstance(value, dict | list):
                return list(map(filled, value)) if isinstance(value, list) else {k: filled(v) for k, v in value.items()}
            return url if value == "URL" else value

        return filled(self.env)

    @property
    def folder(self):
        return PACKAGES if self.is_ours else shared_file("verifiers/tasksets")

    @property
    def is_ours(self):
        return (PACKAGES / self.env["taskset"]["id"]).exists()


JUDGE = {"model": "judge", "base_url": "URL", "api_key_var": "STUB_KEY"}
JUDGES = [
    JUDGE | {"id": "reference", "weight": 0.5},
    JUDGE | {"id": "graded", "name": "polite", "weight": 2},
    JUDGE | {"id": "rubric", "path": str(PACKAGES / "graded/rubric.toml"), "max_criteria": 1, "weights": {"fit": 5}},
]
CASES = {
    "sums": Case({"taskset": {"id": "sums"}}, [1.5] * 4),
    "pantry": Case({"taskset": {"id": "pantry"}, "agent": {"max_turns": 3}}, [1, 1, 1, 0]),
    "mishaps": Case({"taskset": {"id": "mishaps"}}, [1, 0, NAN, NAN, NAN, NAN, 0, NAN, NAN]),
    "review": Case({"taskset": {"id": "review", "sizes": [1, 3]}, "scale": 20}, [2.15, 0.3], ("author", "critic")),
    "graded": Case({"taskset": {"id": "graded", "task": {"marker": JUDGE, "judges": JUDGES}}}, [3.34375, 1.09375, NAN]),
    "guarded": Case({"taskset": {"id": "guarded"}}, [1, 1, 1, 1, NAN]),
    "atlas": Case({"taskset": {"id": "atlas"}}, [1, 1, 0], concurrency=1),
    "best-of-n": Case(
        {
            "id": "best-of-n",
            "n": 2,
            "threshold": 3,
            "taskset": {"id": "review", "task": {"rewards": {"right": {"weight": 3}}}},
        },
        [3, 0],
    ),
    "user-sim": Case(
        {"id": "user-sim", "user": {"model": "user"}, "taskset": {"id": "review", "sizes": [2]}},
        [2],
        ("assistant", "user"),
    ),
}
IN_A_RUNTIME = {
    "workshop": Case({"taskset": {"id": "workshop"}}, [1, 0], harness=None),
    "errand": Case({"taskset": {"id": "errand"}}, [6], harness=None),
}


async def run_ours(table, case, url):
    model = vf.Model("policy", base_url=url)
    return await load_config(table).run(model, concurrency=case.concurrency, progress=False)


def outcomes(rows):
    """By task and role, all that a trace's score rests on."""
    return {
        row["task"]["data"]["idx"]: sorted(map(outcome, row["traces"]), key=lambda item: item["role"]) for row in rows
    }


def outcome(trace):
    sampled = [node["message"] for node in trace["nodes"] if node.get("sampled")]
    # Where scoring fails, verifiers also leaves out the rewards that did not.
    rewards = {name: (item["score"], item["weight"]) for name, item in trace["rewards"].items() if item}
    return {
        "role": trace["agent"]["name"],
        "trainable": trace["agent"]["trainable"],
        "rewards": rewards,
        "metrics": {name: value for name, value in trace["metrics"].items() if value is not None},
        "replies": [message.get("content") for message in sampled],
        "system_messages": sum(node["message"]["role"] == "system" for node in trace["nodes"]),
        "tools": [tool["name"] for tool in trace["tools"]],
        "dropped": trace.get("dropped"),
        "stop": trace["stop_condition"].replace("scoring_timeout", "agent_completed"),
        "judge_calls": sorted(call["name"] for call in trace["info"].get("judge_calls", [])),
        "temperatures": [call["sampling"].get("temperature") for call in trace["calls"]],
    }


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
async def test_a_package_runs_unedited(case, serve, monkeypatch):
    monkeypatch.syspath_prepend(case.folder)
    url = serve(script.respond).url
    run = await run_ours(case.table(url), case, url)
    assert [episode.reward for episode in run] == pytest.approx(case.rewards, nan_ok=True)


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    """The endpoint's URL, and what verifiers made of each case."""
    has_shared = (SHARED / "verifiers/tasksets").exists()
    cases = {name: case for name, case in (CASES | IN_A_RUNTIME).items() if case.is_ours or has_shared}
    with contextlib.closing(Endpoint(script.respond)) as endpoint:
        configs = {name: case.config(endpoint.url) for name, case in cases.items()}
        folders = {case.folder for case in cases.values()}
        yield endpoint.url, run_verifiers(configs, endpoint.url, folders, tmp_path_factory.mktemp("peer"))


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", CASES | IN_A_RUNTIME)
async def test_the_real_verifiers_gives_the_same_scores_and_reads_ours(name, peer, monkeypatch):
    case, (url, found) = (CASES | IN_A_RUNTIME)[name], peer
    monkeypatch.syspath_prepend(case.folder)
    theirs, resolved = found[name]
    run = await run_ours(resolved["env"], case, url)
    assert [episode.reward for episode in run] == pytest.approx(case.rewards, nan_ok=True)
    ours, theirs = outcomes(rows_in(run.path / "traces.jsonl")), outcomes(theirs)
    assert ours.keys() == theirs.keys()
    for idx in ours:
        for our_trace, their_trace in zip(ours[idx], theirs[idx], strict=True):
            assert our_trace == their_trace
    read = {trace["id"]: trace for trace in read_with_verifiers(run.path)[0]}
    for trace in (trace for episode in run for trace in episode.traces):
        assert read[trace.id]["rewards"] == {name: item and item.score for name, item in trace.rewards.items()}
        assert trace.status != "scored" or read[trace.id]["reward"] == pytest.approx(trace.reward)


async def test_mishaps_are_told_apart(serve):
    env = vf.load(shared_file("verifiers/tasksets/mishaps"))
    summary = (await env.run(vf.Model("policy", base_url=serve(script.respond).url), progress=False)).summary()
    assert (summary.scored, summary.unscored, summary.failed, summary.dropped) == (3, 2, 3, 1)
    assert summary.mean == pytest.approx(1 / 3)


@pytest.mark.parametrize("name", ["review", "graded", "guarded"])
async def test_a_package_that_is_loaded_again_resumes_and_replays_with_no_call_to_the_policy(name, serve):
    endpoint, case = serve(script.respond), CASES[name]
    model, table = vf.Model("policy", base_url=endpoint.url), case.table(endpoint.url)
    env = load_config(table | {"taskset": table["taskset"] | {"id": PACKAGES / name}})
    await env.run(model, name="a", progress=False)
    paid = endpoint.requests
    again = load_config(env._origin)
    resumed = await again.run(model, name="a", resume=True, progress=False)
    assert endpoint.requests == paid
    replayed = await again.replay(resumed, progress=False)
    assert {body["model"] for body in endpoint.bodies[paid:]} <= {"judge"}
    assert [episode.reward for episode in replayed] == pytest.approx(case.rewards, nan_ok=True)
