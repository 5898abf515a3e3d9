// The runtime's calls into CUDA: gpu_cuda.cpp in a build with the toolkit, gpu_absent.cpp in one without.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "nearlight/device.hpp"

namespace nearlight::gpu {

struct Inventory {
  std::vector<DeviceProperties> devices{};
  std::string why_none{};
};

extern const bool kBuilt;

Inventory take_inventory();
int current_device();
void set_device(int index) noexcept;
void synchronize_device();
void* create_stream();
void destroy_stream(void* stream) noexcept;
void synchronize_stream(StreamView stream);
void* allocate(std::size_t bytes);
void release(void* memory) noexcept;
void copy(void* to, const void* from, std::size_t bytes, StreamView stream);
void fill(void* to, std::uint8_t value, std::size_t bytes, StreamView stream);

}  // namespace nearlight::gpu
