#include "call.hpp"

#include "c_api/call.hpp"
#include "core/argument_names.hpp"
#include "nearlight/error.hpp"
#include "nearlight/runtime.hpp"
#include "nearlight/version.hpp"
#include "runtime/scratch.hpp"

namespace nearlight::binding {
namespace {

constexpr std::array<ArgumentName, 4> kNamesInPython{
    {{"c", "out"}, {"to", "out"}, {"from", "source"}, {"to and from", "out and source"}}};

/// Scratch memory from the leader's library. That one's idle cache may hold the whole GPU, and what
/// Nearlight's pool kept would be lost to it.
struct Loans {
  const Array& leader;
  std::vector<Array> lent{};

  static void* allocate(void* owner, std::size_t bytes) {
    Loans& self = *static_cast<Loans*>(owner);
    const nb::gil_scoped_acquire locked;
    if (!locked) return nullptr;
    try {
      const Dims shape{static_cast<std::int64_t>(bytes)};
      return self.lent.emplace_back(self.leader.empty(shape, python_name(DType::u8))).view.data;
    } catch (const nb::python_error& error) {
      // CuPy's and PyTorch's lack of memory; the library raises its own.
      if (!error.matches(PyExc_MemoryError) && !error.matches(PyExc_RuntimeError)) throw;
      return nullptr;
    }
  }

  static void release(void* owner, void* memory) {
    if (const nb::gil_scoped_acquire locked; locked)
      std::erase_if(static_cast<Loans*>(owner)->lent,
                    [&](const Array& array) { return array.view.data == memory; });
  }

  static void empty_cache(void* owner) {
    if (const nb::gil_scoped_acquire locked; locked)
      call_python(static_cast<Loans*>(owner)->leader.kind->python.attr("empty_cache"));
  }
};

void translate(const std::exception_ptr& exception, void* /*payload*/) {
  sleep_if_unwound(exception);
  try {
    std::rethrow_exception(exception);
  } catch (const InvalidArgument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const OutOfMemory& error) {
    PyErr_SetString(PyExc_MemoryError, error.what());
  }
}

}  // namespace

Unlocked::~Unlocked() {
  try {
    PyEval_RestoreThread(state_);
  } catch (...) {
    sleep_if_unwound();
  }
}

void run(const Array& leader, const std::function<void(StreamView)>& work) {
  const Kind& kind = *leader.kind;
  const Device device = leader.view.device;
  const StreamView stream = leader.stream();
  Loans loans{leader};
  Lender lender{};
  nearlight_options options{};
  options.struct_size = sizeof(options);
  if (!device.is_cuda()) {
    if (kind.is_torch) options.cpu_threads = nb::cast<int>(call_python(kind.python.attr("cpu_threads")));
  } else if (!kind.has_own_stream && !kind.is_foreign) {
    lender = {Loans::allocate, Loans::release, &loans, Loans::empty_cache};
  }

  const Unlocked unlocked;
  const c_api::Call settings("call", &options);
  const LenderScope lending(lender);
  const ArgumentNameScope names(kNamesInPython);
  work(stream);
  // A library that is known only through DLPack cannot be told that its memory is still in use.
  if (kind.is_foreign) synchronize(device, stream);
}

void run_with_workspace(const Array& leader, const std::function<std::size_t()>& bytes_of,
                        const std::function<void(const Context&)>& work) {
  std::size_t bytes = 0;
  if (leader.view.device.is_cuda()) {
    bytes = bytes_of();
  } else {
    run(leader, [&](StreamView) { bytes = bytes_of(); });  // it depends on the CPU's threads
  }
  const Array workspace = read_memory(
      {"empty", "a workspace"}, call_python(leader.kind->python.attr("workspace"), leader.native, bytes));
  run(leader, [&](StreamView stream) { work(Context{stream, workspace.view.data, bytes}); });
}

}  // namespace nearlight::binding

NB_MODULE(_native, module) {
  using namespace nearlight;
  nanobind::set_leak_warnings(false);  // arrays and plans may outlive the module
  nanobind::register_exception_translator(binding::translate);
  module.def("version", version);
  module.def("built_with_cuda", built_with_cuda);
  module.def("machine_has_nvidia_gpu", machine_has_nvidia_gpu);
  binding::bind_arrays(module);
  binding::bind_convnext(module);
  binding::bind_downsampling(module);
  binding::bind_layers(module);
  binding::bind_linalg(module);
  binding::bind_movement(module);
  binding::bind_runtime(module);
  binding::bind_sol(module);
}
