#include "context_loop.h"

#include <dlfcn.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <memory>
#include <stdexcept>

#include "parallel.h"

namespace falcon {
namespace {

constexpr int kStateForces = 4, kStateEnergy = 8;
using Owned = std::unique_ptr<void, void (*)(void*)>;

template <class Function>
void look_up(void* library, const char* name, Function*& function) {
    function = reinterpret_cast<Function*>(dlsym(library, name));
    if (!function) throw std::runtime_error(std::string("this OpenMM was built without its C API: no ") + name);
}

}  // namespace

ContextLoop::ContextLoop(const std::string& library) {
    void* handle = dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (!handle) throw std::runtime_error(library + " is not loaded");
    look_up(handle, "OpenMM_Vec3Array_create", create_array_);
    look_up(handle, "OpenMM_Vec3Array_destroy", destroy_array_);
    look_up(handle, "OpenMM_Vec3Array_set", set_element_);
    look_up(handle, "OpenMM_Vec3Array_get", get_element_);
    look_up(handle, "OpenMM_Context_setPositions", set_positions_);
    look_up(handle, "OpenMM_Context_computeVirtualSites", compute_virtual_sites_);
    look_up(handle, "OpenMM_Context_getState", get_state_);
    look_up(handle, "OpenMM_State_destroy", destroy_state_);
    look_up(handle, "OpenMM_State_getPotentialEnergy", get_energy_);
    look_up(handle, "OpenMM_State_getForces", get_forces_);
}

void ContextLoop::evaluate(const std::vector<std::uintptr_t>& contexts, const double* positions, std::size_t count,
                           std::size_t particles, double* energies, double* forces) const {
    const std::size_t width = 3 * particles;
    const int size = static_cast<int>(particles);
    Tasks tasks(count);
    in_parallel(contexts.size(), [&](std::size_t worker) {
        void* context = reinterpret_cast<void*>(contexts.at(worker));
        const Owned array(create_array_(size), destroy_array_);
        for (std::size_t index; tasks.take(index);) {
            const double* row = positions + index * width;
            // Single-precision platforms throw on these, or on what they round to.
            if (!std::all_of(row, row + width, [](double x) { return std::isfinite(static_cast<float>(x)); })) {
                energies[index] = std::numeric_limits<double>::quiet_NaN();
                if (forces) std::fill_n(forces + index * width, width, energies[index]);
                continue;
            }
            for (int i = 0; i < size; ++i) set_element_(array.get(), i, {row[3 * i], row[3 * i + 1], row[3 * i + 2]});
            set_positions_(context, array.get());
            compute_virtual_sites_(context);
            const Owned state(get_state_(context, kStateEnergy | (forces ? kStateForces : 0), 0), destroy_state_);
            energies[index] = get_energy_(state.get());
            if (!forces) continue;
            const void* found = get_forces_(state.get());
            for (int i = 0; i < size; ++i) {
                std::memcpy(forces + index * width + 3 * i, get_element_(found, i), sizeof(Vec3));
            }
        }
    });
}

}  // namespace falcon
