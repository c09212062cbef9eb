"""verifiers' helpers. Those that score give its results, also where `vf.graders` and `vf.extract` are stricter."""

import functools
import importlib.util
import itertools
import logging
import re
from collections.abc import Sequence
from decimal import Decimal, InvalidOperation
from typing import Any

from vfnb.records.messages import Content, UserMessage
from vfnb.support.images import image_url
from vfnb.support.importing import require
from vfnb.support.processes import call_in_shared_worker

_COLOUR = re.compile(r"\x1b\[[\x30-\x3f]*[\x20-\x2f]*[\x40-\x7e]")
_SUMMARY_LINE = re.compile(r"\s*(PASSED|SKIPPED|FAILED|ERROR|XFAIL|XPASS)\s+([^\s\[].*?)\s*")
_LABEL = "(?:JUDGMENT|VERDICT|ANSWER)"


def content_text(content: Content | None) -> str:
    """A message's content as plain text, without images."""
    return UserMessage(content=content or "").text


def image_data_url(image: Any) -> str:
    """A PIL image as the `data:` URL of a PNG, for `ImageUrlSource(url=...)`."""
    return image_url(image)


def extract_boxed_answer(text: str, strict: bool = False) -> str:
    r"""What is inside the last `\boxed{}`. With none that closes: the whole text, or nothing if `strict`."""
    _, box, after = text.rpartition("\\boxed{")
    open_braces = 1
    for brace in re.finditer("[{}]", after if box else ""):
        open_braces += 1 if brace[0] == "{" else -1
        if not open_braces:
            return after[: brace.start()]
    return "" if strict else text


def parse_judge_choice(content: str | None, choices: Sequence[str] = ("A", "B", "C")) -> str | None:
    """The choice that a judge's reply settles on, whatever its letter case; None if there is none.

    A line such as `Final verdict: A` wins. Else, within the last box if there is one, it is the first choice after a
    label such as `Verdict:`, or with no label the last choice named. Reasoning in `<think>` does not count.
    """
    text = _after_thinking(content).strip().upper()
    spellings = {choice.upper(): choice for choice in choices}
    word = rf"(?<!\w)({'|'.join(map(re.escape, spellings))})(?!\w)"
    lines = (re.match(rf"\s*FINAL\s+{_LABEL}\s*(?:IS\s*)?[:-]?\s*{word}", line) for line in reversed(text.split("\n")))
    if final := next(filter(None, lines), None):
        return spellings[final[1]]
    text = extract_boxed_answer(_after_thinking(content), strict=True).strip().upper() or text
    label = re.search(rf"^\s*(?:FINAL\s+)?{_LABEL}\s*(?:IS\s*)?[:-]?", text, re.MULTILINE)
    named = re.findall(word, text[label.end() :] if label else text)
    return spellings[named[0 if label else -1]] if named else None


def verify_boxed_math_answer(response: str | None, answer: str, *, timeout_seconds: int = 5) -> float:
    """1.0 if the response's last box equals `answer`, as math-verify sees it, else 0.0. It needs the `math` extra.

    A response that takes more than `timeout_seconds` of CPU time to compare scores 0.0.
    """
    # Only the workers import it.
    if importlib.util.find_spec("math_verify") is None:
        require("math_verify", extra="math", purpose="verify_boxed_math_answer")
    given = extract_boxed_answer(_after_thinking(response), strict=True).strip()
    right = (extract_boxed_answer(answer, strict=True) or answer).strip()
    if not given or not right:
        return 0.0
    # math-verify's own timeout works only on a main thread. Importing sympy takes seconds, so that is not timed.
    compare, warm_up = functools.partial(_are_equal, right, given), functools.partial(_are_equal, "1+x", "x+1")
    try:
        return float(call_in_shared_worker(compare, timeout_seconds, warm_up))
    except TimeoutError:
        return 0.0


def compare_stdout_results(exec_stdout: str, expected: str, *, tolerance: float = 1e-3) -> bool:
    """Whether two outputs have the same words, or are all numbers that differ by at most `tolerance`."""
    got, wanted = exec_stdout.split(), expected.split()
    if got == wanted or len(got) != len(wanted):
        return got == wanted
    try:
        pairs = [(Decimal(first), Decimal(second)) for first, second in zip(got, wanted, strict=True)]
    except InvalidOperation:
        return False
    return all(a.is_finite() and b.is_finite() and abs(a - b) <= Decimal(str(tolerance)) for a, b in pairs)


def parse_pytest_outcomes(output: str | None) -> dict[str, str]:
    """Each test's outcome, such as PASSED, by its id, from the summary that `pytest -rA` prints."""
    lines = filter(None, map(_SUMMARY_LINE.fullmatch, _COLOUR.sub("", output or "").splitlines()))
    return {line[2] if line[1] in ("PASSED", "SKIPPED") else _without_reason(line[2]): line[1] for line in lines}


def _after_thinking(text: str | None) -> str:
    _, closed, answer = (text or "").rpartition("</think>")
    return answer if closed or "<think>" not in answer else ""


def _without_reason(text: str) -> str:
    """A parameter in brackets may itself hold the dash that comes before the reason."""
    starts = itertools.accumulate(text.split(" - "), lambda start, part: f"{start} - {part}")
    return next((start for start in starts if start.count("[") == start.count("]")), text).rstrip()


def _are_equal(*expressions: str) -> bool:
    from math_verify import parse, verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its timeout is off.
    right, given = (parse("\\boxed{" + expression + "}", parsing_timeout=None) for expression in expressions)
    return bool(verify(right, given, timeout_seconds=None))
