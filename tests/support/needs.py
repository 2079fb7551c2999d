"""What a test needs of its machine. A missing part skips the test for users and fails it in CI."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PARTS = ROOT / ".parts"  # real third-party parts, installed by `make test`
SHARED = ROOT.parent / "shared"


def lacks(reason):
    if os.environ.get("CI"):
        pytest.fail(f"CI must provide this: {reason}")
    pytest.skip(reason)


def need_program(name):
    return shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin:/sbin") or lacks(
        f"{name} is not installed"
    )


def need_root():
    if os.geteuid() != 0:
        lacks("only root can make namespaces and act as other users")


def need_part(name):
    if not (PARTS / name).exists():
        lacks(f".parts/{name} is not installed; run `make test`")
    return PARTS / name


def need_shared(relative):
    """Captures of real machines lie beside the checkout, and only on some machines."""
    if not (SHARED / relative).exists():
        pytest.skip(f"../shared/{relative} is absent")
    return SHARED / relative
