// libacl_rt.so and libnnopbase.so, and the fake_cann_* controls that the tests use.
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "state.h"

namespace fake {
namespace {

thread_local Context* current = nullptr;
thread_local std::string recent_error, reported_error;

const char* Environment(const char* name, const char* fallback) {
  const char* value = std::getenv(name);
  return value ? value : fallback;
}

const std::pair<const uintptr_t, Allocation>* Find(const void* address) {
  const auto value = reinterpret_cast<uintptr_t>(address);
  auto entry = Global().memory.upper_bound(value);
  if (entry == Global().memory.begin()) return nullptr;
  --entry;
  return value < entry->first + entry->second.bytes.size() ? &*entry : nullptr;
}

int CheckCopy(void* to, size_t capacity, const void* from, size_t size, int kind) {
  if (!to || !from || size > capacity) return Error(100000, "bad copy arguments");
  if (kind != (Find(from) ? 2 : 0) + (Find(to) ? 1 : 0)) Violation("a copy's kind is wrong");
  for (const void* end : {static_cast<const void*>(to), from}) {
    if (Find(end) && !Resolve(end, size)) return Error(107000, "a copy leaves its allocation");
  }
  return 0;
}

void Copy(void* to, const void* from, size_t size) {
  uint8_t *device_to = Resolve(to, size), *device_from = Resolve(from, size);
  std::memcpy(device_to ? device_to : to, device_from ? device_from : from, size);
}

// Queued work may run at any time, so nothing that comes later may overtake it on the same memory.
void CheckOrder(const Task& task, const Context* context) {
  for (const Stream* stream : Global().streams) {
    for (const Task& earlier : stream->queue) {
      if (earlier.number > task.number) break;
      if (task.is_backward && earlier.is_backward && stream->context->device == context->device) {
        Violation("two backward launches overlap on one device");
      }
      for (const void* mine : task.memory) {
        for (const void* theirs : earlier.memory) {
          if (Find(mine) && Find(mine) == Find(theirs)) Violation("memory in use was touched");
        }
      }
    }
  }
}

void CheckIdle(std::vector<const void*> memory) {
  CheckOrder({nullptr, std::move(memory), false, INT64_MAX}, current);
}

void Drain(Stream* stream, int64_t last_task) {
  while (!stream->queue.empty() && stream->queue.front().number <= last_task) {
    const Task task = std::move(stream->queue.front());
    stream->queue.pop_front();
    CheckOrder(task, stream->context);
    Global().running_stream_saturates = stream->saturates;
    task.run();
  }
}

// Whether the last reference to CANN, or to this context's device, has been given back.
bool ShutDown(const Context* context) {
  return !Global().init_references || !Global().device_references[context->device];
}

// Processes that do not ask for the violations fail with them all the same.
__attribute__((destructor)) void ReportViolations() {
  if (Global().violations.empty()) return;
  std::fputs(Global().violations.c_str(), stderr);
  std::_Exit(3);
}

}  // namespace

State& Global() {
  static State* state = [] {
    State* fresh = new State;
    fresh->soc = Environment("FAKE_CANN_SOC", "Ascend910B3");
    fresh->unwritten = Environment("FAKE_CANN_UNWRITTEN", "");
    fresh->fail_every = std::atoi(Environment("FAKE_CANN_FAIL_EVERY", "0"));
    return fresh;
  }();
  return *state;
}

Entry::Entry(const char* name) : lock_(Global().mutex) {
  State& state = Global();
  ++state.counts[name];
  Fault& fault = state.faults[name];
  fault_ = fault.skip-- <= 0 && fault.times-- > 0;
  if (state.fail_every && ++state.calls % state.fail_every == 0) fault_ = true;
  if (fault_) Error(kInjected, std::string("injected fault in ") + name);
}

int Error(int status, const std::string& message) {
  recent_error += "E" + std::to_string(status) + ": " + message + "\n";
  return status;
}

void Violation(const std::string& message) { Global().violations += message + "\n"; }

Context* CurrentContext() { return current; }

int CheckStream(void* handle) {
  auto* stream = static_cast<Stream*>(handle);
  if (!current) return Error(107002, "this thread has no context");
  if (!Global().streams.count(stream)) return Violation("a destroyed stream was used"), 107000;
  return stream->context == current ? 0 : Error(107003, "the stream is in another context");
}

void Enqueue(void* stream, Task task) {
  task.number = ++Global().tasks;
  static_cast<Stream*>(stream)->queue.push_back(std::move(task));
}

uint8_t* Resolve(const void* address, size_t size) {
  const auto* entry = Find(address);
  if (!entry) return nullptr;
  const size_t offset = reinterpret_cast<uintptr_t>(address) - entry->first;
  if (offset + size > entry->second.size) return nullptr;
  if (current && current->device != entry->second.device) Violation("another device's memory");
  return const_cast<uint8_t*>(entry->second.bytes.data()) + offset;
}

}  // namespace fake

using namespace fake;

#define ENTER(failure)         \
  const Entry entry(__func__); \
  if (entry.fault()) return failure

#define ENTER_WITH_CONTEXT() \
  ENTER(kInjected);          \
  if (!current) return Error(107002, "this thread has no context")

extern "C" {

int aclInit(const char*) {
  ENTER(kInjected);
  return Global().init_references++ ? 100002 : 0;
}

int aclFinalizeReference(uint64_t* remaining) {
  ENTER(kInjected);
  *remaining = --Global().init_references;
  return 0;
}

int aclrtSetDevice(int32_t id) {
  ENTER(kInjected);
  if (!Global().init_references) return Error(100001, "aclInit has not been called");
  if (id < 0 || id > 1) return Error(107001, "there is no device " + std::to_string(id));
  ++Global().device_references[id];
  current = &Global().defaults[id];
  return 0;
}

int aclrtResetDevice(int32_t id) {
  ENTER(kInjected);
  --Global().device_references[id];
  return 0;
}

int aclrtGetDevice(int32_t* id) {
  ENTER_WITH_CONTEXT();
  *id = current->device;
  return 0;
}

int aclrtCreateContext(void** context, int32_t id) {
  ENTER(kInjected);
  *context = current = &Global().contexts.emplace_back(Context{id});
  return 0;
}

int aclrtDestroyContext(void* context) {
  ENTER(kInjected);
  static_cast<Context*>(context)->destroyed = true;
  if (current == context) current = nullptr;
  return 0;
}

// Only a named fault applies: the caller cannot tell this failure from having no context.
int aclrtGetCurrentContext(void** context) {
  const Entry entry(__func__);
  if (entry.fault() && !Global().fail_every) return kInjected;
  if (!current) return Error(107002, "this thread has no context");
  *context = current;
  return 0;
}

int aclrtSetCurrentContext(void* context) {
  ENTER(kInjected);
  auto* wanted = static_cast<Context*>(context);
  if (!wanted) return Error(100000, "null context");
  if (wanted->destroyed) return Violation("a destroyed context was used"), 107002;
  if (ShutDown(wanted)) return Error(107002, "the context was released");
  current = wanted;
  return 0;
}

// 0 is saturation, and 1 is inf and NaN. Streams that exist already keep their mode.
int aclrtSetDeviceSatMode(int mode) {
  ENTER_WITH_CONTEXT();
  Global().set_to_saturate[current->device] = mode == 0;
  return 0;
}

int aclrtCreateStream(void** stream) {
  ENTER_WITH_CONTEXT();
  const bool saturates = Global().set_to_saturate[current->device];
  Stream& fresh = Global().all_streams.emplace_back(Stream{current, {}, saturates});
  *stream = *Global().streams.insert(&fresh).first;
  return 0;
}

int aclrtDestroyStream(void* stream) {
  ENTER_WITH_CONTEXT();
  if (int status = CheckStream(stream)) return status;
  Drain(static_cast<Stream*>(stream), INT64_MAX);
  Global().streams.erase(static_cast<Stream*>(stream));
  return 0;
}

// A stream goes on after a failure, so its work stays queued.
int aclrtSynchronizeStream(void* stream) {
  ENTER_WITH_CONTEXT();
  if (int status = CheckStream(stream)) return status;
  Drain(static_cast<Stream*>(stream), INT64_MAX);
  return 0;
}

int aclrtCreateEventExWithFlag(void** event, uint32_t flags) {
  ENTER_WITH_CONTEXT();
  if (flags != 1) return Error(100000, "no stream can wait for an event without ACL_EVENT_SYNC");
  *event = &Global().events.emplace_back();
  return 0;
}

int aclrtRecordEvent(void* event, void* stream) {
  ENTER_WITH_CONTEXT();
  if (int status = CheckStream(stream)) return status;
  *static_cast<Event*>(event) = {static_cast<Stream*>(stream), Global().tasks};
  return 0;
}

int aclrtStreamWaitEvent(void* stream, void* event) {
  ENTER_WITH_CONTEXT();
  if (int status = CheckStream(stream)) return status;
  const Event recorded = *static_cast<Event*>(event);
  if (!recorded.stream) return Violation("waited for an event that was never recorded"), 0;
  Enqueue(stream, {[=] { Drain(recorded.stream, recorded.last_task); }, {}});
  return 0;
}

int aclrtMalloc(void** address, size_t size, int policy) {
  ENTER_WITH_CONTEXT();
  if (size == 0 || policy < 0 || policy > 2) return Error(100000, "bad size or policy");
  const size_t padded = (size + 31) / 32 * 32 + 32;
  *address = mmap(nullptr, padded, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*address == MAP_FAILED) return Error(207001, "out of memory");
  Global().memory[reinterpret_cast<uintptr_t>(*address)] = {current->device, size,
                                                            std::vector<uint8_t>(padded, 0xff)};
  ++Global().counts["allocations on device " + std::to_string(current->device)];
  return 0;
}

// Like the real one, this does not wait for queued work.
int aclrtFree(void* address) {
  ENTER_WITH_CONTEXT();
  const auto allocation = Global().memory.find(reinterpret_cast<uintptr_t>(address));
  if (allocation == Global().memory.end()) {
    Violation("freed what was not allocated");
    return Error(100000, "not an allocation");
  }
  CheckIdle({address});
  munmap(address, allocation->second.bytes.size());
  Global().memory.erase(allocation);
  return 0;
}

// Like the real one, this waits for no stream.
int aclrtMemcpy(void* to, size_t capacity, const void* from, size_t size, int kind) {
  ENTER_WITH_CONTEXT();
  if (int status = CheckCopy(to, capacity, from, size, kind)) return status;
  CheckIdle({to, from});
  Copy(to, from, size);
  return 0;
}

int aclrtMemcpyAsync(void* to, size_t capacity, const void* from, size_t size, int kind,
                     void* stream) {
  ENTER_WITH_CONTEXT();
  if (int status = CheckStream(stream)) return status;
  if (int status = CheckCopy(to, capacity, from, size, kind)) return status;
  if (kind != 3) Violation("an asynchronous copy of pageable host memory");
  if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % 64) {
    Violation("an asynchronous copy's address is not 64-byte aligned");
  }
  Enqueue(stream, {[=] { Copy(to, from, size); }, {to, from}});
  return 0;
}

const char* aclrtGetSocName() {
  ENTER(nullptr);
  return Global().soc.c_str();
}

const char* aclGetRecentErrMsg() {
  reported_error = std::move(recent_error);
  recent_error.clear();
  return reported_error.empty() ? nullptr : reported_error.c_str();
}

Tensor* aclCreateTensor(const int64_t* dims, uint64_t rank, int dtype, const int64_t* strides,
                        int64_t offset, int format, const int64_t* storage_dims,
                        uint64_t storage_rank, void* data) {
  ENTER(nullptr);
  bool valid = offset == 0 && format == 2 && storage_rank == rank &&
               reinterpret_cast<uintptr_t>(data) % 32 == 0;
  int64_t dense = 1;
  for (uint64_t axis = rank; valid && axis-- > 0; dense *= dims[axis]) {
    valid = strides[axis] == dense && storage_dims[axis] == dims[axis];
  }
  if (!valid) return Error(161002, "not a dense, aligned ND tensor"), nullptr;
  Tensor* tensor = new Tensor{{dims, dims + rank}, dtype, data};
  Global().tensors.insert(tensor);
  return tensor;
}

int aclDestroyTensor(const Tensor* tensor) {
  const Entry entry(__func__);
  if (tensor && !Global().tensors.erase(tensor)) return Violation("a tensor destroyed twice"), 0;
  delete tensor;
  return entry.fault() ? kInjected : 0;
}

int aclSetAclOpExecutorRepeatable(Executor* executor) {
  const Entry entry(__func__);
  if (!Global().executors.count(executor)) return Violation("a released executor was kept"), 0;
  executor->repeatable = true;
  return 0;
}

int aclDestroyAclOpExecutor(Executor* executor) {
  const Entry entry(__func__);
  if (!Global().executors.erase(executor)) return Violation("an executor released twice"), 0;
  if (!executor->repeatable) Violation("destroyed an executor that was not repeatable");
  delete executor;
  return 0;
}

void fake_cann_fail(const char* name, int64_t skip, int64_t times) {
  const std::lock_guard lock(Global().mutex);
  Global().faults[name] = {skip, times};
}

// Returns how many numbers there are. It copies them too, unless `to` is null.
int fake_cann_received(const char* function, const char* argument, double* to) {
  const std::lock_guard lock(Global().mutex);
  const std::vector<double>& values = Global().received[function][argument];
  if (to) std::copy(values.begin(), values.end(), to);
  return static_cast<int>(values.size());
}

int64_t fake_cann_count(const char* name) {
  const std::lock_guard lock(Global().mutex);
  State& state = Global();
  size_t bytes = 0;
  for (const auto& entry : state.memory) bytes += entry.second.size;
  state.counts["live bytes"] = bytes;
  state.counts["live allocations"] = state.memory.size();
  state.counts["live tensors"] = state.tensors.size();
  state.counts["live executors"] = state.executors.size();
  state.counts["live events"] = state.events.size();
  state.counts["live streams"] = state.streams.size();
  return state.counts[name];
}

const char* fake_cann_violations() {
  const std::lock_guard lock(Global().mutex);
  return Global().violations.c_str();
}

}  // extern "C"
