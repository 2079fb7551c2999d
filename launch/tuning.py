"""Check the NVSHMEM variables that the user set. NVSHMEM itself crashes on some, and misreads others."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ..topology.errors import InputError
from ..topology.model import Machine
from ..topology.units import parse_size

_SIZES = ("NVSHMEM_SYMMETRIC_SIZE", "NVSHMEM_MAX_MEMORY_PER_GPU", "NVSHMEM_CUMEM_GRANULARITY")
_BOOLEAN = re.compile(r"NVSHMEM_(?:(?:IB_)?(?:DISABLE|ENABLE)_\w+|INFO|VERSION)")
_TRANSPORTS = ("ibrc", "ucx", "libfabric", "ibdevx", "none", "gpunetio", "staged")


def is_true(value: str) -> bool:
    """As NVSHMEM reads a boolean."""
    return not value.lower().startswith(("0", "n", "f"))


def sizes_in_bytes(env: Mapping[str, str]) -> dict[str, str]:
    """NVSHMEM segfaults on `1 G` or `100B`, so sizes are passed on as plain numbers."""
    return {name: str(_size(name, env[name])) for name in _SIZES if name in env}


def _size(name: str, value: str) -> int:
    if re.fullmatch(r"[1-9][0-9]{0,5}(\.[0-9]+)?[eE][0-9]{1,2}", value):
        return int(float(value))
    try:
        return parse_size(value)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def harmful_settings(env: Mapping[str, str], machine: Machine) -> list[str]:
    warnings = [
        f"{name}={value!r} means true to NVSHMEM; write 0 or 1"
        for name, value in sorted(env.items())
        if _BOOLEAN.fullmatch(name) and value.lower() in ("", "off", "disable", "disabled")
    ]
    transport = env.get("NVSHMEM_REMOTE_TRANSPORT", "ibrc").lower()
    if transport not in _TRANSPORTS:
        warnings.append(
            f"NVSHMEM_REMOTE_TRANSPORT={transport!r} is unknown and acts as none; use one of {', '.join(_TRANSPORTS)}"
        )
    if is_true(env.get("NVSHMEM_DISABLE_P2P", "0")):
        outcome = "sends all traffic through the network"
        if transport == "none" or not any(nic.usable for nic in machine.nics):
            outcome = "leaves the PEs no way to reach each other"
        warnings.append(f"NVSHMEM_DISABLE_P2P turns NVLink off and {outcome}; unset it")
    if env.get("NVSHMEM_BOOTSTRAP", "PMI").upper() not in ("PMI", "MPI", "SHMEM", "PLUGIN"):
        warnings.append(
            f"NVSHMEM_BOOTSTRAP={env['NVSHMEM_BOOTSTRAP']!r} makes nvshmem_init() fail, and a program that "
            "bootstraps by unique ID does not need it; unset it"
        )
    listed = [
        entry.partition(":")[0] for entry in env.get("NVSHMEM_HCA_LIST", "").lstrip("^").split(",") if entry
    ]
    names = [nic.name for nic in machine.nics]
    if names and (unknown := [name for name in listed if name not in names]):
        warnings.append(
            f"NVSHMEM_HCA_LIST names {unknown[0]!r}, but it takes whole names, and the NICs are {', '.join(names)}"
        )
    return warnings
