"""Machines that must draw no warning."""

from dataclasses import replace

import pytest

from tests.doctor.faults import OF_THE_PROCESS, set_acs, set_iommu


def test_a_healthy_one_host_nvlink_machine_gets_no_warning(doctor, new_host, nvshmem):
    host = new_host("dgx-h100", nics=False)
    set_acs(host, 0x1D)
    set_iommu(host, "DMA")
    checks = doctor(env={**host.env(), "PYTHONPATH": nvshmem}, prefix=["prlimit", "--memlock=65536"])
    assert checks.problems - {"cores", "shm", "tmp"} == set()
    for name in (
        "driver",
        "cuda",
        "fabric-manager",
        "gpu-health",
        "gpu-memory",
        "nvlink",
        "multicast",
        "p2p",
    ):
        checks.expect(name, "ok")
    assert host.nvml_events().count("init") == host.nvml_events().count("shutdown")


@pytest.mark.parametrize(
    "preset, passing",
    [
        ("dgx-h100", "atomics acs iommu pcie-width rdma-ports rdma-devices transport peermem ibgda"),
        ("dgx-a100", "fabric-manager nvlink"),
        ("dgx-1v", "p2p nvlink"),
        ("gb200", "imex"),
    ],
)
def test_healthy_machines_with_nics(doctor, new_host, preset, passing):
    checks = doctor(env=new_host(preset).env())
    assert checks.problems <= OF_THE_PROCESS
    for name in passing.split():
        checks.expect(name, "ok")


def test_a_simulated_machine_skips_driver_and_hardware(doctor):
    checks = doctor("--topology", "pcie-8")
    hardware = list(checks)[: list(checks).index("container-engine")]
    assert len(hardware) > 15 and {checks[name]["found"] for name in hardware} == {"the machine is simulated"}


def test_what_some_models_lack_by_design_is_no_fault(doctor, new_host):
    host = new_host("dgx-h100")
    set_iommu(host, "DMA")
    for gpu in host.gpus:
        gpu.links_down = set(range(8, 18))
        gpu.answers["GetCurrPcieLinkWidth"] = (0, 1)
    assert doctor(env=host.env()).problems >= {"nvlink", "pcie-width", "iommu"}
    for gpu in host.gpus:
        gpu.spec = replace(gpu.spec, name="NVIDIA H800")
        gpu.answers["GetFieldValues.170.0"] = (0, 10)  # the links to a Grace CPU
    assert doctor(env=host.env()).problems <= OF_THE_PROCESS


def test_a_cube_mesh_is_healthy_until_a_job_needs_all_of_it(doctor, new_host):
    env = new_host("dgx-1v", nics=False).env()
    assert doctor(env=env).problems <= OF_THE_PROCESS
    doctor("-n", 4, env=env).expect("launch", "ok", "4 PEs on GPUs 0-3")
    doctor("-n", 8, env=env).expect("launch", "fail", "P2P between every pair")
