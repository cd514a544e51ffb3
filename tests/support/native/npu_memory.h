// Plays a PJRT plugin's part in the resident route: owns a stream, its context, and device copies
// of buffers.
#pragma once

#include <dlfcn.h>

#include <cstdlib>
#include <vector>

#include "ascend/device.h"

class NpuMemory {
 public:
  using Kind = deepnorm::acl::MemcpyKind;

  // The context and the stream last no longer than a plugin has to keep them.
  explicit NpuMemory(int32_t device) {
    deepnorm::ascend::Device::Get(device);
    Runtime("aclrtCreateContext", &context_, device);
    cann_.create_stream(&stream_);
  }

  ~NpuMemory() {
    cann_.set_context.unchecked(context_);
    cann_.synchronize.unchecked(stream_);
    for (const Mirror& mirror : mirrors_) cann_.free.unchecked(mirror.device);
    Runtime("aclrtDestroyStream", stream_);
    Runtime("aclrtDestroyContext", context_);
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
    cann_.set_context(context_);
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

  // Calls a function that the product has no use for.
  template <class... Args>
  void Runtime(const char* name, Args... args) const {
    Dl_info library;
    dladdr(reinterpret_cast<void*>(cann_.init.unchecked), &library);
    void* function = dlsym(dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD), name);
    if (reinterpret_cast<int (*)(Args...)>(function)(args...)) std::abort();
  }

  const deepnorm::ascend::Cann& cann_ = deepnorm::ascend::Cann::Get();
  deepnorm::acl::Context context_;
  deepnorm::acl::Stream stream_;
  std::vector<Mirror> mirrors_;
};
