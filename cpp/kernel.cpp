#include "kernel.h"

#include <algorithm>
#include <stdexcept>

#include "lane_math.h"
#include "parallel.h"

namespace falcon {
namespace {

// Name, number of operands, and the value in terms of the operands a, b and c. The CUDA kernels are written from the
// text of these formulas, with CUDA's single-precision function in place of each one from `lane`.
#define FALCON_OPERATIONS(X)               \
    X(add, 2, a + b)                       \
    X(mul, 2, (a * b))                     \
    X(mul_add, 3, (a * b) + c)             \
    X(mul_subtract, 3, c - a * b)          \
    X(recip, 1, 1.f / a)                   \
    X(sqrt, 1, lane::sqrt(a))              \
    X(abs, 1, lane::fabs(a))               \
    X(floor, 1, lane::floor(a))            \
    X(min, 2, b < a ? b : a)               \
    X(max, 2, a < b ? b : a)               \
    X(select, 3, a != 0.f ? b : c)         \
    X(if_nonnegative, 3, a >= 0.f ? b : c) \
    X(exp, 1, lane::exp(a))                \
    X(log, 1, lane::log(a))                \
    X(pow, 2, lane::pow(a, b))             \
    X(sin, 1, lane::sin(a))                \
    X(cos, 1, lane::cos(a))                \
    X(atan2, 2, lane::atan2(a, b))         \
    X(tanh, 1, lane::tanh(a))              \
    X(erf, 1, lane::erf(a))                \
    X(erfc, 1, lane::erfc(a))              \
    X(lookup, 2, table.at(a + b))

struct Table {
    const float* values;
    float last;

    // Written so that NaN, too, ends up inside the table.
    FALCON_INLINE float at(float index) const {
        const float positive = index > 0.f ? index : 0.f;
        return values[static_cast<int>(positive < last ? positive : last)];
    }
};

namespace op {
#define X(name, arity, formula)                                                                    \
    struct name {                                                                                  \
        static constexpr int kArity = arity;                                                       \
        static FALCON_INLINE float of(float a, [[maybe_unused]] float b, [[maybe_unused]] float c, \
                                      [[maybe_unused]] Table table) {                              \
            return formula;                                                                        \
        }                                                                                          \
    };
FALCON_OPERATIONS(X)
#undef X

#define X(name, arity, formula) name##_number,
enum { FALCON_OPERATIONS(X) };
#undef X
}  // namespace op

struct alignas(64) Slot {
    float lanes[kLanes];
};

// What one thread needs for one block.
struct Workspace {
    std::vector<Slot> slots, registers;
    std::vector<float*> places;  // the present term's slots, then the registers
    double energies[kLanes];
    std::size_t filled = 0;
};

template <bool kUsed, bool kConstant>
struct Operand {
    const float* lanes = nullptr;
    float constant = 0.f;

    FALCON_INLINE Operand(std::size_t index, float* const* places, const float* constants) {
        if constexpr (kUsed && kConstant) constant = constants[index];
        if constexpr (kUsed && !kConstant) lanes = places[index];
    }
    FALCON_INLINE float operator[](std::size_t lane) const { return kUsed && !kConstant ? lanes[lane] : constant; }
};

template <std::size_t kUsed, class Op, int kConstants>
FALCON_INLINE void execute(const Instruction& instruction, float* const* places, const float* constants, Table table) {
    // Constants were folded beforehand, so some operand always varies.
    if constexpr (kConstants < (1 << Op::kArity) - 1) {
        const Operand<true, (kConstants & 1) != 0> a(instruction.operands[0], places, constants);
        const Operand<(Op::kArity > 1), (kConstants & 2) != 0> b(instruction.operands[1], places, constants);
        const Operand<(Op::kArity > 2), (kConstants & 4) != 0> c(instruction.operands[2], places, constants);
        float* target = places[instruction.target];
#ifdef __clang__
        // The target may be an operand. Clang then runs a plain loop one lane at a time, whatever the pragma says.
        constexpr std::size_t kWidth = 16;
#pragma unroll
        for (std::size_t first = 0; first < kUsed; first += kWidth) {
            float result[kWidth];
#pragma omp simd
            for (std::size_t i = 0; i < kWidth; ++i)
                result[i] = Op::of(a[first + i], b[first + i], c[first + i], table);
            for (std::size_t i = 0; i < kWidth; ++i) target[first + i] = result[i];
        }
#else
#pragma omp simd
        for (std::size_t lane = 0; lane < kUsed; ++lane) target[lane] = Op::of(a[lane], b[lane], c[lane], table);
#endif
    }
}

template <std::size_t kUsed>
FALCON_INLINE void run_term(const Stage& stage, float* const* places, const float* constants, Table table) {
    for (const Instruction& instruction : stage.instructions) {
        switch (instruction.code) {
#define VARIANT(name, bits)                                                    \
    case 8 * op::name##_number + bits:                                         \
        execute<kUsed, op::name, bits>(instruction, places, constants, table); \
        break;
#define X(name, arity, formula) \
    VARIANT(name, 0)            \
    VARIANT(name, 1)            \
    VARIANT(name, 2) VARIANT(name, 3) VARIANT(name, 4) VARIANT(name, 5) VARIANT(name, 6) VARIANT(name, 7)
            FALCON_OPERATIONS(X)
#undef X
#undef VARIANT
        }
    }
}

FALCON_INLINE void run_stage(const Stage& stage, Workspace& work) {
    // The energy is summed in single precision over only this many terms, so that rounding does not build up.
    constexpr std::size_t kTermsPerSum = 16;
    const Table table{stage.table.data(), static_cast<float>(stage.table.size()) - 1.f};
    float** places = work.places.data();
    for (std::size_t r = 0; r < stage.registers; ++r) places[stage.slot_columns + r] = work.registers[r].lanes;
    for (std::size_t term = 0; term < stage.terms; ++term) {
        const std::uint32_t* slots = stage.slots.data() + term * stage.slot_columns;
        for (std::size_t s = 0; s < stage.slot_columns; ++s) places[s] = work.slots[slots[s]].lanes;
        const float* constants = stage.constants.data() + term * stage.constant_columns;
        // A lane count that is only known at run time would slow full blocks by half.
        if (work.filled <= kLanes / 2) {
            run_term<kLanes / 2>(stage, places, constants, table);
        } else {
            run_term<kLanes>(stage, places, constants, table);
        }
        if ((stage.terms - 1 - term) % kTermsPerSum == 0) {
            float* sum = work.slots[kEnergySlot].lanes;
            for (std::size_t lane = 0; lane < kLanes; ++lane) {
                work.energies[lane] += sum[lane];
                sum[lane] = 0.f;
            }
        }
    }
}

// The same code, compiled once for each instruction set.
using Runner = void (*)(const Stage&, Workspace&);
void run_baseline(const Stage& stage, Workspace& work) { run_stage(stage, work); }
#ifdef __x86_64__
__attribute__((target("avx2,fma"))) void run_avx2(const Stage& stage, Workspace& work) { run_stage(stage, work); }
__attribute__((target("avx512f,avx512dq,fma"))) void run_avx512(const Stage& stage, Workspace& work) {
    run_stage(stage, work);
}
#endif

std::vector<std::pair<std::string, Runner>> runners() {
    std::vector<std::pair<std::string, Runner>> found;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512dq")) found.emplace_back("AVX-512", run_avx512);
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.emplace_back("AVX2", run_avx2);
#endif
    found.emplace_back("baseline", run_baseline);
    return found;
}

Runner runner_for(const std::string& instruction_set) {
    for (const auto& [name, runner] : runners()) {
        if (name == instruction_set) return runner;
    }
    throw std::invalid_argument("this processor cannot run " + instruction_set);
}

// Coordinates are taken from a central particle before they are rounded, so a molecule far away loses no accuracy.
template <class Real>
void load(const Real* positions, std::size_t particles, std::size_t filled, Workspace& work) {
    std::fill(work.slots.begin(), work.slots.end(), Slot{});
    work.filled = filled;
    for (std::size_t lane = 0; lane < kLanes; ++lane) {
        const Real* row = positions + std::min(lane, filled - 1) * particles * 3;
        const Real* origin = row + particles / 2 * 3;
        for (std::size_t axis = 0; axis < 3; ++axis) {
            work.slots[kOriginSlot + axis].lanes[lane] = static_cast<float>(origin[axis]);
            for (std::size_t i = axis; i < particles * 3; i += 3) {
                work.slots[kPositionSlot + i].lanes[lane] = static_cast<float>(row[i] - origin[axis]);
            }
        }
    }
    // A cutoff would hide a coordinate that is not finite. This sum is NaN for those, and otherwise zero.
    Slot poison{};
    for (std::size_t i = 0; i < particles * 3; ++i) {
        for (std::size_t lane = 0; lane < kLanes; ++lane) {
            poison.lanes[lane] += 0.f * work.slots[kPositionSlot + i].lanes[lane];
        }
    }
    std::copy_n(poison.lanes, kLanes, work.energies);
}

}  // namespace

std::vector<Operation> operations() {
#define X(name, arity, formula) {#name, #formula},
    return {FALCON_OPERATIONS(X)};
#undef X
}

std::vector<std::string> instruction_sets() {
    std::vector<std::string> names;
    for (const auto& entry : runners()) names.push_back(entry.first);
    return names;
}

template <class Real>
void Kernel::evaluate(const Real* positions, std::size_t count, double* energies, Real* forces,
                      std::size_t threads) const {
    const Runner run = runner_for(instruction_set);
    const std::size_t blocks = (count + kLanes - 1) / kLanes, width = particles * 3;
    std::size_t registers = 0, columns = 0;
    for (const Stage* stage : stages) {
        registers = std::max(registers, stage->registers);
        columns = std::max(columns, stage->slot_columns);
        if (stage->slots_needed > (forces ? 2 * slots : slots)) throw std::out_of_range("a stage names a missing slot");
    }
    Tasks tasks(blocks);
    in_parallel(std::min(threads, blocks), [&](std::size_t) {
        Workspace work{std::vector<Slot>(forces ? 2 * slots : slots),
                       std::vector<Slot>(registers),
                       std::vector<float*>(columns + registers),
                       {}};
        for (std::size_t block; tasks.take(block);) {
            const std::size_t first = block * kLanes, filled = std::min(kLanes, count - first);
            load(positions + first * width, particles, filled, work);
            for (const Stage* stage : stages) run(*stage, work);
            std::copy_n(work.energies, filled, energies + first);
            if (!forces) continue;
            const Slot* gradient = &work.slots[slots + kPositionSlot];
            for (std::size_t lane = 0; lane < filled; ++lane) {
                Real* row = forces + (first + lane) * width;
                const float sign = std::isnan(work.energies[lane]) ? lane::kNaN : -1.f;
                for (std::size_t i = 0; i < width; ++i) row[i] = sign * gradient[i].lanes[lane];
            }
        }
    });
}

template void Kernel::evaluate(const float*, std::size_t, double*, float*, std::size_t) const;
template void Kernel::evaluate(const double*, std::size_t, double*, double*, std::size_t) const;

}  // namespace falcon
