"""The checks of driver and hardware: each fault is planted in the stand-in NVML, or in a sysfs or proc tree."""

import shutil
import struct
import sys
from dataclasses import replace

import pytest

from tests.support.command import Provision
from tests.support.fake_host import FakeHost
from tests.support.fake_nvml import HANG, MIB, NO_PERMISSION, NOT_SUPPORTED, VERSION_MISMATCH, library_bytes
from tests.support.needs import need_program, need_root

TWO_HOSTS = {"PMI_RANK": 0, "PMI_SIZE": 2, "MPI_LOCALRANKID": 0, "MPI_LOCALNRANKS": 1}
IBGDA = {"NVSHMEM_IB_ENABLE_IBGDA": 1}
# These depend on the limits of whoever runs the tests, or on an NVSHMEM that is not installed.
OF_THE_PROCESS = {"memlock", "nvshmem", "shm", "cores", "tmp"}


@pytest.fixture
def new_host(tmp_path):
    def make(preset, nics=True):
        host = FakeHost(tmp_path / preset, preset).add_system_software()
        if not nics:
            for folder in ("sys/class/infiniband", "sys/module", "dev/infiniband"):
                shutil.rmtree(host.root.path / folder, ignore_errors=True)
        return host

    return make


def remove(host, path):
    (host.root.path / path).unlink()


def nic_file(host, name, text, nic="mlx5_0"):
    host.root.write(f"sys/class/infiniband/{nic}/ports/1/{name}", text)


def gpu_folder(host):
    return (host.root.path / "sys/bus/pci/devices" / host.machine.gpus[0].bus_id).resolve()


def set_acs(host, control):
    """ACS comes second in the list of extended capabilities, as on real switches."""
    capabilities = struct.pack("<I", 0x148 << 20 | 0x10001).ljust(0x48, b"\0")
    capabilities += struct.pack("<IHH", 0x1000D, 0x5F, control)
    (gpu_folder(host).parent / "config").write_bytes((bytes(256) + capabilities).ljust(4096, b"\0"))


def set_iommu(host, mode):
    host.root.write(gpu_folder(host) / "iommu_group/type", mode)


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


def test_with_no_driver_nothing_about_it_is_ok(provision, doctor, new_host):
    host = new_host("dgx-h100")
    host.init_error = 9
    checks = doctor("-n", 2, env=host.env())
    checks.expect("driver", "fail", "--topology")
    unseen = ("cuda", "p2p", "nvlink", "peermem", "acs", "mps", "launch")
    assert {checks[name]["status"] for name in unseen} == {"skip"}
    provision("doctor", env=host.env(), code=125)


def test_a_simulated_machine_skips_driver_and_hardware(doctor):
    checks = doctor("--topology", "pcie-8")
    hardware = list(checks)[: list(checks).index("container-engine")]
    assert len(hardware) > 15 and {checks[name]["found"] for name in hardware} == {"the machine is simulated"}


def test_driver_and_library_mismatch(doctor, new_host):
    host = new_host("dgx-1v")
    host.init_error = VERSION_MISMATCH
    doctor(env=host.env()).expect("driver", "fail", "different versions, as after an upgrade; /proc/driver")


@pytest.mark.parametrize("error, words", [(803, "does not match"), (999, "error 999"), (-1, "crashed")])
def test_cuda_does_not_start(doctor, new_host, error, words):
    host = new_host("dgx-1v")
    host.cuda_error = error
    doctor(env=host.env()).expect("cuda", "fail", words)


def test_a_driver_that_hangs_is_given_up(new_host, tmp_path):
    script = (
        "import runpy; from provisioner.launch.agent import trials; trials.PATIENCE = 5; "
        "runpy.run_module('provisioner', run_name='__main__')"
    )
    impatient = Provision(tmp_path, {}, [sys.executable, "-c", script])
    host = new_host("dgx-1v")
    host.cuda_error = HANG
    assert "cuInit hung for 5 s" in impatient("doctor", env=host.env(), code=1).stdout
    host.cuda_error, host.init_error = 0, HANG
    assert "NVML did not answer within 5 s" in impatient("doctor", env=host.env(), code=125).stdout


def test_what_nvml_does_not_tell_is_skipped(doctor, new_host):
    host = new_host("dgx-h100")
    for query in ("GetRemappedRows", "GetMemoryInfo", "GetMemoryInfo_v2", "GetCurrPcieLinkWidth"):
        host.gpus[2].answers[query] = (NO_PERMISSION,)
    checks = doctor(env=host.env())
    for name in ("gpu-health", "gpu-memory", "pcie-width"):
        checks.expect(name, "skip", "of GPU 2")


def test_nvml_without_cuda(doctor, new_host):
    host = new_host("dgx-a100")
    (host.folder / "lib/libcuda.so.1").write_text("")
    remove(host, "sys/module/nvidia_peermem/version")
    checks = doctor(env=host.env())
    checks.expect("cuda", "fail", "libcuda.so.1")
    checks.expect("fabric-manager", "skip")
    checks.expect("peermem", "skip")


def test_fabric_manager_before_hopper_and_since(doctor, new_host):
    old, new = new_host("dgx-a100"), new_host("dgx-h100")
    old.cuda_error = 802
    new.gpus[3].fabric_state = 2
    doctor(env=old.env()).expect("fabric-manager", "fail", "802")
    doctor(env=new.env()).expect("fabric-manager", "fail", "GPU 3 not registered")


def test_a_degraded_fabric(doctor, new_host):
    host = new_host("dgx-h100")
    host.gpus[1].fabric_health, host.gpus[4].fabric_health = 0b101001, 0b011010
    doctor(env=host.env()).expect("fabric-manager", "warn", "degraded for GPUs 1,4")


def test_mig_fails_only_where_it_leaves_no_gpu(doctor, new_host):
    host = new_host("dgx-a100")
    host.gpus[0].mig = True
    doctor(env=host.env()).expect("gpu-health", "warn", "MIG")
    doctor("--gpu-ids", 0, env=host.env()).expect("gpu-health", "fail", "MIG")


def test_an_exclusive_gpu_cannot_take_two_pes(doctor, new_host):
    host = new_host("dgx-a100")
    host.gpus[0].compute_mode = 3
    doctor("--gpu-ids", 0, "-n", 2, env=host.env()).expect("mps", "fail", "admits one process")
    doctor("--gpu-ids", 1, "-n", 2, env=host.env()).expect("mps", "warn")


def test_gpu_health(doctor, new_host):
    host = new_host("dgx-h100")
    host.gpus[1].lost = host.gpus[2].mig = host.gpus[3].remap_pending = True
    host.gpus[4].ecc_errors = 2
    checks = doctor(env=host.env())
    for words in ("GPU 1: lost", "MIG mode", "repair pending", "ECC errors"):
        checks.expect("gpu-health", "fail", words)
    doctor("--exclude", "1-4", env=host.env()).expect("gpu-health", "ok")


def test_a_gpu_older_than_volta(doctor, new_host):
    host = new_host("pcie-8")
    host.gpus[0].spec = replace(host.gpus[0].spec, compute_capability=(6, 1))
    doctor(env=host.env()).expect("gpu-health", "fail", "Volta")


def test_memory_that_no_session_accounts_for(provision, doctor, new_host):
    host = new_host("dgx-h100")
    provision.hold("--gpu-ids", 0, env=host.env())
    host.gpus[0].processes = {41: 5000 * MIB}
    doctor("--heap", "60G", env=host.env()).expect("gpu-memory", "ok")
    host.gpus[5].processes = {42: 2048 * MIB}
    checks = doctor("--heap", "60G", "-n", 16, env=host.env())
    checks.expect("gpu-memory", "fail", "GPU 5 has 2 GiB in use outside any session (pid 42)")
    checks.expect("gpu-memory", "fail", "120 GiB of symmetric heap")


def test_a_heap_of_fixed_size_must_fit_where_it_lies(doctor, new_host):
    env = {**new_host("dgx-1v").env(), "NVSHMEM_SYMMETRIC_SIZE": "100G"}
    doctor(env=env).expect("gpu-memory", "ok")
    doctor(env={**env, "NVSHMEM_DISABLE_CUDA_VMM": 1}).expect("gpu-memory", "fail", "100 GiB")
    checks = doctor("--heap", "100G", "-n", 2, env={**env, "NVSHMEM_HEAP_KIND": "SYSMEM"})
    checks.expect("gpu-memory", "ok")
    checks.expect("launch", "ok")


def test_degraded_links(doctor, new_host):
    host = new_host("dgx-h100")
    host.gpus[1].links_asleep = {0, 1}
    host.gpus[5].links_down = {0, 1}
    host.gpus[6].links_down = set(range(18))
    host.gpus[7].answers["GetCurrPcieLinkWidth"] = (0, 4)
    checks = doctor(env=host.env())
    assert checks["nvlink"]["found"] == "GPU 5 has 16 of 18 NVLinks up\nGPU 6 has 0 of 18 NVLinks up"
    checks.expect("pcie-width", "warn", "4 of 16")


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


def test_cards_without_a_bridge_are_healthy_and_half_a_bridge_is_not(doctor, new_host):
    host = new_host("pcie-pairs")
    for gpu in host.gpus[:2]:
        gpu.links_down = set(range(len(gpu.links)))
    doctor(env=host.env()).expect("nvlink", "ok")
    host.gpus[2].links_down = host.gpus[3].links_down = {0}
    doctor(env=host.env()).expect("nvlink", "warn", "GPU 2 has")


def test_multicast(doctor, new_host):
    host = new_host("dgx-h100")
    host.root.write("dev/kmsg", "4,9,1,-;NVRM: Check failed [NV_ERR_FABRIC_STATE_OUT_OF_SYNC] (0x00000087)")
    doctor(env=host.env()).expect("multicast", "warn", "NVSHMEM_DISABLE_NVLS=1")
    remove(host, "dev/kmsg")
    doctor(env=host.env()).expect("multicast", "skip", "cannot read")


def test_imex(doctor, new_host):
    host = new_host("gb200")
    remove(host, "dev/nvidia-caps-imex-channels/channel0")
    doctor(env=host.env()).expect("imex", "warn", "no channel")
    doctor(env={**host.env(), **TWO_HOSTS}).expect("imex", "fail")


def test_p2p_and_atomics(doctor, new_host):
    host = new_host("pcie-8", nics=False)
    doctor(env=host.env()).expect("atomics", "warn", "no P2P atomics")
    host.gpus[0].p2p = False
    checks = doctor("-e", "NVSHMEM_REMOTE_TRANSPORT=ucx", env=host.env())
    checks.expect("p2p", "warn", "GPUs 0-1")
    checks.expect("atomics", "ok")
    doctor("--gpu-ids", "0,1", env=host.env()).expect("p2p", "fail")
    for gpu in host.gpus:
        gpu.answers["GetP2PStatus"] = (NOT_SUPPORTED,)
    doctor(env=host.env()).expect("p2p", "skip", "does not tell")


def test_a_cube_mesh_is_healthy_until_a_job_needs_all_of_it(doctor, new_host):
    env = new_host("dgx-1v", nics=False).env()
    assert doctor(env=env).problems <= OF_THE_PROCESS
    doctor("-n", 4, env=env).expect("launch", "ok", "4 PEs on GPUs 0-3")
    doctor("-n", 8, env=env).expect("launch", "fail", "P2P between every pair")


def test_a_job_that_keeps_to_nvlink_is_not_warned_about_rdma(doctor, new_host):
    host = new_host("dgx-h100")
    remove(host, "sys/module/nvidia_peermem/version")
    doctor("-n", 4, env=host.env()).expect("peermem", "skip", "transport is off")
    doctor("-n", 4, "-e", "NVSHMEM_DISABLE_P2P=1", env=host.env()).expect("peermem", "warn")


def test_settings_that_leave_the_pes_no_path(doctor, new_host):
    env = new_host("dgx-h100", nics=False).env()
    doctor(env={**env, "NVSHMEM_DISABLE_P2P": 1}).expect("p2p", "fail", "no RDMA")
    doctor(env={**env, **TWO_HOSTS, "NVSHMEM_REMOTE_TRANSPORT": "none"}).expect("transport", "fail")


def test_acs_and_iommu(doctor, new_host):
    host = new_host("pcie-8")
    set_acs(host, 0x1)
    set_iommu(host, "identity")
    assert not doctor(env=host.env()).problems & {"acs", "iommu"}
    set_acs(host, 0x1D)
    set_iommu(host, "DMA-FQ")
    checks = doctor(env=host.env())
    checks.expect("acs", "warn", f"setpci -s {gpu_folder(host).parent.name}")
    checks.expect("iommu", "warn", "iommu=pt")
    (gpu_folder(host).parent / "config").write_bytes(bytes(64))  # all that Linux shows to users
    doctor(env=host.env()).expect("acs", "skip", "only root")


def test_rdma_ports(doctor, new_host):
    host = new_host("dgx-h100")
    nic_file(host, "state", "2: INIT")
    nic_file(host, "rate", "200 Gb/sec (4X)", "mlx5_3")
    checks = doctor(env=host.env())
    checks.expect("rdma-ports", "warn", "mlx5_0, the NIC beside GPU 0, is not active")
    checks.expect("rdma-ports", "warn", "mlx5_3 runs at 200 Gb/s")
    for nic in host.machine.nics:
        nic_file(host, "state", "1: DOWN", nic.name)
    assert doctor(env=host.env()).problems <= OF_THE_PROCESS - {"memlock"}
    doctor(env={**host.env(), **TWO_HOSTS}).expect("rdma-ports", "fail", "spans hosts")


def test_a_roce_port_needs_an_address(doctor, new_host):
    host = new_host("dgx-1v")
    for nic in host.machine.nics:
        nic_file(host, "link_layer", "Ethernet", nic.name)
        nic_file(host, "gids/0", "fe80:0000:0000:0000:0a0b:0c0d:0e0f:0001", nic.name)
        nic_file(host, "gids/1", "0000:0000:0000:0000:0000:ffff:0a00:0001", nic.name)
    nic_file(host, "gids/1", ":".join(["0000"] * 8), "mlx5_2")
    assert (
        doctor(env=host.env())["rdma-ports"]["found"] == "the RoCE port mlx5_2:1 has no GID of an IP address"
    )


def test_rdma_software_warns_on_one_host_and_fails_on_several(doctor, new_host):
    host = new_host("dgx-h100")
    shutil.rmtree(host.root.path / "dev/infiniband")
    remove(host, "sys/module/nvidia_peermem/version")
    for env, status in (({}, "warn"), (TWO_HOSTS, "fail"), ({"NVSHMEM_REMOTE_TRANSPORT": "none"}, "skip")):
        checks = doctor(env={**host.env(), **env})
        checks.expect("rdma-devices", status)
        checks.expect("peermem", status)
        checks.expect("gdrcopy", "warn" if env is TWO_HOSTS else "skip")
    host.dma_buf = True
    doctor(env=host.env()).expect("peermem", "ok", "DMA-BUF")
    doctor("-e", "NVSHMEM_IB_DISABLE_DMABUF=1", env=host.env()).expect("peermem", "warn", "unset it")


def test_devices_that_are_closed_and_a_library_that_is_broken(doctor, new_host):
    need_root()
    host = new_host("gb200")
    for device in ("infiniband/uverbs0", "nvidia-caps-imex-channels/channel0"):
        host.root.write(f"dev/{device}", "")
        (host.root.path / "dev" / device).chmod(0)
    (host.folder / "lib/libibverbs.so.1").write_text("")
    ordinary = [need_program("setpriv"), "--bounding-set=-dac_override"]
    checks = doctor(env=host.env(), prefix=ordinary)
    checks.expect("imex", "fail", "you may not open")
    checks.expect("rdma-devices", "warn", "you may not open /dev/infiniband/uverbs0")
    checks.expect("rdma-devices", "warn", "libibverbs.so.1")


def test_gdrcopy_needs_its_device_and_its_library(doctor, new_host):
    host = new_host("dgx-h100")
    host.root.write("dev/gdrdrv", "")
    (host.folder / "lib/libgdrapi.so.2").write_text("")
    doctor(env={**host.env(), **TWO_HOSTS}).expect("gdrcopy", "warn", "libgdrapi.so.2")
    (host.folder / "lib/libgdrapi.so.2").write_bytes(library_bytes("fake_gdrcopy.c", "libgdrapi.so.2"))
    doctor(env={**host.env(), **TWO_HOSTS}).expect("gdrcopy", "ok")


def test_ibgda_matters_once_it_is_asked_for(doctor, new_host, nvshmem):
    host = new_host("dgx-1v")
    host.root.write("proc/driver/nvidia/params", 'RegistryDwords: ""')
    doctor(env=host.env()).expect("ibgda", "skip", "DeepEP")
    shutil.rmtree(host.root.path / "sys/class/infiniband")
    doctor(env={**host.env(), **IBGDA}).expect("ibgda", "warn", "no RDMA NIC")
    host.root.add_nic("ibp5s0", host.machine.nics[0].bus_id)
    checks = doctor(env={**host.env(), **IBGDA})
    checks.expect("ibgda", "warn", "lacks PeerMappingOverride=1")
    checks.expect("ibgda", "warn", "NVSHMEM_HCA_PREFIX=ibp")
    assert "PREFIX" not in doctor(env={**host.env(), **IBGDA, "PYTHONPATH": nvshmem})["ibgda"]["fix"]


def test_efa_has_no_ibgda_and_needs_libfabric(doctor, new_host):
    host = new_host("dgx-a100")
    for nic in host.machine.nics:
        driver = host.root.path / "sys/bus/pci/devices" / nic.bus_id / "driver"
        driver.unlink()
        driver.symlink_to("efa")
    checks = doctor(env={**host.env(), **TWO_HOSTS, **IBGDA})
    checks.expect("ibgda", "warn", "has the driver efa")
    checks.expect("transport", "fail", "NVSHMEM_LIBFABRIC_PROVIDER=efa")


def test_slingshot(doctor, new_host):
    host = new_host("dgx-a100", nics=False)
    host.root.write("dev/cxi0", "")
    doctor(env=host.env()).expect("transport", "skip")
    env = {**host.env(), **TWO_HOSTS}
    checks = doctor(env=env)
    checks.expect("transport", "fail", "NVSHMEM_REMOTE_TRANSPORT=libfabric")
    advised = dict(word.split("=") for word in checks["transport"]["fix"].split()[1:])
    assert not doctor(env={**env, **advised}).problems & {"transport", "rdma-ports"}
