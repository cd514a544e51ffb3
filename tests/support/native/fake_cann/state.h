// A strict stand-in for CANN, written from the vendor's documented contract. It is no simulator.
//
// It includes none of the product's declarations, so that a wrong enum or argument order shows.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace fake {

struct Context {
  int32_t device;
  bool destroyed = false;
};

struct Task {
  std::function<void()> run;
  std::vector<const void*> memory;  // The device addresses that it touches.
  bool is_backward = false;
  int64_t number = 0;  // Counts all the tasks that were ever queued.
};

struct Stream {
  Context* context;
  std::deque<Task> queue;  // Nothing runs until the stream is synchronised.
  bool saturates;          // As its device was set when it was created.
};

// The tasks of one stream that were queued when it was last recorded.
struct Event {
  Stream* stream = nullptr;
  int64_t last_task = 0;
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
  Task kernel;
  uint64_t workspace_size;
  bool repeatable = false;
  std::string name{};
};

// After `skip` more calls that succeed, `times` calls fail.
struct Fault {
  int64_t skip = 0, times = 0;
};

struct State {
  std::mutex mutex;
  int64_t init_references = 0, device_references[2] = {};
  std::string soc, unwritten;
  bool set_to_saturate[2] = {};  // For each device.
  bool running_stream_saturates = false;
  // The arguments of each operator's last run, by their names.
  std::map<std::string, std::map<std::string, std::vector<double>>> received;
  Context defaults[2] = {{0}, {1}};
  // These never shrink, so that a stale handle cannot come to mean a new object.
  std::deque<Context> contexts;
  std::deque<Stream> all_streams;
  std::deque<Event> events;
  std::set<Stream*> streams;  // Those that are not destroyed.
  int64_t tasks = 0;
  std::map<uintptr_t, Allocation> memory;
  std::set<const Tensor*> tensors;
  std::set<Executor*> executors;
  std::map<std::string, int64_t> counts;
  std::map<std::string, Fault> faults;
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
void Enqueue(void* stream, Task task);

// The bytes behind a device address, or null unless [address, address + size) is allocated.
uint8_t* Resolve(const void* address, size_t size);

}  // namespace fake
