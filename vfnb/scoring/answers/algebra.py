"""Compare two values with sympy, through math-verify's parser. This runs in a worker process."""

import functools
import logging
import re
from fractions import Fraction
from typing import Any

from vfnb.scoring.answers.equality import any_equal, items

_DIGITS = 3_000
"""Two exact numbers are equal if their difference is zero to this many digits."""

_REPEATING = re.compile(r"(?<![\d.])(\d*)\.(\d*)\\(?:overline|bar) ?(?:\{(\d+)\}|(\d))")
# Not 2e-1, which is as likely to be about Euler's number.
_SCIENTIFIC = re.compile(r"\A(?=[^e]*\.|-?1e|.*e[-+]?0|.*e\d)(-?\d+(?:\.\d+)?)e\+?(-?)0*(\d+)\Z", re.IGNORECASE)
# A number that is no script and no argument, unlike those in `\log_2(8)` and `\frac 1 2`.
_FREE = r"(?<![\w^.])(?<!frac )(?<!sqrt )(?<!binom )(?<![_^] )"
_MIXED = re.compile(rf"{_FREE}(\d+) (\d+)/(\d+)")
# The parser adds neighbouring numbers, as if they were a mixed fraction: 2(3) and "2 3" would be 5.
_PRODUCT = re.compile(rf"({_FREE}\d+|\)) ?(?=[(\[]|\{{\d|\\binom|(?<=\))(?:\\frac|\d))")
_NEIGHBOURS = re.compile(rf"{_FREE}[\d.]+ \d")
# The parser takes `n(n+1)` for a call of the function n.
_CALL = re.compile(r"(?<![\\A-Za-z_^])([a-eik-z]{1,2}) ?(?=\()(?<!ln)")
_TRIGONOMETRY = re.compile(r"\\(?:sin|cos|tan|cot|sec|csc)")


def check(right: list[str], given: list[str]) -> bool:
    """Whether the given expressions are a right one. With none, it works out the references, which may be slow."""
    if not given:
        for value in (value for one in right for item in items(one) for value in item.values):
            same(value, "1")
        return False
    return any_equal(right, given, same)


def same(right: str, given: str) -> bool:
    """Whether two values, or two equations, are equal. What the parser does not know equals nothing."""
    from math_verify import verify
    from sympy import Eq, Expr  # type: ignore[import-untyped]

    # The parser would otherwise take R and r for one variable.
    letters = [set(re.findall(r"\\[A-Za-z]+|([A-Za-z])", text)) - {""} for text in (right, given)]
    ignores_case = all(len({letter.lower() for letter in found}) == len(found) for found in letters)
    gold, target = _parse(right, ignores_case), _parse(given, ignores_case)
    if gold is None or target is None or isinstance(gold, Eq) != isinstance(target, Eq):
        return False
    try:
        if isinstance(gold, Eq):
            ratio = ((gold.lhs - gold.rhs) / (target.lhs - target.rhs)).doit().simplify()
            return bool(ratio.is_number and ratio.is_finite and ratio.is_nonzero)
        if isinstance(gold, Expr) and isinstance(target, Expr) and not (gold.is_Matrix or target.is_Matrix):
            if gold.is_number and target.is_number:
                return _same_number(gold.doit(), target.doit(), right, given)
            if _differ_somewhere(gold.doit(), target.doit()):
                return False
    except (ArithmeticError, AttributeError, NotImplementedError, TypeError, ValueError):
        return False
    # math-verify's own timeouts are off: they would report a slow comparison as a wrong answer.
    return bool(verify(gold, target, timeout_seconds=None))


@functools.cache
def warm_up() -> None:
    """Import sympy and the parser, which takes seconds."""
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    same("(x+1)^2", "x^2+2x+1")


def _same_number(gold: Any, target: Any, right: str, given: str) -> bool:
    """Exact numbers must be equal. A decimal may be the other number rounded, if it has enough digits."""
    if not (gold.is_finite and target.is_finite):
        return bool(gold == target and gold.is_extended_real)
    if not _is_nonzero(gold - target):
        return True
    error, size = abs((gold - target).evalf(30)), abs(gold.evalf(30))
    decimals = [max(map(len, re.findall(r"\.(\d+)", text)), default=0) for text in (right, given)]
    places = min(filter(None, decimals), default=0)
    # A reference such as 1.25 is likely to be exact, and a reply in decimals could have been rounded as it was.
    is_rounded_reference = gold.is_Rational and gold.q > 20 and not decimals[1] and size * 10**places >= 100
    has_enough_digits = (places >= 2 and is_rounded_reference) or (places >= 6 and error <= size / 1000)
    # The last digit of a printed float may be off.
    return bool(has_enough_digits and (error * 10**places <= 0.5 or error <= size * 1e-15))


def _differ_somewhere(gold: Any, target: Any) -> bool:
    """Whether they differ at one point. This is quicker than algebra, and sees a difference however small."""
    variables = sorted(gold.free_symbols | target.free_symbols, key=str)
    difference = (gold - target).subs({variable: 3 + 2 * index for index, variable in enumerate(variables)})
    return bool(difference.is_number and difference.is_finite and _is_nonzero(difference))


def _is_nonzero(number: Any) -> bool:
    """A zero that sympy cannot prove comes out as a tiny number with no significant digits."""
    parts = number.evalf(15, maxn=_DIGITS).as_real_imag()
    return any(part != 0 and (part.is_comparable or abs(part) * 10 ** (_DIGITS // 2) > 1) for part in parts)


@functools.lru_cache(maxsize=1024)
def _parse(value: str, ignores_case: bool) -> Any:
    from latex2sympy2_extended import NormalizationConfig, latex2sympy  # type: ignore[import-untyped]
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig  # type: ignore[import-untyped]
    from sympy import Float, I, Rational, Symbol

    text = _MIXED.sub(r"\1\\frac{\2}{\3}", _SCIENTIFIC.sub(r"\1 \\times 10^{\2\3}", value))
    if _NEIGHBOURS.search(text):
        return None
    text = re.sub(r"([\d.]+) ?°", r"\\frac{\1\\pi}{180}" if _TRIGONOMETRY.search(text) else r"\1", text)
    text = _REPEATING.sub(_as_fraction, text)
    text = _CALL.sub(r"\1 \\cdot ", _PRODUCT.sub(r"\1 \\cdot ", text)).replace("%", r"/100")
    try:
        parsed = latex2sympy(
            text,
            normalization_config=NormalizationConfig(malformed_operators=True, nits=True, boxed="none"),
            conversion_config=ConversionConfig(lowercase_symbols=ignores_case),
        )
        exact = {decimal: Rational(str(decimal)) for decimal in parsed.atoms(Float)}
        imaginary = {symbol: I for symbol in parsed.free_symbols if isinstance(symbol, Symbol) and symbol.name == "i"}
        return parsed.xreplace(exact | imaginary) if exact or imaginary else parsed
    except Exception:  # The parser raises nothing more specific.
        return None


def _as_fraction(found: re.Match[str]) -> str:
    whole, fixed, cycle = found[1], found[2], found[3] or found[4]
    value = Fraction(f"0{whole}.{fixed}0") + Fraction(int(cycle), (10 ** len(cycle) - 1) * 10 ** len(fixed))
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"
