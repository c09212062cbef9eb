"""What the tests of every bundled environment do."""

import re

import vfnb as vf


def policy(respond):
    return vf.Model.from_function(respond, name="scripted")


def hub_with(rows, monkeypatch):
    """Makes every data set on the hub hold these rows. The list gains each id, subset and split that is asked for."""
    calls = []

    def hub_rows(name, options):
        calls.append((name, options.subset, options.split))
        return rows

    monkeypatch.setattr("vfnb.tasks.readers.hub_rows", hub_rows)
    return calls


def rewards(run):
    """Each trace's, by episode."""
    return [[trace.reward for trace in episode.traces] for episode in run]


async def play(load, model, **options):
    """A run, checked to be scored throughout, and to get the same rewards afresh from a newly loaded Env's replay."""
    run = await load().run(model, progress=False, **options)
    assert set(run.episodes.status) == {"scored"}, run.errors.to_dict("records")[:1]
    replayed = await load().replay(run.path, progress=False)
    assert rewards(replayed) == rewards(run)
    assert not replayed.rewards.carried_over.any()
    return run


async def assert_valid(env, n=None):
    validation = await env.validate(n=n, progress=False)
    assert validation.counts["valid"] == (n or len(env.tasks)), validation


async def assert_sound(env, n=None):
    await assert_valid(env, n)
    for size in dict.fromkeys([1, 2, n]):
        audit = await env.audit(n=size, progress=False)
        assert audit.ok and "worthless" in set(audit.to_frame().role), audit


def halving(high, template="{}"):
    """Plays any game of higher and lower, from the conversation alone."""

    def respond(messages):
        low, top = 1, high
        for said, hint in zip(messages[1::2], messages[2::2], strict=True):
            guess = int(re.search(r"\d+", said.text)[0])
            low, top = (guess + 1, top) if "higher" in hint.text else (low, guess - 1)
        return template.format((low + top) // 2)

    return policy(respond)
