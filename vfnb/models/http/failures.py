"""What a failed exchange means, and what the user can do about it."""

import email.utils
import json
import math
import re
import time
from collections.abc import Mapping
from typing import Any

import httpx

from vfnb.models.connection import Crowded, StaleConnection, Unreachable, is_transient_status
from vfnb.models.http.address import public_url
from vfnb.models.http.transport import Answer, WasClosing, Wire
from vfnb.records.errors import ContextLengthError, EndpointError, ProviderError
from vfnb.support.text import one_line, redact

LONGEST_RETRY_AFTER = 15 * 60

_CONTEXT = re.compile(
    r"context[ _-](length|window|size|limit)|maximum (model|prompt|input) length|max_model_len|max_seq_len"
    r"|(prompt|input|request|conversation) (is |was )?too long|too many (input )?tokens|exceed_context_size"
    r"|input token count.*exceeds|reduce the length of the messages|`?inputs`? tokens \+ `?max_new_tokens",
    re.IGNORECASE,
)
# A server's own failure may speak of the context too, so there only an error code says that the request is too long.
_CONTEXT_CODE = re.compile(r'"(code|type)": ?"(context_length_exceeded|exceed_context_size_error)"')
# For an error with no status: words that say that the request passed a limit, and do not merely name the limit.
_OVERFLOW = re.compile(
    r"maximum (context|model|prompt|input) length|exceeds? the (\w+ ){0,2}context|(prompt|input) (is )?too long",
    re.IGNORECASE,
)
# llama.cpp's slots share one cache. When that fills, it ends every request under way, however short.
_CROWDED = re.compile(r"context size has been exceeded", re.IGNORECASE)
# OpenAI's 429 for a request that alone is more than a minute's tokens. No wait helps.
_OVER_THE_RATE = re.compile(r"request too large for", re.IGNORECASE)
# Where Ollama, llama.cpp, Groq and vLLM begin to quote the model or the request, which may speak of anything.
_QUOTATION = re.compile(r"""raw='|Failed to parse input at pos|["'](failed_generation|input)["']:""")
_QUOTA = re.compile(
    r"insufficient[ _](quota|credits?|balance|funds)|billing_(hard_limit|not_active|error)|credit balance"
    r"|budget has been exceeded|spend(ing)? limit|reached your specified .*usage limits",
    re.IGNORECASE,
)
# Google says this for a per-minute limit as well, and then names the time to wait.
_QUOTA_UNLESS_BRIEF = re.compile(r"exceeded your current quota(?!.*retry ?(in|delay))", re.IGNORECASE | re.DOTALL)
_UNKNOWN_MODEL = re.compile(
    r"model_not_found|invalid[ _]model|(unknown|no such) model|not a valid model"
    r"|\bmodel\b\s*\S*\s*(does not exist|(was |is )?not found)",
    re.IGNORECASE,
)
_BAD_KEY = re.compile(r"(invalid|incorrect)[ _]api[ _]key|api key not valid", re.IGNORECASE)
_ONE_REQUEST = re.compile(r"moderat|flagged|content[ _](policy|filter)|safety", re.IGNORECASE)
_STATUS_OF_TYPE = {
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "overloaded_error": 529,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
}
# The Responses API's codes for a request that can never succeed.
_HOPELESS_CODE = re.compile(r"invalid_\w+|\w*image\w*|\w+_policy(_violation)?|data_residency_mismatch")


class Diagnosis:
    """Turns one endpoint's failures into typed errors."""

    def __init__(self, wire: Wire, model: str) -> None:
        self._wire = wire
        self._model = model
        self.has_answered = False

    def no_answer(self, error: httpx.TransportError) -> ProviderError:
        where = self._wire.url + (f" through the proxy {self._wire.proxy}" if self._wire.proxy else "")
        if isinstance(error, httpx.TimeoutException):
            return ProviderError(f"{where}: {error}", 504)
        if not isinstance(error, httpx.ConnectError | httpx.ProxyError):
            kind = StaleConnection if isinstance(error, WasClosing) else ProviderError
            return kind(f"{where}: the connection broke: {error}", 503)
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return EndpointError(
                f"The certificate of {where} is not trusted: {error}. For a private CA, set SSL_CERT_FILE.", 503
            )
        fix = "the proxy variables and NO_PROXY" if self._wire.proxy else "base_url"
        return Unreachable(f"Cannot connect to {where}: {error}. Check that the server is running, and {fix}.", 503)

    def refusal(self, answer: Answer) -> ProviderError:
        """For a status other than 200."""
        text = answer.body[:20_000].decode(errors="replace")
        if 300 <= answer.status < 400:
            target = public_url(answer.headers.get("location", "")).removeprefix("://")
            return EndpointError(
                f"{self._wire.url} redirects to {target}. Set base_url to where it leads.", answer.status
            )
        return self._classify(answer.status, text, _retry_after(answer.headers))

    def embedded(self, error: Any, answer: Answer) -> ProviderError:
        """For an error inside a 200 response or a stream."""
        fields = error if isinstance(error, dict) else {}
        codes = [str(fields.get(key)) for key in ("code", "status", "status_code", "type")]
        numeric = [int(code) for code in codes if re.fullmatch(r"[45]\d\d", code)]
        named = [_STATUS_OF_TYPE[code] for code in codes if code in _STATUS_OF_TYPE]
        text = json.dumps({"error": error})
        is_hopeless = any(map(_HOPELESS_CODE.fullmatch, codes)) or _OVERFLOW.search(_unquoted(text))
        status = next(iter([*numeric, *named]), 400 if is_hopeless else 502)
        return self._classify(status, text, _retry_after(answer.headers))

    def malformed(self, answer: Answer, error: Exception) -> ProviderError:
        start = one_line(redact(answer.body[:2000].decode(errors="replace")), 200)
        if not self.has_answered and re.match(r"<(!doctype )?html", start, re.IGNORECASE) and len(answer.body) > 2000:
            return EndpointError(f"{self._wire.url} is a web page, not an API. base_url usually ends in /v1.", 502)
        return ProviderError(f"{self._wire.url} sent a malformed reply ({type(error).__name__}): {start}", 502)

    def _classify(self, status: int, text: str, retry_after: float | None) -> ProviderError:
        said = f"{self._wire.url} answered {status}: {one_line(redact(_message_in(text)), 600).rstrip('.')}."
        text = _unquoted(text)
        if status == 402 or _QUOTA.search(text) or _QUOTA_UNLESS_BRIEF.search(text):
            return EndpointError(f"{said} The quota or credit is spent; top it up.", status)
        if retry_after is not None and retry_after > LONGEST_RETRY_AFTER:
            return EndpointError(f"{said} Its Retry-After asks for a wait of {retry_after / 3600:.1f} hours.", status)
        if status == 429 and _OVER_THE_RATE.search(text):
            return ProviderError(said, 413)
        if _CROWDED.search(text):
            why = "Requests that ran together filled the server's cache: lower concurrency=, or give it more context."
            return Crowded(f"{said} {why}", status)
        if _CONTEXT_CODE.search(text) or (not is_transient_status(status) and _CONTEXT.search(text)):
            return ContextLengthError(said, status)
        if fix := self._fix_for(status, text):
            return EndpointError(f"{said} {fix}", status)
        return ProviderError(said, status, retry_after)

    def _fix_for(self, status: int, text: str) -> str | None:
        """The fix, if this failure means that no request can succeed."""
        first_contact = not self.has_answered and not _ONE_REQUEST.search(text)
        if status == 401 or (status == 403 and first_contact) or (status == 400 and _BAD_KEY.search(text)):
            if self._wire.has_key:
                return "Check the API key (api_key or api_key_var), and that it may use this model."
            return "No key was sent: OPENAI_API_KEY goes only to OpenAI. Pass api_key= or api_key_var= to vf.Model."
        if status == 407:
            return "The proxy wants a user name and password: put them in the proxy variable's URL."
        if first_contact and status in (400, 404, 422) and _UNKNOWN_MODEL.search(text):
            return f"Check the model's name, {self._model!r}, against those that the server lists at /models."
        if first_contact and status in (404, 405):
            return f"Check base_url (it usually ends in /v1), the dialect, and the model's name, {self._model!r}."
        return None


def _unquoted(text: str) -> str:
    return _QUOTATION.split(text, maxsplit=1)[0]


def _message_in(text: str) -> str:
    try:
        found: Any = json.loads(text)
    except (ValueError, RecursionError):
        return text or "(no text)"
    found = found[0] if isinstance(found, list) and found else found
    for key in ("error", "message", "detail"):
        if isinstance(found, dict) and found.get(key):
            found = found[key]
    return found if isinstance(found, str) else text


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        value = headers.get(name)
        try:
            seconds = float(value or "") * unit
        except ValueError:
            date = email.utils.parsedate_tz(value) if value else None
            seconds = email.utils.mktime_tz(date) - time.time() if date else math.nan
        if math.isfinite(seconds):
            return max(0.0, seconds)
    return None
