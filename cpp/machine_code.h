// A stage's program as AVX-512 machine code. The interpreter loads and stores every intermediate value, which takes
// longer than the arithmetic; this keeps them in registers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "avx512.h"

namespace falcon {

struct Stage;

class MachineCode {
  public:
    // The lanes that one pass of the loop works on.
    static constexpr std::size_t kStride = avx512::kStrideBytes / sizeof(float);

    // Null if the program has an operation that only the interpreter knows, or the system forbids new code.
    static std::unique_ptr<MachineCode> compile(const Stage& stage);

    // Runs one term on the first `lanes` lanes, a multiple of `kStride`. `spills` has room for `spill_floats`.
    void run(float* const* slots, const float* constants, float* spills, std::size_t lanes) const {
        reinterpret_cast<avx512::Function>(code_.get())(slots, constants, spills, (lanes - kStride) * sizeof(float),
                                                        literals_.data());
    }

    std::size_t spill_floats = 0;
    std::size_t arithmetic = 0;  // instructions for one term and one vector, without loads and stores

  private:
    std::shared_ptr<void> code_;
    std::vector<std::uint32_t> literals_;
};

}  // namespace falcon
