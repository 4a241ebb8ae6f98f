"""A device that runs real aarch64 object files in Unicorn, on this process's own memory."""

import ctypes
import functools
import io
import math
import struct

import numpy as np
import torch
import unicorn
from elftools.elf.elffile import ELFFile
from elftools.elf.enums import ENUM_RELOC_TYPE_AARCH64
from unicorn import arm64_const as arm

from sparta_tune.backends.cpu import Cpu
from sparta_tune.backends.cpu.features import unmarked
from sparta_tune.backends.cpu.isa import named

RELOCATIONS = {number: name.removeprefix("R_AARCH64_") for name, number in ENUM_RELOC_TYPE_AARCH64.items()}
RELOCATIONS[299] = "LDST128_ABS_LO12_NC"
X = [getattr(arm, f"UC_ARM64_REG_X{number}") for number in range(4)]
CHUNK, RETURN, UNDEFINED = 1 << 22, struct.pack("I", 0xD65F03C0), 1


class Emulated(Cpu):
    def load(self, binary, name="kernel"):
        code, needed = unmarked(binary)
        assert needed <= self.features
        return Machine(code)


def emulated(target):
    isa = named(target)
    return Emulated("Unicorn", isa, threads=2, l1=64 << 10, l2=1 << 20, openmp=False, features=isa.features)


class Machine:
    """Addresses mean the same inside and out. Call it as a kernel."""

    def __init__(self, code):
        self.uc = unicorn.Uc(unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM)
        self.uc.ctl_set_cpu_model(arm.UC_CPU_ARM64_MAX)
        self.uc.reg_write(arm.UC_ARM64_REG_CPACR_EL1, 3 << 20)  # turns the vector unit on
        self.uc.hook_add(unicorn.UC_HOOK_MEM_UNMAPPED, self._map)
        self.uc.hook_add(unicorn.UC_HOOK_INTR, self._newer_instruction)
        self.memory = ctypes.create_string_buffer(len(code) + (1 << 20))
        self.free = ctypes.addressof(self.memory)
        self.stack = self.free + len(self.memory) - 64 & -16
        self.end = self._place(RETURN)
        self.entry = self._link(ELFFile(io.BytesIO(code)))

    def __call__(self, *arguments):
        packed = b"".join(
            struct.pack("qd", 3, one) if isinstance(one, float) else struct.pack("qq", 1, one)
            for one in arguments
        )
        table, result = ctypes.create_string_buffer(packed), ctypes.create_string_buffer(16)
        for register, value in zip(
            X, (0, ctypes.addressof(table), len(arguments), ctypes.addressof(result)), strict=True
        ):
            self.uc.reg_write(register, value)
        self.uc.reg_write(arm.UC_ARM64_REG_SP, self.stack)
        self.uc.reg_write(arm.UC_ARM64_REG_LR, self.end)
        self.uc.emu_start(self.entry, self.end)
        assert (self.uc.reg_read(arm.UC_ARM64_REG_PC), self.uc.reg_read(arm.UC_ARM64_REG_W0)) == (self.end, 0)

    def _map(self, uc, access, address, size, value, _):
        mapped = {start for start, _, _ in uc.mem_regions()}
        for start in {address & -CHUNK, address + size - 1 & -CHUNK} - mapped:
            uc.mem_map_ptr(start, CHUNK, unicorn.UC_PROT_ALL, start)
        return True

    def _place(self, data, alignment=16):
        address = self.free + -self.free % alignment
        ctypes.memmove(address, data, len(data))
        self.free = address + len(data)
        return address

    def _link(self, elf):
        sections = list(elf.iter_sections())
        loaded = {at: self._place(s.data(), 4096) for at, s in enumerate(sections) if s["sh_flags"] & 2}
        symbols = list(elf.get_section_by_name(".symtab").iter_symbols())

        @functools.cache
        def address(index):
            symbol = symbols[index]
            if symbol["st_shndx"] != "SHN_UNDEF":
                return loaded[symbol["st_shndx"]] + symbol["st_value"]
            stub = self._place(RETURN)
            self.uc.hook_add(unicorn.UC_HOOK_CODE, self._library, symbol.name, stub, stub)
            return stub

        slot = functools.cache(lambda target: self._place(struct.pack("Q", target)))
        for section in sections:
            if section["sh_type"] == "SHT_RELA" and sections[section["sh_info"]].name != ".eh_frame":
                for one in section.iter_relocations() if section["sh_info"] in loaded else ():
                    kind, target = (
                        RELOCATIONS[one["r_info_type"]],
                        address(one["r_info_sym"]) + one["r_addend"],
                    )
                    place = loaded[section["sh_info"]] + one["r_offset"]
                    _relocate(kind, place, slot(target) if "GOT" in kind else target)
        return address(next(at for at, symbol in enumerate(symbols) if symbol.name == "__tvm_ffi_kernel"))

    def _library(self, uc, address, size, name):
        if name == "logf":
            (x,) = struct.unpack("f", struct.pack("I", uc.reg_read(arm.UC_ARM64_REG_S0)))
            uc.reg_write(arm.UC_ARM64_REG_S0, int(torch.tensor(x).log().view(torch.uint32)))
        else:
            function = {"memset": ctypes.memset, "memcpy": ctypes.memmove, "memmove": ctypes.memmove}[name]
            target, source, count = map(uc.reg_read, X[:3])
            function(target, source & 255 if name == "memset" else source, count)

    def _newer_instruction(self, uc, number, _):
        """Unicorn's processor is older than i8mm and bf16, so these follow Arm's descriptions."""
        at = uc.reg_read(arm.UC_ARM64_REG_PC)
        word = ctypes.c_uint32.from_address(at).value
        assert number == UNDEFINED
        d, n, m = (
            uc.reg_read(arm.UC_ARM64_REG_Q0 + (word >> s & 31)).to_bytes(16, "little") for s in (0, 5, 16)
        )
        uc.reg_write(arm.UC_ARM64_REG_Q0 + (word & 31), int.from_bytes(newer(word, d, n, m), "little"))
        uc.reg_write(arm.UC_ARM64_REG_PC, at + 4)


def newer(word, d, n, m):
    """What an instruction makes of its three registers."""
    if word & 0xFFE0FC00 == 0x4E80A400:  # smmla
        a, b = (np.frombuffer(own, np.int8).reshape(2, 8).astype(np.int32) for own in (n, m))
        return (np.frombuffer(d, np.int32) + (a @ b.T).ravel()).tobytes()
    if word & 0xBFFFFC00 == 0x0EA16800:  # bfcvtn, bfcvtn2
        narrow = (
            torch.frombuffer(bytearray(n), dtype=torch.float32).bfloat16().view(torch.uint8).numpy().tobytes()
        )
        return d[:8] + narrow if word >> 30 else narrow + bytes(8)
    if word & 0xFFC0F400 == 0x4F40F000:  # bfdot, by element
        lane = (word >> 11 & 1) << 1 | word >> 21 & 1
        m = m[4 * lane : 4 * lane + 4] * 4
    else:
        assert word & 0xFFE0FC00 == 0x6E40FC00, f"an unknown instruction, {word:#x}"  # bfdot
    a, b = ((np.frombuffer(own, np.uint16).astype(np.uint32) << 16).view(np.float32) for own in (n, m))
    with np.errstate(all="ignore"):
        return (np.frombuffer(d, np.float32) + (a * b).reshape(4, 2).sum(1)).tobytes()


def _relocate(kind, place, target):
    if kind == "ABS64":
        ctypes.c_uint64.from_address(place).value = target
        return
    word = ctypes.c_uint32.from_address(place)
    if kind == "PREL32":
        word.value = target - place
    elif kind in ("CALL26", "JUMP26"):
        word.value |= target - place >> 2 & 0x3FFFFFF
    elif kind in ("ADR_PREL_PG_HI21", "ADR_GOT_PAGE"):
        pages = (target >> 12) - (place >> 12)
        word.value |= (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    else:
        assert kind.endswith("LO12_NC"), kind
        bits = int("".join(filter(str.isdigit, kind.partition("_")[0])) or 8)
        word.value |= (target & 0xFFF) >> int(math.log2(bits // 8)) << 10
