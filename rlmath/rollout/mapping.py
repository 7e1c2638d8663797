"""GPU memory that can be given up and taken again at the same address, which is where a CUDA graph reads it.

torch's allocator cannot promise that. So this asks the driver, through the bindings that torch's CUDA builds
install, and the memory is not among torch's own counts.
"""

import weakref
from types import SimpleNamespace
from typing import Any

import torch


class MappedBytes:
    """`tensor` must not be touched between `give_up` and `take`. Its last view to go frees the memory."""

    def __init__(self, count: int, device: torch.device) -> None:
        addresses = _Addresses(count, device)
        interface = {"shape": (count,), "typestr": "|u1", "data": (addresses.first, False), "version": 2}
        # The tensor's storage holds on to what it was made from.
        source = _Source(__cuda_array_interface__=interface)
        weakref.finalize(source, addresses.free).atexit = False
        addresses.take()
        self.tensor = torch.as_tensor(source, device=device)
        self.take, self.give_up = addresses.take, addresses.give_up


class _Source(SimpleNamespace):
    """Unlike its base, it can be referred to weakly."""


class _Addresses:
    def __init__(self, count: int, device: torch.device) -> None:
        from cuda.bindings import driver

        self._driver, self._device, self._kind = driver, device, driver.CUmemAllocationProp()
        self._kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._kind.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._kind.location.id = torch.cuda.current_device() if device.index is None else device.index
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        page = self._call("cuMemGetAllocationGranularity", self._kind, least)
        self._size = max(page, count + -count % page)
        self.first, self._is_mapped = int(self._call("cuMemAddressReserve", self._size, 0, 0, 0)), False

    def take(self) -> None:
        """The contents are undefined."""
        memory = self._call("cuMemCreate", self._size, self._kind, 0)
        self._call("cuMemMap", self.first, self._size, 0, memory, 0)
        # The mapping alone now holds the memory.
        self._call("cuMemRelease", memory)
        self._is_mapped, access = True, self._driver.CUmemAccessDesc()
        access.location = self._kind.location
        access.flags = self._driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        self._call("cuMemSetAccess", self.first, self._size, [access], 1)

    def give_up(self) -> None:
        torch.cuda.synchronize(self._device)
        self._call("cuMemUnmap", self.first, self._size)
        self._is_mapped = False

    def free(self) -> None:
        if self._is_mapped:
            self.give_up()
        self._call("cuMemAddressFree", self.first, self._size)

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self._driver, name)(*arguments)
        if status == self._driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise torch.OutOfMemoryError(f"The GPU has no room for {self._size:,} bytes of the cache.")
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"{name} failed with {status.name}.")
        return results[0] if results else None
