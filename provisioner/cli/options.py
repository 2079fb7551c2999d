"""Options that several commands share. Values stay text here; `request` parses them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from ..topology.load import PRESET_NAMES

_Command = TypeVar("_Command", bound=Callable[..., Any])


def _together(*options: Callable[[Any], Any]) -> Callable[[_Command], _Command]:
    def decorate(command: _Command) -> _Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _one_of(*choices: str) -> dict[str, Any]:
    return {"type": click.Choice(choices)}


def _complete_topology(context: click.Context, parameter: click.Parameter, start: str) -> Sequence[Any]:
    from click.shell_completion import CompletionItem

    presets = [name for name in PRESET_NAMES if name.startswith(start)]
    return presets or [CompletionItem(start, type="file")]


def _given_before_the_command(context: click.Context, parameter: click.Parameter, value: Any) -> Any:
    """`provision --json ls` means `provision ls --json`."""
    return value or (context.parent.params.get(parameter.name or "") if context.parent else value)


def topology_option(command: _Command) -> _Command:
    return click.option(
        "--topology",
        metavar="FILE|PRESET",
        callback=_given_before_the_command,
        shell_complete=_complete_topology,
        help=f"A simulated machine in place of this one (also PROVISION_TOPOLOGY): a saved file, - for "
        f"standard input, or one of {', '.join(PRESET_NAMES)}.",
    )(command)


def json_option(command: _Command) -> _Command:
    return click.option(
        "--json", "as_json", is_flag=True, callback=_given_before_the_command, help="Print JSON."
    )(command)


def quiet_option(command: _Command) -> _Command:
    text = "Print only errors and results."
    return click.option("-q", "--quiet", is_flag=True, callback=_given_before_the_command, help=text)(command)


def min_link_option(command: _Command) -> _Command:
    return click.option(
        "--min-link",
        **_one_of("any", "p2p", "nvlink", "best"),
        help="The floor for every pair; best means as good a set as on the idle machine.",
    )(command)


def gpu_options(command: _Command) -> _Command:
    return _together(
        click.option(
            "--gpus", metavar="N|all", help="How many GPUs. Default: the enclosing session, else -n, else 1."
        ),
        click.option(
            "--gpu-ids", metavar="LIST", multiple=True, help="Exactly these GPUs: indices or UUIDs."
        ),
        click.option("--exclude", metavar="LIST", multiple=True, help="Never these GPUs."),
        click.option("--gpu-mem", metavar="SIZE", help="Each GPU has at least SIZE, such as 40G."),
        click.option("--total-gpu-mem", metavar="SIZE", help="The fewest GPUs that hold SIZE together."),
        click.option(
            "--shared", is_flag=True, help="Book only --gpu-mem of each GPU (accounted, not enforced)."
        ),
        min_link_option,
        click.option(
            "--pattern", **_one_of("all-to-all", "ring"), help="What to optimise; ring also orders the PEs."
        ),
        click.option(
            "--wait", metavar="DURATION|forever", help="Queue for busy GPUs, first come, first served."
        ),
    )(command)


def process_options(command: _Command) -> _Command:
    return _together(
        click.option(
            "-n", "--nproc", metavar="N|gpu", help="Start N PEs, or one per GPU. Without it, run once."
        ),
        click.option(
            "-e", "--env", metavar="NAME[=VALUE]", multiple=True, help="Set a variable for the job."
        ),
        click.option(
            "--env-file", type=click.Path(readable=False), multiple=True, help="Read variables from a file."
        ),
        click.option("-w", "--workdir", type=click.Path(readable=False), help="The folder to start in."),
    )(command)


def launch_options(command: _Command) -> _Command:
    return _together(
        click.option("--heap", metavar="SIZE", help="The symmetric heap that must fit; implies --nvshmem."),
        click.option(
            "--launcher",
            **_one_of("auto", "none", "openmpi", "hydra", "torchrun"),
            help="The launcher that the command uses, where a script hides it.",
        ),
        click.option("--bind", **_one_of("cpu", "numa", "none"), help="Default cpu; numa binds memory too."),
        click.option(
            "--time", metavar="DURATION", help="Time limit, such as 90s or 1h30m. A held session has 8h."
        ),
        click.option("--grace", metavar="DURATION", help="Time between TERM and KILL. Default 10s."),
        click.option("--name", help="A name that other commands take in place of the id."),
    )(command)


def container_options(command: _Command) -> _Command:
    return _together(
        click.option("--image", help="Run in a container of this image, on Docker or Podman."),
        click.option(
            "-v", "--volume", metavar="SOURCE:TARGET[:ro]", multiple=True, help="Mount into the container."
        ),
        click.option(
            "-p", "--publish", metavar="HOST:PORT", multiple=True, help="Publish a port of a private network."
        ),
        click.option("--network", metavar="NAME", help="The container's network. Default host."),
        click.option(
            "--entrypoint", metavar="PROGRAM", help="In place of the image's ENTRYPOINT; '' for none."
        ),
        click.option("-u", "--user", metavar="USER[:GROUP]", help="Who the container runs as. Default you."),
        click.option("--shm-size", metavar="SIZE", help="The size of /dev/shm. Default 1G or more."),
        click.option("--ipc", metavar="MODE", help="The IPC namespace. Default private."),
        click.option("--cap-add", metavar="NAME", multiple=True, help="Add a capability."),
        click.option("--device", metavar="PATH", multiple=True, help="Add a device."),
    )(command)
