// Calling the library from Python.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "array.hpp"

namespace nearlight::binding {

/// Other threads run Python while it lives.
class Unlocked {
 public:
  Unlocked() : state_(PyEval_SaveThread()) {}
  ~Unlocked();
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;

 private:
  PyThreadState* state_;
};

/// For what may wait for a GPU when it is destroyed.
template <class T>
class DestroyedUnlocked {
 public:
  template <class Make>
  explicit DestroyedUnlocked(const Make& make) {
    const Unlocked unlocked;
    value_.reset(new T(make()));
  }
  ~DestroyedUnlocked() {
    const Unlocked unlocked;
    value_.reset();
  }
  DestroyedUnlocked(const DestroyedUnlocked&) = delete;
  DestroyedUnlocked& operator=(const DestroyedUnlocked&) = delete;

  const T* operator->() const { return value_.get(); }

 private:
  std::unique_ptr<T> value_;
};

/// Runs `work` unlocked: on the leader's stream and with scratch memory from its library, or on as many
/// threads as that uses.
void run(const Array& leader, const std::function<void(StreamView)>& work);

/// For PyTorch, whose allocator reuses the workspace and any copies only in stream order, so that they may be
/// dropped on return.
void run_with_workspace(const Array& leader, const std::function<std::size_t()>& bytes_of,
                        const std::function<void(const Context&)>& work);

inline Device device_at(std::optional<int> cuda_index) {
  return cuda_index ? Device::cuda(*cuda_index) : Device::cpu();
}

inline StreamView stream_at(std::uintptr_t handle) { return {reinterpret_cast<void*>(handle)}; }

void bind_arrays(nb::module_& module);
void bind_convnext(nb::module_& module);
void bind_downsampling(nb::module_& module);
void bind_layers(nb::module_& module);
void bind_linalg(nb::module_& module);
void bind_movement(nb::module_& module);
void bind_runtime(nb::module_& module);
void bind_sol(nb::module_& module);

}  // namespace nearlight::binding
