#include "task/program.hpp"

#include <dlfcn.h>

#include <array>
#include <utility>

#include "nearlight/dtype.hpp"
#include "nearlight/error.hpp"

namespace nearlight::harness {
namespace {

template <typename Function, typename... Extra>
void invoke(const std::string& role, const Function& function, Call call, Extra... extra) {
  std::array<char, 1024> message{};
  call.context.struct_bytes = sizeof(call.context);
  call.context.message = message.data();
  call.context.message_bytes = message.size();
  int status = 0;
  try {
    status = function(call.inputs.data(), call.inputs.size(), call.outputs.data(), call.outputs.size(),
                      &call.context, extra...);
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    throw Error(role + " threw an exception: " + error.what());
  }
  if (status == 0) return;
  message.back() = '\0';
  throw Error(role + " returned status " + std::to_string(status) + (message.front() == '\0' ? "" : ": ") +
              message.data());
}

// A module in the cache knows no path to the task kit, which lies beside the library.
void load_kit() {
  Dl_info library{};
  if (dladdr(reinterpret_cast<void*>(&size_of), &library) != 0)
    dlopen((std::filesystem::path(library.dli_fname).parent_path() / "libnearlight_kit.so").c_str(),
           RTLD_LAZY | RTLD_LOCAL);
}

}  // namespace

Program::Program(std::string role, std::function<Run> run, std::function<Workspace> workspace)
    : role_(std::move(role)), run_(std::move(run)), workspace_(std::move(workspace)) {}

std::optional<std::filesystem::path> find_module(const std::filesystem::path& folder, const std::string& role,
                                                 Device device) {
  for (const std::string& name : {role + (device.is_cuda() ? ".cuda.so" : ".cpu.so"), role + ".so"}) {
    if (std::filesystem::exists(folder / name)) return std::filesystem::absolute(folder / name);
  }
  return std::nullopt;
}

Program Program::load_file(const std::filesystem::path& file, const std::string& role) {
  load_kit();
  void* module = dlopen(std::filesystem::absolute(file).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (module == nullptr) throw InvalidArgument("cannot load the " + role + ": " + dlerror());
  void* run = dlsym(module, "nearlight_task_run");
  if (run == nullptr)
    throw InvalidArgument("the " + role +
                          " does not export nearlight_task_run, as <nearlight/task.h> declares it");
  return {role, reinterpret_cast<Run*>(run),
          reinterpret_cast<Workspace*>(dlsym(module, "nearlight_task_workspace"))};
}

Program Program::load(const std::filesystem::path& folder, const std::string& role, Device device) {
  if (const auto file = find_module(folder, role, device)) return load_file(*file, role);
  throw InvalidArgument("'" + folder.string() + "' holds no built " + role + " for " + to_string(device));
}

Program Program::with_run(std::function<Run> run) const {
  Program made = *this;
  made.run_ = std::move(run);
  return made;
}

Program Program::in_mode(bool fast) const {
  Program made = *this;
  made.precision_ = fast ? NEARLIGHT_TASK_FAST : NEARLIGHT_TASK_ACCURATE;
  return made;
}

void Program::run(Call call) const {
  call.context.precision = precision_;
  invoke(role_, run_, call);
}

std::size_t Program::workspace_bytes(Call call) const {
  call.context.precision = precision_;
  std::size_t bytes = 0;
  if (workspace_) invoke(role_, workspace_, call, &bytes);
  return bytes;
}

}  // namespace nearlight::harness
