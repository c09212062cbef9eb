"""Local models, on tiny checkpoints written here: random ones to check the arithmetic, scripted ones for the rest."""

import asyncio
import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading

import filelock
import numpy as np
import pytest

import vfnb as vf
from tests.llama_server import TOOL_TEMPLATE
from tests.models.tiny import chat_env, sampled
from vfnb.models.local import convert
from vfnb.models.local.backend import LocalBackend
from vfnb.records.calls import Request
from vfnb.records.errors import ConfigError, ContextLengthError, ProviderError
from vfnb.records.messages import Tool, ToolMessage, UserMessage

CALL = '{"name":"add","arguments":{"a":1}}'
WORDS = ["<unk>", "</s>", "<eot>", "<tool_call>", CALL, "</tool_call>", *(f"w{index}" for index in range(6, 64))]
IDS = {word: index for index, word in enumerate(WORDS)}
WIDTH = len(WORDS)
ECHO = "{% for message in messages %}{{ message.content }} {% endfor %}"
LLAMA3 = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 16}
ADD = Tool(name="add")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VFNB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


def random_weights(kv_heads=2, head_size=16, tied=False):
    rng = np.random.default_rng(0)
    queries, keys = 4 * head_size, kv_heads * head_size
    shapes = {"model.embed_tokens": (WIDTH, WIDTH), "model.norm": (WIDTH,)}
    shapes |= {} if tied else {"lm_head": (WIDTH, WIDTH)}
    layer = {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,), "self_attn.o_proj": (WIDTH, queries)}
    layer |= {f"self_attn.{name}_proj": (rows, WIDTH) for name, rows in (("q", queries), ("k", keys), ("v", keys))}
    layer |= {"mlp.gate_proj": (96, WIDTH), "mlp.up_proj": (96, WIDTH), "mlp.down_proj": (WIDTH, 96)}
    shapes |= {f"model.layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    return {
        f"{name}.weight": rng.normal(0, 0.14, shape) if len(shape) == 2 else rng.uniform(0.5, 1.5, shape)
        for name, shape in shapes.items()
    }


def scripted_weights(script):
    """A model that follows each word in `script` with the word that it maps to, and any other word at random."""
    weights = {name: np.zeros_like(values) for name, values in random_weights().items()}
    weights["model.embed_tokens.weight"], weights["model.norm.weight"] = np.eye(WIDTH), np.ones(WIDTH)
    weights["lm_head.weight"][:6] = -5
    for word, following in script.items():
        weights["lm_head.weight"][IDS[following], IDS[word]] = 5
    return weights


def write_safetensors(path, weights, dtype):
    header, data = {}, b""
    for name, values in weights.items():
        stored = values.astype("<f2" if dtype == "F16" else "<f4")
        raw = ((stored.view("<u4") >> 16).astype("<u2") if dtype == "BF16" else stored).tobytes()
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_model(folder, weights=None, *, template=ECHO, dtype="F32", shards=1, **config):
    folder.mkdir(exist_ok=True)
    weights = weights or scripted_weights({"w6": "w7", "w7": "</s>"})
    sizes = {"vocab_size": WIDTH, "hidden_size": WIDTH, "intermediate_size": 96, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    files = {
        "config.json": {"model_type": "llama", **sizes, **heads, **config},
        "tokenizer_config.json": {"chat_template": template, "eos_token": {"content": "</s>"}},
        "tokenizer.json": tokenizer_definition(),
    }
    names = ["model.safetensors"] if shards == 1 else [f"model-{index}.safetensors" for index in range(shards)]
    homes = {tensor: names[index % shards] for index, tensor in enumerate(weights)}
    if shards > 1:
        files["model.safetensors.index.json"] = {"weight_map": homes}
    for name in names:
        write_safetensors(folder / name, {key: value for key, value in weights.items() if homes[key] == name}, dtype)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return LocalBackend(str(folder))


def tokenizer_definition():
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [{"id": IDS[word], "content": word, **flags} for word in ("<tool_call>", "</tool_call>")],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": IDS, "unk_token": "<unk>"},
    }


async def ask(backend, prompt, tools=(), **sampling):
    if backend._model is None:
        await backend.open([], {})
    return await backend.complete(Request(messages=[UserMessage(content=prompt)], tools=tools, sampling=sampling))


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


def python(script, *args, **env):
    prelude = (
        "import asyncio, sys\n"
        "from vfnb.models.local.backend import LocalBackend\n"
        "from vfnb.records.calls import Request\n"
        "def say(name, text):\n"
        "    request = Request(messages=[dict(role='user', content=text)], sampling=dict(max_tokens=20))\n"
        "    backend = LocalBackend(name)\n"
        "    asyncio.run(backend.open([], {}))\n"
        "    print(asyncio.run(backend.complete(request)).message.content)\n"
    )
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    command = [sys.executable, "-c", prelude + script, *map(str, args)]
    return subprocess.Popen(command, env=inherited | env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def reference_logits(weights, tokens, frequencies):
    """Llama's forward pass in float64."""
    angles = np.exp(1j * np.outer(np.arange(len(tokens)), frequencies))

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}_proj.weight"].T

    def heads(x):
        split = x.reshape(len(tokens), -1, 2 * len(frequencies)).swapaxes(0, 1)
        return split.repeat(4 // len(split), axis=0)

    def rotate(x):
        real, imaginary = np.split(x, 2, axis=-1)
        return (real + 1j * imaginary) * angles

    x = weights["model.embed_tokens.weight"][tokens]
    for layer in ("model.layers.0", "model.layers.1"):
        q, k, v = (heads(linear(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn.{name}")) for name in "qkv")
        scores = np.tril(np.exp((rotate(q) @ rotate(k).conj().swapaxes(1, 2)).real / np.sqrt(q.shape[-1])))
        mixed = (scores / scores.sum(-1, keepdims=True)) @ v
        x = x + linear(mixed.swapaxes(0, 1).reshape(len(tokens), -1), f"{layer}.self_attn.o")
        gate, up = (linear(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp.{n}") for n in ("gate", "up"))
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down")
    return norm(x, "model.norm") @ weights.get("lm_head.weight", weights["model.embed_tokens.weight"]).T


def frequencies(theta=10_000, head_size=16):
    return theta ** -np.linspace(0, 1, head_size // 2, endpoint=False)


def llama3_frequencies(theta):
    plain = frequencies(theta)
    kept = np.clip((16 * plain / (2 * np.pi) - 1) / (4 - 1), 0, 1)
    return plain * (kept + (1 - kept) / 8)


LAYOUTS = {
    "grouped heads": ({}, {}, frequencies()),
    "tied bf16": ({"tied": True}, {"tie_word_embeddings": True, "dtype": "BF16"}, frequencies()),
    "sharded f16": ({}, {"shards": 3, "dtype": "F16"}, frequencies()),
    "a key per head": ({"kv_heads": 4}, {"num_key_value_heads": None}, frequencies()),
    "one key head": ({"kv_heads": 1}, {"num_key_value_heads": 1}, frequencies()),
    "wide heads": ({"head_size": 32}, {"head_dim": 32}, frequencies(head_size=32)),
    "old theta": ({}, {"rope_theta": 50}, frequencies(50)),
    "new theta": ({}, {"rope_parameters": {"rope_type": "default", "rope_theta": 50}}, frequencies(50)),
    "linear rope": ({}, {"rope_scaling": {"type": "linear", "factor": 4}}, frequencies() / 4),
    "llama3 rope": ({}, {"rope_theta": 50, "rope_scaling": {"rope_type": "llama3", **LLAMA3}}, llama3_frequencies(50)),
}


@pytest.mark.parametrize(("layout", "config", "rope"), LAYOUTS.values(), ids=LAYOUTS)
async def test_the_converted_model_computes_what_llama_does(folder, layout, config, rope):
    weights = random_weights(**layout)
    backend = write_model(folder, weights, **config)
    await backend.open([], {})
    tokens = np.random.default_rng(1).integers(WIDTH, size=40).tolist()
    actual = np.array(backend._model.batcher.generator.forward_batch([tokens]))[0]
    expected = reference_logits(weights, tokens, rope)
    assert np.abs(actual - expected).mean() < 0.08
    assert np.abs(actual - reference_logits(weights, tokens, rope * 0.5)).mean() > 0.16


async def test_logprobs_are_from_before_temperature_and_are_marked_as_quantised(folder):
    weights = random_weights()
    write_model(folder, weights)
    env, sampling = chat_env(["w6 w7 w8", "w6 w7 w9 w10 w11"], turns=2), {"temperature": 5, "top_k": 9, "max_tokens": 6}
    run = await env.run(vf.Model.local(folder), sampling=sampling, rollouts=4, progress=False)
    gaps = []
    for [branch] in (episode.traces[0].branches for episode in run):
        logits = reference_logits(weights, branch.token_ids, frequencies())[:-1][branch.sampled_mask[1:]]
        ids, logprobs = sampled(branch)
        gaps += list(logits[range(len(ids)), ids] - np.log(np.exp(logits).sum(-1)) - logprobs)
        assert branch.is_quantized
    assert np.abs(gaps).mean() < 0.2
    plain = await env.run(vf.Model.local(folder, tokens=False), sampling=sampling, progress=False)
    assert (plain[0].traces[0].branches[0].token_ids, plain[0].traces[0].is_quantized) == ([], False)


@pytest.mark.parametrize("penalty", [1, 1.5])
async def test_a_batch_gives_the_replies_that_its_members_get_alone(folder, penalty):
    backend = write_model(folder, random_weights())
    prompts = [" ".join(WORDS[6:12] + WORDS[20 + extra : 23 + 2 * extra]) for extra in (0, 1, 2, 5, 9)]
    sampling = {"temperature": 0, "max_tokens": 4, "repetition_penalty": penalty}
    alone = [await ask(backend, prompt, **sampling) for prompt in prompts]
    assert await asyncio.gather(*(ask(backend, prompt, **sampling) for prompt in prompts)) == alone
    assert len({reply.message.content for reply in alone}) > 1


async def test_concurrent_calls_share_a_batch_and_each_gets_exactly_its_max_tokens(folder, monkeypatch):
    backend = write_model(folder, scripted_weights({"w10": "w10"}))
    await backend.open([], {})
    batcher, batches = backend._model.batcher, []
    generate = batcher._generate
    monkeypatch.setattr(batcher, "_generate", lambda batch: (batches.append(batch), generate(batch)))
    monkeypatch.setattr("vfnb.models.local.backend._GATHER_SECONDS", 0.5)
    cases = [(2, 9, 0.0), (7, 1, 0.0), (12, 5, 0.0), (3, 12, 0.0), (3, 1, 1.0)]
    calls = [
        ask(backend, "w9 " * (size - 1) + "w10", max_tokens=limit, temperature=heat) for size, limit, heat in cases
    ]
    replies = await asyncio.gather(*calls)
    for reply, (size, limit, _) in zip(replies, cases, strict=True):
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (size, limit)
        assert reply.message.content.split() == ["w10"] * limit
    assert {reply.finish_reason for reply in replies} == {"length"}
    assert sorted(map(len, batches)) == [1, 4]


@pytest.mark.parametrize("short", ["w6", "w6 w6", "w6 w6 w6"])
async def test_a_prompt_that_extends_another_is_not_mistaken_for_its_reply(folder, short):
    backend = write_model(folder)
    replies = await asyncio.gather(ask(backend, short), ask(backend, f"{short} w9 </s> w6"))
    assert [reply.message.content for reply in replies] == ["w7", "w7"]


async def test_any_end_token_ends_a_reply_even_as_its_last_allowed_token(folder):
    backend = write_model(folder, scripted_weights({"w6": "w7", "w7": "</s>", "w8": "w9", "w9": "<eot>"}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [IDS["<eot>"], 63]}))
    replies = await asyncio.gather(ask(backend, "w6", max_tokens=2), ask(backend, "w8 </s> w8"))
    assert [(reply.message.content, reply.finish_reason) for reply in replies] == [("w7", "stop"), ("w9", "stop")]


async def test_a_reply_ends_at_the_default_limit_or_the_edge_of_the_window(folder):
    backend = write_model(folder, scripted_weights({"w6": "w6"}), max_position_embeddings=300)
    short, long = await ask(backend, "w6"), await ask(backend, "w6 " * 297)
    assert (short.usage.completion_tokens, long.usage.completion_tokens, long.finish_reason) == (256, 3, "length")
    with pytest.raises(ContextLengthError):
        await ask(backend, "w6 " * 300)


@pytest.mark.parametrize(
    ("sampling", "fewest", "most"),
    [({}, 55, 58), ({"top_k": 1000}, 55, 58), ({"top_k": 3}, 3, 3), ({"top_p": 0.25}, 12, 17)],
)
async def test_sampling_covers_the_whole_vocabulary_unless_limited(folder, sampling, fewest, most):
    backend = write_model(folder, scripted_weights({}))
    reply = await ask(backend, "w6", max_tokens=600, **sampling)
    assert fewest <= len(set(reply.message.content.split())) <= most


@pytest.mark.parametrize(
    ("sampling", "message"),
    [
        ({"seed": 1}, "no setting 'seed'.*temperature=0"),
        ({"temprature": 1}, "Did you mean 'temperature'"),
        ({"logprobs": True}, "cannot honour.*no setting 'logprobs'"),
        ({"temperature": float("nan")}, "temperature: .*finite number"),
        ({"top_p": 0}, "top_p: .*greater than 0"),
        ({"max_tokens": 2.5}, "max_tokens: .*valid integer"),
        ({"stop": [""]}, "stop.*at least 1 character"),
    ],
)
async def test_sampling_that_cannot_be_honoured_is_refused(folder, sampling, message):
    with pytest.raises(ConfigError, match=message):
        await write_model(folder).open([], sampling)


async def test_cancelling_stops_a_reply_and_drops_a_queued_one(folder):
    backend = write_model(folder, scripted_weights({"w6": "w6"}), max_position_embeddings=10**6)
    running = asyncio.create_task(ask(backend, "w6", max_tokens=10**5))
    await until(lambda: any(job.tokens for job in backend._jobs))
    queued = asyncio.create_task(ask(backend, "w6", max_tokens=10**5))
    await until(lambda: len(backend._jobs) == 2)
    unstarted, started = sorted(backend._jobs, key=lambda job: len(job.tokens))
    queued.cancel()
    await asyncio.wait([queued])
    running.cancel()
    assert (await ask(backend, "w6", max_tokens=2)).message.content == "w6 w6"
    assert not unstarted.tokens
    assert len(started.tokens) < 10**5


async def test_an_image_is_refused(folder):
    with pytest.raises(ProviderError, match="reads only text") as raised:
        await ask(write_model(folder), [{"type": "image_url", "image_url": "data:image/png;base64,AAAA"}])
    assert raised.value.status_code == 400


async def test_a_tool_call_is_parsed_and_can_be_answered(folder):
    script = {"<unk>": "<tool_call>", "<tool_call>": CALL, CALL: "</tool_call>", "</tool_call>": "</s>"}
    backend = write_model(folder, scripted_weights(script), template=TOOL_TEMPLATE)
    await backend.open([ADD], {})
    reply = await ask(backend, "w6", [ADD])
    (call,) = reply.message.tool_calls
    assert (reply.finish_reason, reply.message.content) == ("tool_calls", None)
    assert (call.name, json.loads(call.arguments)) == ("add", {"a": 1})
    messages = [UserMessage(content="w6"), reply.message, ToolMessage(tool_call_id=call.id, content="w7")]
    following = await backend.complete(Request(messages=messages, tools=[ADD]))
    assert following.usage.prompt_tokens > reply.usage.prompt_tokens
    assert following.message.tool_calls[0].id != call.id


async def test_a_malformed_tool_call_stays_text(folder):
    script = {"<unk>": "<tool_call>", "<tool_call>": "w6", "w6": "</tool_call>", "</tool_call>": "</s>"}
    reply = await ask(write_model(folder, scripted_weights(script), template=TOOL_TEMPLATE), "w6", [ADD])
    assert (reply.message.content, reply.message.tool_calls) == ("<tool_call> w6 </tool_call>", None)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (ECHO, "drops tools"),
        (TOOL_TEMPLATE.replace("tool_call>", "function>"), "only syntax supported"),
        (TOOL_TEMPLATE.replace("+ message.content +", "+"), "or their results"),
    ],
    ids=["no tools", "other syntax", "no results"],
)
async def test_a_template_that_cannot_carry_tools_is_refused(folder, template, message):
    backend = write_model(folder, template=template)
    with pytest.raises(ConfigError, match=message):
        await backend.open([ADD], {})
    with pytest.raises(ProviderError, match=message):
        await ask(backend, "w6", [ADD])


async def test_a_template_file_wins_and_has_the_features_that_transformers_gives(folder):
    backend = write_model(folder, template="{{ raise_exception('stale') }}")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}\n  {% generation %}\n{{ m | tojson }}{% endgeneration %}{% break %}{% endfor %}"
        "{{ eos_token }}{{ strftime_now('%%') }}"
    )
    await backend.open([], {})
    messages = [UserMessage(content="<é>"), UserMessage(content="unseen")]
    text = backend._model.renderer.template.render(messages, Request(messages=messages))
    assert text == '{"role": "user", "content": "<é>"}</s>%'


@pytest.mark.parametrize(
    ("template", "message"),
    [("{{ raise_exception('Roles must alternate') }}", "must alternate"), ("{{ ''.__class__.__mro__ }}", "unsafe")],
)
async def test_a_template_that_refuses_or_leaves_the_sandbox_fails_the_call(folder, template, message):
    with pytest.raises(ProviderError, match=message):
        await ask(write_model(folder, template=template), "w6")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2"}, "architecture is 'gpt2'.*base_url"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "only LlamaForCausalLM"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "'yarn'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "lacks low_freq_factor"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised"),
        ({"hidden_size": None}, "hidden_size"),
        ({"template": None}, "no chat template"),
        ({"template": "{% if %}"}, "template is not valid"),
        ({"dtype": "I32"}, "only BF16, F16 and F32"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"num_hidden_layers": 1}, "does not use"),
        ({"num_key_value_heads": 4}, "has shape"),
        ({"weights": random_weights(tied=True)}, "lack lm_head"),
        ({"weights": random_weights() | {"model.norm.weight": np.full(WIDTH, np.nan)}}, "NaN"),
    ],
)
async def test_a_model_that_would_run_wrongly_is_refused(folder, cache, config, message):
    with pytest.raises(ConfigError, match=message):
        await write_model(folder, **config).open([], {})
    assert not list(cache.glob("*/*/*/"))


@pytest.mark.parametrize(
    ("filename", "damage", "message"),
    [
        ("model.safetensors", None, "no model.safetensors"),
        ("model.safetensors", lambda data: data[:-10], "cut short"),
        ("model.safetensors", lambda data: b"version 1, size 269060552", "Git LFS"),
        ("tokenizer.json", None, "tokenizer.json cannot be read.*No such file"),
        ("config.json", lambda data: data[:-1], "config.json cannot be read"),
    ],
)
async def test_a_missing_or_damaged_file_is_named(folder, filename, damage, message):
    backend, path = write_model(folder), folder / filename
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(ConfigError, match=message):
        await backend.open([], {})


async def test_a_missing_folder_is_named(folder):
    with pytest.raises(ConfigError, match="no such folder"):
        await LocalBackend(str(folder)).open([], {})


@pytest.mark.parametrize("name", ["runs/step--3", "runs/a..b", "owner/model.git", "owner/model-", "x" * 97])
async def test_a_name_that_the_hub_forbids_is_a_missing_folder(name):
    with pytest.raises(ConfigError, match="no such folder"):
        await LocalBackend(name).open([], {})


async def test_weights_are_shared_until_they_change(folder, cache):
    first, second = write_model(folder), LocalBackend(str(folder))
    await asyncio.gather(first.open([], {}), asyncio.to_thread(asyncio.run, second.open([], {})))
    assert first._model.batcher is second._model.batcher
    retrained = write_model(folder, scripted_weights({"w6": "w8", "w8": "</s>"}))
    assert [(await ask(backend, "w6")).message.content for backend in (retrained, first)] == ["w8", "w7"]
    assert len(list(cache.glob("*/*/*/"))) == 1


async def test_a_cancelled_conversion_stops_and_leaves_nothing(folder, cache, monkeypatch):
    backend, reached, resume = write_model(folder), threading.Event(), threading.Event()
    quantise = convert._quantise
    monkeypatch.setattr(convert, "_quantise", lambda *args: (reached.set(), resume.wait(60), quantise(*args)))
    opening = asyncio.create_task(backend.open([], {}))
    await until(reached.is_set)
    opening.cancel()
    await asyncio.wait([opening])
    (draft,) = cache.glob("*/*/*/")
    resume.set()
    with filelock.FileLock(draft.parent / "lock", timeout=60):
        assert not list(cache.glob("*/*/*/"))
    assert (await ask(backend, "w6")).message.content == "w7"


def test_two_processes_convert_together_after_a_crash_and_sample_differently(folder, cache):
    write_model(folder, scripted_weights({}))
    crash = python("import os; os.fsync = lambda file: os._exit(9); say(sys.argv[1], 'w6')", folder)
    crash.communicate()
    assert (crash.returncode, [path.suffix for path in cache.glob("*/*/*/")]) == (9, [".partial"])
    first, second = (each.communicate() for each in [python("say(sys.argv[1], 'w6')", folder) for _ in range(2)])
    assert (len(first[0].split()), len(second[0].split()), first[1], second[1]) == (20, 20, "", "")
    assert first[0] != second[0]
    assert [path.suffix for path in cache.glob("*/*/*/")] == [""]


def test_importing_and_constructing_load_nothing_heavy():
    heavy = {"ctranslate2", "huggingface_hub", "jinja2", "tokenizers"}
    assert python(f"LocalBackend('x'); print({heavy} & set(sys.modules))").communicate() == ("set()\n", "")


class HubHandler(http.server.BaseHTTPRequestHandler):
    """Serves each folder in the server's `root` as the model `tiny/<folder>`."""

    def do_GET(self):
        name, _, rest = self.path.partition("?")[0].partition("/tiny/")[2].partition("/")
        folder, filename = self.server.root / name, rest.rpartition("/")[2]
        if not name or not folder.is_dir():
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        revision = hashlib.sha1((folder / "model.safetensors").read_bytes()).hexdigest()
        if self.path.startswith("/api/"):
            siblings = [{"rfilename": path.name} for path in folder.iterdir()]
            return self.answer(200, json.dumps({"id": f"tiny/{name}", "sha": revision, "siblings": siblings}).encode())
        if name == "gated":
            return self.answer(403, b"", {"X-Error-Code": "GatedRepo"})
        self.server.fetched.add(f"{name}/{filename}")
        body = (folder / filename).read_bytes()
        return self.answer(200, body, {"X-Repo-Commit": revision, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'})

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path):
    """A hub on loopback. `hub.ask(*names)` gives what a new process prints for each model, and its stderr."""
    script = (
        "for name in sys.argv[1:]:\n    try: say('tiny/' + name, 'w6')\n    except ValueError as error: print(error)\n"
    )
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}
        server.root, server.fetched = tmp_path, set()
        server.ask = lambda *names: python(script, *names, **env, no_proxy="127.0.0.1").communicate()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_hub_model_downloads_once_follows_a_new_revision_and_works_offline(hub, folder):
    write_model(folder)
    (folder / "pytorch_model.bin").write_bytes(b"unneeded")
    reply, bar = hub.ask("model")
    assert (reply, "model.safetensors" in bar, "config.json" in bar) == ("w7\n", True, False)
    assert "model/pytorch_model.bin" not in hub.fetched
    hub.fetched.clear()
    assert (hub.ask("model"), hub.fetched) == (("w7\n", ""), set())

    write_model(folder, scripted_weights({"w6": "w8", "w8": "</s>"}))
    assert hub.ask("model")[0] == "w8\n"
    hub.shutdown()
    hub.server_close()
    output, noise = hub.ask("model", "other")
    assert (output.splitlines()[0], noise) == ("w8", "")
    assert "could not be downloaded" in output.splitlines()[1]


def test_a_hub_model_is_refused_before_its_weights_are_downloaded(hub, tmp_path):
    write_model(tmp_path / "gpt2", model_type="gpt2")
    write_model(tmp_path / "base", template=None)
    write_model(tmp_path / "gated")
    gpt2, base, gated, unknown = hub.ask("gpt2", "base", "gated", "unknown")[0].splitlines()
    assert "architecture is 'gpt2'" in gpt2
    assert "no chat template" in base
    assert "it is gated" in gated
    assert "no such model" in unknown
    assert not [name for name in hub.fetched if name.endswith(".safetensors")]
