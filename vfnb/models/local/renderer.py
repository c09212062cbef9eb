"""The renderer: it turns a conversation into token ids through a chat template, and sampled ids into a reply."""

import functools
import json
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn, cast

from vfnb.models.dialects.base import arguments_object, finish_reason, stop_strings
from vfnb.models.local.hub import SERVE_INSTEAD, TEMPLATE_FILES, Checkpoint, cannot_run, delay_exit, package
from vfnb.records.calls import Request, Response, Usage
from vfnb.records.errors import ConfigError, ProviderError, describe
from vfnb.records.graph import Past, TokenRequest
from vfnb.records.images import prompt_images
from vfnb.records.messages import (
    AssistantMessage,
    Message,
    Tool,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from vfnb.support.jsonable import clean_text

END_TOKEN_FILES = ("config.json", "generation_config.json")

_BROKEN = "\ufffd"
_LONGEST_CHARACTER = 4

_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")

_PROBE_TOOL = Tool(
    name="probe_tool",
    description="Probe.",
    parameters={"type": "object", "properties": {"x": {"type": "string", "description": "X."}}, "required": ["x"]},
)
_PROBE_CALL = ToolCall(id="probecall", name=_PROBE_TOOL.name, arguments='{"x": "probe_argument"}')
_PROBE_RESULT = ToolMessage(tool_call_id=_PROBE_CALL.id, name=_PROBE_TOOL.name, content="probe_result")

_CLOSING = re.compile(r"\s*(</tool_call>|\Z)")

_WHY_NO_TOOLS = (
    "its chat template drops tools or their results, or does not write calls as JSON in <tool_call> tags, the only "
    "syntax supported. Use a model that was trained to call tools, or serve this one with vLLM or llama.cpp and a "
    "template for tools, and use vf.Model(name, base_url=...)."
)
_STAND_IN = "7c1f0d5e9b2a4e63a8d4stand"


class Tokenizer:
    """A model's tokenizer.json, and the tokens that end its turn."""

    def __init__(self, checkpoint: Checkpoint, eos_token: str | None) -> None:
        with delay_exit():
            self._tokenizer = checkpoint.read("tokenizer.json", _parse_tokenizer)
            ends: list[Any] = [self._tokenizer.token_to_id(eos_token)] if eos_token else []
        for filename in END_TOKEN_FILES:
            ids = checkpoint.read_json(filename, optional=True).get("eos_token_id")
            ends.extend(ids if isinstance(ids, list) else [ids])
        self.end_tokens = frozenset(token for token in ends if isinstance(token, int))
        """Three files may each name some, and fine-tuned models often update only one of them."""
        if not self.end_tokens:
            raise cannot_run(
                checkpoint.name, "it names no token that ends a reply", "Set eos_token_id in its config.json."
            )
        self._text_of = functools.lru_cache(2**16)(self._in_mid_text)

    def encode(self, text: str) -> list[int]:
        """The chat template has already written any start token, so none is added."""
        with delay_exit():
            return list(self._tokenizer.encode(clean_text(text), add_special_tokens=False).ids)

    def decode(self, tokens: list[int], *, keep_special: bool) -> str:
        with delay_exit():
            return str(self._tokenizer.decode(tokens, skip_special_tokens=not keep_special))

    def texts(self, tokens: list[int]) -> list[str]:
        """Each token's text. A character that takes several tokens goes with the last."""
        texts: list[str] = []
        held: list[int] = []
        for position, token in enumerate(tokens, 1):
            text = self._text_of(*held, token)
            is_partial = text.endswith(_BROKEN) and len(held) < 2 * _LONGEST_CHARACTER and position < len(tokens)
            held = [*held, token] if is_partial else []
            texts.append("" if is_partial else text)
        return texts

    def _in_mid_text(self, *tokens: int) -> str:
        """Some tokenizers drop the space that a text begins with."""
        lead = self.encode("a")
        return self.decode([*lead, *tokens], keep_special=True).removeprefix(self.decode(lead, keep_special=True))


def _parse_tokenizer(text: str) -> Any:
    # Settings left over from training would silently cut or pad a prompt.
    definition = json.loads(text) | {"truncation": None, "padding": None}
    tokenizer = package("tokenizers").Tokenizer.from_str(json.dumps(definition))
    # From version 1.0, only a compiled tokenizer encodes.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


class ChatTemplate:
    """A model's Jinja chat template, which writes a conversation as the text that the model continues."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.read_json("tokenizer_config.json", optional=True)
        legacy = checkpoint.read_json("special_tokens_map.json", optional=True)
        self.special_tokens = _special_tokens(legacy) | _special_tokens(config)
        sources = _sources(checkpoint, config)
        self._plain = _compile(checkpoint.name, sources["default"])
        self._with_tools = _compile(checkpoint.name, sources["tool_use"]) if "tool_use" in sources else self._plain
        self.has_reasoning = "</think>" in sources["default"]

    def render(self, messages: Sequence[Message], request: Request) -> str:
        """The messages, with the request's tools and `chat_template_kwargs`."""
        tools = [{"type": "function", "function": tool.model_dump(exclude={"type"})} for tool in request.tools]
        try:
            return (self._with_tools if tools else self._plain)(
                self.special_tokens | request.sampling.get("chat_template_kwargs", {}),
                messages=[_message_dict(message) for message in messages],
                tools=tools or None,
                documents=None,
                add_generation_prompt=True,
            )
        except Exception as error:
            raise ProviderError(f"The chat template refused the conversation: {describe(error)}", 400) from error

    @functools.cached_property
    def carries_tools(self) -> bool:
        """Found by rendering a whole exchange and reading it back."""
        request = Request(messages=[UserMessage(content="Hello.")], tools=[_PROBE_TOOL])
        try:
            offer = self.render(request.messages, request)
            text = self.render([*request.messages, AssistantMessage(tool_calls=[_PROBE_CALL]), _PROBE_RESULT], request)
        except ProviderError:
            return False
        calls = [call.arguments for call in split_tool_calls(text)[1] if call.name == _PROBE_TOOL.name]
        return _PROBE_TOOL.name in offer and _PROBE_CALL.arguments in calls and _PROBE_RESULT.text in text


def _special_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    values = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    return {key: value for key, value in values.items() if key.endswith("_token") and isinstance(value, str)}


def _sources(checkpoint: Checkpoint, config: Mapping[str, Any]) -> dict[str, Any]:
    """Templates by name. Files win over the tokenizer's config, which holds one template or a list of them."""
    sources = {name: checkpoint.read(file, str) for name, file in TEMPLATE_FILES.items() if checkpoint.has(file)}
    inline = config.get("chat_template")
    if not sources and isinstance(inline, list):
        sources = {item.get("name", ""): item.get("template", "") for item in inline if isinstance(item, dict)}
    elif not sources and isinstance(inline, str):
        sources = {"default": inline}
    if not sources.get("default"):
        raise cannot_run(
            checkpoint.name,
            "it has no chat template",
            "Use its instruction-tuned version, or add a chat_template.jinja.",
        )
    return sources


def _compile(name: str, source: str) -> Callable[..., str]:
    environment = package("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    try:
        # `generation` blocks mark text for training and render it unchanged, as an empty `with` does.
        return cast(Callable[..., str], environment.from_string(_GENERATION_TAG.sub(r"\1with\2", source)).render)
    except package("jinja2").TemplateError as error:
        raise cannot_run(name, f"its chat template is not valid ({error})", f"Fix it. Or: {SERVE_INSTEAD}") from error


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what the model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _message_dict(message: Message) -> dict[str, Any]:
    fields = message.model_dump(exclude_none=True, exclude={"provider_state", "tool_calls"})
    fields["content"] = message.text
    for call in message.get("tool_calls", ()):
        function = {"name": call.name, "arguments": arguments_object(call.arguments)}
        fields.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return fields


def split_tool_calls(text: str) -> tuple[str, list[ToolCall]]:
    """The text without its calls, and the calls. A block that is not a valid call stays in the text."""
    kept, calls, position = [], [], 0
    for opening in re.finditer(r"<tool_call>\s*", text):
        # The JSON decides where the block ends, since an argument may itself hold either tag.
        if opening.start() < position:
            continue
        try:
            body, end = json.JSONDecoder().raw_decode(text, opening.end())
        except (ValueError, RecursionError):
            continue
        closing = _CLOSING.match(text, end)
        if closing and isinstance(body, dict) and isinstance(body.get("name"), str):
            arguments = body.get("arguments", body.get("parameters", {}))
            calls.append(ToolCall(id=f"call_{uuid.uuid4().hex[:12]}", name=body["name"], arguments=arguments))
            kept.append(text[position : opening.start()])
            position = closing.end()
    return "".join([*kept, text[position:]]), calls


class Renderer:
    """A model's chat template and tokenizer, used together."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name = checkpoint.name
        self.template = ChatTemplate(checkpoint)
        self.tokenizer = Tokenizer(checkpoint, self.template.special_tokens.get("eos_token"))

    def check_tools(self, tools: Sequence[Tool]) -> None:
        if tools and not self.template.carries_tools:
            raise ConfigError(f"{self.name!r} cannot use tools: {_WHY_NO_TOOLS}")

    def prompt(self, request: Request) -> list[int]:
        """The stored tokens and what follows them, where they can be extended; else all of it rendered afresh."""
        if prompt_images(request.messages):
            raise ProviderError(
                f"{self.name!r} reads only text, and the conversation holds an image. "
                "Use a vision model through vf.Model(name, base_url=...).",
                400,
            )
        uses_tools = request.tools or any(item.get("tool_calls") for item in request.messages)
        if uses_tools and not self.template.carries_tools:
            raise ProviderError(f"{self.name!r} cannot use tools: {_WHY_NO_TOOLS}", 400)
        extended = self._extended(request, request.past) if isinstance(request, TokenRequest) else None
        prompt = extended or self.tokenizer.encode(self.template.render(request.messages, request))
        if not prompt:
            raise ProviderError(f"The chat template of {self.name!r} rendered the conversation as no text.", 400)
        return prompt

    def read(self, tokens: list[int], request: Request, stop: str | Sequence[str]) -> tuple[str, bool]:
        """The reply so far, and whether an end token or a stop string has ended it."""
        ended = bool(tokens) and tokens[-1] in self.tokenizer.end_tokens
        # The tags around a tool call may be special tokens.
        text = self.tokenizer.decode(tokens[:-1] if ended else tokens, keep_special=bool(request.tools))
        stops = [text.index(item) for item in stop_strings(stop) if item in text]
        return text[: min(stops, default=None)], ended or bool(stops)

    def response(self, request: Request, prompt: list[int], tokens: list[int]) -> Response:
        text, stopped = self.read(tokens, request, request.sampling.get("stop", ()))
        message = self._message(text, request, prompt)
        return Response(
            message=message,
            finish_reason=finish_reason(not stopped, bool(message.tool_calls)),
            usage=Usage(prompt_tokens=len(prompt), completion_tokens=len(tokens)),
        )

    def _message(self, text: str, request: Request, prompt: list[int]) -> AssistantMessage:
        reasoning = None
        if self.template.has_reasoning:
            is_open = self.tokenizer.decode(prompt[-8:], keep_special=True).rstrip().endswith("<think>")
            if is_open or text.lstrip().startswith("<think>"):
                reasoning, _, text = text.lstrip().removeprefix("<think>").partition("</think>")
                reasoning, text = reasoning.strip() or None, text.lstrip()
        rest, calls = split_tool_calls(text) if request.tools else (text, [])
        content = (rest.strip() or None) if calls else text
        return AssistantMessage(content=content, reasoning_content=reasoning, tool_calls=calls or None)

    def _extended(self, request: Request, past: Past) -> list[int] | None:
        *before, reply = request.messages[: past.messages]
        after = request.messages[past.messages :]
        # A stop string was cut from the message but is in the tokens, and a template may move a system message.
        text, _ = self.read(past.token_ids[-past.sampled :], request, ())
        as_sampled = self._message(text, request, past.token_ids[: -past.sampled])
        if _texts(as_sampled) != _texts(reply) or any(message.role == "system" for message in after):
            return None
        try:
            rendered = self.template.render([*before, AssistantMessage(content=_STAND_IN), *after], request)
            _, rest = rendered.split(_STAND_IN)
        except (ProviderError, ValueError):
            return None
        following, last = self.tokenizer.encode(rest), past.token_ids[-1]
        # The template closes the reply, which the model has done itself unless it was cut off.
        if last in self.tokenizer.end_tokens and last in following:
            end = following.index(last)
            if not self.tokenizer.decode(following[:end], keep_special=True).strip():
                following = following[end + 1 :]
        return past.token_ids + following


def _texts(message: Message) -> tuple[str, str]:
    return message.text, message.get("reasoning_content", "")
