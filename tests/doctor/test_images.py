"""`doctor --image` and `verify --image` on a real private Docker engine."""

import os
import socket

import pytest

from tests.support.engines import HOST_USERLAND
from tests.support.fake_host import FakeHost

IMAGE = ("--image", "python", *HOST_USERLAND)

pytestmark = pytest.mark.usefixtures("engine")


@pytest.fixture
def wheel(nvshmem):
    return ("-v", f"{nvshmem}:/wheel:ro", "-e", "PYTHONPATH=/wheel")


def test_it_sees_the_container_and_needs_no_free_gpu(provision, doctor, wheel):
    held = provision.hold("--gpus", "all")
    checks = doctor(*IMAGE, *wheel, "--bind", "numa", env={"NVSHMEM_DISABLE_NVLS": "off"})
    checks.expect("nvshmem", "ok", "3.9.1 in /wheel/nvidia/nvshmem/lib")
    for name in ("container-engine", "shm", "tmp", "memlock", "memory-binding", "plugins"):
        checks.expect(name, "ok")
    checks.expect("variables", "warn", "NVSHMEM_DISABLE_NVLS")
    assert [session["id"] for session in provision.sessions()] == [held]


def test_faults_that_only_the_container_has(doctor, nvshmem):
    torch = ("-e", "PYTORCH_ALLOC_CONF=expandable_segments:True")
    words = ("--shm-size", "64m", "--network", "none", "-e", "NCCL_SOCKET_IFNAME=eth", *torch)
    checks = doctor(*IMAGE, *words, env={"PYTHONPATH": nvshmem})
    checks.expect("shm", "warn", "64 MiB in the container")
    checks.expect("nvshmem", "warn", "in the container")
    checks.expect("interface", "fail", "those are: lo")
    checks.expect("ptrace", "warn", "SYS_PTRACE")
    checks.expect("memory-binding", "skip", "refused")
    doctor(*IMAGE, "-v", "/tmp:/tmp").expect("tmp", "warn", "shares the host's /tmp")


def test_an_entrypoint_that_sets_up_is_kept_and_a_program_is_not(provision, doctor, engine, wheel):
    setup = {"setup": b'#!/bin/sh\nprintf banner\nexport NVSHMEM_MAX_TEAMS=many\nexec "$@"\n'}
    engine.add_image("sets-up", "python", ['ENTRYPOINT ["/setup"]'], setup)
    engine.add_image("serves", "python", ['ENTRYPOINT ["python3", "-m", "no_such_server"]'])
    doctor("--image", "sets-up", *HOST_USERLAND).expect("variables", "warn", "'many'")
    assert "joined 2 PEs" in provision("verify", "--image", "serves", *HOST_USERLAND, *wheel, "-n", 2).stdout
    doctor(*IMAGE, "--entrypoint", "true").expect("container-engine", "fail", "--entrypoint ''")


def test_what_cannot_be_seen_is_skipped(doctor):
    checks = doctor("--image", "tiny")
    checks.expect("container-engine", "warn", "no python3")
    assert {checks[name]["status"] for name in ("shm", "nvshmem", "variables", "memlock")} == {"skip"}


def test_the_engine_matters_only_with_an_image(doctor, tmp_path):
    doctor().expect("container-engine", "ok", "Docker answers")
    absent = {"DOCKER_HOST": f"unix://{tmp_path}/absent"}
    doctor(env=absent).expect("container-engine", "skip")
    doctor(*IMAGE, env=absent).expect("container-engine", "fail", "found no container engine")


def test_an_engine_that_never_answers(doctor, tmp_path_factory):
    path = tmp_path_factory.mktemp("mute") / "s"
    with socket.socket(socket.AF_UNIX) as mute:
        mute.bind(str(path))
        mute.listen()
        doctor(env={"DOCKER_HOST": f"unix://{path}"}).expect("container-engine", "skip", "does not answer")


def test_a_real_machines_gpus_must_arrive(doctor, engine, tmp_path_factory):
    host = FakeHost(tmp_path_factory.mktemp("host"), "pcie-pairs")
    host.root.write("run/systemd/system/unit", "")
    checks = doctor(*IMAGE, "-e", "HOOK_GIVES_NOTHING=1", env=host.env())
    checks.expect("container-engine", "fail", "with no GPU")
    checks.expect("device-links", "warn", "daemon-reload")

    (host.root.path / "dev/char").mkdir()
    for index in range(len(host.gpus)):
        os.symlink(f"../nvidia{index}", host.root.path / f"dev/char/195:{index}")
    driver = ("-v", f"{host.folder}/lib:/driver:ro", "-e", "LD_LIBRARY_PATH=/driver", "-e", "FAKE_CUDA")
    checks = doctor(*IMAGE, *driver, env={**host.env(), "CUDA_VISIBLE_DEVICES": "2,3"})
    assert engine.gpu_requests()[-1] == [gpu.uuid for gpu in host.gpus[2:4]]
    checks.expect("cuda", "ok", "in the container")
    checks.expect("device-links", "ok")


def test_verify_in_an_image_without_python(provision):
    assert "the program did not start" in provision("verify", "--image", "tiny", code=1).stdout
