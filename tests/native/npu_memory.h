// Plays a PJRT plugin's part in the resident route: owns a stream and device copies of buffers.
#pragma once

#include <vector>

#include "ascend/device.h"

class NpuMemory {
 public:
  using Kind = deepnorm::acl::MemcpyKind;

  // Each thread has a stream of its own, as a plugin may.
  explicit NpuMemory(int32_t device) {
    deepnorm::ascend::Device::Get(device);
    cann_.set_device(device);
    thread_local deepnorm::acl::Stream stream = nullptr;
    if (!stream) cann_.create_stream(&stream);
    stream_ = stream;
  }

  ~NpuMemory() {
    cann_.synchronize.unchecked(stream_);
    for (const Mirror& mirror : mirrors_) cann_.free.unchecked(mirror.device);
  }

  deepnorm::acl::Stream stream() const { return stream_; }

  void* Operand(const void* host, size_t bytes) {
    void* device = Result(nullptr, bytes);
    cann_.copy(device, bytes, host, bytes, Kind::kHostToDevice);
    return device;
  }

  void* Result(void* host, size_t bytes) {
    void* device = nullptr;
    cann_.allocate(&device, bytes, deepnorm::acl::MallocPolicy::kHugeFirst);
    mirrors_.push_back({host, device, bytes});
    return device;
  }

  void Download() {
    cann_.synchronize(stream_);
    for (const auto& [host, device, bytes] : mirrors_) {
      if (host) cann_.copy(host, bytes, device, bytes, Kind::kDeviceToHost);
    }
  }

 private:
  struct Mirror {
    void *host, *device;
    size_t bytes;
  };

  const deepnorm::ascend::Cann& cann_ = deepnorm::ascend::Cann::Get();
  deepnorm::acl::Stream stream_;
  std::vector<Mirror> mirrors_;
};
