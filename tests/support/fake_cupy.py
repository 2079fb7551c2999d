"""The few parts of CuPy that the project uses, with their real signatures, over NumPy and fake_gpu.c."""

import ctypes
import os
from types import SimpleNamespace

import numpy

_gpu = ctypes.CDLL("libnvshmem_host.so.3")
_bus_ids = os.environ["FAKE_GPU_BUS_IDS"].split()
_visible = [_bus_ids[int(index)] for index in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]


class Device:
    def __init__(self, device):
        self.id, self.pci_bus_id = device, _visible[device].upper()

    def use(self):
        os.environ["FAKE_GPU_SELECTED"] = str(self.id)

    def synchronize(self):
        _gpu.fake_synchronize()


class Stream:
    ptr = 0x7F00DEAD0000

    def __init__(self, null=False, non_blocking=False):
        assert "FAKE_GPU_SELECTED" in os.environ

    def use(self):
        return self

    def synchronize(self):
        _gpu.fake_synchronize()


class Event:
    def __init__(self):
        self.time = ctypes.c_double(float("nan"))

    def record(self, stream):
        _gpu.fake_record(ctypes.byref(self.time), ctypes.c_void_p(stream.ptr))

    def synchronize(self):
        _gpu.fake_synchronize()


class ndarray(numpy.ndarray):
    def __new__(cls, shape, dtype=float, memptr=None):
        memory = (ctypes.c_char * memptr.mem.size).from_address(memptr.ptr)
        return super().__new__(cls, shape, dtype, memory)

    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data)

    def set(self, arr, stream=None):
        assert (arr.shape, arr.dtype) == (self.shape, self.dtype)
        numpy.copyto(self, arr)

    def get(self, stream=None):
        return numpy.array(self)

    def __getitem__(self, key):
        _gpu.fake_synchronize()  # slices feed kernels, which run behind the stream's earlier work
        return super().__getitem__(key)


cuda = SimpleNamespace(
    Device=Device,
    Stream=Stream,
    Event=Event,
    UnownedMemory=lambda ptr, size, owner, device_id=-1: SimpleNamespace(ptr=ptr, size=size),
    MemoryPointer=lambda mem, offset: SimpleNamespace(mem=mem, ptr=mem.ptr + offset),
    get_elapsed_time=lambda start_event, end_event: end_event.time.value - start_event.time.value,
    runtime=SimpleNamespace(getDeviceCount=lambda: len(_visible)),
)
