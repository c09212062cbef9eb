"""`vfnb serve`, and the real verifiers client against it."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import vfnb as vf
from tests.support import needs, until
from vfnb.models.model import spec_of

TESTS = Path(__file__).parents[1]
PACKAGES = TESTS / "v1/packages"
WITH_TOOLS = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
)


@pytest.fixture
def asked(monkeypatch):
    """What the command asks of Env.serve, which starts nothing."""
    calls = []

    def serve(env, *models, **options):
        calls.append((models, options))
        raise vf.VfnbError("far enough")

    monkeypatch.setattr(vf.Env, "serve", serve)
    return calls


def test_its_defaults_are_loopback_an_elastic_pool_and_no_key(vfnb, adds, asked):
    vfnb("serve adds.py", code=1)
    unset = dict.fromkeys(["secret_var", "workers", "max_workers", "concurrency"])
    assert asked == [((), unset | {"address": "tcp://127.0.0.1:5000", "multiplex": 128})]


def test_it_takes_an_evals_config_and_verifiers_serve_table(vfnb, adds, asked, monkeypatch):
    monkeypatch.setenv("GPU_KEY", "the-key")
    Path("eval.toml").write_text(
        'model = "m"\nnum_rollouts = 4\nmax_concurrent = 9\n[env.taskset]\nid = "adds.py"\n'
        '[client]\nbase_url = "http://127.0.0.1:1/v1"\napi_key_var = "GPU_KEY"\n'
        '[serve]\naddress = "ipc://env"\nmax_concurrent = 3\n[serve.pool]\ntype = "static"\n'
    )
    vfnb("serve @ eval.toml --allow http://127.0.0.1:2/v1", code=1)
    [(models, options)] = asked
    assert [(spec_of(model).address.url()[-4:], spec_of(model).address.key()) for model in models] == [
        ("1/v1", "the-key"),
        ("2/v1", "the-key"),
    ]
    assert (options["address"], options["workers"], options["concurrency"]) == ("ipc://env", 4, 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--client.api-key-var PATH", "needs --client.base-url"),
        ("--address tcp://192.0.2.1:0", "name that with --secret-var"),
        ("--workers 0", "--workers"),
    ],
)
def test_a_mistake_is_named(vfnb, adds, flags, message, monkeypatch):
    monkeypatch.setattr("vfnb.serving.server.Front.bind", lambda *_: pytest.fail("it must not get as far as a socket"))
    assert message in vfnb("serve adds.py", flags, code=2).err


@pytest.mark.slow
async def test_the_real_verifiers_client_runs_streams_cancels_and_trains(serve, tmp_path):
    from tests.endpoint import completion
    from tests.models.tiny import write_tokenizer
    from tests.v1 import script

    python = needs(os.environ.get("VFNB_VERIFIERS_PYTHON"), "VFNB_VERIFIERS_PYTHON does not name verifiers' Python")
    tokenizer = write_tokenizer(tmp_path / "tokenizer", WITH_TOOLS)

    async def respond(body):
        if "token_ids" in body:
            logprobs = {"content": [{"logprob": -0.5}, {"logprob": -0.25}]}
            return {"choices": [{"token_ids": [40, 41], "logprobs": logprobs, "finish_reason": "length"}]}
        last = body["messages"][-1]
        if last["role"] != "tool":
            return script.policy(body, last["content"])
        if body["model"] == "stalls":
            await asyncio.Event().wait()
        return completion(f"\\boxed{{{last['content']}}}")

    endpoint = serve(respond)
    flags = ["--address", "tcp://127.0.0.1:0", "--client.base-url", endpoint.url, "--client.api-key-var", "GPU_KEY"]
    command = [
        sys.executable,
        "-m",
        "vfnb",
        "serve",
        PACKAGES / "atlas",
        *flags,
        "--client.renderer-model-name",
        tokenizer,
    ]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | {"GPU_KEY": "the-key"}
    ) as server:
        try:
            address = server.stdout.readline().split()[-1]
            peer = [
                python,
                "-I",
                "-B",
                TESTS / "serving/verifiers_client.py",
                address,
                endpoint.url,
                PACKAGES,
                tokenizer,
            ]
            done = subprocess.run(peer, capture_output=True, text=True, timeout=150)
            assert done.returncode == 0, done.stderr
            assert {headers["Authorization"] for headers in endpoint.headers} == {"Bearer the-key"}
            [trained] = [body for body in endpoint.bodies if "token_ids" in body]
            env, model = vf.load(PACKAGES / "atlas"), vf.Model("policy", base_url=endpoint.url)
            here = await env.run(model, progress=False)
            there = await env.run(model, progress=False, executor=vf.Remote(address))
            until(lambda: not endpoint.in_flight)  # The call that stalls ends only if it was cancelled.
            children = psutil.Process(server.pid).children(recursive=True)
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 128 + signal.SIGTERM
    until(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children))

    seen = json.loads(done.stdout)
    here, there = (sorted(run, key=lambda episode: episode.task.data.idx) for run in (here, there))
    assert seen["rewards"] == [episode.reward for episode in here] == [episode.reward for episode in there] == [1, 1, 0]
    assert seen["messages"] == [[message.role for message in episode.traces[0].messages] for episode in here]
    assert seen["streamed"] == ["system", "system", "user", "assistant"]
    assert (trained["model"], seen["token_ids"]) == ("adapter-3", [*trained["token_ids"], 40, 41])
    assert (sum(seen["sampled_mask"]), seen["logprobs"][-2:]) == (2, [-0.5, -0.25])
