"""Pack the agent package into the one file that containers mount."""

from __future__ import annotations

import zipfile
from pathlib import Path

_PACKAGE = "provision_agent"


def write_bundle(target: Path, entry_module: str = "main") -> None:
    """Write an executable zip application that calls `main()` of that module of the agent."""
    with target.open("wb") as file:
        file.write(b"#!/usr/bin/env python3\n")
        with zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
            archive.writestr("__main__.py", f"from {_PACKAGE}.{entry_module} import main\nmain()\n")
            for source in sorted(Path(__file__).with_name("agent").glob("*.py")):
                archive.write(source, f"{_PACKAGE}/{source.name}")
    target.chmod(0o755)
