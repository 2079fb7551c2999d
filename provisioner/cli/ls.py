"""`provision ls`."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from typing import Any

import click

from . import options
from .output import print_json

_WATCH_EVERY = 1.0


@click.command()
@click.option("-a", "--all", "with_ended", is_flag=True, help="Also list your ended sessions.")
@click.option("--watch", is_flag=True, help="Keep it live until Ctrl-C; with --json, a document a line.")
@options.topology_option
@options.json_option
def ls(with_ended: bool, watch: bool, topology: str | None, as_json: bool) -> None:
    """Show every GPU, the sessions and the queue."""
    from ..leases.folder import StateFolder
    from ..sessions.containers import sweep
    from ..sessions.private import find_private_folder
    from ..sessions.status import machine_status
    from ..topology.load import load_topology, refresh_usage

    state = StateFolder()
    machine = load_topology(topology)
    if private := find_private_folder(state.path, os.geteuid()):
        sweep(state, private)

    def statuses() -> Iterator[dict[str, Any]]:
        yield machine_status(state, machine, with_ended)
        while watch:
            time.sleep(_WATCH_EVERY)
            yield machine_status(state, refresh_usage(machine), with_ended)

    if not as_json:
        from .ls_view import show

        show(statuses(), watch)
    elif watch:
        for status in statuses():
            print(json.dumps(status), flush=True)
    else:
        print_json(next(statuses()))
