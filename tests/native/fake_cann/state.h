// A strict stand-in for CANN, written from the vendor's documented contract. It is no simulator.
//
// It includes none of the product's declarations, so that a wrong enum or argument order shows.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace fake {

struct Context {
  int32_t device;
};

struct Stream {
  Context* context;
  std::vector<std::function<void()>> queue;  // Nothing runs until the stream is synchronised.
  bool has_backward = false;
};

// The address handed out is unmapped, so a host that touches it crashes.
struct Allocation {
  int32_t device;
  size_t size;
  std::vector<uint8_t> bytes;  // Poisoned, and padded as aclrtMalloc pads.
};

struct Tensor {
  std::vector<int64_t> dims;
  int dtype;
  void* data;
};

struct Executor {
  std::function<void()> kernel;
  uint64_t workspace_size;
  bool is_backward, repeatable;
};

struct State {
  std::mutex mutex;
  bool initialised = false;
  std::string soc;
  Context defaults[2] = {{0}, {1}};
  std::set<Stream*> streams;
  std::map<uintptr_t, Allocation> memory;
  std::set<const Tensor*> tensors;
  std::set<Executor*> executors;
  std::map<std::string, int64_t> counts;
  std::map<std::string, int64_t> faults;  // How many more calls succeed before one fails.
  int64_t calls = 0, fail_every = 0;
  std::string violations;  // Misuse that real CANN would not report.
};

State& Global();

// Locks the state for one API call, and counts it.
class Entry {
 public:
  explicit Entry(const char* name);
  bool fault() const { return fault_; }

 private:
  std::lock_guard<std::mutex> lock_;
  bool fault_ = false;
};

constexpr int kInjected = 507899;

// Leaves the message for this thread's aclGetRecentErrMsg.
int Error(int status, const std::string& message);
void Violation(const std::string& message);

Context* CurrentContext();
int CheckStream(void* stream);

// The bytes behind a device address, or null unless [address, address + size) is allocated.
uint8_t* Resolve(const void* address, size_t size);

}  // namespace fake
