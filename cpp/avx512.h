// Encodes the few AVX-512 instructions that kernels need, as the body of one loop over a block's lanes.
//
// Every instruction is written once for each of `kCopies` neighbouring vectors, each with its own share of the
// registers, so that the processor has independent work while it waits for a result.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <variant>
#include <vector>

namespace falcon::avx512 {

constexpr int kCopies = 2;
constexpr int kRegisters = 32 / kCopies;
constexpr int kVectorBytes = 64;
constexpr std::size_t kStrideBytes = kCopies * kVectorBytes;
constexpr int kNoRegister = -1;

// The EVEX fields of Intel's Software Developer's Manual, volume 2. All of these have W = 0 and 512 bits.
struct Opcode {
    std::uint8_t map;     // 1, 2, 3 for 0F, 0F38, 0F3A
    std::uint8_t prefix;  // 1 for 66
    std::uint8_t byte;
    int immediate = -1;

    constexpr bool operator==(const Opcode& other) const {
        return map == other.map && byte == other.byte && immediate == other.immediate;
    }
};

constexpr Opcode kLoad{1, 0, 0x10}, kStore{1, 0, 0x11}, kBroadcast{2, 1, 0x18};
constexpr Opcode kAdd{1, 0, 0x58}, kSubtract{1, 0, 0x5c}, kMultiply{1, 0, 0x59}, kDivide{1, 0, 0x5e};
constexpr Opcode kMinimum{1, 0, 0x5d}, kMaximum{1, 0, 0x5f}, kSquareRoot{1, 0, 0x51}, kFloor{3, 1, 0x08, 9};
constexpr Opcode kAnd{1, 0, 0x54}, kExclusiveOr{1, 0, 0x57}, kShiftLeft{2, 1, 0x47}, kFromInteger{1, 0, 0x5b};
constexpr Opcode kAddIntegers{1, 1, 0xfe}, kSubtractIntegers{1, 1, 0xfa};
// Comparisons set the mask, and treat NaN as C++ does. A blend takes its second operand where the mask is set.
constexpr Opcode kLess{1, 0, 0xc2, 0x11}, kGreater{1, 0, 0xc2, 0x1e}, kNotLess{1, 0, 0xc2, 0x1d};
constexpr Opcode kEqual{1, 0, 0xc2, 0x00}, kUnequal{1, 0, 0xc2, 0x04}, kBlend{2, 1, 0x65};
// c + ab and c - ab. They overwrite one of their operands, and `in_order` says which.
constexpr Opcode kMultiplyAdd{2, 1, 0x98}, kMultiplySubtract{2, 1, 0x9c};

enum class Addend : std::uint8_t { kFirst = 0x00, kSecond = 0x10, kTarget = 0x20 };

constexpr Opcode in_order(Opcode fused, Addend addend) {
    return {fused.map, fused.prefix, static_cast<std::uint8_t>(fused.byte + static_cast<std::uint8_t>(addend))};
}

constexpr bool is_comparison(Opcode opcode) { return opcode.byte == kLess.byte; }

enum class Area { kSlot, kConstant, kLiteral, kSpill };

struct Address {
    Area area;
    std::uint32_t index;  // a column of the term, a literal's own bits, or the number of a spilled value

    bool is_scalar() const { return area == Area::kConstant || area == Area::kLiteral; }
};

using Operand = std::variant<int, Address>;  // a register, or memory

// The loop, under the System V calling convention. It runs from the byte `last` of each slot down to the first.
using Function = void (*)(float* const* slots, const float* constants, float* spills, std::size_t last,
                          const std::uint32_t* literals);

class Encoder {
  public:
    // target = opcode(first, second). A comparison has no target, and an instruction of one operand no `first`.
    void write(Opcode opcode, int target, int first, const Operand& second);
    void copy(int target, const Operand& source);
    std::vector<std::uint8_t> finish();

    std::vector<std::uint32_t> literals;

  private:
    struct Memory {
        int base, index;
        std::uint32_t displacement, step;  // the step is from one copy to the next
    };

    Memory locate(Address address);
    void bytes(std::initializer_list<int> values) {
        for (const int value : values) code_.push_back(static_cast<std::uint8_t>(value));
    }
    void word(std::uint32_t value) {
        for (int shift = 0; shift < 32; shift += 8) code_.push_back(static_cast<std::uint8_t>(value >> shift));
    }

    std::vector<std::uint8_t> code_{0xf3, 0x0f, 0x1e, 0xfa};  // endbr64
};

}  // namespace falcon::avx512
