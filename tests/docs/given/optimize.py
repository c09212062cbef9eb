import vfnb as vf
from tests.endpoint import solve, sums
from tests.support import correct

BETTER = "Give only the number."


def respond(body):
    if body["model"] == "gpt-6.2-sol":
        return f"```\n{BETTER}\n```"
    return solve(body) if body["messages"][0]["content"] == BETTER else "Let me think."


endpoint.respond = respond  # noqa: F821
env = vf.Env(sums(12), rewards=[correct], system_prompt="Help.")


def check(page):
    assert (page.env.system_prompt, page.search.comparison.difference) == (BETTER, 1)
    assert page.search.candidates.val_reward.tolist() == [0, 1]
    trace = page.search.runs["test/candidate-1"][0].traces[0]
    assert page.brief("four", trace) and "4 characters" in trace.info["feedback"]
