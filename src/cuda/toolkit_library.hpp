// The CUDA toolkit's libraries are loaded when first needed, so that programs start without them.
#pragma once

#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstdlib>
#include <string>
#include <vector>

#include "nearlight/error.hpp"

namespace nearlight::cuda {

/// Stays loaded until the process ends.
class ToolkitLibrary {
 public:
  /// Loads, say, "cublas" of this build's major version. Throws DeviceUnavailable if it is nowhere.
  /// A library that counts its versions apart from the toolkit's, as cuSOLVER does, names its own.
  explicit ToolkitLibrary(const std::string& name, int major_version = CUDART_VERSION / 1000)
      : file_("lib" + name + ".so." + std::to_string(major_version)) {
    for (const std::string& folder : folders()) {
      handle_ = dlopen((folder + file_).c_str(), RTLD_LAZY | RTLD_LOCAL);
      if (handle_ != nullptr) return;
    }
    throw DeviceUnavailable("cannot load " + file_ + "; set CUDA_HOME or add its folder to LD_LIBRARY_PATH");
  }

  template <typename Function>
  [[nodiscard]] Function* function(const char* name) const {
    void* address = dlsym(handle_, name);
    if (address == nullptr) throw DeviceUnavailable(file_ + " has no function " + name);
    return reinterpret_cast<Function*>(address);
  }

 private:
  static std::vector<std::string> folders() {
    std::vector<std::string> roots;
    for (const char* variable : {"CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"}) {
      const char* root = std::getenv(variable);
      if (root != nullptr && *root != '\0') roots.emplace_back(root);
    }
    roots.insert(roots.end(), {NEARLIGHT_TOOLKIT_ROOT, "/usr/local/cuda", "/opt/cuda"});
    std::vector<std::string> found{""};  // the loader's own search comes first
    for (const std::string& root : roots) {
      for (const char* below : {"/lib64/", "/lib/", "/extras/CUPTI/lib64/"}) found.push_back(root + below);
    }
    return found;
  }

  std::string file_;
  void* handle_ = nullptr;
};

}  // namespace nearlight::cuda
