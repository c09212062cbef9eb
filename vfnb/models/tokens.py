"""Backends for servers that give token ids: vLLM, SGLang and llama-server."""

from collections.abc import Sequence
from typing import Any

from vfnb.models.address import Address
from vfnb.models.dialects.base import Conversation, DialectClient, Json, broken_off, finish_reason
from vfnb.models.http import HttpBackend, parse_reply
from vfnb.models.local.hub import delay_exit, find_checkpoint, in_stoppable_thread
from vfnb.models.local.renderer import Renderer
from vfnb.models.transport import PooledTransport
from vfnb.records.calls import Request, Response, Usage
from vfnb.records.errors import ConfigError, EndpointError, ProviderError
from vfnb.records.graph import TokenResponse, Tokens
from vfnb.records.messages import AssistantMessage, Tool
from vfnb.support.concurrency import in_thread
from vfnb.support.importing import require

# Weights of 16 bits take 2 bytes each, and those of 8 bits a little over 1.
_FULL_BYTES_PER_WEIGHT = 1.9

# Stated, so that the server adds no truncation of its own, nor its limit of 16 tokens.
_DEFAULTS = {"top_k": -1, "min_p": 0.0, "max_tokens": None, "skip_special_tokens": False}
# The server would ignore these, since it never sees a tool or a message.
_CHAT_ONLY = ("tool_choice", "parallel_tool_calls", "response_format", "reasoning_effort")


class ChatTokensBackend(HttpBackend):
    """The backend for `tokens=True`: the server renders the chat, and reports the tokens."""

    _is_quantized: bool | None = None

    async def complete(self, request: Request) -> Response:
        sampling = request.sampling | {"logprobs": True, "return_token_ids": True}
        request = request.model_copy(update={"sampling": sampling})
        response, payload = await self._exchange(request)
        # vLLM puts the prompt's ids beside the choices, and SGLang in each one, with two names for the rest.
        choice = payload["choices"][0]
        prompt = payload.get("prompt_token_ids") or choice.get("prompt_token_ids")
        is_from_llama = "predicted_n" in (payload.get("timings") or ())
        if not prompt and not (is_from_llama and isinstance(self._transport, PooledTransport)):
            raise EndpointError(
                f"The server of {self._dialect.model} sent no token ids. tokens=True needs a vLLM or SGLang that "
                "takes return_token_ids, or llama-server by base_url=. For any other, leave tokens= out."
            )
        try:
            tokens = await self._tokens(request, prompt, choice, response.usage)
        except (ProviderError, ValueError, LookupError, TypeError):
            # The reply is paid for, and is as good as ever for all but training.
            tokens = None
        return TokenResponse.of(response, tokens)

    async def _tokens(self, request: Request, prompt: Any, choice: Json, usage: Usage | None) -> Tokens | None:
        entries = choice["logprobs"]["content"]
        sampled: Any = choice.get("token_ids") or choice.get("response_token_ids")
        if not prompt:
            prompt, sampled = await self._llama_prompt(request), [entry["id"] for entry in entries]
        # llama-server leaves out a stop string's tokens, and all but the last of a character that takes several.
        if usage and (len(prompt), len(sampled)) != (usage.input_tokens, usage.completion_tokens):
            return None
        logprobs, texts = [entry["logprob"] for entry in entries], [str(entry["token"]) for entry in entries]
        return Tokens(list(prompt), list(sampled), logprobs, texts, bool(self._is_quantized))

    async def _llama_prompt(self, request: Request) -> Any:
        """Its chat route does not say how it read the prompt, but it offers both steps on their own."""
        if self._is_quantized is None:
            served = (await self._ask("/v1/models"))["data"]
            named = [item for item in served if item["id"] == self._dialect.model]
            sizes = (named or served)[0].get("meta") or {}
            self._is_quantized = sizes.get("size", 0) < _FULL_BYTES_PER_WEIGHT * sizes.get("n_params", 0)
        text = (await self._ask("/apply-template", self._dialect.encode(request, False)))["prompt"]
        body = {"model": self._dialect.model, "content": text, "add_special": True}
        return (await self._ask("/tokenize", body))["tokens"]

    async def _ask(self, path: str, body: Json | None = None) -> Any:
        return parse_reply((await self._send_beside(path, body)).body)


class _GenerateClient(DialectClient):
    """vLLM's token endpoint. Its requests carry the whole body as their sampling."""

    path = "/inference/v1/generate"

    def _body(self, request: Request, stream: bool, conversation: Conversation) -> Json:
        return request.sampling

    def decode(self, payload: Json) -> Response:
        choice = payload["choices"][0]
        reason = choice.get("finish_reason")
        if reason not in ("stop", "length", "repetition"):
            raise broken_off(f"finish_reason {reason!r}")
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        # Checked here, so that a malformed reply is retried. The prompt and the texts are the backend's to add.
        tokens = Tokens([], choice["token_ids"], logprobs, [""] * len(choice["token_ids"]))
        return TokenResponse(
            message=AssistantMessage(), finish_reason=finish_reason(reason != "stop", False), tokens=tokens
        )


class VllmTokensBackend(HttpBackend):
    """The backend for `dialect="vllm_tokens"`: the chat is rendered and tokenised here, and the server only samples."""

    extends_tokens = True

    def __init__(self, name: str, address: Address, tokenizer: str | None, silence_seconds: float | None) -> None:
        super().__init__(_GenerateClient(name, ""), address, None, False, silence_seconds)
        self._route = address.route(self._dialect.path, at_root=True)
        self._tokenizer_name = tokenizer or name

    async def open(self, tools: Sequence[Tool], sampling: dict[str, Any]) -> None:
        if unheard := [key for key in _CHAT_ONLY if key in sampling]:
            raise ConfigError(
                f"vLLM's token endpoint cannot honour sampling {', '.join(unheard)}. Remove that, or use the chat "
                "route with vf.Model(name, base_url=..., tokens=True). Options for the template go in "
                "chat_template_kwargs."
            )
        await in_stoppable_thread(lambda: self._load(tools))

    async def complete(self, request: Request) -> Response:
        prompt = await in_thread(lambda: self._renderer.prompt(request))
        try:
            reply = await super().complete(Request(messages=[], sampling=self._body(prompt, request.sampling)))
        except EndpointError as error:
            if error.status_code != 404:
                raise
            fix = f"From version 0.30, vLLM serves {self.endpoint} only with --enable-scale-out."
            raise EndpointError(f"{error} {fix}", 404) from None
        assert isinstance(reply, TokenResponse) and reply.tokens
        ids = reply.tokens.sampled
        tokens = Tokens(prompt, ids, reply.tokens.logprobs, self._renderer.tokenizer.texts(ids), self._is_quantized)
        response = self._renderer.response(request, prompt, ids)
        response.finish_reason = finish_reason(reply.finish_reason == "length", bool(response.message.tool_calls))
        return TokenResponse.of(response, tokens)

    def _load(self, tools: Sequence[Tool]) -> None:
        with delay_exit():
            for module in ("huggingface_hub", "jinja2", "tokenizers"):
                require(module, extra="local", purpose='dialect="vllm_tokens"')
        try:
            checkpoint = find_checkpoint(self._tokenizer_name)
            self._renderer = Renderer(checkpoint)
        except ConfigError as error:
            hint = "Its tokenizer and chat template are read here: tokenizer= names their hub id or folder."
            raise ConfigError(f"{error} {hint}") from error
        self._renderer.check_tools(tools)
        self._is_quantized = bool(checkpoint.read_json("config.json", optional=True).get("quantization_config"))

    def _body(self, prompt: list[int], sampling: Json) -> Json:
        ends = sorted({*self._renderer.tokenizer.end_tokens, *sampling.get("stop_token_ids", ())})
        parameters = _DEFAULTS | sampling | {"stop_token_ids": ends, "logprobs": 1}
        for key in ("chat_template_kwargs", *_CHAT_ONLY):
            parameters.pop(key, None)
        beside: Json = {key: parameters.pop(key) for key in ("cache_salt", "priority") if key in parameters}
        return {"token_ids": prompt, "sampling_params": parameters, **beside}
