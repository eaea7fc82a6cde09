"""A real CUDA program: use each card that CUDA shows, and print its UUID."""

import ctypes
import uuid

NO_DEVICE = 100

cuda = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    if status := getattr(cuda, name)(*arguments):
        raise SystemExit(f"{name} failed with {status}")


if cuda.cuInit(0) == NO_DEVICE:
    raise SystemExit(0)
count = ctypes.c_int()
call("cuDeviceGetCount", ctypes.byref(count))
for ordinal in range(count.value):
    device, context, memory = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
    identity = ctypes.create_string_buffer(16)
    call("cuDeviceGet", ctypes.byref(device), ordinal)
    call("cuDeviceGetUuid_v2", identity, device)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", ctypes.byref(memory), ctypes.c_size_t(1 << 20))
    print(f"GPU-{uuid.UUID(bytes=identity.raw)}")
