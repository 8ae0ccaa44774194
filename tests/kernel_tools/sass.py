"""Count the instructions that one thread of a compiled kernel runs, from its SASS."""

import re
import subprocess
from collections import Counter

import triton

# An address, perhaps a predicate, the opcode with its modifiers, and the operands.
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)([^;]*);")


def disassemble(cubin: str) -> str:
    command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", cubin]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def executed(sass: str, trips: float) -> Counter[str]:
    """How often each opcode runs, if the kernel's one loop runs `trips` times.

    Both sides of every branch count. Subroutines do not: they follow the last EXIT, and hold the
    rare cases of a division.
    """
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    loops: list[range] = []
    for line in sass.splitlines():
        if label := re.fullmatch(r"\s*(\.L\w+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := _INSTRUCTION.search(line):
            opcodes.append(instruction[2])
            target = re.search(r"\.L\w+", instruction[3])
            if opcodes[-1].startswith("BRA") and target and target[0] in labels:
                loops.append(range(labels[target[0]], len(opcodes)))
    end = max(at for at, opcode in enumerate(opcodes) if opcode == "EXIT") + 1
    loops = [loop for loop in loops if loop.start < end]
    if len(loops) > 1:
        raise ValueError(f"the code has {len(loops)} loops, and one count of trips is not enough")
    counts: Counter[str] = Counter()
    for at, opcode in enumerate(opcodes[:end]):
        counts[opcode] += trips if loops and at in loops[0] else 1
    return counts
