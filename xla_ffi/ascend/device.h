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

  struct Allocation {
    void* memory;
    size_t size;
  };

  explicit Device(int32_t id) : id_(id) {}
  void Open();

  int32_t id_;
  std::string soc_;
  acl::Context context_ = nullptr;
  acl::Stream stream_ = nullptr;
  std::mutex mutex_;
  // Follows all work on our memory that may be unfinished, and each call's stream waits for it.
  // That makes reuse safe, and keeps backward launches, which share a counter on the card, in
  // series. It is an event because a plugin's stream and context may be gone by the next call.
  acl::Event fence_ = nullptr;
  bool fence_pending_ = false;
  std::list<Allocation> idle_;  // Least recently used first.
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

  // The stream to enqueue on.
  acl::Stream Enqueue();
  void Synchronize();

  // Between any two of the host and the device, in order with the stream's work.
  void Copy(void* to, const void* from, size_t size, acl::MemcpyKind kind);

  // Device memory that returns to the pool when the lease ends.
  void* Borrow(size_t size);

  // Ends the lease and reports any failure, as the destructor cannot.
  void Finish();

 private:
  void Fence();
  void Trim(size_t max_bytes, size_t max_count);

  const Cann& cann_ = Cann::Get();
  Device& device_;
  std::lock_guard<std::mutex> lock_;
  ContextGuard thread_context_;
  acl::Stream stream_;
  bool busy_;  // The stream may hold unfinished work. A failure does not end that: it goes on.
  bool finished_ = false;
  std::list<Device::Allocation> borrowed_;
};

}  // namespace deepnorm::ascend
