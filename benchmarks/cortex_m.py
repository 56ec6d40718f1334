"""Building a program for a Cortex-M, and counting what one call takes in the Unicorn emulator."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import unicorn
from elftools.elf.elffile import ELFFile
from unicorn import arm_const as arm
from unicorn.unicorn_py3.unicorn import uclib

CORES = {
    "M4F": (["-mcpu=cortex-m4", "-mfpu=fpv4-sp-d16", "-mfloat-abi=hard"], arm.UC_CPU_ARM_CORTEX_M4),
    "M0+": (["-mcpu=cortex-m0plus", "-mfloat-abi=soft"], arm.UC_CPU_ARM_CORTEX_M0),
}
_FLASH, _RAM, _SIZE = 0x0800_0000, 0x2000_0000, 1 << 22
_UNTOUCHED = b"\x5c"

# Called for each basic block. A Thumb instruction has two halves if the first is 0xe800 or more.
_COUNTER = """
#include <stdint.h>
uint64_t executed;
void count(void *engine, uint64_t address, uint32_t bytes, const uint16_t *flash) {
    const uint16_t *half = flash + (address & 0x3fffff) / 2, *end = half + bytes / 2;
    for (; half < end; half += 1 + (*half >= 0xe800)) executed++;
}
"""


class Run(NamedTuple):
    """Sizes are in bytes. `ram` is the variables and the deepest stack."""

    flash: int
    constants: int
    ram: int
    stack: int
    instructions: int
    symbols: set[str]
    output: bytes


@functools.cache
def _counter():
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", f"{folder}/counter.so"]
        subprocess.run(command, input=_COUNTER, text=True, check=True)
        return ctypes.CDLL(f"{folder}/counter.so")


def run(core, source, given=b"", level="-O3"):
    """Link what the function `call` in `source` needs, and run it once.

    Its array `given` starts as these bytes, and its array `found` is the output.
    """
    flags, model, linked = *CORES[core], Path(source).with_suffix(".elf")
    layout = f"-Wl,--gc-sections,-e,call,-Ttext={_FLASH:#x},-Tdata={_RAM:#x}"
    flags = [*flags, "-mthumb", level, "-ffunction-sections", "-fdata-sections", layout]
    flags += ["-nostartfiles", "--specs=nano.specs"]
    subprocess.run(["arm-none-eabi-gcc", *flags, source, "-lm", "-o", linked], check=True)

    machine = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB)
    machine.ctl_set_cpu_model(model)
    machine.ctl_set_tcg_buffer_size(1 << 25)
    machine.mem_map(_FLASH, _SIZE)
    machine.mem_map(_RAM, _SIZE)
    machine.mem_write(floor := _RAM + _SIZE // 2, _UNTOUCHED * (_SIZE // 2))
    with open(linked, "rb") as file:
        elf = ELFFile(file)
        loaded = [s for s in elf.iter_sections() if s["sh_flags"] & 2]
        stored = {s.name: (s["sh_addr"], s.data()) for s in loaded if s["sh_type"] != "SHT_NOBITS"}
        variables = sum(s["sh_size"] for s in loaded if s["sh_flags"] & 1)
        table = elf.get_section_by_name(".symtab").iter_symbols()
        symbols = {s.name: (s["st_value"], s["st_size"]) for s in table}
    for address, data in stored.values():
        machine.mem_write(address, data)
    if given:
        machine.mem_write(symbols["given"][0], given)

    flash, end = bytes(machine.mem_read(_FLASH, _SIZE)), _FLASH + _SIZE - 4
    executed, everywhere = (
        ctypes.c_uint64.in_dll(_counter(), "executed"),
        map(ctypes.c_uint64, (1, 0)),
    )
    executed.value, hook = 0, (ctypes.byref(ctypes.c_size_t()), unicorn.UC_HOOK_BLOCK)
    if ctypes.CDLL(uclib._name).uc_hook_add(
        machine._uch, *hook, _counter().count, flash, *everywhere
    ):
        raise RuntimeError("Unicorn refused the hook")
    machine.reg_write(arm.UC_ARM_REG_SP, _RAM + _SIZE)
    machine.reg_write(arm.UC_ARM_REG_LR, end | 1)
    machine.emu_start(symbols["call"][0] | 1, end)

    stack = len(bytes(machine.mem_read(floor, _SIZE // 2)).lstrip(_UNTOUCHED))
    sizes = {name: len(data) for name, (_, data) in stored.items()}
    found = bytes(machine.mem_read(*symbols["found"]))
    constants = sizes.get(".rodata", 0)
    return Run(
        sum(sizes.values()), constants, variables + stack, stack, executed.value, {*symbols}, found
    )
