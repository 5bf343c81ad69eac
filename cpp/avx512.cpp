#include "avx512.h"

namespace falcon::avx512 {
namespace {

constexpr int kRax = 0, kRcx = 1, kRdx = 2, kNoIndex = 4, kRsi = 6, kR8 = 8;

}  // namespace

void Encoder::write(Opcode opcode, int target, int first, const Operand& second) {
    const Address* address = std::get_if<Address>(&second);
    const Memory memory = address ? locate(*address) : Memory{};
    const bool broadcast = address && address->is_scalar() && !(opcode == kBroadcast);
    for (int copy = 0; copy < kCopies; ++copy) {
        const int offset = copy * kRegisters, mask = 1 + copy;
        const int reg = is_comparison(opcode) ? mask : target + offset;
        const int vvvv = first == kNoRegister ? 0 : first + offset;
        const int rm = address ? memory.base : std::get<int>(second) + offset;
        // The high bits of the register numbers are stored inverted.
        bytes({0x62, (~reg & 8) << 4 | (~rm & 24) << 2 | (~reg & 16) | opcode.map,
               (~vvvv & 15) << 3 | 4 | opcode.prefix,
               0x40 | broadcast << 4 | (~vvvv & 16) >> 1 | (opcode == kBlend ? mask : 0), opcode.byte});
        if (address) {
            bytes({0x84 | (reg & 7) << 3, memory.index << 3 | (rm & 7)});
            word(memory.displacement + copy * memory.step);
        } else {
            bytes({0xc0 | (reg & 7) << 3 | (rm & 7)});
        }
        if (opcode.immediate >= 0) bytes({opcode.immediate});
    }
}

void Encoder::copy(int target, const Operand& source) {
    const Address* address = std::get_if<Address>(&source);
    write(address && address->is_scalar() ? kBroadcast : kLoad, target, kNoRegister, source);
}

std::vector<std::uint8_t> Encoder::finish() {
    bytes({0x48, 0x81, 0xe9});  // sub rcx, stride
    word(kStrideBytes);
    bytes({0x0f, 0x83});  // jae, back to just after the endbr64
    word(-static_cast<std::uint32_t>(code_.size()));
    bytes({0xc5, 0xf8, 0x77, 0xc3});  // vzeroupper; ret
    return std::move(code_);
}

Encoder::Memory Encoder::locate(Address address) {
    switch (address.area) {
        case Area::kSlot:
            bytes({0x48, 0x8b, 0x87});  // mov rax, [rdi + 8 * column]
            word(8 * address.index);
            return {kRax, kRcx, 0, kVectorBytes};
        case Area::kSpill:
            return {kRdx, kNoIndex, address.index * std::uint32_t{kStrideBytes}, kVectorBytes};
        case Area::kConstant:
            return {kRsi, kNoIndex, 4 * address.index, 0};
        default:
            literals.push_back(address.index);
            return {kR8, kNoIndex, static_cast<std::uint32_t>(4 * (literals.size() - 1)), 0};
    }
}

}  // namespace falcon::avx512
