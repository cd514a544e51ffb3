#include "ascend/device.h"

#include <charconv>
#include <cstdlib>
#include <cstring>
#include <map>
#include <stdexcept>

namespace deepnorm::ascend {
namespace {

// What the pool may keep between calls, workspaces included.
constexpr size_t kMaxIdleBytes = size_t{1} << 30;
constexpr size_t kMaxIdleAllocations = 64;

constexpr size_t kAsyncCopyAlignment = 64;

}  // namespace

int32_t OffloadDeviceId() {
  static const int32_t id = [] {
    const char* text = std::getenv("JAX_DEEPNORM_ASCEND_DEVICE");
    if (!text || !*text) return 0;
    const char* end = text + std::strlen(text);
    int32_t value = -1;
    if (std::from_chars(text, end, value).ptr != end || value < 0) {
      throw std::invalid_argument(
          std::string("JAX_DEEPNORM_ASCEND_DEVICE must be a card's number, such as 0, got '") +
          text + "'");
    }
    return value;
  }();
  return id;
}

ContextGuard::ContextGuard() {
  const Cann& cann = Cann::Get();
  if (cann.get_context.unchecked(&previous_) != acl::kSuccess) {
    previous_ = nullptr;
    cann.recent_error.unchecked();  // Reading clears it, or it would join the next real error.
  }
}

ContextGuard::~ContextGuard() {
  if (previous_) Cann::Get().set_context.unchecked(previous_);
}

Device& Device::Get(int32_t id) {
  static std::mutex mutex;
  static auto* devices = new std::map<int32_t, Device*>;
  const std::lock_guard lock(mutex);
  Device*& device = (*devices)[id];
  if (!device) device = new Device(id);
  if (!device->stream_) device->Open();
  return *device;
}

// Also after a failed attempt. aclInit and aclrtSetDevice each take a reference, even when they
// are repeated. We never give those back, so no other library's release can shut CANN down.
void Device::Open() {
  const Cann& cann = Cann::Get();
  const acl::Status status = cann.init.unchecked(nullptr);
  if (status != acl::kRepeatedInit) cann.init.Check(status);
  const ContextGuard guard;
  cann.set_device(id_);
  cann.get_context(&context_);
  const char* soc = cann.soc_name.unchecked();
  if (!soc) Fail(cann.soc_name.name, "returned null");
  soc_ = soc;
  if (!fence_) cann.create_event(&fence_, acl::kEventOrdersStreams);
  cann.create_stream(&stream_);
}

Lease::Lease(Device& device, std::optional<acl::Stream> stream)
    : device_(device),
      lock_(device.mutex_),
      stream_(stream.value_or(device.stream_)),
      busy_(stream.has_value()) {
  // A plugin that has made a context current on this card created the stream in it.
  int32_t current = -1;
  if (stream && thread_context_.previous()) cann_.get_device(&current);
  cann_.set_context(current == device_.id_ ? thread_context_.previous() : device_.context_);
  if (device_.fence_pending_) cann_.wait_event(Enqueue(), device_.fence_);
}

Lease::~Lease() {
  try {
    if (!finished_) Finish();
  } catch (const std::exception&) {
    // The error that ended the call is already on its way.
  }
}

// If Fence throws, the card may be using the borrowed memory, and we would never learn for how
// long. They are then given up for good.
void Lease::Finish() {
  finished_ = true;
  Fence();
  device_.idle_.splice(device_.idle_.end(), borrowed_);
  Trim(kMaxIdleBytes, kMaxIdleAllocations);
}

void Lease::Fence() {
  if (!busy_) return;
  if (cann_.record_event.unchecked(device_.fence_, stream_) == acl::kSuccess) {
    device_.fence_pending_ = true;
  } else {
    cann_.recent_error.unchecked();
    Synchronize();
  }
}

acl::Stream Lease::Enqueue() {
  busy_ = true;
  return stream_;
}

void Lease::Synchronize() {
  if (!busy_) return;
  cann_.synchronize(stream_);
  busy_ = device_.fence_pending_ = false;
}

void Lease::Copy(void* to, const void* from, size_t size, acl::MemcpyKind kind) {
  const uintptr_t addresses = reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from);
  if (kind == acl::MemcpyKind::kDeviceToDevice && addresses % kAsyncCopyAlignment == 0) {
    cann_.copy_async(to, size, from, size, kind, Enqueue());
  } else {
    Synchronize();  // aclrtMemcpy waits for no stream.
    cann_.copy(to, size, from, size, kind);
  }
}

void* Lease::Borrow(size_t size) {
  std::list<Device::Allocation>& idle = device_.idle_;
  auto best = idle.end();
  for (auto each = idle.begin(); each != idle.end(); ++each) {
    const bool fits = size <= each->size && each->size <= 2 * size;
    if (fits && (best == idle.end() || each->size < best->size)) best = each;
  }
  if (best != idle.end()) {
    borrowed_.splice(borrowed_.end(), idle, best);
    return borrowed_.back().memory;
  }
  // The list's node comes first, so that nothing can throw once the card's memory is taken.
  std::list<Device::Allocation> fresh{{nullptr, size}};
  void** memory = &fresh.back().memory;
  acl::Status status = cann_.allocate.unchecked(memory, size, acl::MallocPolicy::kHugeFirst);
  if (status != acl::kSuccess && !idle.empty()) {
    cann_.recent_error.unchecked();
    Trim(0, 0);
    status = cann_.allocate.unchecked(memory, size, acl::MallocPolicy::kHugeFirst);
  }
  cann_.allocate.Check(status);
  borrowed_.splice(borrowed_.end(), fresh);
  return *memory;
}

void Lease::Trim(size_t max_bytes, size_t max_count) {
  std::list<Device::Allocation>& idle = device_.idle_;
  size_t bytes = 0;
  for (const Device::Allocation& each : idle) bytes += each.size;
  while (bytes > max_bytes || idle.size() > max_count) {
    Synchronize();  // aclrtFree does not wait for queued work.
    cann_.free(idle.front().memory);
    bytes -= idle.front().size;
    idle.pop_front();
  }
}

}  // namespace deepnorm::ascend
