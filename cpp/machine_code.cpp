#include "machine_code.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <unordered_map>

#include "kernel.h"
#include "operations.h"

namespace falcon {
namespace {

using namespace avx512;
using lane::Node, lane::NodePointer, lane::Traced;
using Steps = std::vector<NodePointer>;

// Appends what the node still needs, then the node. There is one mask, so a blend follows its comparison.
void schedule(const NodePointer& node, Steps& steps) {
    if (node->scheduled) return;
    node->scheduled = true;
    for (const NodePointer& argument : node->arguments) schedule(argument, steps);
    if (const NodePointer& condition = node->condition) {
        for (const NodePointer& argument : condition->arguments) schedule(argument, steps);
        steps.push_back(condition);
    }
    steps.push_back(node);
}

// Runs the program's formulas on traced values.
Steps trace(const Stage& stage) {
    using Formula = Traced (*)(Traced, Traced, Traced, Table);
#define X(name, arity, formula) std::pair<Formula, int>{op::name::of<Traced>, arity},
    static const std::array formulas{FALCON_OPERATIONS(X)};
#undef X
    Steps steps, registers(stage.registers);
    for (const Instruction& instruction : stage.instructions) {
        const auto [formula, arity] = formulas.at(instruction.code / 8);
        const auto operand = [&, arity = arity](int k) -> Traced {
            const std::uint32_t index = instruction.operands[k];
            if (k >= arity) return 0.f;
            if (instruction.code >> k & 1) return lane::stored_at({Area::kConstant, index});
            // A slot is read anew each time, since two columns may name the same one.
            if (index < stage.slot_columns) return lane::stored_at({Area::kSlot, index});
            return registers.at(index - stage.slot_columns);
        };
        const NodePointer value = formula(operand(0), operand(1), operand(2), {}).node;
        schedule(value, steps);
        if (instruction.target < stage.slot_columns) {
            steps.push_back(lane::record(kStore, {value, lane::stored_at({Area::kSlot, instruction.target})}));
        } else {
            registers.at(instruction.target - stage.slot_columns) = value;
        }
    }
    return steps;
}

// Gives the steps their registers. When there are too few, the value whose next use is furthest off goes to memory.
class Allocator {
  public:
    Allocator(const Steps& steps, Encoder& encoder) : encoder_(encoder) {
        for (std::size_t step = steps.size(); step--;) {
            for (const NodePointer& argument : steps[step]->arguments) uses_[argument.get()].push_back(step);
        }
        for (const NodePointer& step : steps) write(*step);
    }

    std::uint32_t spills = 0;

  private:
    void write(Node& step) {
        std::vector<Node*> arguments;
        for (const NodePointer& argument : step.arguments) arguments.push_back(argument.get());
        if (arguments.size() == 3) return write_fused(step, arguments);
        const bool commutes = step.opcode == kAdd || step.opcode == kMultiply;
        if (commutes && !is_loaded(arguments[0])) std::swap(arguments[0], arguments[1]);
        const int first = arguments.size() == 2 ? load(arguments[0]) : kNoRegister;
        const Operand second = operand(arguments.back());
        release(step);
        if (step.opcode == kStore) return encoder_.write(kStore, first, kNoRegister, second);
        encoder_.write(step.opcode, is_comparison(step.opcode) ? kNoRegister : claim(&step), first, second);
    }

    // The result overwrites an operand: one that is no longer needed, or else a copy of one.
    void write_fused(Node& step, std::vector<Node*> arguments) {
        const auto cost = [&](Node* node) { return !is_loaded(node) ? 1 : uses_[node].size() == 1 ? 0 : 2; };
        const auto cheapest =
            std::min_element(arguments.begin(), arguments.end(), [&](Node* a, Node* b) { return cost(a) < cost(b); });
        Node* overwritten = *cheapest;
        Addend addend = cheapest == arguments.end() - 1 ? Addend::kTarget : Addend::kSecond;
        arguments.erase(cheapest);
        if (!is_loaded(arguments[0])) {
            std::swap(arguments[0], arguments[1]);
            if (addend == Addend::kSecond) addend = Addend::kFirst;
        }
        const int first = load(arguments[0]);
        const bool in_place = cost(overwritten) == 0;
        const int target = in_place ? register_of(overwritten) : claim(&step);
        if (!in_place) encoder_.copy(target, operand(overwritten));
        encoder_.write(in_order(step.opcode, addend), target, first, operand(arguments[1]));
        held_[target] = &step;
        release(step);
    }

    int register_of(const Node* node) const { return std::find(held_.begin(), held_.end(), node) - held_.begin(); }
    bool is_loaded(const Node* node) const { return register_of(node) < kRegisters; }
    Operand operand(const Node* node) const { return is_loaded(node) ? Operand(register_of(node)) : *node->home; }

    int load(Node* node) {
        if (!is_loaded(node)) encoder_.copy(claim(node), *node->home);
        return register_of(node);
    }

    int claim(Node* node) {
        const auto next_use = [&](Node* held) { return held ? uses_[held].back() : SIZE_MAX; };
        const auto chosen =
            std::max_element(held_.begin(), held_.end(), [&](Node* a, Node* b) { return next_use(a) < next_use(b); });
        const int number = chosen - held_.begin();
        if (Node* evicted = *chosen; evicted && !evicted->home) {
            evicted->home = Address{Area::kSpill, spills++};
            encoder_.write(kStore, number, kNoRegister, *evicted->home);
        }
        *chosen = node;
        return number;
    }

    void release(const Node& step) {
        for (const NodePointer& argument : step.arguments) {
            std::vector<std::size_t>& uses = uses_[argument.get()];
            uses.pop_back();
            if (uses.empty() && is_loaded(argument.get())) held_[register_of(argument.get())] = nullptr;
        }
    }

    Encoder& encoder_;
    std::array<Node*, kRegisters> held_{};
    std::unordered_map<const Node*, std::vector<std::size_t>> uses_;  // the steps still to come, the next one last
};

// A copy in memory that can be run and not written, or null.
std::shared_ptr<void> executable(const std::vector<std::uint8_t>& code) {
    const std::size_t size = code.size();
    void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    const std::shared_ptr<void> owned(memory, [size](void* start) { munmap(start, size); });
    std::memcpy(memory, code.data(), size);
    return mprotect(memory, size, PROT_READ | PROT_EXEC) == 0 ? owned : nullptr;
}

}  // namespace

std::unique_ptr<MachineCode> MachineCode::compile(const Stage& stage) {
    Steps steps;
    try {
        steps = trace(stage);
    } catch (const lane::Untraceable&) {
        return nullptr;
    }
    auto compiled = std::make_unique<MachineCode>();
    Encoder encoder;
    compiled->spill_floats = Allocator(steps, encoder).spills * kStride;
    compiled->code_ = executable(encoder.finish());
    compiled->literals_ = std::move(encoder.literals);
    compiled->arithmetic =
        std::count_if(steps.begin(), steps.end(), [](const NodePointer& step) { return !(step->opcode == kStore); });
    return compiled->code_ ? std::move(compiled) : nullptr;
}

}  // namespace falcon
