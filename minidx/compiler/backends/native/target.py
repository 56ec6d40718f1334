"""The processor that code is generated for."""

import contextlib
import functools
from dataclasses import dataclass, replace
from pathlib import Path

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Target:
    """Cache sizes are in bytes, for one core. The defaults are the least that is common."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    l1_cache: int = 32 * 1024
    l2_cache: int = 512 * 1024

    @classmethod
    def of(cls, triple: str, cpu: str, features: str) -> "Target":
        enabled = features.split(",")
        if "+avx512f" in enabled:
            return cls(triple, cpu, features, 64, 32)
        if triple.startswith("x86_64"):
            # Without fused multiply-add, each product passes through a register of its own.
            registers = 16 if "+fma" in enabled else 15
            return cls(triple, cpu, features, 32 if "+avx" in enabled else 16, registers)
        return cls(triple, cpu, features, 16, 32)

    @property
    def fits_l1(self) -> int:
        """Bytes that stay in the first-level cache beside what streams through it."""
        return self.l1_cache * 13 // 32

    @property
    def fits_l2(self) -> int:
        return self.l2_cache * 3 // 8

    @property
    def multiplies_pairs(self) -> bool:
        """Whether bfloat16 products double the rate. That is measured on AMD's cores only."""
        return "+avx512bf16" in self.features.split(",") and self.cpu.startswith("znver")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple


def _cache_sizes(folder: Path = Path("/sys/devices/system/cpu/cpu0/cache")) -> dict[int, int]:
    """Each level's data cache, as Linux reports it. Other systems get the defaults."""
    sizes = {}
    with contextlib.suppress(OSError, ValueError):
        for cache in folder.glob("index*"):
            level, kind, size = ((cache / n).read_text().strip() for n in ("level", "type", "size"))
            if level in ("1", "2") and kind != "Instruction" and (kib := int(size.rstrip("K"))):
                sizes[int(level)] = kib * 1024
    return sizes


@functools.cache
def host() -> Target:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM can't list them on every system; the CPU's name implies them
        features = ""
    target = Target.of(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
    sizes = _cache_sizes()
    return replace(
        target,
        l1_cache=sizes.get(1, target.l1_cache),
        l2_cache=sizes.get(2, target.l2_cache),
    )
