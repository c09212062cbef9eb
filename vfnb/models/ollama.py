"""Finding out whether Ollama cut a conversation, which its OpenAI route does without a word.

That route cannot be told not to. Its own /api/chat can, so a request that may not have fitted is put to that too, for
one token.
"""

import json
from collections.abc import Awaitable, Callable

from vfnb.models.dialects.base import Json, arguments_object, parse_object, text_in
from vfnb.models.transport import Answer
from vfnb.records.calls import Response
from vfnb.records.errors import ContextLengthError, ProviderError

FINGERPRINT = "fp_ollama"

_FIX = "Give it a longer one, with OLLAMA_CONTEXT_LENGTH or a Modelfile's num_ctx."


class CutCheck:
    """The check of one model's replies. `send` takes a path at the server's root, and a body or None."""

    def __init__(self, send: Callable[[str, Json | None], Awaitable[Answer]]) -> None:
        self._send = send
        self._context: int | None = None
        """In tokens. 0 behind a gateway, which has no route to ask."""

    async def check(self, body: Json, response: Response) -> None:
        """Raise ContextLengthError if the prompt was cut, and mark a reply that outgrew the context as cut."""
        if self._context is None:
            self._context = await self._context_of(body["model"])
        # A model that is not loaded there runs in Ollama's cloud, where a second request would be charged for.
        if not self._context:
            return
        used = response.usage.total_tokens if response.usage else self._context
        # What was cut had no more tokens than bytes.
        if used + len(json.dumps(body["messages"])) < self._context:
            return
        answer = await self._send("/api/chat", _whole_or_refused(body))
        if answer.status != 200 and b"context" in answer.body:
            raise ContextLengthError(f"The conversation does not fit Ollama's context, so it was cut. {_FIX}", 400)
        if answer.status >= 500:
            raise ProviderError(f"Ollama answered {answer.status} when asked whether the prompt fitted.", answer.status)
        # It goes on generating past the end of the context, and forgets the start of the prompt to make room.
        if used > self._context:
            response.finish_reason = "length"

    async def _context_of(self, model: str) -> int | None:
        listed = parse_object((await self._send("/api/ps", None)).body.decode(errors="replace")) or {}
        if "models" not in listed:
            return 0
        contexts = {item["name"].lower(): item.get("context_length") for item in listed["models"] or ()}
        return contexts.get(model.lower()) or contexts.get(f"{model.lower()}:latest")


def _whole_or_refused(body: Json) -> Json:
    request = {"model": body["model"], "messages": list(map(_message, body["messages"])), "tools": body.get("tools")}
    return request | {"stream": False, "truncate": False, "options": {"num_predict": 1}}


def _message(message: Json) -> Json:
    content = message["content"] or ""
    urls = [] if isinstance(content, str) else [part["image_url"]["url"] for part in content if "image_url" in part]
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return {
        "role": message["role"],
        "content": text_in(content),
        "thinking": message.get("reasoning", ""),
        "images": [url.partition(",")[2] for url in urls],
        "tool_calls": [{"function": call | {"arguments": arguments_object(call["arguments"])}} for call in calls],
    }
