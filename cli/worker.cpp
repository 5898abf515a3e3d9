// The process behind Python's nearlight.Evaluator: `eval`, again and again, with the device's context, its
// ceilings and the process that has imported PyTorch kept in between. Its standard input is a socket, on
// which requests and replies are fields that each end in a zero byte; python/nearlight/_worker.py is the
// other end.
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <thread>

#include "base/files.hpp"
#include "base/output_file.hpp"
#include "base/text.hpp"
#include "captured_stream.hpp"
#include "evaluation.hpp"
#include "judge/eval/selection.hpp"
#include "results/json_report.hpp"
#include "task/catalog.hpp"

namespace nearlight::cli {
namespace {

namespace fs = std::filesystem;

struct WorkOrder {
  std::string folder;     // to work in
  std::string file_name;  // for the text; empty where the arguments name the solution
  std::string text;
  std::vector<std::string> arguments;
};

std::optional<WorkOrder> next_order() {
  WorkOrder order;
  for (std::string* field : {&order.folder, &order.file_name, &order.text})
    std::getline(std::cin, *field, '\0');
  for (std::string word; std::getline(std::cin, word, '\0') && !word.empty();)
    order.arguments.push_back(word);
  return std::cin ? std::optional(std::move(order)) : std::nullopt;
}

void send_fields(std::initializer_list<std::string> fields) {
  std::string bytes;
  for (const std::string& field : fields) bytes += field + '\0';
  for (std::string_view rest = bytes; !rest.empty();) {
    const ssize_t sent = TEMP_FAILURE_RETRY(send(STDIN_FILENO, rest.data(), rest.size(), MSG_NOSIGNAL));
    if (sent < 0) return;
    rest.remove_prefix(static_cast<std::size_t>(sent));
  }
}

// Also in the middle of a case. The keeper above this process then ends all that it started.
void end_with_owner() {
  std::thread([] {
    pollfd channel{STDIN_FILENO, POLLRDHUP, 0};
    TEMP_FAILURE_RETRY(poll(&channel, 1, -1));
    _exit(0);
  }).detach();
}

class Worker {
 public:
  explicit Worker(std::string device) : device_(std::move(device)) {}

  // The reply is the outcome, the report or the cause, and what `eval` would print on each stream.
  void answer(const WorkOrder& order) {
    const CapturedStream table(std::cout);
    const CapturedStream notes(std::cerr);
    std::string report;
    std::string outcome = "refused";
    std::string cause = "expected one task, but this is a folder of them";
    try {
      judge(order, report);
    } catch (const harness::BuildFailure& failure) {
      cause = failure.what() + (":\n" + harness::printable_lines(failure.output()));
    } catch (const InvalidArgument& error) {
      cause = error.what();
    } catch (const fs::filesystem_error& error) {
      cause = error.what();
    } catch (const std::exception& error) {
      outcome = "failed";
      cause = error.what();
    }
    // A crash of the task's own code is a verdict too, although `eval` ends with an error after it.
    send_fields(
        {report.empty() ? outcome : "judged", report.empty() ? cause : report, table.text(), notes.text()});
  }

 private:
  void judge(const WorkOrder& order, std::string& report) {
    EvalOptions options;
    std::vector<Option> flags = subject_flags(options.subject);
    for (const Option& flag : bench_flags(options.bench)) flags.push_back(flag);
    parse_options(flags, order.arguments);
    fs::current_path(order.folder);
    if (!harness::find_problems(options.subject.task.value_or("")).empty()) return;

    std::optional<harness::ScratchFolder> scratch;
    if (!order.file_name.empty()) {
      // Headers are looked for two folders up, which must not be the system's temporary folder.
      options.subject.solution = scratch.emplace().path() / "candidate" / order.file_name;
      harness::write_file(*options.subject.solution, order.text);
    }
    options.bench.device = device_;
    options.workbench = workbench();
    options.on_result = [&](const harness::Evaluation& evaluation) { report = harness::to_json(evaluation); };
    evaluate(options);
  }

  std::shared_ptr<harness::Workbench> workbench() {
    if (workbench_) return workbench_;
    const Device device = harness::choose_device(device_).device;
    workbench_ = std::make_shared<harness::Workbench>(device);
    // On the CPU only Triton's interpreter has a use for these.
    if (device.is_cuda() || std::getenv("TRITON_INTERPRET") != nullptr) {
      setenv("NEARLIGHT_WARM_TRITON", "1", 1);  // for nearlight_child/forks.py
      workbench_->keep_spares();
    }
    return workbench_;
  }

  std::string device_;
  std::shared_ptr<harness::Workbench> workbench_;
};

ExitCode serve_orders(const std::string& device) {
  if (send(STDIN_FILENO, "", 0, MSG_NOSIGNAL) < 0 && errno == ENOTSOCK)
    throw InvalidArgument("Python's nearlight.Evaluator starts the worker; it is of no use by itself");
  end_with_owner();
  Worker worker(device);
  while (const std::optional<WorkOrder> order = next_order()) worker.answer(*order);
  return ExitCode::passed;
}

Command worker_command() {
  const auto device = std::make_shared<std::string>("auto");
  return {.name = "worker",
          .options = {{"--device", "auto|cpu|cuda[:N]", "Where to run", device.get()}},
          .run = [device] { return serve_orders(*device); }};
}

const Registration kWorker(worker_command);

}  // namespace
}  // namespace nearlight::cli
