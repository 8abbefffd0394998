// Python passes the records of fastformer/native/steps.py, with addresses as integers. This file
// gives their fields their types, and releases the GIL.
#include <pybind11/pybind11.h>

#include <chrono>
#include <string>

#include "instruction_sets.h"
#include "program.h"
#include "shortlist.h"

namespace py = pybind11;

namespace {

using namespace fastformer;

// A field's value, which converts to whatever it is assigned to.
struct Field {
  py::object value;

  Field operator[](const char* name) const { return {value.attr(name)}; }
  std::string kind() const { return py::str(py::type::of(value).attr("__name__")); }

  template <typename T>
  T as() const {
    if constexpr (std::is_pointer_v<T>)
      return reinterpret_cast<T>(value.cast<uintptr_t>());
    else if constexpr (std::is_enum_v<T>)
      return T(value.cast<int>());
    else if constexpr (std::is_same_v<T, Operand>)
      return {(*this)["buffer"], (*this)["column"]};
    else
      return value.cast<T>();
  }

  template <typename T>
  operator T() const {
    return as<T>();
  }

  template <typename Convert>
  auto each(Convert convert) const {
    std::vector<decltype(convert(*this))> items;
    for (const py::handle item : value)
      items.push_back(convert(Field{py::reinterpret_borrow<py::object>(item)}));
    return items;
  }
};

const Kernels& kernels_of(const std::string& name) {
  for (const InstructionSet& set : usable_instruction_sets())
    if (name == set.name) return *set.kernels;
  throw py::value_error("this CPU cannot run " + name);
}

Threads threads_of(const Field& f) { return {f["size"], f["openmp"]}; }

RowStep row_step_of(const Field& f) {
  const std::string kind = f.kind();
  if (kind == "MatmulStep")
    return MatmulStep{f["packed"].as<PackedMatrix>(), f["activation"], f["x"], f["out"]};
  if (kind == "ActivateStep") return ActivateStep{f["activation"], f["x"], f["gate"], f["out"]};
  if (kind == "RotateStep") {
    return RotateStep{f["table"], f["heads"], f["head_dim"], f["query_heads"], f["query_weight"],
                      f["key_weight"], f["eps"], f["offset"], f["x"]};
  }
  if (kind == "AddNormStep") {
    return AddNormStep{f["norm"], f["eps"], f["offset"],     f["scale"], f["weight"], f["bias"],
                       f["x"],    f["residual"], f["total"], f["normed"]};
  }
  if (kind == "FinishLogitsStep") {
    return FinishLogitsStep{f["packed"].as<PackedMatrix>(),
                            f["bias"],
                            f["weight"],
                            f["candidates"],
                            f["x"],
                            f["logits"]};
  }
  throw py::type_error(kind + " is not a row-wise step");
}

Stage stage_of(const Field& f) {
  const std::string kind = f.kind();
  if (kind == "RowStage") return RowStage{f["axis"], f["steps"].each(row_step_of)};
  if (kind == "SelectStep") return SelectStep{f["x"], f["out"]};
  if (kind == "AttendStep") {
    const Heads heads{f["heads"], f["kv_heads"], f["head_dim"]};
    return AttendStep{heads, f["scale"], f["window"], f["cross"], f["position_bias"], f["cache"],
                      f["q"], f["k"], f["v"], f["out"],
                      f["disentangled"], f["position_queries"], f["position_keys"]};
  }
  throw py::type_error(kind + " is not a stage");
}

Buffer buffer_of(const Field& f) { return {f["width"], f["axis"], f["storage"]}; }

Program make_program(const std::string& instruction_set, py::object buffers, py::object stages) {
  return {&kernels_of(instruction_set), Field{buffers}.each(buffer_of),
          Field{stages}.each(stage_of)};
}

// Raises what a signal's handler raises, such as KeyboardInterrupt. It looks only now and then,
// because taking the GIL from a busy Python thread takes milliseconds.
class SignalCheck {
 public:
  void operator()() {
    if (Clock::now() - last_ < std::chrono::milliseconds(100)) return;
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    last_ = Clock::now();
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point last_ = Clock::now();
};

// A daemon thread that takes the GIL back while Python exits is ended by unwinding. In the
// destructor of pybind11's own guard, that would abort the process.
void without_gil(const std::function<void()>& work) {
  std::exception_ptr error;
  PyThreadState* state = PyEval_SaveThread();
  try {
    work();
  } catch (...) {
    error = std::current_exception();
  }
  PyEval_RestoreThread(state);
  if (error) std::rethrow_exception(error);
}

void run_program(const Program& program, py::object arguments) {
  const Field f{arguments};
  Call call{
      .rows = {f["tokens"], f["memory_tokens"], f["selected_tokens"]},
      .given = f["given"].each([](const Field& item) { return item.as<float*>(); }),
      .vectors = f["vectors"].each([](const Field& item) { return item.as<const float*>(); }),
      .sequences = f["sequences"],
      .own = {f["starts"], f["padding"]},
      .memory = {f["memory_starts"], f["memory_padding"]},
      .causal = f["causal"],
      .distances = {f["distances"], f["distances_stride"]},
      .rotary = {f["rotary"], f["rotary_stride"]},
      .buckets = f["buckets"],
      .buckets_reach = f["buckets_reach"],
      .selected = f["selected"],
      .caches = f["caches"].each([](const Field& c) {
        return Cache{c["data"], c["positions"], c["queries"]};
      }),
      .origins = {f["origins"], f["origins_stride"]},
      .step = f["step"],
      .threads = threads_of(f["threads"]),
      .between_stages = [] {},
  };
  if (f["interruptible"].as<bool>()) call.between_stages = SignalCheck();
  without_gil([&] { run(program, call); });
}

py::list pack_matrices(const std::string& instruction_set, py::object sources, py::object threads) {
  const Kernels& kernels = kernels_of(instruction_set);
  const auto matrices = Field{sources}.each([](const Field& f) {
    return Matrix{f["outputs"], f["inputs"], f["int8"], f["gated"]};
  });
  const auto linears = Field{sources}.each([](const Field& f) {
    return Linear{{f["weight"], f["inputs"]}, f["bias"]};
  });
  const Threads team = threads_of({threads});
  std::vector<PackedMatrix> packed;
  without_gil([&] { packed = pack(kernels, matrices, linears, team); });
  py::list result;
  for (const PackedMatrix& one : packed) result.append(one);
  return result;
}

void run_shortlist(const std::string& instruction_set, py::object arguments) {
  const Kernels& kernels = kernels_of(instruction_set);
  const Field f{arguments}, times = f["timestamps"];
  const Index rows = f["rows"], size = f["vocab_size"], count = f["most"], made = f["made"];
  const Shortlist op{
      .vocab_size = size,
      .count = count,
      .beams = f["beams"],
      .logits = {f["logits"], size},
      .flags = f["flags"],
      .barred = f["barred"],
      .timestamps = {times["first"], times["text_end"], times["last_initial"], times["by_total"]},
      .tokens = {f["tokens"], made},
      .made = made,
      .scores = f["scores"],
      .values = {f["values"], count},
      .indices = {f["indices"], count},
      .logprobs = {f["logprobs"], count},
  };
  Threads threads = threads_of(f["threads"]);
  if (rows < 2) threads.count = 1;
  without_gil([&] {
    const std::vector<Index> sizes(threads.count, size * sizeof(float));
    const Scratch scratch(Pages::size_for(sizes));
    const std::vector<std::byte*> arrays = scratch->divide(sizes);
    Team::run(threads, [&](Team& team) {
      team.for_each(rows, [&](Index row, int thread) {
        kernels.shortlist(op, row, reinterpret_cast<float*>(arrays[thread]));
      });
    });
  });
}

// For the guard of fastformer/engine/guard.py. A loop in Python has to count a reference to each
// value, which costs a cache miss apiece after a model's weights have streamed through the caches.
bool values_are_identical(const py::list& dicts, const py::list& values) {
  const Py_ssize_t count = PyList_GET_SIZE(values.ptr());
  Py_ssize_t next = 0;
  for (const py::handle dict : dicts) {
    if (!PyDict_CheckExact(dict.ptr())) throw py::type_error("expected a list of dicts");
    PyObject* value;
    for (Py_ssize_t position = 0; PyDict_Next(dict.ptr(), &position, nullptr, &value); ++next)
      if (next == count || value != PyList_GET_ITEM(values.ptr(), next)) return false;
  }
  return next == count;
}

py::list instruction_set_names() {
  py::list names;
  for (const InstructionSet& set : usable_instruction_sets()) names.append(set.name);
  return names;
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  py::class_<PackedMatrix>(module, "PackedMatrix", py::module_local())
      .def("nbytes",
           [](const PackedMatrix& p) { return p.matrix.strips() * p.matrix.strip_bytes; });
  py::class_<Program>(module, "Program", py::module_local())
      .def(py::init(&make_program))
      .def("run", &run_program);
  module.def("pack", &pack_matrices);
  module.def("shortlist", &run_shortlist);
  module.def("instruction_sets", &instruction_set_names);
  module.def("values_are_identical", &values_are_identical);
  module.attr("MOST_CANDIDATES") = kMostCandidates;
}
