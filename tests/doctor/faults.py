"""Faults to plant in a FakeHost's sysfs tree, and the settings that make them matter."""

import struct

TWO_HOSTS = {"PMI_RANK": 0, "PMI_SIZE": 2, "MPI_LOCALRANKID": 0, "MPI_LOCALNRANKS": 1}
IBGDA = {"NVSHMEM_IB_ENABLE_IBGDA": 1}
# These depend on the limits of whoever runs the tests, or on an NVSHMEM that is not installed.
OF_THE_PROCESS = {"memlock", "nvshmem", "shm", "cores", "tmp"}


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
