"""What this CPU offers, and the instruction set and thread count chosen for it."""

import functools
import os
import platform
from dataclasses import dataclass
from pathlib import Path

from ovl_tf.runtime.toolchain import ToolchainError

_MODEL_FIELDS = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")
_MAX_THREADS = 4096


@dataclass(frozen=True)
class Cpu:
    """All that -march=native looks at."""

    model: str
    features: frozenset[str]

    def identity(self) -> list[str]:
        return [self.model, " ".join(sorted(self.features))]


@dataclass(frozen=True)
class InstructionSet:
    name: str
    flag: str
    vector_bits: int
    features: frozenset[str]


_SSE2 = InstructionSet("sse2", "-march=x86-64", 128, frozenset({"sse2"}))
_AVX2 = InstructionSet(
    "avx2", "-march=haswell", 256, frozenset({"avx2", "fma", "f16c", "bmi1", "bmi2", "movbe"})
)
_AVX512 = InstructionSet(
    "avx512",
    "-march=skylake-avx512",
    512,
    _AVX2.features | {"avx512f", "avx512cd", "avx512vl", "avx512bw", "avx512dq"},
)
INSTRUCTION_SETS = {each.name: each for each in (_SSE2, _AVX2, _AVX512)}


@functools.cache
def this_cpu() -> Cpu:
    fields: dict[str, str] = {}
    try:
        with Path("/proc/cpuinfo").open(errors="replace") as lines:
            for line in lines:
                name, colon, value = line.partition(":")
                if not colon:  # the end of the first processor
                    break
                fields[name.strip()] = value.strip()
    except OSError:
        # With no features to go by, only this very machine is sure to run what it builds.
        return Cpu(f"{platform.machine()} {platform.node()}", frozenset())
    model = " ".join([platform.machine(), *(fields[f] for f in _MODEL_FIELDS if f in fields)])
    return Cpu(model, frozenset(fields.get("flags", fields.get("Features", "")).split()))


def supported_instruction_sets() -> list[InstructionSet]:
    """Those that this CPU runs, narrowest first."""
    return [each for each in INSTRUCTION_SETS.values() if each.features <= this_cpu().features]


def instruction_set() -> InstructionSet:
    """The one that OVL_TF_ISA asks for."""
    name = os.environ.get("OVL_TF_ISA") or "native"
    if name == "native":
        bits = max((each.vector_bits for each in supported_instruction_sets()), default=128)
        return InstructionSet(name, "-march=native", bits, this_cpu().features)
    if name not in INSTRUCTION_SETS:
        raise ToolchainError(
            f"OVL_TF_ISA is {name!r}. Set it to one of native, {', '.join(INSTRUCTION_SETS)}."
        )
    if missing := INSTRUCTION_SETS[name].features - this_cpu().features:
        choices = ["native", *(each.name for each in supported_instruction_sets())]
        raise ToolchainError(
            f"OVL_TF_ISA is {name!r}, but this CPU lacks {', '.join(sorted(missing))}. "
            f"Set it to one of {', '.join(choices)}."
        )
    return INSTRUCTION_SETS[name]


def thread_count() -> int:
    """How many threads run a kernel where no host supplies them."""
    setting = os.environ.get("OVL_TF_THREADS", "").strip()
    if not setting:
        return len(os.sched_getaffinity(0))
    if not (setting.isdecimal() and 1 <= int(setting) <= _MAX_THREADS):
        raise ValueError(
            f"OVL_TF_THREADS is {setting!r}. Set it to a whole number from 1 to {_MAX_THREADS}."
        )
    return int(setting)
