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
constexpr size_t kMaxIdleBlocks = 64;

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
  return *device;
}

Device::Device(int32_t id) : id_(id) {
  const Cann& cann = Cann::Get();
  const acl::Status status = cann.init.unchecked(nullptr);
  if (status != acl::kRepeatedInit) cann.init.Check(status);
  const ContextGuard guard;
  cann.set_device(id);
  cann.get_context(&own_.context);
  const char* soc = cann.soc_name.unchecked();
  if (!soc) Fail(cann.soc_name.name, "returned null");
  soc_ = soc;
  cann.create_stream(&own_.stream);
}

Lease::Lease(Device& device, std::optional<acl::Stream> stream)
    : device_(device), lock_(device.mutex_), queue_(device.own_) {
  if (stream) {
    queue_.stream = *stream;
    // A plugin that has made a context current on this card created the stream in it.
    int32_t current = -1;
    if (thread_context_.previous()) cann_.get_device(&current);
    if (current == device_.id_) queue_.context = thread_context_.previous();
  }
  // Blocking copies overtake queued work, so our own stream must start out idle too.
  if (device_.busy_ && (!stream || device_.busy_->stream != *stream)) Synchronize();
  cann_.set_context(queue_.context);
}

Lease::~Lease() {
  device_.idle_.splice(device_.idle_.end(), borrowed_);
  try {
    Trim(kMaxIdleBytes, kMaxIdleBlocks);
  } catch (const std::exception&) {
    // The blocks stay in the pool, and the next lease tries again.
  }
}

acl::Stream Lease::Enqueue() {
  device_.busy_ = queue_;
  return queue_.stream;
}

void Lease::Synchronize() {
  if (!device_.busy_) return;
  const Device::Queue busy = *device_.busy_;
  const ContextGuard guard;
  cann_.set_context(busy.context);
  device_.busy_.reset();  // A stream that reports a failure has abandoned its work.
  cann_.synchronize(busy.stream);
}

void* Lease::Borrow(size_t size) {
  std::list<Device::Block>& idle = device_.idle_;
  auto best = idle.end();
  for (auto block = idle.begin(); block != idle.end(); ++block) {
    const bool fits = size <= block->size && block->size <= 2 * size;
    if (fits && (best == idle.end() || block->size < best->size)) best = block;
  }
  if (best != idle.end()) {
    borrowed_.splice(borrowed_.end(), idle, best);
    return borrowed_.back().memory;
  }
  std::list<Device::Block> fresh{{nullptr, size}};  // First, so that nothing throws afterwards.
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

void Lease::Trim(size_t max_bytes, size_t max_blocks) {
  std::list<Device::Block>& idle = device_.idle_;
  size_t bytes = 0;
  for (const Device::Block& block : idle) bytes += block.size;
  while (bytes > max_bytes || idle.size() > max_blocks) {
    Synchronize();  // aclrtFree does not wait for queued work.
    cann_.free(idle.front().memory);
    bytes -= idle.front().size;
    idle.pop_front();
  }
}

}  // namespace deepnorm::ascend
