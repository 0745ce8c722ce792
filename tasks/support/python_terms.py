"""Messages name an option by its flag. A caller in Python gets the argument's name instead."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from types import SimpleNamespace
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_SWITCHES = """append force histograms integer-only keep-outliers overwrite per-channel recover
sparse"""
_WITH_NUMBERS = """block-size frame-length hop-length limit max-drop max-kl max-length mean
min-metric min-sqnr resize-to sample-rate skip-bad std weight-bits workers"""
_WITH_TEXT = """channels column dtype exclude exclude-runs feed-back float-model group
interpolation io keep-float keep-int16 label-column labels layout max-size method metric model
processor quantized recipe resize runs save-recipe set state target to tokenizer tuned-float"""
_NAMES = "|".join(f"{_SWITCHES} {_WITH_NUMBERS} {_WITH_TEXT} no-repair".split())
# A command in backticks, or a quoted word of the user's, stays as it is.
_FLAG = re.compile(
    rf"`[^`]*`|(?<!\w)'[^' ]*'|(?<![\w/.-])--({_NAMES})(?![\w-]|\.\w)"
    r"(?: (-?\d[\d,.-]*\d|\d|u?int\d+|float32|stream|reset|json"
    r"|N|FILE|MODEL|NAME=MIN,MAX|OUTPUT=INPUT|NAME)\b)?"
)
_caller = SimpleNamespace(uses_flags=False)


def in_callers_terms(message: str) -> str:
    return message if _caller.uses_flags else _FLAG.sub(_as_argument, message)


def _as_argument(found: re.Match[str]) -> str:
    flag, value = found.groups()
    if not flag:
        return found[0]
    name = {"set": "corrections", "no-repair": "repair"}.get(flag, flag.replace("-", "_"))
    if flag == "no-repair" or flag in _SWITCHES.split():
        return f"{name}={flag != 'no-repair'}" + (f" {value}" if value else "")
    if value == "NAME=MIN,MAX":
        return f"{name}={{NAME: (MIN, MAX)}}"
    if value == "OUTPUT=INPUT":
        return f"{name}={{OUTPUT: INPUT}}"
    if value and (flag in _WITH_NUMBERS.split() or value.isupper()):
        return f"{name}=({value})" if "," in value else f"{name}={value}"
    return f'{name}="{value}"' if value else f"{name}="


@contextmanager
def on_the_command_line() -> Iterator[None]:
    before, _caller.uses_flags = _caller.uses_flags, True
    try:
        yield
    finally:
        _caller.uses_flags = before


def public(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For the functions of the API. Only our own errors are reworded."""

    @wraps(function)
    def call(*positional: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            return function(*positional, **keywords)
        except Exception as error:
            if reword := getattr(error, "reword", None):
                reword()
            raise

    return call
