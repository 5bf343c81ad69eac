// A loop over OpenMM Contexts that were made in Python.
//
// OpenMM's C++ ABI changes between minor versions and its C API does not. So this links to nothing, and looks the C
// functions up in the library that Python has already loaded.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace falcon {

class ContextLoop {
  public:
    explicit ContextLoop(const std::string& library);

    // Runs one thread for each Context address. Positions and forces are (count, particles, 3); forces may be null.
    // A conformation that is not finite gets NaN.
    void evaluate(const std::vector<std::uintptr_t>& contexts, const double* positions, std::size_t count,
                  std::size_t particles, double* energies, double* forces) const;

  private:
    struct Vec3 {
        double x, y, z;
    };

    void* (*create_array_)(int);
    void (*destroy_array_)(void*);
    void (*set_element_)(void*, int, Vec3);
    const Vec3* (*get_element_)(const void*, int);
    void (*set_positions_)(void*, const void*);
    void (*compute_virtual_sites_)(void*);
    void* (*get_state_)(const void*, int, int);
    void (*destroy_state_)(void*);
    double (*get_energy_)(const void*);
    const void* (*get_forces_)(const void*);
};

}  // namespace falcon
