"""The compiled code of a kernel, and its loops."""

import functools
import importlib.metadata
import re
import subprocess
import tempfile

from edgespec.backends.cuda import compiler

_LABEL = re.compile(r"^(\.L_x_\d+):")
_INSTRUCTION = re.compile(r"^\s+/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;")
_BRANCH = re.compile(r"\bBRA\b.*`\((\.L_x_\d+)\)")


@functools.cache
def disassemble(kernel, architecture):
    files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    program = next(file for file in files if file.name == "nvdisasm").locate()
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiler.compile_kernels([kernel], architecture)[kernel].image)
        cubin.flush()
        return subprocess.check_output([program, "-c", cubin.name], text=True)


def loops(kernel, architecture="sm_87"):
    """The instructions from each label to a branch back to it, the shortest first."""
    instructions, labels, found = [], {}, []
    for line in disassemble(kernel, architecture).splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(instructions)
        elif instruction := _INSTRUCTION.match(line):
            instructions.append(instruction[1])
            if (branch := _BRANCH.search(line)) and branch[1] in labels:
                found.append(instructions[labels[branch[1]] :])
    return sorted(found, key=len)


def count(instructions, opcode):
    return sum(opcode in instruction for instruction in instructions)
