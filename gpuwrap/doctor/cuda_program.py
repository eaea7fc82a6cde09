"""A CUDA program for any Python 3, which `doctor --launch` runs on the host and in containers.

It allocates memory on each card that CUDA shows. Then it prints its lease and the cards' UUIDs, in
hexadecimal, and runs until its input ends.
"""

import ctypes
import os
import sys

NO_DEVICE = 100


def use_cards() -> "list[str]":
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError as error:  # A container that was given no GPU has no driver either.
        print(error, file=sys.stderr)
        return []

    def call(name: str, *arguments: object) -> None:
        status = getattr(cuda, name)(*arguments)
        if status:
            sys.exit(f"{name} failed with CUDA error {status}")

    if cuda.cuInit(0) == NO_DEVICE:
        return []
    call("cuInit", 0)
    count, found = ctypes.c_int(), []
    call("cuDeviceGetCount", ctypes.byref(count))
    for ordinal in range(count.value):
        device, context, memory = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
        uuid = ctypes.create_string_buffer(16)
        call("cuDeviceGet", ctypes.byref(device), ordinal)
        call("cuDeviceGetUuid_v2", uuid, device)
        call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        call("cuCtxSetCurrent", context)
        call("cuMemAlloc_v2", ctypes.byref(memory), ctypes.c_size_t(1 << 20))
        found.append(uuid.raw.hex())
    return found


if __name__ == "__main__":
    print("sees", os.environ.get("GPUWRAP_LEASE") or "-", *use_cards(), flush=True)
    sys.stdin.read()
