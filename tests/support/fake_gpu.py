"""GPUs for a FakeHost that can hold a symmetric heap: see fake_gpu.c and fake_cupy.py."""

import shutil
from pathlib import Path

from tests.support.fake_nvml import library_bytes
from tests.support.needs import need_part


def with_gpus(host, nvshmem, gb_s=300):
    """The variables of `host.env()`, with those that put the stand-ins before this real NVSHMEM wheel.

    FAKE_GPU_FAULT plants a fault, such as "flip 0 2" in the puts of PE 0 to PE 2.
    """
    folder = host.folder / "gpu"
    folder.mkdir()
    (folder / "libnvshmem_host.so.3").write_bytes(library_bytes("fake_gpu.c", "libfake_gpu.so"))
    shutil.copy(Path(__file__).with_name("fake_cupy.py"), folder / "cupy.py")
    env = host.env()
    return {
        **env,
        "LD_LIBRARY_PATH": f"{folder}:{env['LD_LIBRARY_PATH']}",
        "PYTHONPATH": f"{folder}:{need_part('numpy')}",
        "OPENBLAS_NUM_THREADS": "1",
        "FAKE_GPU_REAL_NVSHMEM": nvshmem / "nvidia/nvshmem/lib/libnvshmem_host.so.3",
        "FAKE_GPU_HEAPS": folder / "heaps",
        "FAKE_GPU_BUS_IDS": " ".join(gpu.spec.bus_id for gpu in host.gpus),
        "FAKE_GPU_GB_S": gb_s,
        "FAKE_GPU_STATUS": 2,
        "FAKE_GPU_FAULT": "",
    }
