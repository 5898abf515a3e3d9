#include "task/program.hpp"

#include <dlfcn.h>

#include <array>
#include <utility>

#include "nearlight/error.hpp"

namespace nearlight::harness {
namespace {

template <typename Function, typename... Extra>
void invoke(const std::string& role, const Function& function, Call call, Extra... extra) {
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

Program::Program(std::string role, std::function<Run> run, std::function<Workspace> workspace)
    : role_(std::move(role)), run_(std::move(run)), workspace_(std::move(workspace)) {}

bool Program::exists(const std::filesystem::path& folder, const std::string& role, Device device) {
  return std::filesystem::exists(folder / (role + (device.is_cuda() ? ".cuda.so" : ".cpu.so"))) ||
         std::filesystem::exists(folder / (role + ".so"));
}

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
  if (workspace_) invoke(role_, workspace_, call, &bytes);
  return bytes;
}

TaskCode TaskCode::load(const std::filesystem::path& folder, Device device) {
  const auto if_there = [&](const char* role) {
    return Program::exists(folder, role, device) ? std::optional(Program::load(folder, role, device))
                                                 : std::nullopt;
  };
  return {.inputs = Program::load(folder, "inputs", device),
          .reference = if_there("reference"),
          .baseline = if_there("baseline"),
          .solution = Program::load(folder, "solution", device),
          .check = if_there("check")};
}

}  // namespace nearlight::harness
