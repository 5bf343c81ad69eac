"""Writes a stage's program as a CUDA kernel, in which each thread scores one conformation.

The terms and their numbers are arguments, so the source depends on the formula alone, whatever the molecule's size.
"""

import re

from openmmfalcon.energy import _native
from openmmfalcon.energy.assembler import Program

KERNEL_NAME = "stage"
BLOCK_THREADS = 128

_FORMULAS = [re.sub(r"lane::(\w+)", r"\1f", formula) for formula in _native.OPERATIONS.values()]
_TEMPLATE = """\
struct Table {{
    const float* values;
    float last;

    // fmaxf drops a NaN, so that too ends up inside the table.
    __device__ float at(float index) const {{ return values[(int)fminf(fmaxf(index, 0.f), last)]; }}
}};

// `work` is (slots, threads), so a warp reads and writes neighbouring addresses. Its threads are all on the same term.
extern "C" __global__ void __launch_bounds__({threads}) {name}(
    float* __restrict__ work, double* __restrict__ energies, const unsigned* __restrict__ slots,
    const float* __restrict__ constants, const float* __restrict__ values, unsigned terms, unsigned table_size) {{
    const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
    const Table table{{values, table_size - 1.f}};
    double energy = 0.0;
    float recent = 0.f;
    for (unsigned term = 0; term < terms; ++term, slots += {slot_columns}, constants += {constant_columns}) {{
        {body}
        // The energy is summed in single precision over only a few terms, so that rounding does not build up.
        if ((terms - 1 - term) % 16 == 0) {{
            energy += recent;
            recent = 0.f;
        }}
    }}
    energies[thread] += energy;
}}
"""


def cuda_source(program: Program) -> str:
    """The interpreter's instructions as statements. Place i is `p<i>`: a slot or, after the slots, a register."""
    columns = program.slots.shape[1]
    lines = [
        f"float& p{i} = {'recent' if is_energy else f'work[slots[{i}] * threads + thread]'};"
        for i, is_energy in enumerate((program.slots == _native.ENERGY_SLOT).all(0))
    ]
    lines += [f"float p{columns + i};" for i in range(program.registers)]
    lines += [_statement(*instruction) for instruction in program.instructions]
    return _TEMPLATE.format(
        name=KERNEL_NAME,
        threads=BLOCK_THREADS,
        slot_columns=columns,
        constant_columns=program.constants.shape[1],
        body="\n        ".join(lines),
    )


def _statement(code: int, target: int, *operands: int) -> str:
    operation, constant_bits = divmod(code, 8)
    names = {
        letter: f"constants[{index}]" if constant_bits >> bit & 1 else f"p{index}"
        for bit, (letter, index) in enumerate(zip("abc", operands, strict=True))
    }
    value = re.sub(r"\b[abc]\b", lambda letter: names[letter[0]], _FORMULAS[operation])
    return f"p{target} = {value};"
