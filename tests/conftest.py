import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from tests.support import engines
from tests.support.command import Provision, eventually
from tests.support.needs import PARTS, need_part, need_root
from tests.support.users import install_for_everybody

_FOREIGN = (
    "PROVISION_",
    "NVSHMEM_",
    "NCCL_",
    "CUDA_",
    "UCX_",
    "PMI",
    "OMPI_",
    "SLURM_",
    "MASTER_",
    "DOCKER_",
)


def pytest_configure():
    # Under nohup or `&` these are ignored, and every job would inherit that.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    # Otherwise each of the thousands of commands would compile the package anew.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_collection_modifyitems(items):
    if not list(Path("/dev").glob("nvidia[0-9]*")):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="this machine has no NVIDIA GPU"))


@pytest.fixture(autouse=True)
def state_folder(monkeypatch):
    """Every test has its own state folder, and no way to the machine's container engine or logins."""
    home = Path(tempfile.mkdtemp(prefix="provision-test-"))
    home.chmod(0o1777)
    for name in list(os.environ):
        if name.startswith(_FOREIGN):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PROVISION_STATE_DIR", str(home / "state"))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{home}/no-engine")
    monkeypatch.setenv("DOCKER_CONFIG", str(home / "docker"))
    yield home / "state"
    shutil.rmtree(home, ignore_errors=True)


@pytest.fixture
def provision(state_folder, tmp_path):
    """The command, on a simulated DGX-1V, run in an empty folder."""
    command = Provision(cwd=tmp_path, env={"PROVISION_TOPOLOGY": "dgx-1v"})
    yield command
    command.clear_up()


@pytest.fixture(params=["3.1.7", "3.9.1"])
def any_nvshmem(request):
    """A folder that holds a real NVSHMEM wheel, for PYTHONPATH: the oldest and the newest."""
    return need_part(f"nvshmem-{request.param}")


@pytest.fixture
def nvshmem():
    return need_part("nvshmem-3.9.1")


@pytest.fixture(scope="session")
def docker():
    with engines.private_docker() as engine:
        yield engine


@pytest.fixture
def engine(provision, docker):
    """Points `provision` at the private Docker, and checks that it leaves no container."""
    provision.env.update(docker.env)
    yield docker
    provision.clear_up()
    eventually(lambda: not docker.containers(), "the removal of every container")


@pytest.fixture(scope="session")
def podman():
    with engines.private_podman(PARTS / "podman") as engine:
        yield engine


@pytest.fixture(scope="session")
def public_install():
    """(program, env) that any uid can run."""
    need_root()
    with tempfile.TemporaryDirectory(prefix="provision-public-") as folder:
        yield install_for_everybody(Path(folder))
