def check(page):
    assert (page.checked[0].reward, page.checked[0].num_turns) == (1, 2)
    assert (page.reviewed[0].reward, list(page.reviewed.traces.agent)) == (1, ["author", "critic"])
    [critic] = [body for body in page.endpoint.bodies if body["model"] == "gpt-6.2-sol"]
    assert (critic["max_tokens"], critic["messages"][0]["content"]) == (2000, "Find the flaw.")
    assert (page.trace.num_turns, page.trace.stop_condition) == (2, "user_closed")
