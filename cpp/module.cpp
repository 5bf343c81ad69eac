// The Python bindings. openmmfalcon/energy/_native.pyi describes them.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <optional>

#include "context_loop.h"
#include "kernel.h"

namespace py = pybind11;
using namespace falcon;

namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style>;

template <class T>
std::vector<T> to_vector(const Array<T>& array) {
    return {array.data(), array.data() + array.size()};
}

Stage make_stage(const std::vector<std::array<std::uint16_t, 5>>& instructions, std::size_t registers,
                 const Array<std::uint32_t>& slots, const Array<float>& constants, const Array<float>& table) {
    Stage stage{{},
                std::size_t(slots.shape(0)),
                std::size_t(slots.shape(1)),
                std::size_t(constants.shape(1)),
                registers,
                to_vector(slots),
                to_vector(constants),
                to_vector(table)};
    for (const auto& row : instructions) stage.instructions.push_back({row[0], row[1], {row[2], row[3], row[4]}});
    for (const std::size_t slot : stage.slots) stage.slots_needed = std::max(stage.slots_needed, slot + 1);
    return stage;
}

// Allocates the results, and calls fill(positions, count, energies, forces) with the GIL released.
template <class Real, class Fill>
py::tuple score(const Array<Real>& positions, std::size_t particles, bool with_forces, const Fill& fill) {
    if (positions.ndim() != 3 || std::size_t(positions.shape(1)) != particles || positions.shape(2) != 3) {
        throw py::value_error("positions must have shape (conformations, " + std::to_string(particles) + ", 3)");
    }
    const py::ssize_t count = positions.shape(0);
    Array<double> energies(count);
    std::optional<Array<Real>> forces;
    if (with_forces) forces.emplace(std::vector<py::ssize_t>(positions.shape(), positions.shape() + 3));
    double* energy_data = energies.mutable_data();
    Real* force_data = forces ? forces->mutable_data() : nullptr;
    {
        py::gil_scoped_release released;
        fill(positions.data(), count, energy_data, force_data);
    }
    return py::make_tuple(energies, forces);
}

template <class Real>
py::tuple run_stages(const std::vector<const Stage*>& stages, std::size_t particles, std::size_t slots,
                     const Array<Real>& positions, bool with_forces, std::size_t threads,
                     const std::string& instruction_set) {
    const Kernel kernel{particles, slots, stages, instruction_set};
    return score(positions, particles, with_forces,
                 [&](const Real* x, std::size_t count, double* energies, Real* forces) {
                     kernel.evaluate(x, count, energies, forces, threads);
                 });
}

py::tuple run_contexts(const std::string& library, const std::vector<std::uintptr_t>& contexts, std::size_t particles,
                       const Array<double>& positions, bool with_forces) {
    const ContextLoop loop(library);
    return score(positions, particles, with_forces,
                 [&](const double* x, std::size_t count, double* energies, double* forces) {
                     loop.evaluate(contexts, x, count, particles, energies, forces);
                 });
}

}  // namespace

PYBIND11_MODULE(_native, module) {
    py::dict formulas;
    for (const auto& [name, formula] : operations()) formulas[name.c_str()] = formula;
    module.attr("OPERATIONS") = formulas;
    module.attr("INSTRUCTION_SETS") = instruction_sets();
    module.attr("ENERGY_SLOT") = kEnergySlot;
    module.attr("ORIGIN_SLOT") = kOriginSlot;
    module.attr("POSITION_SLOT") = kPositionSlot;
    py::class_<Stage>(module, "Stage").def(py::init(&make_stage));
    module.def("run_stages", &run_stages<float>);
    module.def("run_stages", &run_stages<double>);
    module.def("run_contexts", &run_contexts);
}
