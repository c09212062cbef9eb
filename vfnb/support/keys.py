"""Keys and passwords: how they are recognised, and their hiding in all that is saved or shown."""

import os
import re
import threading
from urllib.parse import quote, quote_plus

HIDDEN = "[redacted]"

# Below this length a value is a placeholder such as "x" or "1", and hiding it would garble messages.
_SHORTEST = 4
# So would hiding these, which are given to a client that insists on a key, for a server that takes none.
_NO_KEY = ("none", "null", "empty")
# Below this length a value may be an ordinary word, so it is hidden only where it stands alone.
_UNMISTAKABLE = 10
_SHORTEST_IN_A_VARIABLE = 6

SHAPES = re.compile(
    r"(?<![\w-])(?:sk-(?=[\w-]*\d)[\w-]{20,}|hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}"
    r"|xox[abprs]-[\w-]{20,}|AKIA[A-Z0-9]{16}|AIza[\w-]{35}|gsk_[A-Za-z0-9]{30,}|eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]+)"
    r"|(?<=://)[\w.%-]+:[^\s/@:{}\"']+(?=@\w)|-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]+?PRIVATE KEY-----"
)
_SURE_NAME = re.compile(
    r"(.*_)?(api_?key|(access|secret|private)_key|(access|auth|api|bearer|hf|github)_token|client_secret|authorization)"
)
_PASSWORD_NAME = re.compile(r"(.*_)?(password|passwd|cookie)")
_LIKELY_NAME = re.compile(r"(.*_)?(key|token|secret|credentials?|auth)")
_ONE_WORD = re.compile(r"((Bearer|Basic|Token) )?[!-z|~]+")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w./+=:-]{12,}")
_SECRET_VARIABLE = re.compile(
    r"(KEY|TOKEN|SECRET|PASSW(OR)?D|CREDENTIAL|COOKIE|AUTH(ORIZATION)?)S?(_|\d|$)|(^|_)(PASS|PAT)$", re.IGNORECASE
)
_LOGIN_IN_URL = re.compile(r"(?<=://)[^\s/?#'\"]+(?=@[\w\[])")
# Some clients leave the host out of the URL that they quote. A database's connection string is no URL.
_KEY_IN_QUERY = re.compile(
    r"((?:[?&][\w.-]*(?:key|token|secret|passw(?:or)?d|signature|credential|auth)|[?&](?:sig|appid)"
    r"|(?<=[;\s])(?:password|pwd)(?==\w))=)[^&#;\s'\"]+",
    re.IGNORECASE,
)

_lock = threading.Lock()
_known: frozenset[str] = frozenset()
_in_variables: frozenset[str] = frozenset()
_pattern: re.Pattern[str] | None = None


def looks_secret(name: str, value: str, *, in_data: bool = False) -> bool:
    """In data, a column called `key` or `password` is more often a puzzle's than an account's."""
    name = re.sub(r"\W|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if _SURE_NAME.fullmatch(name):
        return bool(_ONE_WORD.fullmatch(value))
    if _PASSWORD_NAME.fullmatch(name):
        return bool(_RANDOM.fullmatch(value) if in_data else value)
    return not in_data and bool(_LIKELY_NAME.fullmatch(name) and _RANDOM.fullmatch(value))


def remember(*values: str | None) -> None:
    """Hide these values, and the token in a value like `Bearer token`, from now on."""
    global _known
    with _lock:
        if fresh := _forms_of({value for value in values if value}) - _known:
            _known |= fresh
            _compile()


def remembered() -> frozenset[str]:
    """The keys that vfnb was given. Those that only stand in a variable are not among them, so no worker gets them."""
    return _known


def hide_variables() -> None:
    """Hide the values of the environment variables that look secret by their names, from now on."""
    global _in_variables
    values = (os.environ.get(name, "").strip() for name in os.environ if _SECRET_VARIABLE.search(name))
    # MAX_TOKENS holds a number, and GOOGLE_APPLICATION_CREDENTIALS a path.
    secrets = {
        value
        for value in values
        if len(value) >= _SHORTEST_IN_A_VARIABLE and not (value.isdecimal() and len(value) < _UNMISTAKABLE)
        if not (os.path.isabs(value) and os.path.exists(value))
    }
    written = {spell(value) for value in _forms_of(secrets) for spell in (str, quote, quote_plus) if value.isascii()}
    with _lock:
        if fresh := (secrets | written) - _in_variables:
            _in_variables |= fresh
            _compile()


def redact(text: str) -> str:
    """The text without any value that is to be hidden."""
    return _pattern.sub(HIDDEN, text) if _pattern else text


def without_keys(text: str) -> str:
    """The same, and without credentials in URLs or anything that is shaped as a key. For an exception or source."""
    hide_variables()
    return _KEY_IN_QUERY.sub(rf"\1{HIDDEN}", _LOGIN_IN_URL.sub(HIDDEN, SHAPES.sub(HIDDEN, redact(text))))


def _forms_of(values: set[str]) -> set[str]:
    tokens = {value.partition(" ")[2] for value in values if value.lower().startswith(("bearer ", "basic "))}
    return {value for value in values | tokens if len(value) >= _SHORTEST and value.lower() not in _NO_KEY}


def _compile() -> None:
    global _pattern
    _pattern = re.compile("|".join(map(_matcher, sorted(_known | _in_variables, key=len, reverse=True))))


def _matcher(value: str) -> str:
    return re.escape(value) if len(value) >= _UNMISTAKABLE else rf"(?<!\w){re.escape(value)}(?!\w)"
