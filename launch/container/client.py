"""The process that stands for a container on the host."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
from collections.abc import Iterator

from ...topology.errors import ProvisionError
from ..agent.job import say
from ..python import CLAIM_VARIABLE
from .join import Visit
from .task import ContainerTask


@contextlib.contextmanager
def _quick_import() -> Iterator[None]:
    """Importing aiohttp parses all of the system's certificates, of which a Unix socket needs none."""
    saved = dict(os.environ)
    os.environ["SSL_CERT_FILE"] = os.devnull
    gc.disable()
    yield
    gc.freeze()
    gc.enable()
    del os.environ["SSL_CERT_FILE"]
    os.environ.update(saved)


def main() -> None:
    if signal.getsignal(signal.SIGINT) == signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # until the job runs; the keeper clears up after us
    task = ContainerTask.take()

    def join(command: list[str] | None = None) -> Visit:
        channels = {name: int(os.environ[name]) for name in task.channels}
        return Visit(task.folder, task.job_inside(command), int(os.environ[CLAIM_VARIABLE]), channels)

    try:
        if task.action == "join":
            code = join().wait()
        else:
            with _quick_import():
                from .lifecycle import carry_out  # joining does not need aiodocker

            code = carry_out(task, join)
    except ProvisionError as error:
        say(f"error: {error}")
        code = error.exit_code
    except OSError as error:
        say(f"error: cannot prepare the container's files in {task.folder}: {error.strerror}")
        code = 125
    os._exit(code)  # a thread may still be reading standard input
