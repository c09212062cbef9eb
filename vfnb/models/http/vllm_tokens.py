"""vLLM's token endpoint. The conversation is tokenised here, so later turns can extend what was sampled."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from pydantic import Field

from vfnb.models.dialects.base import Dialect, Json, broken_off, finish_reason
from vfnb.models.http.address import Address
from vfnb.models.http.backend import HttpBackend
from vfnb.models.http.wire import TransportWire, Wire
from vfnb.models.local.hub import find_checkpoint
from vfnb.models.local.lifetime import Cancellation, delay_exit, in_stoppable_thread
from vfnb.models.local.renderer import Renderer
from vfnb.records.calls import Request, Response
from vfnb.records.errors import ConfigError, EndpointError
from vfnb.records.messages import AssistantMessage, Tool
from vfnb.records.tokens import TokenResponse, Tokens
from vfnb.support.extras import require
from vfnb.support.threads import in_thread

# Stated, so that the server adds no truncation of its own, nor its limit of 16 tokens.
_DEFAULTS = {"top_k": -1, "min_p": 0.0, "max_tokens": None, "skip_special_tokens": False}
_BESIDE_THE_PARAMETERS = ("cache_salt", "priority")
# The server would ignore these, since it never sees a tool or a message.
_CHAT_ONLY = ("tool_choice", "parallel_tool_calls", "response_format", "reasoning_effort")


class _Sampled(Response):
    ids: list[Annotated[int, Field(strict=True, ge=0, lt=2**31)]]
    logprobs: list[Any]


class _GenerateDialect(Dialect):
    """Its requests carry the whole body as their sampling."""

    path = "/inference/v1/generate"

    def encode(self, request: Request, stream: bool) -> Json:
        return {"model": self.model, **request.sampling}

    def decode(self, payload: Json) -> Response:
        choice = payload["choices"][0]
        if (reason := choice.get("finish_reason")) not in ("stop", "length", "repetition"):
            raise broken_off(f"finish_reason {reason!r}")
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        ending = finish_reason(reason != "stop", False)
        return _Sampled(message=AssistantMessage(), finish_reason=ending, ids=choice["token_ids"], logprobs=logprobs)

    def assemble(self, events: Iterable[Json]) -> Json:
        raise ValueError("no stream was asked for")


class VllmTokensBackend(HttpBackend):
    extends_tokens = True

    def __init__(self, name: str, address: Address, tokenizer: str | None, silence_seconds: float | None) -> None:
        super().__init__(name, address, None, False, silence_seconds, _GenerateDialect)
        self._tokenizer_name = tokenizer or name

    async def open(self, tools: Sequence[Tool], sampling: dict[str, Any]) -> None:
        _check(sampling)
        await in_stoppable_thread(lambda cancellation: self._load(tools, cancellation))
        await super().open(tools, sampling)

    async def complete(self, request: Request) -> Response:
        prompt = await in_thread(lambda: self._renderer.prompt(request))
        try:
            reply = await super().complete(Request(messages=[], sampling=self._body(prompt, request.sampling)))
        except EndpointError as error:
            if error.status_code != 404:
                raise
            fix = f"From version 0.30, vLLM serves {self.endpoint} only with --enable-scale-out."
            raise EndpointError(f"{error} {fix}", 404) from None
        assert isinstance(reply, _Sampled)
        tokens = Tokens(
            prompt, reply.ids, reply.logprobs, self._renderer.tokenizer.texts(reply.ids), self._is_quantized
        )
        stop = request.sampling.get("stop") or ()
        response = self._renderer.response(request, prompt, reply.ids, [stop] if isinstance(stop, str) else stop)
        response.finish_reason = finish_reason(reply.finish_reason == "length", bool(response.message.tool_calls))
        return TokenResponse.of(response, tokens)

    def _new_wire(self) -> Wire:
        route = "POST", self._address.root_route(self._dialect.path)
        return TransportWire(self._address, self._dialect, self._silence_seconds, route)

    def _load(self, tools: Sequence[Tool], cancellation: Cancellation) -> None:
        with delay_exit():
            for module in ("huggingface_hub", "jinja2", "tokenizers"):
                require(module, extra="local", purpose='dialect="vllm_tokens"')
        try:
            checkpoint = find_checkpoint(self._tokenizer_name, cancellation)
            self._renderer = Renderer.load(checkpoint)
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
        beside = {key: parameters.pop(key) for key in _BESIDE_THE_PARAMETERS if key in parameters}
        return {"token_ids": prompt, "sampling_params": parameters, **beside}


def _check(sampling: Json) -> None:
    if unheard := [key for key in _CHAT_ONLY if key in sampling]:
        raise ConfigError(
            f"vLLM's token endpoint cannot honour sampling {', '.join(unheard)}. Remove that, or use the chat route "
            "with vf.Model(name, base_url=..., tokens=True). Options for the template go in chat_template_kwargs."
        )
