"""A real third-party server for tests: llama.cpp's llama-server, on loopback, with a small model.

`python -m tests.llama_server` starts one and prints its URL.
"""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gguf
import httpx
import numpy as np
import pytest

from vfnb.models.local.convert import Weights, build_once, cache_entry, read_architecture
from vfnb.models.local.hub import find_checkpoint
from vfnb.records.errors import ConfigError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SLOTS = 4
CONTEXT_PER_SLOT = 1024

# `tool_choice="required"` lets a model talk before it calls. This one talks until it runs out of tokens unless it has
# just seen calls being made, hence the two example turns.
TOOL_TEMPLATE = """\
{%- set has_system = messages[0].role == 'system' -%}
{{- '<|im_start|>system\\n' -}}
{{- messages[0].content if has_system else 'You are a helpful assistant.' -}}
{%- if tools -%}
    {{- '\\nYou can call these tools:\\n<tools>\\n' -}}
    {%- for tool in tools -%}{{- tool | tojson -}}{{- '\\n' -}}{%- endfor -%}
    {{- '</tools><|im_end|>\\n' -}}
    {%- for city in ['Oslo', 'Lima'] -%}
        {{- '<|im_start|>user\\nWhat is the weather in ' + city + '?<|im_end|>\\n<|im_start|>assistant\\n' -}}
        {{- '<tool_call>\\n{"name": "weather", "arguments": {"city": "' + city + '"}}\\n</tool_call><|im_end|>\\n' -}}
    {%- endfor -%}
{%- else -%}
    {{- '<|im_end|>\\n' -}}
{%- endif -%}
{%- for message in (messages[1:] if has_system else messages) -%}
    {%- if message.role == 'tool' -%}
        {{- '<|im_start|>user\\n<tool_response>\\n' + message.content + '\\n</tool_response>' -}}
    {%- else -%}
        {{- '<|im_start|>' + message.role + '\\n' + (message.content or '') -}}
        {%- for call in message.tool_calls or [] -%}
            {{- '\\n' if message.content or not loop.first else '' -}}
            {{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' -}}
            {{- call.function.arguments | tojson -}}
            {{- '}\\n</tool_call>' -}}
        {%- endfor -%}
    {%- endif -%}
    {{- '<|im_end|>\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\\n' -}}{%- endif -%}
"""


def downloaded_model():
    """The model's checkpoint, with its weights. Without the hub or a cached copy the test skips, except in CI."""
    try:
        checkpoint = find_checkpoint(MODEL)
        checkpoint.weight_files()
    except ConfigError as error:
        if os.environ.get("CI") == "true" or "could not be downloaded" not in str(error):
            raise
        pytest.skip(str(error))
    return checkpoint


@contextlib.contextmanager
def start_llama_server():
    """Yield the base URL of a server that answers as `MODEL`, and stop it afterwards."""
    binary = _find_binary()
    weights = gguf_file()
    port = _free_port()
    with tempfile.TemporaryDirectory() as scratch:
        template, log = Path(scratch, "template.jinja"), Path(scratch, "server.log")
        template.write_text(TOOL_TEMPLATE, encoding="utf-8")
        with log.open("wb") as output, _running(_command(binary, weights, template, port), output) as process:
            _wait_until_healthy(process, port, log)
            yield f"http://127.0.0.1:{port}/v1"


def _find_binary():
    wanted = os.environ.get("VFNB_LLAMA_SERVER") or "llama-server"
    binary = shutil.which(wanted)
    if binary is None:
        pytest.skip(f"{wanted} was not found; install llama.cpp, or set VFNB_LLAMA_SERVER to its llama-server")
    return binary


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _command(binary, weights, template, port):
    options = {
        "--model": weights,
        "--alias": MODEL,
        "--chat-template-file": template,
        "--host": "127.0.0.1",
        "--port": port,
        "--ctx-size": SLOTS * CONTEXT_PER_SLOT,
        "--parallel": SLOTS,
        # Its threads spin while they wait for each other, which is very slow when other tests share the cores.
        "--threads": 1,
    }
    return [binary, "--jinja", "--offline", *(str(word) for option in options.items() for word in option)]


@contextlib.contextmanager
def _running(command, output):
    # The server reads options from LLAMA_ variables, which could name a download or require a key.
    env = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(timeout=10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _wait_until_healthy(process, port, log):
    deadline = time.monotonic() + 90
    with httpx.Client(trust_env=False) as client:
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                if client.get(f"http://127.0.0.1:{port}/health").is_success:
                    return
            time.sleep(0.1)
    raise RuntimeError(f"llama-server did not start:\n{log.read_text(errors='replace')[-3000:]}")


def gguf_file():
    checkpoint = downloaded_model()
    entry = cache_entry("gguf", MODEL, f"q8_0 {checkpoint.folder.name}")
    build_once(entry, lambda folder: _write_gguf(checkpoint, folder / "model.gguf"))
    return entry / "model.gguf"


def _write_gguf(checkpoint, path):
    shape = read_architecture(checkpoint)
    writer = gguf.GGUFWriter(path, "llama")
    _add_shape(writer, shape)
    _add_tokenizer(writer, checkpoint)
    _add_tensors(writer, checkpoint, shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_shape(writer, shape):
    writer.add_block_count(shape.num_hidden_layers)
    writer.add_context_length(shape.max_position_embeddings)
    writer.add_embedding_length(shape.hidden_size)
    writer.add_feed_forward_length(shape.intermediate_size)
    writer.add_head_count(shape.num_attention_heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(shape.rms_norm_eps)
    writer.add_rope_freq_base(shape.rope_theta)
    writer.add_rope_dimension_count(shape.head_size)


def _add_tokenizer(writer, checkpoint):
    config, definition = checkpoint.read_json("config.json"), checkpoint.read_json("tokenizer.json")
    ids, merges = definition["model"]["vocab"], definition["model"]["merges"]
    control = {token["content"] for token in definition["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in control else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def _add_tensors(writer, checkpoint, shape):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.num_hidden_layers)
    q8 = gguf.GGMLQuantizationType.Q8_0
    for name, file in Weights(checkpoint).unused.items():
        values, target = file.get_tensor(name).astype("float32"), names.get_name(name, try_suffixes=(".weight",))
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values = _interleave_halves(values, shape.head_size)
        if values.ndim == 1:
            writer.add_tensor(target, values)
        else:
            writer.add_tensor(target, gguf.quantize(values, q8), raw_dtype=q8)


def _interleave_halves(matrix, head_size):
    """llama.cpp rotates neighbouring rows of a head, where transformers pairs its first half with its second."""
    order = np.arange(len(matrix)).reshape(-1, 2, head_size // 2).transpose(0, 2, 1)
    return matrix[order.ravel()]


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt), start_llama_server() as url:
            print(url, flush=True)
            while True:
                time.sleep(3600)
    except pytest.skip.Exception as reason:
        sys.exit(str(reason))


if __name__ == "__main__":
    main()
