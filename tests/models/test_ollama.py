"""A real Ollama, which cuts a conversation that is too long without saying so."""

import json
import os
import shutil
import subprocess

import pytest

from tests.llama_server import gguf_file
from tests.serving.namespaces import can_isolate, isolated
from tests.support import needs

pytestmark = pytest.mark.slow


def test_no_reply_to_a_cut_conversation_is_scored():
    ollama = shutil.which(os.environ.get("VFNB_OLLAMA") or "ollama")
    needs(ollama, "ollama was not found; install it, or set VFNB_OLLAMA")
    needs(can_isolate(), "Ollama is started only in a network namespace, which needs unshare and iproute2")
    with isolated("-m", "tests.models.ollama_scene", ollama, str(gguf_file())) as arguments:
        done = subprocess.run(**arguments, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout.splitlines()[-1])
    refused = ["failed", 0, "ContextLengthError"]
    assert seen == {
        "short": ["scored", 1, None],
        "nearly full": ["scored", 1, None],
        "one long message": refused,
        "streamed": refused,
        "a long history": refused,
        "growing": ["scored", 2, "ContextLengthError"],
    }
