// Stand-ins for a float and for its bits. A formula that runs on them computes nothing: it leaves a graph of the
// AVX-512 instructions that would.
#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <vector>

#include "avx512.h"

namespace falcon::lane {

struct Node;
using NodePointer = std::shared_ptr<Node>;

// An instruction on earlier nodes or, without arguments, a value that lies at `home` from the start.
struct Node {
    avx512::Opcode opcode{};
    std::vector<NodePointer> arguments;
    std::optional<avx512::Address> home;
    NodePointer condition;  // of a blend
    bool scheduled = false;
};

// Thrown by the operations that only the interpreter has.
struct Untraceable {};

inline NodePointer record(avx512::Opcode opcode, std::vector<NodePointer> arguments, NodePointer condition = {}) {
    return std::make_shared<Node>(Node{opcode, std::move(arguments), {}, std::move(condition)});
}

inline NodePointer stored_at(avx512::Address home) { return std::make_shared<Node>(Node{{}, {}, home, {}, true}); }

struct TracedBits {
    NodePointer node;

    TracedBits(NodePointer node) : node(std::move(node)) {}
    TracedBits(std::uint32_t literal) : node(stored_at({avx512::Area::kLiteral, literal})) {}
};

struct Traced {
    NodePointer node;

    Traced(NodePointer node) : node(std::move(node)) {}
    Traced(float literal) {
        std::uint32_t bits;
        std::memcpy(&bits, &literal, sizeof bits);
        node = TracedBits(bits).node;
    }
};

struct Condition {
    NodePointer node;
};

#define FALCON_TRACE(Result, Operand, symbol, opcode)                   \
    inline Result operator symbol(const Operand& a, const Operand& b) { \
        return {record(avx512::opcode, {a.node, b.node})};              \
    }
FALCON_TRACE(Traced, Traced, *, kMultiply)
FALCON_TRACE(Traced, Traced, /, kDivide)
FALCON_TRACE(Condition, Traced, <, kLess)
FALCON_TRACE(Condition, Traced, >, kGreater)
FALCON_TRACE(Condition, Traced, >=, kNotLess)
FALCON_TRACE(Condition, Traced, ==, kEqual)
FALCON_TRACE(Condition, Traced, !=, kUnequal)
FALCON_TRACE(TracedBits, TracedBits, +, kAddIntegers)
FALCON_TRACE(TracedBits, TracedBits, -, kSubtractIntegers)
FALCON_TRACE(TracedBits, TracedBits, &, kAnd)
FALCON_TRACE(TracedBits, TracedBits, ^, kExclusiveOr)
FALCON_TRACE(TracedBits, TracedBits, <<, kShiftLeft)
#undef FALCON_TRACE

// A product is fused into a sum of the same formula. One from an earlier formula has been computed already.
inline bool is_fusable(const Traced& x) { return !x.node->scheduled && x.node->opcode == avx512::kMultiply; }

inline Traced fuse(avx512::Opcode opcode, const Traced& product, const Traced& other) {
    return record(opcode, {product.node->arguments[0], product.node->arguments[1], other.node});
}

inline Traced operator+(const Traced& a, const Traced& b) {
    if (is_fusable(b)) return fuse(avx512::kMultiplyAdd, b, a);
    return is_fusable(a) ? fuse(avx512::kMultiplyAdd, a, b) : record(avx512::kAdd, {a.node, b.node});
}

inline Traced operator-(const Traced& a, const Traced& b) {
    return is_fusable(b) ? fuse(avx512::kMultiplySubtract, b, a) : record(avx512::kSubtract, {a.node, b.node});
}

inline Traced choose(const Condition& condition, const Traced& yes, const Traced& no) {
    if (condition.node->opcode == avx512::kLess) {
        const std::vector<NodePointer>& compared = condition.node->arguments;
        if (compared == std::vector{yes.node, no.node}) return record(avx512::kMinimum, {yes.node, no.node});
        if (compared == std::vector{no.node, yes.node}) return record(avx512::kMaximum, {yes.node, no.node});
    }
    return record(avx512::kBlend, {no.node, yes.node}, condition.node);
}

inline TracedBits bits_of(const Traced& x) { return x.node; }
inline Traced from_bits(const TracedBits& bits) { return bits.node; }
inline Traced from_integer(const TracedBits& bits) { return record(avx512::kFromInteger, {bits.node}); }
inline Traced fabs(const Traced& x) { return from_bits(bits_of(x) & 0x7fffffffu); }
inline Traced floor(const Traced& x) { return record(avx512::kFloor, {x.node}); }
inline Traced sqrt(const Traced& x) { return record(avx512::kSquareRoot, {x.node}); }
inline Traced erf(const Traced&) { throw Untraceable(); }
inline Traced erfc(const Traced&) { throw Untraceable(); }

}  // namespace falcon::lane
