#include "task/program.hpp"

#include <dlfcn.h>

#include <array>
#include <utility>

#include "nearlight/error.hpp"

namespace nearlight::harness {
namespace {

template <typename Function, typename... Extra>
void invoke(const std::string& role, Function* function, Call call, Extra... extra) {
  std::array<char, 1024> message{};
  call.context.struct_bytes = sizeof(call.context);
  call.context.message = message.data();
  call.context.message_bytes = message.size();
  const int status = function(call.inputs.data(), call.inputs.size(), call.outputs.data(),
                              call.outputs.size(), &call.context, extra...);
  if (status == 0) return;
  message.back() = '\0';
  throw Error(role + " returned status " + std::to_string(status) + (message.front() == '\0' ? "" : ": ") +
              message.data());
}

}  // namespace

Program::Program(std::string role, Run* run, Workspace* workspace)
    : role_(std::move(role)), run_(run), workspace_(workspace) {}

Program Program::load(const std::filesystem::path& folder, const std::string& role, Device device) {
  const std::string for_device = role + (device.is_cuda() ? ".cuda.so" : ".cpu.so");
  for (const std::string& name : {for_device, role + ".so"}) {
    const std::filesystem::path file = std::filesystem::absolute(folder / name);
    if (!std::filesystem::exists(file)) continue;
    void* module = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (module == nullptr) throw InvalidArgument(std::string("cannot load the task's code: ") + dlerror());
    void* run = dlsym(module, "nearlight_task_run");
    if (run == nullptr) throw InvalidArgument(file.string() + " does not export nearlight_task_run");
    return {role, reinterpret_cast<Run*>(run),
            reinterpret_cast<Workspace*>(dlsym(module, "nearlight_task_workspace"))};
  }
  throw InvalidArgument("'" + folder.string() + "' holds neither " + for_device + " nor " + role +
                        ".so; a task's code must be built beside its task.toml");
}

void Program::run(Call call) const { invoke(role_, run_, call); }

std::size_t Program::workspace_bytes(Call call) const {
  std::size_t bytes = 0;
  if (workspace_ != nullptr) invoke(role_, workspace_, call, &bytes);
  return bytes;
}

TaskCode TaskCode::load(const std::filesystem::path& folder, Device device) {
  return {.inputs = Program::load(folder, "inputs", device),
          .reference = Program::load(folder, "reference", device),
          .baseline = Program::load(folder, "baseline", device),
          .solution = Program::load(folder, "solution", device)};
}

}  // namespace nearlight::harness
