"""--config: a TOML file that gives a command its flags. The command line wins."""

import io
import tomllib
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

import click

from calispan.tasks.storage.paths import as_path, read_small
from calispan.tasks.support.errors import CalispanError, listing

_OPPOSITES = {"append": "overwrite", "overwrite": "append"}


def add_config_option(command: click.Command, commands: Collection[str]) -> None:
    def load(context: click.Context, _option: object, path: str | None) -> None:
        if path is not None:
            context.default_map = _defaults(path, command, commands)

    words = "Take flags from this file. Those on the command line win."
    option = click.Option(
        ["--config"],
        metavar="FILE.toml",
        is_eager=True,
        expose_value=False,
        callback=load,
        help=words,
    )
    command.params.append(option)
    run = command.callback
    assert run

    def resolved(**values: Any) -> Any:
        source = click.get_current_context().get_parameter_source
        for name, other in _OPPOSITES.items():
            if source(name) is click.core.ParameterSource.COMMANDLINE and (
                source(other) is click.core.ParameterSource.DEFAULT_MAP
            ):
                values[other] = False
        return run(**values)

    command.callback = resolved


def _defaults(path: str, command: click.Command, commands: Collection[str]) -> dict[str, Any]:
    """Keys at the top are for any command that reads the file. A table is for the one it names."""
    file = as_path(path)
    try:
        content = io.BytesIO(read_small(file, "a job file", 2**22))
        document = tomllib.loads(io.TextIOWrapper(content, "utf-8-sig").read())
    except RecursionError:
        raise CalispanError(f"{path}: its brackets are nested too deeply for a job file.") from None
    except UnicodeError:
        raise CalispanError(f"{path}: not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise CalispanError(
            f"{path}: not TOML: {error}. Write lines like model = 'm.tflite', with text in quotes."
        ) from error
    tables = {key: value for key, value in document.items() if isinstance(value, dict)}
    tables = {_plain(key): value for key, value in tables.items() if _plain(key) != "set"}
    for name in tables.keys() - set(commands):
        raise CalispanError(f"{path}: there is no command [{name}]. {_hint(name, commands)}")
    settings = {key: value for key, value in document.items() if _plain(key) not in tables}
    flags = {
        _plain(flag): parameter
        for parameter in command.params
        for flag in parameter.opts
        if parameter.expose_value and len(_plain(flag)) > 1
    }
    found = {}
    for part in (settings, tables.get(command.name or "", {})):
        if len(set(map(_plain, part))) < len(part):
            raise CalispanError(f"{path}: has one key twice, spelt in two ways. Remove one.")
        for key, value in part.items():
            if not (parameter := flags.get(_plain(key))):
                hint = _hint(_plain(key), flags)
                raise CalispanError(f"{path}: `calispan {command.name}` has no key '{key}'. {hint}")
            found[parameter.name or ""] = _as_typed(f"{path}: '{key}'", parameter, value)
    return found


def _plain(key: str) -> str:
    return key.lstrip("-").replace("_", "-").lower()


def _hint(name: str, known: Collection[str]) -> str:
    close = get_close_matches(name, known, 1)
    return f"Did you mean '{close[0]}'?" if close else f"There are {listing(sorted(known), 50)}."


def _as_typed(place: str, parameter: click.Parameter, value: Any) -> Any:
    """As it would have been typed, so that it is checked in the same way."""
    if isinstance(parameter, click.Option) and parameter.is_flag:
        if not isinstance(value, bool):
            raise CalispanError(f"{place} must be true or false, with no quotes.")
        return value == (parameter.flag_value is not False)  # --no-repair sets a value to false.
    if isinstance(value, Mapping):
        value = [f"{name}={_text(each)}" for name, each in value.items()]
    repeats = parameter.multiple or parameter.nargs == -1
    values = list(map(_text, value)) if repeats and isinstance(value, list) else [_text(value)]
    if isinstance(value, bool) or (
        isinstance(value, list) and not repeats and not parameter.callback
    ):
        raise CalispanError(f"{place} needs one value, not {_text(value)}.")
    try:
        for each in values:
            parameter.type.convert(each, None, None)
    except click.BadParameter as error:
        raise CalispanError(f"{place}: {error.message}") from error
    return values if repeats else values[0]


def _text(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
