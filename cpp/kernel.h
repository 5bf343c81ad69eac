// An interpreter whose instructions each work on a block of conformations. It knows nothing of force fields:
// openmmfalcon/energy/ writes its programs.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace falcon {

// Conformations in a block: enough vectors to hide the cost of dispatch, few enough to stay in the L1 cache.
constexpr std::size_t kLanes = 128;

// A slot holds one float for each conformation of the block. The first slots have fixed meanings.
constexpr std::size_t kEnergySlot = 0;
constexpr std::size_t kOriginSlot = 1;    // x, y, z of a central particle
constexpr std::size_t kPositionSlot = 4;  // x, y, z of every particle, from that origin

struct Instruction {
    std::uint16_t code;  // 8 * operation + a bit for each operand that is a constant
    std::uint16_t target;
    std::array<std::uint16_t, 3> operands;
};

// The operations' names and formulas, in the order of their numbers.
using Operation = std::pair<std::string, std::string>;
std::vector<Operation> operations();

// The instruction sets that this processor can run, best first.
std::vector<std::string> instruction_sets();

// A straight-line program, run once for each term. A constant operand is a column of `constants`. Any other operand
// or target is a column of `slots` or, counting on from there, a scratch register.
struct Stage {
    std::vector<Instruction> instructions;
    std::size_t terms, slot_columns, constant_columns, registers;
    std::vector<std::uint32_t> slots;  // (terms, slot_columns)
    std::vector<float> constants;      // (terms, constant_columns)
    std::vector<float> table;          // what `lookup` reads
    std::size_t slots_needed = 0;
};

// Stages run in order on zeroed slots. The energy's derivative by slot s is expected in slot `slots` + s.
struct Kernel {
    std::size_t particles, slots;
    std::vector<const Stage*> stages;
    std::string instruction_set;

    // Positions and forces are (count, particles, 3). Forces may be null.
    template <class Real>
    void evaluate(const Real* positions, std::size_t count, double* energies, Real* forces, std::size_t threads) const;
};

}  // namespace falcon
