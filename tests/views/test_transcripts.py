"""What flows and controls add to a transcript."""

import vfnb as vf
from tests.support import calls_tools, says
from tests.views.test_html import Page, text_of


def shell(command: str):
    return f"ran {command} with secret"


def numbers_in(item):
    return [int(found["data-number"]) for _, found in Page(item._repr_html_()).tags if "data-number" in found]


async def test_each_rewrite_stands_beside_what_it_changed():
    def guard(tool_call):
        return "No." if "rm" in tool_call.arguments else vf.ToolCall(name="shell", arguments={"command": "ls -l"})

    def hide(tool_result):
        return tool_result.text.replace("secret", "***")

    def polite(response):
        return "Sorry." if response.message.text == "Drat." else None

    env = vf.Env(["Tidy up."], tools=[shell], intercepts=[guard, hide, polite])
    model = calls_tools(("shell", {"command": "rm"}), ("shell", {"command": "ls"}), then="Drat.")
    [episode] = await env.run(model, progress=False)
    text = text_of(episode).replace("\n", "")
    assert 'shell({"command": "rm"})blocked by guardNo.' in text
    assert 'replaced by guardshell command ls -lshell({"command": "ls -l"})ran ls -l with ***rewritten by hide' in text
    assert "Sorry.rewritten by polite What the model wroteDrat." in text
    assert numbers_in(episode) == [0, 1, 2, 3, 4, 5]


async def test_after_a_compaction_each_message_keeps_the_number_that_fork_takes():
    def model(messages):
        if "context" in messages[-1].text:
            return "my notes" if "Write down" in messages[-1].text else "done"
        return vf.AssistantMessage(tool_calls=[vf.ToolCall(name="shell", arguments={"command": "ls" * 200})])

    env = vf.Env(["Tidy up."], tools=[shell], agent={"harness": {"compaction": {"summarize_at_tokens": 100}}})
    [episode] = await env.run(vf.Model.from_function(model), progress=False)
    assert "Branch 1 of 2: 5 messages, then the context was compacted" in text_of(episode)
    assert numbers_in(episode) == [0, 1, 2, 3, 4, 0, 5, 6]
    forked = await env.fork(episode, says("x"), edit={6: "edited"})
    assert forked.traces[0].last_reply == "edited"
    assert "the messages before number 7 were kept, with an edit to 6." in text_of(forked)


async def test_several_traces_have_their_positions_and_a_repeat_is_in_the_title():
    env = vf.Env(["Say hi."], rewards=[lambda: 1], flow=vf.BestOfN(2))
    run = await env.run(says("hi"), progress=False)
    assert all(part in text_of(run[0]) for part in ("Task 0, rollout 0 reward 1.000", "agent trace 0", "agent trace 1"))
    assert "Task 0, rollout 0, repeat 1" in text_of((await env.replay(run, repeats=2, progress=False))[1])
