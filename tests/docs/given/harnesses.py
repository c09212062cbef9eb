import vfnb as vf


def check(page):
    [trace] = page.run[0].traces
    assert (trace.reward, trace.num_turns, trace.num_branches) == (1, 2, 1)
    assert [body["model"] for body in page.endpoint.bodies] == ["gpt-6-luna"] * 2
    assert (vf.HarnessConfig(**page.harness).id, vf.AgentConfig(**page.agent).harness.id) == (
        "command",
        "mini-swe-agent",
    )
