"""The one way in which a typed value is read, on a command line or in a YAML file.

A value without quotes stays a `Word` until the argument that it is for is known: `no` is False for a boolean and
text for a string. Likewise `1.10` is a number or text. This module needs no extra.
"""

import ast
import contextlib
import difflib
import inspect
import json
import pkgutil
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from sb3_lmc.common.checks import InputError

Parameters = Mapping[str, inspect.Parameter]

_TRUTHS = {"true": True, "false": False}
_ANSWERS = {"yes": True, "on": True, "no": False, "off": False}
_NOTHING = ("", "~", "null", "Null", "NULL", "None")
# Numbers as other languages and word processors write them: 0,5 and 10 000 and 5% and −1.
_LOCAL_NUMBER = re.compile(r"[-+−–]?\d[\d.]*(([,\s'’]\d[\d.]*)+%?|\s?%)|[−–][\d.]+")
_GROUPED = re.compile(r"[1-9]\d{0,2}(\.\d{3})+")
_PAIR = re.compile(r"\s*([^\W\d]\w*)\s*[:=]\s*(.+)", re.DOTALL)


class Word(str):
    """A value as it was typed, without quotes."""

    def reading(self) -> Any:
        """What it means where nothing says which type is wanted. `1e5` is a number and `010` is ten."""
        text = str(self)
        if text in _NOTHING:
            return None
        # Python would also read `inf` and `nan`, which may be names. YAML's infinity is `.inf`.
        if re.search("[0-9]", text) or text.lower().lstrip("+-") == ".inf":
            with contextlib.suppress(ValueError):
                return int(text)
            with contextlib.suppress(ValueError):
                value = float(text.lower().replace(".inf", "inf"))
                # SB3 needs an int in `buffer_size: 1e5`, and an int serves wherever a float would.
                return int(value) if "e" in text.lower() and value.is_integer() and abs(value) < 2**63 else value
        return (_TRUTHS | _ANSWERS).get(text.lower(), text)

    def whole(self) -> Any:
        """What it means where a whole number is wanted."""
        if _GROUPED.fullmatch(self):
            raise InputError(f"{self} is ambiguous, since a point may group thousands. Write 10000 or 1e4.")
        return self.reading()


class ShellWord(Word):
    """A word from a command line, where lists and dicts are written in JSON or, as in rl-zoo, in Python."""

    names: dict[str, Any]

    def reading(self) -> Any:
        value = super().reading()
        # A name is never evaluated, or `mode:max` would pass a built-in function.
        if not isinstance(value, str) or value.isidentifier():
            return value
        with contextlib.suppress(ValueError):
            return json.loads(value)
        try:
            return eval(value, dict(self.names))
        except Exception as error:
            if re.match(r"""[\[({'"]|[\w.]+\(""", value):
                raise InputError(f"{value!r} is not a Python value: {error}.") from error
            return value


def plain(value: Any) -> Any:
    """`value` with each word in it read."""
    if isinstance(value, Word):
        return value.reading()
    if type(value) is dict:
        return {plain(key): plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if type(value) is list else value


def parameters_of(function: Callable[..., Any]) -> Parameters:
    """The arguments of a function or a class, with those of its bases that `**kwargs` reach."""
    found: dict[str, inspect.Parameter] = {}
    bases = [base for base in getattr(function, "__mro__", ())[:-1] if "__init__" in vars(base)]
    for layer in bases or [function]:
        listed = inspect.signature(layer).parameters.values()
        found = {p.name: p for p in listed if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)} | found
        if all(p.kind is not p.VAR_KEYWORD for p in listed):
            break
    return found


def _declared(parameter: inspect.Parameter | None) -> set[str]:
    """The names in an argument's annotation, which may be a string."""
    if parameter is None or parameter.annotation is parameter.empty:
        return set()
    text = parameter.annotation.__name__ if type(parameter.annotation) is type else str(parameter.annotation)
    text = re.sub(r"Literal\[(['\"][^\]]*['\"])\]|(\w+\.)*Path(Like)?(\[\w+\])?", "str", text)
    return set(re.findall(r"\w+", text.replace("Optional", "None"))) - {"typing", "Union"}


def settle(name: str, value: Any, parameter: inspect.Parameter | None = None) -> Any:
    """`value` as it is meant for an argument, by that argument's annotation or else its default."""
    declared, default = _declared(parameter), getattr(parameter, "default", None)
    kinds = declared - {"None"} or {type(default).__name__} & {"bool", "int", "float", "str"}
    if isinstance(value, str) and kinds == {"bool"} and value.lower() in _TRUTHS | _ANSWERS:
        return (_TRUTHS | _ANSWERS)[value.lower()]
    if not isinstance(value, Word):
        quoted_number = isinstance(value, str) and declared and kinds and kinds <= {"int", "float"}
        return settle(name, Word(value), parameter) if quoted_number else plain(value)
    text = str(value)
    if text in _NOTHING:
        return None
    if kinds == {"str"}:
        # A default of text alone, such as "auto", leaves room for a number, a list or False.
        is_code = isinstance(value, ShellWord) and text[0] in "[({'\""
        if (declared and not is_code) or text.lower() in _ANSWERS or re.fullmatch(r"0\d+|\d+([-/]\d+)+", text):
            return text
    elif kinds and kinds <= {"int", "float"}:
        if _LOCAL_NUMBER.fullmatch(text):
            raise InputError(f"`{name}`: {text} is ambiguous. Write 0.5, 10000 or 1e4, or for a list [1, 2].")
        if text.lower() in ("inf", "+inf", "-inf"):
            return float(text)
    elif isinstance(value, ShellWord) and "bool" not in kinds:
        if text.lower() in _ANSWERS and "str" in kinds:
            return text
        if text.lower() in _ANSWERS or re.fullmatch(r"\d+(-\d+)+", text):
            other = str(value.reading()).lower()
            raise InputError(f"`{name}`: {text} is ambiguous. Write {name}:{other} or, for text, {name}:\"'{text}'\".")
    is_python_float = isinstance(value, ShellWord) and "e" in text.lower() and type(Word(text).reading()) is int
    if is_python_float and "int" not in kinds:
        return float(text)  # As in Python. An int would make `np.full(3, value)` an array of ints.
    try:
        result = value.whole() if declared - {"None"} == {"int"} else value.reading()
    except InputError as error:
        raise InputError(f"`{name}`: {error}") from error
    if kinds == {"bool"} and result == text:
        problem = f"`{name}` must be true or false, not {text!r}."
        if declared or len(text) == 1 or difflib.get_close_matches(text.lower(), _TRUTHS | _ANSWERS):
            raise InputError(problem)
        warnings.warn(f"{problem} It is passed on as text, which counts as true.", stacklevel=2)
    return settle(name, result, parameter) if isinstance(result, str) and result != text else result


def settle_all(values: Mapping[str, Any], parameters: Parameters) -> dict[str, Any]:
    return {name: settle(name, value, parameters.get(name)) for name, value in values.items()}


def settle_calls(calls: Any) -> Any:
    """Wrappers or callbacks as rl-zoo lists them: each a class's name, or `{name: its arguments}`."""
    if type(calls) is list:
        return list(map(settle_calls, calls))
    if type(calls) is dict and len(calls) == 1:
        ((name, arguments),) = calls.items()
        # A name that can't be imported is reported later, when the wrapper or callback is built.
        with contextlib.suppress(ImportError, AttributeError, TypeError):
            return {name: settle_all(arguments, parameters_of(pkgutil.resolve_name(name)))}
    return plain(calls)


def read_pairs(flag: str, words: Iterable[str], names: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Read KEY:VALUE or KEY=VALUE words, with or without commas between them, or one JSON or Python dict.

    :param names: What Python code in a value may use.
    """
    words = list(words)
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            if isinstance(whole := parse(" ".join(words)), dict):
                return list(whole.items())
    pairs = []
    for word in words:
        if not (pair := _PAIR.fullmatch(word.removesuffix(","))):
            raise InputError(f"{flag} takes KEY:VALUE words, such as size:4, not {word!r}.")
        if re.fullmatch(r"(?!lambda\s)[\w.+-]+([,;]\s*|\s+)\w+[:=].*", pair[2]):
            raise InputError(
                f"{flag}: {word!r} holds two settings in one word. Separate them by a space, outside quotes."
            )
        value = ShellWord(pair[2].strip())
        value.names = dict(names)
        pairs.append((pair[1], value))
    return pairs


def added_up(flag: str, earlier: Mapping[str, Any], pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """The pairs of a repeated flag, together. A key that is given again replaces its value, with a warning."""
    values = dict(earlier)
    for name, value in pairs:
        if values.get(name, value) != value:
            warnings.warn(f"{flag} gives `{name}` twice: {value} replaces {values[name]}.", stacklevel=2)
        values[name] = value
    return values
