// One NPU's context, stream and memory, and exclusive use of them for one call.
#pragma once

#include <list>
#include <mutex>
#include <optional>
#include <string>

#include "ascend/cann.h"

namespace deepnorm::ascend {

// The card that JAX_DEEPNORM_ASCEND_DEVICE names, or 0.
int32_t OffloadDeviceId();

class Device {
 public:
  // Opens the device at first use. It is never reset, since others may share it.
  static Device& Get(int32_t id);

  const std::string& soc() const { return soc_; }

 private:
  friend class Lease;

  struct Block {
    void* memory;
    size_t size;
  };
  struct Queue {
    acl::Context context;
    acl::Stream stream;
  };

  explicit Device(int32_t id);

  int32_t id_;
  std::string soc_;
  Queue own_{};
  std::mutex mutex_;
  // All work on our memory that may be unfinished is on this one stream. That makes reuse safe on
  // the same stream, and keeps backward launches, which share a counter on the card, in series.
  std::optional<Queue> busy_;
  std::list<Block> idle_;  // Least recently used first.
};

// Puts the calling thread's context back, if it had one.
class ContextGuard {
 public:
  ContextGuard();
  ContextGuard(const ContextGuard&) = delete;
  ~ContextGuard();

  acl::Context previous() const { return previous_; }

 private:
  acl::Context previous_ = nullptr;
};

class Lease {
 public:
  // Work goes to a plugin's stream if one is given, and otherwise to our own.
  Lease(Device& device, std::optional<acl::Stream> stream);
  ~Lease();

  // The stream to enqueue on. From now until Synchronize it counts as busy.
  acl::Stream Enqueue();
  void Synchronize();

  // Device memory that returns to the pool when the lease ends.
  void* Borrow(size_t size);

 private:
  void Trim(size_t max_bytes, size_t max_blocks);

  const Cann& cann_ = Cann::Get();
  Device& device_;
  std::lock_guard<std::mutex> lock_;
  ContextGuard thread_context_;
  Device::Queue queue_;
  std::list<Device::Block> borrowed_;
};

}  // namespace deepnorm::ascend
