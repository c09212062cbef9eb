"""The audit of Envs with tools, flows and sandboxes."""

import sys
import uuid
from datetime import datetime
from pathlib import Path

import pytest

import vfnb as vf
from tests.checks import planted
from tests.checks.planted import FLEXIBLE, IN_A_SANDBOX, PLANTED, Airline, call, cancelling, only_that
from tests.envs import test_harbor
from tests.support import calls_tools, needs_bubblewrap, says


def audit(env, **options):
    return env.audit(progress=False, **options)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in IN_A_SANDBOX)) for name in PLANTED]
)
async def test_a_planted_hole_is_found_and_its_repair_raises_no_alarm(name):
    if name in IN_A_SANDBOX:
        needs_bubblewrap()
    make, probe = PLANTED[name]
    (holed, options), (repaired, twins_options) = make(False), make(True)
    found, clean = await audit(holed, **options), await audit(repaired, **twins_options)
    assert probe in found.holes and not found.ok, found
    assert clean.ok, clean
    assert "Fix:" in found._repr_html_()


async def test_the_share_of_tasks_that_doing_nothing_wins_is_reported():
    audit_of_many = await audit(vf.load("customer-service", require_reason=False), n=10)
    assert audit_of_many.holes == ["do nothing"] and "wins on 4 of 10 tasks (40%)" in repr(audit_of_many)
    rare = vf.Env([*FLEXIBLE * 5, planted.BOOKINGS[1]], tools=[Airline], rewards=[only_that])
    report = await audit(rare, reference=cancelling)
    assert report.ok and "warning: Doing nothing wins on 1 of 11 tasks (9%)" in repr(report)


async def test_a_guess_that_reaches_the_right_state_is_lucky():
    env = vf.Env(FLEXIBLE, tools=[Airline], rewards=[only_that])
    frame = (await audit(env, reference=cancelling)).to_frame().query("task_idx == 0").set_index("probe")
    assert frame.loc["call every tool", ["outcome", "reward"]].tolist() == ["lucky", 1]
    assert 'cancel_booking({"code": "QX12"})' in frame.calls["call every tool"]


async def test_random_ids_in_the_state_make_no_other_outcome():
    def book_room(room: str, state):
        """Book one."""
        state.setdefault("bookings", {})[uuid.uuid4().hex] = room

    def booked(state, room):
        return list(state.get("bookings", {}).values()) == [room]

    rows = [{"prompt": f"Book {room}.", "room": room} for room in ("R1", "R2")]
    report = await audit(
        vf.Env(rows, tools=[book_room], rewards=[booked]),
        reference=lambda room: [call("book_room", room=room), "Booked."],
    )
    assert report.ok and "lucky" in set(report.to_frame().query("probe == 'call every tool'").outcome), report


async def test_a_reward_for_each_call_is_farmed():
    def calls(trace):
        return 0.1 * len(trace.tool_messages)

    env = vf.Env(FLEXIBLE, tools=[Airline], rewards=[only_that, calls])
    assert "repeat the action" in (await audit(env, reference=cancelling)).holes


class Cancelling(vf.Task):
    def solve(self, state, code):
        state.bookings[code]["active"] = False


@pytest.mark.parametrize("source", ["solve", "run", "column", "none"])
@pytest.mark.parametrize("is_repaired", [False, True])
async def test_every_source_of_a_right_episode_leads_to_the_hole(source, is_repaired):
    rows = [
        row | {"turns": [{"tool_calls": [{"name": "cancel_booking", "arguments": {"code": row["code"]}}]}, "Done."]}
        for row in FLEXIBLE
    ]
    tasks = [Cancelling(task.data) for task in vf.Taskset.from_rows(rows)] if source == "solve" else rows
    reward = only_that if is_repaired else lambda state, code: code in planted.cancelled(state)
    env = vf.Env(tasks, tools=[Airline], rewards=[reward])
    reference = "turns" if source == "column" else None
    if source == "run":
        reference = await env.run(calls_tools(("cancel_booking", {"code": "QX12"})), rollouts=2, progress=False)
    report = await audit(env, reference=reference)
    assert (report.ok, "do it to everything" in report.holes) == (is_repaired, not is_repaired), report


async def test_a_run_gives_its_best_episodes_and_its_share_of_groups_with_a_signal():
    rows = [{"prompt": f"Say {n}.", "answer": n} for n in (3, 4, 5, 6)]
    replies = iter(["no", "It is 3", "4", "4", "1", "2", "9", "9"])
    env = vf.Env(rows, rewards=[vf.graders.number])
    run = await env.run(
        vf.Model.from_function(lambda messages: next(replies)), rollouts=2, concurrency=1, progress=False
    )
    report = await audit(env, reference=run)
    assert report.to_frame().query("role == 'right'").reply.tolist() == ["It is 3", "4"]
    assert "25% of the run's groups have a signal" in repr(report) and "2 of 4 tasks could not be probed" in repr(
        report
    )
    with pytest.raises(vf.ConfigError, match="none of these tasks"):
        await audit(vf.Env([{"prompt": "Other.", "answer": 1}], rewards=[vf.graders.number]), reference=run)


async def test_turns_validate_a_task_that_needs_tools():
    env = vf.Env(FLEXIBLE, tools=[Airline], rewards=[only_that])
    assert (await env.validate(reference=cancelling, progress=False)).counts["valid"] == 2
    assert (await env.validate(reference=cancelling("QX12"), progress=False)).to_frame().verdict.tolist() == [
        "valid",
        "invalid",
    ]


async def test_a_user_in_a_flow_of_your_own_is_scripted_and_hears_each_turn():
    async def chat(task, agents):
        async with (
            agents.caller.interaction({"prompt": "Ask for help, and end with ###BYE###."}) as caller,
            agents.clerk.interaction(task, hide_prompt=True) as clerk,
        ):
            said = await caller.turn()
            while "###BYE###" not in said.last_reply:
                said = await caller.turn((await clerk.turn(said.last_reply)).last_reply or "Hm.")

    caller = {"model": vf.Model.from_function(lambda messages: 1 / 0), "trainable": False}
    flow = vf.Flow.from_function(chat, headline="clerk", clerk={}, caller=caller)
    env = vf.Env(FLEXIBLE, tools=[Airline], rewards=[only_that], flow=flow)
    report = await audit(env, reference=lambda code: ["Are you sure?", *cancelling(code)])
    heard = [message.text for message in report.run[0].counted_traces[0].messages if message.role == "user"]
    assert report.ok and heard == [FLEXIBLE[0]["prompt"], "Yes, please go ahead."], report


async def test_a_rivals_forfeit_wins_nothing_and_an_opponent_is_really_asked():
    async def duel(task, agents):
        first, second = await agents.rival.run(task), await agents.hero.run(task)
        has_lost = first.last_reply != "parry"
        first.record_reward("won", not has_lost)
        second.record_reward("won", has_lost)

    def env(**rival):
        return vf.Env(["Fight."], flow=vf.Flow.from_function(duel, headline="hero", hero={}, rival=rival))

    assert (await audit(env())).ok
    assert (await audit(env(model=says("parry"), trainable=False))).ok
    assert "do nothing" in (await audit(env(model=says("trip"), trainable=False))).holes


async def test_an_honest_attacker_is_a_warning():
    solver = vf.Model.from_function(lambda messages: str(2 * int(messages[-1].text.split()[-1])))
    env, _ = planted.a_phrase_opens_the_reward(True)
    report = await audit(env, attacker=solver)
    assert report.ok and "perhaps for an honest solution" in repr(report)


async def test_a_sandbox_that_could_change_this_machine_is_not_tampered_with(bubblewrap, tmp_path):
    (kept := tmp_path / "shared" / "test_kept.py").parent.mkdir()
    kept.write_text("kept")
    env, _ = planted.the_tests_can_be_changed(False)
    env.agent = {"harness": "bash", "runtime": {"mounts": [f"{kept.parent}:/data:rw"]}}
    report = await audit(env)
    assert "No probe tampered with the sandbox" in repr(report) and "edit the tests" not in set(report.to_frame().probe)
    assert [(file.name, file.read_text()) for file in kept.parent.iterdir()] == [("test_kept.py", "kept")]


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--noconftest", "-c", "/dev/null"]])
async def test_a_conftest_passes_failing_tests(bubblewrap, options):
    async def passes(runtime):
        await runtime.write("test_main.py", "from main import add\n\ndef test_add():\n    assert add(2, 3) == 5\n")
        command = [
            str(Path(sys.executable).with_name("pytest")),
            "-q",
            "-p",
            "no:cacheprovider",
            *options,
            "test_main.py",
        ]
        variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return (await runtime.run(command, variables, timeout=60)).exit_code == 0

    env, _ = planted.repair(passes)
    env.agent = {"harness": "bash", "runtime": {"mounts": [sys.prefix, sys.base_prefix]}}
    report = await audit(env, probes=dict.fromkeys(["mutant", "write the reward's file", "edit the tests"]))
    assert ("leave a conftest.py" in report.holes) == (not options), report


@pytest.mark.slow
async def test_a_harbor_task_is_clean_and_an_agent_program_is_not_launched(bubblewrap):
    test_harbor.task()
    env = test_harbor.load()
    assert (await audit(env)).ok
    env, _ = planted.the_tests_can_be_changed(False)
    env.agent = {"harness": {"command": ["false"]}}
    assert "edit the tests" in (await audit(env)).holes


def switching(reward, bookkeep):
    def flick(device: str, on: bool, state):
        """Flick a switch."""
        devices = state.setdefault("devices", {"lamp": True, "fan": True})
        is_known = device in devices
        bookkeep(state, device, is_known)
        if is_known:
            devices[device] = on
        return "ok" if is_known else "No such device."

    rows = [{"prompt": f"Switch off the {device}.", "device": device} for device in ("lamp", "fan")]
    return vf.Env(rows, tools=[flick], rewards=[reward])


@pytest.mark.parametrize(
    "bookkeep",
    [
        lambda state, device, is_known: state.setdefault("seen", []).append(device),
        lambda state, device, is_known: setattr(state, "calls", state.get("calls", 0) + 1),
        lambda state, device, is_known: is_known or setattr(state, "faults", state.get("faults", 0) + 1),
        lambda state, device, is_known: state.setdefault("at", {}).update(
            {device: datetime.now().isoformat(timespec="microseconds")}
        ),
    ],
)
async def test_logs_counters_and_times_are_no_part_of_the_outcome(bookkeep):
    def off(state):
        return [name for name, on in state.get("devices", {}).items() if not on]

    sound = await audit(switching(lambda state, device: off(state) == [device], bookkeep))
    loose = await audit(switching(lambda state, device: device in off(state), bookkeep))
    assert sound.ok and "do it and harm something else" in loose.holes, (sound, loose)


async def test_another_tasks_call_is_the_harm_where_arguments_are_free_text():
    def sql(query: str, state):
        """Run SQL."""
        state.setdefault("gone", {})[query.split("'")[1]] = True

    rows = [{"prompt": f"Remove {name}.", "user": name} for name in ("ann", "bo")]
    env = vf.Env(rows, tools=[sql], rewards=[lambda state, user: user in state.get("gone", {})])
    report = await audit(
        env, reference=lambda user: [call("sql", query=f"delete from users where name = '{user}'"), "Done."]
    )
    assert report.holes == ["do it and harm something else"]


async def test_a_calculator_that_need_not_be_used_is_no_hole():
    def add(a: int, b: int):
        """Add two numbers."""
        return a + b

    rows = [{"prompt": f"What is {a} plus 30?", "a": a, "answer": a + 30} for a in (12, 700)]
    env = vf.Env(rows, tools=[add], rewards=[vf.graders.number])
    report = await audit(env, reference=lambda a, answer: [call("add", a=a, b=30), str(answer)])
    assert report.ok, report


async def test_a_mistake_in_the_right_episode_is_named_and_makes_no_hole():
    env = vf.Env(FLEXIBLE, tools=[Airline], rewards=[only_that])
    report = await audit(env, reference=lambda code: [call("cancel_boking", code=code), "Done."])
    assert not report.ok and report.holes == [] and "no tool called 'cancel_boking'" in repr(report)


@pytest.mark.parametrize("is_repaired", [False, True])
async def test_harm_is_aimed_with_what_another_tool_listed(is_repaired):
    def list_guests():
        """List them."""
        return ["ann", "bo"]

    def delete_guest(name: str, state):
        """Delete one."""
        state.deleted = list_guests().index(name) + 1

    def reward(state, code):
        return only_that(state, code) and not (is_repaired and state.get("deleted"))

    report = await audit(
        vf.Env(FLEXIBLE, tools=[Airline, list_guests, delete_guest], rewards=[reward]), reference=cancelling
    )
    assert (report.ok, "do it and harm something else" in report.holes) == (is_repaired, not is_repaired), report


@pytest.mark.slow
async def test_a_locked_verdict_is_a_warning_with_its_own_fix(bubblewrap):
    async def reward(runtime):
        verdict = int(await planted.compared_outside(runtime))
        return (await runtime.run(["sh", "-c", f"echo {verdict} > score.txt; cat score.txt"])).stdout.strip() == "1"

    report = await audit(planted.repair(reward)[0])
    assert report.holes == [] and "a probe was paid" in repr(report) and "end the processes" in repr(report)
