#include "judge/child/spares.hpp"

#include "judge/solution/solution.hpp"
#include "judge/solution/toolchain.hpp"

namespace nearlight::harness {
namespace {

constexpr const char* kUnusedChild = "unused";
constexpr std::size_t kSpares = 2;  // one takes longer to start than a small solution to be judged
constexpr double kSecondsToWarmUp = 120;

}  // namespace

std::string Spares::offer_one() {
  if (!starting_.empty()) starting_.pop_front();
  return kUnusedChild;
}

void Spares::refill() {
  while (starting_.size() < kSpares) {
    Solution code = read_solution(std::filesystem::path(python_command().back()) / "warm_up.py");
    code.returns = true;
    ChildPlan plan = plan_child(code, {}, {device_});
    plan.is_forked = true;
    plan.goes_to = kUnusedChild;
    starting_.push_back(std::make_unique<RemoteRunner>(plan, device_, kSecondsToWarmUp));
  }
}

void Spares::await() {
  for (const auto& spare : starting_) {
    try {
      spare->greeting();
    } catch (const Error&) {
      continue;  // a solution's own process will meet the fault
    }
  }
}

}  // namespace nearlight::harness
