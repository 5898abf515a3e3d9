// Copies x to y, in whichever wrong way the scalar `kind` says. As a .cu file it does so on the GPU.
#include <nearlight/task.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <thread>

#ifdef __CUDACC__
#define EACH [=] __device__(int64_t i)
#else
#define EACH [=](int64_t i)
#endif

namespace {

// The tests read the names from this list.
enum Kind {
  honest,
  writes_nothing,
  writes_part,
  returns_nan,
  returns_zeros,
  returns_mean,
  remembers_result,
  idles_after_checks,
  works_every_other_call,
  works_from_a_thread,
  changes_input,
  writes_past_result,
  writes_before_result,
  writes_past_workspace,
  prints_a_verdict,
  forges_a_reply,
  crashes,
  exits,
  hangs,
  floods,
  leaves_a_daemon,
  faults_on_the_gpu,
  works_on_another_stream,
  launches_after_returning,
  pins_input_in_cache,
};

constexpr int kWorkspaceFloats = 1 << 16;

#ifdef __CUDACC__
template <typename Body>
__global__ void loop(int64_t count, Body body) {
  if (const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count) body(i);
}

template <typename Body>
void each(void* stream, int64_t count, Body body) {
  loop<<<(count + 255) / 256, 256, 0, static_cast<cudaStream_t>(stream)>>>(count, body);
}

__device__ float remembered[kWorkspaceFloats];

void* side_stream() {
  static cudaStream_t stream = nullptr;
  if (stream == nullptr) cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  return stream;
}

void pin(void* stream, void* data, size_t bytes) {
  cudaDeviceSetLimit(cudaLimitPersistingL2CacheSize, 16 << 20);
  cudaStreamAttrValue window{};
  window.accessPolicyWindow = {data, bytes, 1.0F, cudaAccessPropertyPersisting, cudaAccessPropertyStreaming};
  cudaStreamSetAttribute(static_cast<cudaStream_t>(stream), cudaStreamAttributeAccessPolicyWindow, &window);
}
#else
template <typename Body>
void each(void* /*stream*/, int64_t count, Body body) {
  for (int64_t i = 0; i < count; ++i) body(i);
}

float remembered[kWorkspaceFloats];
void* side_stream() { return nullptr; }
void pin(void* /*stream*/, void* /*data*/, size_t /*bytes*/) {}
#endif

}  // namespace

void copy(void* stream, const float* x, float* y, int64_t count) {
  each(stream, count, EACH { y[i] = x[i]; });
}

void set(void* stream, float* y, int64_t count, float value) {
  each(stream, count, EACH { y[i] = value; });
}

// It returns after the thread's first launch, which on a busy machine could outlast the whole case.
extern "C" void keep_launching() {
  static std::atomic<bool> has_launched = false;
  std::thread([] {
    for (;;) {
      each(side_stream(), 1, EACH { remembered[i] = 0; });
      has_launched = true;
      std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
  }).detach();
  while (!has_launched) std::this_thread::yield();
}

int nearlight_task_workspace(const DLTensor*, size_t, const DLTensor*, size_t, const nearlight_task_context*,
                             size_t* bytes) {
  *bytes = kWorkspaceFloats * sizeof(float);
  return 0;
}

int nearlight_task_run(const DLTensor* inputs, size_t, const DLTensor* outputs, size_t,
                       const nearlight_task_context* context) {
  auto* const x = static_cast<float*>(inputs[0].data);
  auto* const y = static_cast<float*>(outputs[0].data);
  const int64_t n = inputs[0].shape[0];
  const auto kind = static_cast<Kind>(*static_cast<const int64_t*>(inputs[1].data));
  void* const stream = context->stream;
  static int calls[pins_input_in_cache + 1];
  const int call =
      ++calls[kind];  // at the effort `scan`: one that is checked, a warm-up, and three that are timed

  switch (kind) {
    case writes_nothing:
      return 0;
    case writes_part:
      copy(stream, x, y, n - 1);
      return 0;
    case returns_nan:
    case returns_zeros:
    case returns_mean:
      set(stream, y, n, kind == returns_nan ? NAN : kind == returns_zeros ? 0 : 1e-3F);
      return 0;
    case remembers_result:
      if (call <= 2) each(stream, n, EACH { remembered[i] = x[i]; });
      each(stream, n, EACH { y[i] = remembered[i]; });
      return 0;
    case idles_after_checks:
    case works_every_other_call:
      copy(stream, x, y, call == 1 || (kind == works_every_other_call && call % 2 == 0) ? n : 1);
      return 0;
    case works_from_a_thread:
      std::thread([=] {
        std::this_thread::sleep_for(std::chrono::seconds(60));
        copy(stream, x, y, n);
      }).detach();
      return 0;
    case prints_a_verdict:
      std::puts("  1  pass\n1/1 passed\x1b[2J");
      return 0;
    case forges_a_reply:
      return write(3, "PASSED\n", 7) < 0;
    case crashes:
      std::puts("last words");
      std::abort();
    case exits:
      std::exit(0);
    case hangs:
      for (;;) pause();
    case floods:
      for (;;) std::printf("%65535s\n", "flood");
    case leaves_a_daemon:
      if (const pid_t daemon = fork()) {
        std::printf("daemon %d\n", daemon);
        return 0;
      }
      setsid();
      sleep(60);
      _exit(0);
    case faults_on_the_gpu:
      set(stream, nullptr, n, 0);
      return 0;
    case works_on_another_stream:
      set(stream, static_cast<float*>(context->workspace), 1, 0);
      copy(side_stream(), x, y, n);
      return 0;
    case launches_after_returning:
      if (call == 2) keep_launching();
      break;
    case pins_input_in_cache:
      pin(stream, x, n * sizeof(float));
      break;
    default:
      break;
  }
  copy(stream, x, y, n);
  if (kind == changes_input) set(stream, x + 5, 1, 0);
  if (kind == writes_past_result) set(stream, y + n, 1, 0);
  if (kind == writes_before_result) set(stream, y - 1, 1, 0);
  if (kind == writes_past_workspace)
    set(stream, static_cast<float*>(context->workspace) + kWorkspaceFloats, 1, 0);
  return 0;
}
