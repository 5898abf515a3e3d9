// Times a call by the GPU's own records of its kernels, copies and fills. API calls are not traced: that
// would slow every launch, and the gaps between launches count.
#include <cupti.h>
#include <cxxabi.h>

#include <array>
#include <cstdlib>
#include <map>
#include <mutex>
#include <utility>

#include "cuda/toolkit_library.hpp"
#include "judge/timing/gpu_cache.hpp"
#include "judge/timing/trace.hpp"

namespace nearlight::harness {
namespace {

constexpr std::array kKinds{CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY,
                            CUPTI_ACTIVITY_KIND_MEMSET};
constexpr std::size_t kBufferBytes = std::size_t{1} << 20U;

struct Cupti {
  cuda::ToolkitLibrary library{"cupti"};
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member
#define NEARLIGHT_FROM_CUPTI(member, name) decltype(name)* member = library.function<decltype(name)>(#name)
  NEARLIGHT_FROM_CUPTI(register_callbacks, cuptiActivityRegisterCallbacks);
  NEARLIGHT_FROM_CUPTI(enable, cuptiActivityEnable);
  NEARLIGHT_FROM_CUPTI(disable, cuptiActivityDisable);
  NEARLIGHT_FROM_CUPTI(flush_all, cuptiActivityFlushAll);
  NEARLIGHT_FROM_CUPTI(next_record, cuptiActivityGetNextRecord);
  NEARLIGHT_FROM_CUPTI(count_dropped, cuptiActivityGetNumDroppedRecords);
  NEARLIGHT_FROM_CUPTI(describe, cuptiGetResultString);
#undef NEARLIGHT_FROM_CUPTI

  // CUPTI delivers records on a thread of its own.
  std::mutex mutex;
  std::vector<TraceRecord> records;
  std::size_t dropped = 0;
  std::map<std::string, std::string, std::less<>> demangled;
};

// Never destroyed: CUPTI may hand a buffer back while the process ends.
Cupti& cupti() {
  static auto* const loaded = new Cupti;
  return *loaded;
}

void check(CUptiResult status, const char* action) {
  if (status == CUPTI_SUCCESS) return;
  const char* cause = "unknown error";
  cupti().describe(status, &cause);
  throw DeviceError(std::string(action) + ": " + cause);
}

// A template's name takes longer to demangle than its kernel to run.
std::string demangle(const char* name) {
  if (name == nullptr) return "kernel";
  auto& known = cupti().demangled;
  if (const auto found = known.find(name); found != known.end()) return found->second;
  const std::unique_ptr<char, void (*)(void*)> plain(abi::__cxa_demangle(name, nullptr, nullptr, nullptr),
                                                     std::free);
  return known[name] = plain ? plain.get() : name;
}

// These are CUDA 12.0's records. Later ones add fields at the end.
void keep(const CUpti_Activity* activity, std::vector<TraceRecord>& records) {
  if (activity->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
    const auto* kernel = reinterpret_cast<const CUpti_ActivityKernel9*>(activity);
    records.push_back(
        {demangle(kernel->name), kernel->start, kernel->end, kernel->correlationId, 0, kernel->streamId});
  } else if (activity->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
    const auto* copy = reinterpret_cast<const CUpti_ActivityMemcpy5*>(activity);
    records.push_back(
        {"memcpy", copy->start, copy->end, copy->correlationId, 0, copy->streamId, copy->bytes});
  } else if (activity->kind == CUPTI_ACTIVITY_KIND_MEMSET) {
    const auto* fill = reinterpret_cast<const CUpti_ActivityMemset4*>(activity);
    records.push_back({"memset", fill->start, fill->end, fill->correlationId,
                       fill->value == 0 ? fill->bytes : 0, fill->streamId});
  }
}

void CUPTIAPI lend_buffer(std::uint8_t** buffer, std::size_t* bytes, std::size_t* most_records) {
  *buffer = new (std::nothrow) std::uint8_t[kBufferBytes];
  *bytes = *buffer == nullptr ? 0 : kBufferBytes;
  *most_records = 0;
}

void CUPTIAPI take_buffer(CUcontext context, std::uint32_t stream, std::uint8_t* buffer,
                          std::size_t /*bytes*/, std::size_t used_bytes) {
  Cupti& api = cupti();
  const std::scoped_lock lock(api.mutex);
  CUpti_Activity* activity = nullptr;
  while (used_bytes > 0 && api.next_record(buffer, used_bytes, &activity) == CUPTI_SUCCESS)
    keep(activity, api.records);
  std::size_t dropped = 0;
  if (api.count_dropped(context, stream, &dropped) == CUPTI_SUCCESS) api.dropped += dropped;
  delete[] buffer;
}

// Traces while it lives.
class CuptiTimer final : public Timer {
 public:
  CuptiTimer(Device device, StreamView stream) : cache_(device, stream) {}
  CuptiTimer(const CuptiTimer&) = delete;
  CuptiTimer& operator=(const CuptiTimer&) = delete;
  ~CuptiTimer() override {
    for (const CUpti_ActivityKind kind : kKinds) api_->disable(kind);
    api_->flush_all(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
  }

  void start_tracing() {
    check(api_->register_callbacks(lend_buffer, take_buffer), "starting CUPTI");
    for (const CUpti_ActivityKind kind : kKinds) check(api_->enable(kind), "starting CUPTI");
  }

  [[nodiscard]] std::string name() const override { return "cupti"; }

  Sample time(const Action& prepare, const Action& call) override {
    const DeviceScope scope(cache_.device());
    finish_trace();  // what ran since the last call is of no interest
    cache_.flush_after(prepare);
    call();
    auto [trace, dropped] = finish_trace();
    if (dropped > 0) throw DeviceError("CUPTI dropped " + std::to_string(dropped) + " records");
    return span_after_flush(std::move(trace), cache_.flush_bytes());
  }

  LateWork late_work() override {
    const DeviceScope scope(cache_.device());
    LateWork found;
    for (const TraceRecord& record : finish_trace().first) {
      found.copied_bytes += record.copied_bytes;
      if (record.name != "memcpy" && record.name != "memset") found.kernels.insert(record.name);
    }
    return found;
  }

 private:
  std::pair<std::vector<TraceRecord>, std::size_t> finish_trace() {
    synchronize(cache_.device());
    check(api_->flush_all(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED), "collecting CUPTI's records");
    const std::scoped_lock lock(api_->mutex);
    return {std::exchange(api_->records, {}), std::exchange(api_->dropped, 0)};
  }

  Cupti* api_ = &cupti();
  GpuCache cache_;
};

}  // namespace

std::unique_ptr<Timer> make_cupti_timer(Device device, StreamView stream) {
  const DeviceScope scope(device);
  auto timer = std::make_unique<CuptiTimer>(device, stream);
  timer->start_tracing();
  // Under another profiler or a sanitizer, CUPTI may start and then record nothing.
  const Buffer probe(device, 4096);
  timer->time([] {}, [&] { fill_bytes(probe.data(), device, 1, probe.bytes(), stream); });
  return timer;
}

}  // namespace nearlight::harness
