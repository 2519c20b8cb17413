"""A copy of a module's weights, by which any later change of them is noticed.

A tensor's version misses writes through `.data`, and inference tensors have none. Comparing all
values in each call would take as long as the call. So the copy is PyTorch's copy-on-write: it
shares the weights' memory, and the first write by any alias moves the weight to a new address.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

Addresses = tuple[int, ...]

_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def addresses_of(weights: Sequence[torch.Tensor]) -> Addresses:
    return tuple(map(torch.Tensor.const_data_ptr, weights))


class Snapshot:
    """`exposed` has the positions of the weights that others can write to behind PyTorch's back."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        mappings = functools.cache(_private_file_mappings)
        # Nothing else may touch these. A write would move the copy, and leave the weight in place.
        self._copies = [_copy(weight.detach(), mappings) for weight in weights]
        self._weights = list(map(weakref.ref, weights))
        self.addresses = addresses_of(weights)
        pairs = enumerate(zip(self.addresses, addresses_of(self._copies), strict=True))
        self.exposed = [position for position, (own, copy) in pairs if own != copy]

    def values(self) -> list[torch.Tensor]:
        return [torch._lazy_clone(copy) for copy in self._copies]

    def holds(self, weights: Sequence[torch.Tensor]) -> bool:
        """For weights that are still at its addresses."""
        return all(_are_same(weights[i], self._copies[i]) for i in self.exposed)

    def differences(self, weights: Sequence[torch.Tensor]) -> list[int]:
        pairs = enumerate(zip(weights, self._copies, strict=True))
        return [position for position, pair in pairs if not _are_same(*pair)]

    @property
    def is_current(self) -> bool:
        """Whether the weights that it was taken of are still there, untouched."""
        weights = [x for weight in self._weights if (x := weight()) is not None]
        return addresses_of(weights) == self.addresses and self.holds(weights)


def _copy(weight: torch.Tensor, mappings: Callable[[], list[range]]) -> torch.Tensor:
    storage = weight.untyped_storage()
    # A loader's private mapping of a file cannot be copied on write, and nobody else writes to it.
    is_lent = not storage.resizable() and not storage.is_shared()
    if is_lent and any(weight.const_data_ptr() in mapping for mapping in mappings()):
        storage.mapped = storage.clone()  # after the swap, it keeps the file's memory mapped
        storage._swap_data_ptr_(storage.mapped)
    if storage.resizable() and not storage.is_shared():
        return torch._lazy_clone(weight)
    return weight.clone()


def _private_file_mappings() -> list[range]:
    rows = (line.split() for line in Path("/proc/self/maps").read_bytes().splitlines())
    spans = (row[0].split(b"-") for row in rows if row[1].endswith(b"p") and row[4] != b"0")
    return [range(int(start, 16), int(end, 16)) for start, end in spans]


def _are_same(weight: torch.Tensor, copy: torch.Tensor) -> bool:
    """Bit for bit, so that NaN equals itself."""
    if weight.const_data_ptr() == copy.const_data_ptr():
        return True
    bits = _SAME_SIZE.get(weight.element_size(), weight.dtype)
    return bool(torch.equal(weight.detach().view(bits), copy.view(bits)))
