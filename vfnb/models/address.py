"""The address of an endpoint: where requests go, and which key and headers go with them."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit

from vfnb.models.dialects import client_class
from vfnb.models.dialects.base import OPENAI, Vendor
from vfnb.records.errors import ConfigError
from vfnb.support.keys import remember


@dataclass(frozen=True, repr=False)
class Address:
    """An endpoint's URL, key and headers as the user gave them. Variables are read when a run starts, not before."""

    chosen_dialect: str | None
    base_url: str | None = None
    api_key: str | None = None
    api_key_var: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    headers_from_env: Mapping[str, str] = field(default_factory=dict)
    is_for_claude: bool = False

    def __post_init__(self) -> None:
        if self.api_key is not None and self.api_key_var is not None:
            raise ConfigError("Give api_key or api_key_var, not both.")
        for variable in (self.api_key_var, *self.headers_from_env.values()):
            if variable is not None and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,60}", variable):
                raise ConfigError(
                    "api_key_var and headers_from_env take the names of environment variables, not their values. "
                    "Pass a value as api_key= or in headers=."
                )
        if self.base_url is not None:
            _check_url(self.base_url, "base_url")
        remember(self.api_key, *self.headers.values())

    @property
    def dialect(self) -> str:
        """A Claude model is Anthropic's, unless a URL names a gateway. Anthropic's key is not for OpenAI's variable."""
        has_their_key = self.api_key_var == "ANTHROPIC_API_KEY" or (self.api_key or "").startswith("sk-ant-")
        is_elsewhere = self.base_url or (os.environ.get(OPENAI.url_variable) and not has_their_key)
        is_anthropics = self.is_for_claude and not is_elsewhere
        return self.chosen_dialect or ("anthropic_messages" if is_anthropics else "chat_completions")

    @property
    def portable_dialect(self) -> str | None:
        """The `dialect=` for a Model that is given this one's URL: None where that would find out the same."""
        return self.chosen_dialect or (None if self.dialect == "chat_completions" else self.dialect)

    @property
    def vendor(self) -> Vendor:
        return OPENAI if self.dialect == "vllm_tokens" else client_class(self.dialect).vendor

    def url(self) -> str:
        """The base URL, credentials and query included."""
        vendor = self.vendor
        # Only the variable's can be refused here, since a base_url was checked when it was given.
        return _check_url(self.base_url or os.environ.get(vendor.url_variable) or vendor.url, vendor.url_variable)

    def route(self, path: str, *, at_root: bool = False) -> str:
        """The URL of a path under the base URL or, `at_root`, of one that the server offers beside its /v1."""
        parts, version = urlsplit(self.url()), self.vendor.version
        base = parts.path.rstrip("/").removesuffix("/v1" if at_root else version)
        return parts._replace(path=base + version + path).geturl()

    def key(self) -> str | None:
        """The key. A vendor's variable is used only for that vendor's host or the one in its URL variable."""
        vendor = self.vendor
        if self.api_key is not None:
            key = self.api_key
        elif self.api_key_var is not None:
            key = _variable(self.api_key_var, "api_key_var")
        elif _origin(self.url()) in (_origin(vendor.url), _origin(os.environ.get(vendor.url_variable, ""))):
            key = os.environ.get(vendor.key_variable, "")
            if not key and _origin(self.url()) == _origin(vendor.url) and not (self.headers or self.headers_from_env):
                raise ConfigError(
                    f"There is no key for {vendor.url}. Set {vendor.key_variable}, or pass api_key= to vf.Model. "
                    "For another server pass base_url=; to try vfnb with no key use vf.Model.local()."
                )
        else:
            return None
        return _sendable(key, "The API key") or None

    def own_headers(self) -> dict[str, str]:
        """The user's headers, by lower-case name; those from variables win."""
        headers = {name.lower(): value for name, value in self.headers.items()}
        for name, variable in self.headers_from_env.items():
            headers[name.lower()] = _variable(variable, f"headers_from_env[{name!r}]")
        for name in headers:
            if not re.fullmatch(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+", name):
                raise ConfigError("A header's name has a space, a colon or another character that HTTP forbids.")
        return {name: _sendable(value, f"The header {name!r}") for name, value in headers.items()}


def public_url(url: str) -> str:
    """The URL without the credentials or query that it may hold."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def _origin(url: str) -> tuple[str, str]:
    return urlsplit(url.strip().lower())[:2]


def is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url.strip())
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except (ValueError, AttributeError):
        return False


def _check_url(url: str, source: str) -> str:
    if not is_http_url(url):
        raise ConfigError(f"{source} must be a whole URL, such as http://localhost:8000/v1.")
    parts = urlsplit(url.strip())
    remember(unquote(parts.password or ""), *(value for _, value in parse_qsl(parts.query)))
    return url.strip()


def _variable(name: str, source: str) -> str:
    if not os.environ.get(name):
        raise ConfigError(f"{source} names the environment variable {name}, which is not set. Set it and run again.")
    return os.environ[name]


def _sendable(value: str, what: str) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[\t\x20-\x7e]*", value.strip()):
        raise ConfigError(f"{what} must be plain ASCII text on one line. Check what was pasted.")
    remember(value.strip())
    return value.strip()
