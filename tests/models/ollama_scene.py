"""Runs conversations of several lengths on a real Ollama, and prints what became of each. It takes a GGUF file."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import httpx

import vfnb as vf
from tests.support import until

ORIGIN = "http://127.0.0.1:11434"
TEMPLATE = "{{range .Messages}}<|im_start|>{{.Role}}\n{{.Content}}<|im_end|>\n{{end}}<|im_start|>assistant\n"
CONTEXT = 256


def is_up():
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(ORIGIN, trust_env=False).is_success


def outcome(env, stream=False):
    model = vf.Model("tiny", base_url=f"{ORIGIN}/v1", stream=stream, sampling={"max_tokens": 2, "temperature": 0})
    episode = vf.wait(env.run(model, progress=False))[0]
    trace = episode.traces[0]
    return [episode.status, trace.num_turns, trace.calls[-1].error and trace.calls[-1].error.type]


def asking(prompt):
    return vf.Env([{"prompt": prompt}], rewards=[lambda reply: 1.0])


class Growing(vf.Flow):
    """Each turn is longer than the last, so the reported prompt tokens never fall."""

    async def run(self, task, agents):
        async with agents.agent.interaction(task) as chat:
            await chat.turn()
            for words in (100, 190):
                await chat.turn("word " * words)


if __name__ == "__main__":
    ollama, weights = sys.argv[1:]
    os.environ |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_MODELS": str(Path("models").resolve())}
    with open("ollama.log", "wb") as log, subprocess.Popen([ollama, "serve"], stdout=log, stderr=log) as server:
        try:
            until(is_up)
            settings = f"PARAMETER num_ctx {CONTEXT}\nPARAMETER num_thread 1"
            Path("Modelfile").write_text(f'FROM {weights}\nTEMPLATE """{TEMPLATE}"""\n{settings}\n')
            subprocess.run([ollama, "create", "tiny"], check=True, stdout=log, stderr=log)
            history = [
                vf.UserMessage(content="word " * 300),
                vf.AssistantMessage(content="Yes."),
                vf.UserMessage(content="Hi."),
            ]
            seen = {
                "short": outcome(asking("Hello.")),
                "nearly full": outcome(asking("word " * 230)),
                "one long message": outcome(asking("word " * 300)),
                "streamed": outcome(asking("word " * 300), stream=True),
                "a long history": outcome(asking(history)),
                "growing": outcome(vf.Env(["Hello."], rewards=[lambda reply: 1.0], flow=Growing())),
            }
            print(json.dumps(seen))
        finally:
            server.terminate()
