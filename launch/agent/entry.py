"""Run one of this package's modules in another Python, which need not have it installed."""

from __future__ import annotations

import json
import os
from typing import Any, Iterator

_MARK = "@provision "


def entry_command(python: str, module: str, bundle: str | None = None) -> list[str]:
    """The command that calls the module's `main()`: from the `bundle` in a container, else from here."""
    folder = os.path.dirname(os.path.abspath(__file__))
    root, package = (bundle, "provision_agent") if bundle else os.path.split(folder)
    # Not the current folder, whose files could shadow the standard library.
    code = (
        f"import sys; sys.path[:] = [{root!a}, *filter(None, sys.path)]; "
        f"from {package}.{module} import main; del sys.path[0]; main()"
    )
    return [python, "-c", code]


def report(**facts: Any) -> None:
    """One write of one marked line, since libraries and an image's ENTRYPOINT print here too."""
    data = f"\n{_MARK}{json.dumps(facts)}\n".encode()
    while data:
        data = data[os.write(1, data) :]


def reports_in(output: str) -> Iterator[dict[str, Any]]:
    for line in output.split("\n"):
        if line.startswith(_MARK):
            try:
                yield json.loads(line[len(_MARK) :])
            except ValueError:  # cut off by the end of its process
                continue


def without_reports(output: str) -> list[str]:
    return [line for line in output.splitlines() if line.strip() and not line.startswith(_MARK)]
