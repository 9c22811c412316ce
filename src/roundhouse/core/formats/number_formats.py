"""A number as a spreadsheet shows it, by the format codes of ECMA-376, in English.

The libraries for this either need a package that has no wheel, or show 0.999 as 0.00.
"""

import operator
import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache

_TOKEN = re.compile(r'"[^"]*"|\[[^]]*]|[\\_*].|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+|.', re.IGNORECASE | re.DOTALL)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=) *(-?\d+(?:\.\d+)?)]")
_TESTS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "=": "eq", "<>": "ne"}
_OF_TIME = re.compile(r"[ymdhs]+|\[(h+|m+|s+)]", re.IGNORECASE)
_DIGITS = {"0": "0", "#": "", "?": " "}  # and what each shows where the number has no digit
_EXACT = Context(prec=2000, rounding=ROUND_HALF_UP)
# What these show depends on the reader's own country, so they get the form that is the same everywhere.
_LOCAL = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}
_LONGEST = 255


def shown(value: float, form: str, *, since_1904: bool = False) -> str:
    sections = _sections(_LOCAL.get(form, form)[:_LONGEST])
    tokens, has_sign = _section_for(value, sections)
    try:
        if any(map(_OF_TIME.fullmatch, tokens)):
            return _time(value, tokens, 1462 * since_1904).strip()
        text = _number(Decimal(_general(abs(value))), tokens).strip()
    except (ArithmeticError, ValueError):  # where a spreadsheet shows ####
        return _general(value)
    return "-" + text if value < 0 and not has_sign and re.search("[1-9]", text) else text


def _general(value: float) -> str:
    """A long number keeps its digits, where a narrow column would show an exponent."""
    if isinstance(value, int) or (value.is_integer() and abs(value) < 1e21):
        return str(value) if isinstance(value, int) else format(Decimal(repr(value)).to_integral(), "f")
    return format(Decimal(f"{value:.15g}"), "f") if 1e-9 <= abs(value) < 1e21 else f"{value:.15G}"


@lru_cache(1024)
def _sections(form: str) -> list[list[str]]:
    sections = [list[str]()]
    for token in _TOKEN.findall(form):
        sections.append([]) if token == ";" else sections[-1].append(token)
    return [each for each in sections[:3] if "@" not in each and (each or len(sections) > 1)] or [["General"]]


def _section_for(value: float, sections: Sequence[list[str]]) -> tuple[list[str], bool]:
    """And whether it says itself that the number is negative."""
    conditions = [next(filter(None, map(_CONDITION.fullmatch, each)), None) for each in sections]
    if any(conditions):
        fitting = (
            tokens
            for tokens, each in zip(sections, conditions, strict=True)
            if not each or getattr(operator, _TESTS[each[1]])(value, float(each[2]))
        )
        return next(fitting, ["General"]), False
    index = 1 if value < 0 else 2 if value == 0 else 0
    return (sections[index], index == 1) if index < len(sections) else (sections[0], False)


def _literal(token: str) -> str:
    if token.startswith("[") and len(token) > 1:  # a currency; or a colour, a condition or a country
        return token[2:-1].partition("-")[0] if token.startswith("[$") else ""
    return {'"': token[1:-1], "\\": token[1:], "_": "", "*": ""}.get(token[0], token)


def _number(value: Decimal, tokens: Sequence[str]) -> str:
    if not (places := [index for index, token in enumerate(tokens) if token in _DIGITS]):
        return "".join(format(value, "f") if each.lower() == "general" else _literal(each) for each in tokens)
    if "/" in tokens[places[0] :] and (fraction := re.search(r"(?:([0#?]+) +)?[0#?]+/(\d+|[#?]+)", "".join(tokens))):
        return _fraction(value, bool(fraction[1]), fraction[2])
    split = next((index for index, token in enumerate(tokens) if token.lower() in ("e+", "e-")), len(tokens))
    head, exponent = list(tokens[:split]), ""
    last = max(index for index in places if index < split)
    thousands = len(re.split("[^,]", "".join(head[last + 1 :]))[0])
    value, grouped = value.scaleb(2 * tokens.count("%") - 3 * thousands, _EXACT), "," in head[places[0] : last]
    head = [token for index, token in enumerate(head) if token != "," or not places[0] < index <= last + thousands]
    point = head.index(".") if "." in head else len(head)
    before, after = (sum(token in _DIGITS for token in part) for part in (head[:point], head[point:]))
    if split < len(tokens):
        power = Context(prec=after + 1, rounding=ROUND_HALF_UP).plus(value).adjusted() if value else 0
        power -= power % max(1, before)
        sign = "-" if power < 0 else "+" * tokens[split].endswith("+")
        value, exponent = value.scaleb(-power), tokens[split][0] + sign + _whole(str(abs(power)), tokens[split + 1 :])
    whole, _, part = format(value.quantize(Decimal(1).scaleb(-after), context=_EXACT), "f").partition(".")
    whole, digits = whole.lstrip("0"), iter(part.rstrip("0"))
    text = _whole(f"{int(whole):,}" if grouped and whole else whole, head[:point])
    return text + "".join(next(digits, _DIGITS[t]) if t in _DIGITS else _literal(t) for t in head[point:]) + exponent


def _whole(digits: str, tokens: Sequence[str]) -> str:
    """From the right, a digit for each place. The first place takes all that are left."""
    first = next((index for index, token in enumerate(tokens) if token in _DIGITS), None)
    text, digits = (digits, "") if first is None else ("", digits)
    for index, token in reversed(list(enumerate(tokens))):
        if token in _DIGITS:
            taken = digits if index == first else digits[-2 if digits.endswith(",") else -1 :]
            text, digits = (taken or _DIGITS[token]) + text, digits.removesuffix(taken)
        else:
            text = _literal(token) + text
    return text


def _fraction(value: Decimal, is_mixed: bool, below: str) -> str:
    nearest = Fraction(value).limit_denominator(10 ** len(below) - 1)
    denominator = int(below) if below.isdecimal() and int(below) else nearest.denominator
    numerator = round(value * denominator)
    whole, numerator = divmod(numerator, denominator) if is_mixed else (0, numerator)
    return f"{whole or ''} {numerator}/{denominator}" if numerator else str(whole)


def _time(days: float, tokens: Sequence[str], offset: int) -> str:
    decimals = len(found[1]) if (found := re.search(r"s]?\.(0+)", "".join(tokens), re.IGNORECASE)) else 0
    seconds = round(days * 86400, decimals or 3)
    at = datetime(1899, 12, 30) + timedelta(offset + (0 < days + offset < 60), seconds)  # 1900 counts as a leap year
    codes = [token.lower() for token in tokens]
    hour = (at.hour - 1) % 12 + 1 if {"am/pm", "a/p"} & set(codes) else at.hour
    fields = [index for index, code in enumerate(codes) if _OF_TIME.fullmatch(code)]
    letters = dict(enumerate(codes[index].strip("[")[0] for index in fields))
    named = {"am/pm": f"{at:%p}", "a/p": f"{at:%p}"[0], "mmm": f"{at:%b}", "mmmm": f"{at:%B}", "mmmmm": f"{at:%b}"[0]}
    named |= {"ddd": f"{at:%a}", "dddd": f"{at:%A}", "y": f"{at:%y}", "yy": f"{at:%y}"}
    text, part = "", iter(f"{at.microsecond:06}")
    for index, (token, code) in enumerate(zip(tokens, codes, strict=True)):
        if code in named or index not in fields:
            text += named.get(code) or (next(part, "0") if code == "0" and decimals else _literal(token))
        elif code.startswith("["):
            text += str(int(seconds // {"h": 3600, "m": 60, "s": 1}[code[1]])).zfill(len(code) - 2)
        else:
            is_minute = letters.get((place := fields.index(index)) - 1) == "h" or letters.get(place + 1) == "s"
            values = {"y": at.year, "m": at.minute if is_minute else at.month, "d": at.day, "h": hour, "s": at.second}
            text += str(values[code[0]]).zfill(min(2, len(code)))
    return text
