"""Variables from `-e` and `--env-file`."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable, Mapping

from ..topology.errors import InputError

LARGEST_FILE = 1 << 20
_LONGEST_VARIABLE = 128 * 1024 - 2  # what Linux lets a program be started with
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")


def check_variable(name: str, value: str, where: str) -> None:
    if not _NAME.fullmatch(name):
        raise InputError(f"{where}: {name[:60]!r} is not a variable's name; write NAME=value")
    if "\0" in value or len(f"{name}{value}".encode(errors="replace")) > _LONGEST_VARIABLE:
        raise InputError(f"{where}: the value of {name} holds a NUL byte or is longer than 128 KiB")


def parse_variables(
    entries: Iterable[str], inherited: Mapping[str, str], where: str = "-e"
) -> dict[str, str]:
    """`NAME=value` sets a variable; a bare `NAME` passes on the caller's value, if it has one."""
    variables = {}
    for entry in entries:
        name, equals, value = entry.partition("=")
        check_variable(name, value, where)
        if equals or name in inherited:
            variables[name] = value if equals else inherited[name]
    return variables


def read_env_file(path: str, inherited: Mapping[str, str]) -> dict[str, str]:
    """Docker's format. `export`, and quotes around a whole value, are read as a shell would read them."""
    variables = {}
    for number, raw in enumerate(re.split(r"\r\n|\r|\n", _read_text(path)), 1):
        line = raw.strip().lstrip("\ufeff")
        if not line or line.startswith("#"):
            continue
        name, equals, value = (part.strip() for part in re.sub(r"^export\s+", "", line).partition("="))
        where = f"{path}, line {number}"
        variables.update(parse_variables([name + equals + _unquoted(value, where)], inherited, where))
    return variables


def _unquoted(value: str, where: str) -> str:
    if not value.startswith(("'", '"')):
        return value
    if quoted := re.fullmatch(r"'([^']*)'(?:\s+#.*)?", value):
        return quoted[1]
    if quoted := re.fullmatch(r'"((?:[^"\\]|\\.)*)"(?:\s+#.*)?', value):
        return re.sub(
            r'\\([\\"$`nr])', lambda escape: {"n": "\n", "r": "\r"}.get(escape[1], escape[1]), quoted[1]
        )
    if value[0] not in value[1:]:
        raise InputError(f"{where}: the quote is not closed; a value must stay on one line")
    return value


def _read_text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise InputError(f"cannot read --env-file {path}: {error.strerror}") from None
    if len(data) > LARGEST_FILE:
        raise InputError(f"--env-file {path} is larger than the limit of 1 MiB")
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8") from None
