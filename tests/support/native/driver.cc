// Runs one backend's kernels with no XLA or Python in the process, for sanitizers and emulators.
//
// Usage: driver cpu|cuda|ascend. Answers requests on stdin until it ends; see
// tests/support/driver.py.
#include <cstdio>
#include <cstring>
#include <deque>
#include <memory>
#include <stdexcept>
#include <string>
#include <thread>

#include "ascend/launch.h"
#include "cpu/launch.h"
#include "npu_memory.h"
#ifdef WITH_FAKE_CUDA
#include "cuda/launch.h"
#endif

namespace {

using namespace deepnorm;

struct Request {
  int64_t groups, rows, width, x_type, gx_type, y_type, parameter_type, threads, misaligned;
  int64_t has_vector[3], threshold;  // Of the extras: alphas, bias and scale.
  int64_t rms, return_sum, has_branch;
  double alpha, epsilon, factor;
};

// Poisoned, and no larger than it must be, so that a sanitizer sees any overrun.
struct Array {
  Array(int64_t count, DType type, bool misaligned) : bytes(count * SizeOf(type)) {
    const size_t offset = misaligned * SizeOf(type);
    storage.reset(static_cast<char*>(operator new(offset + bytes, std::align_val_t{64})));
    data = static_cast<char*>(std::memset(storage.get() + offset, 0xff, bytes));
  }

  struct Delete {
    void operator()(char* memory) const { operator delete(memory, std::align_val_t{64}); }
  };
  size_t bytes;
  std::unique_ptr<char, Delete> storage;
  char* data;
};

template <class F>
void InThreads(int64_t count, F f) {
  std::vector<std::thread> threads;
  for (int64_t i = 0; i < count; ++i) threads.emplace_back(f, i);
  for (std::thread& thread : threads) thread.join();
}

// As with XLA's pool, a call returns without them, so a sanitizer sees one that is still at work.
std::vector<std::thread> helpers;

template <class Call>
void RunOnCpu(const Call& call, int64_t threads) {
  const auto job = std::make_shared<cpu::Job>(call, threads);
  for (int64_t worker = 1; job->HasWorkFor(worker); ++worker)
    helpers.emplace_back([job, worker] { job->Work(worker); });
  job->Work(0);
  job->Wait();
}

#ifdef WITH_FAKE_CUDA
const auto kStream = reinterpret_cast<cudaStream_t>(1);

void RunOnCuda(const Forward& call, int64_t) { cuda::Launch(call, kStream); }

void RunOnCuda(const Backward& call, int64_t slabs) {
  const int count = 2 + !!call.dalphas + !!call.dbias + !!call.dscale;
  const int64_t floats = call.groups * slabs * count * call.width;
  Array sums(floats, DType::kF32, false);
  cuda::Launch(call, {reinterpret_cast<float*>(sums.data), floats}, kStream);
}
#endif

class Problem {
 public:
  explicit Problem(const Request& request)
      : request_(request),
        call_{request.groups,
              request.rows,
              request.width,
              DType(request.x_type),
              DType(request.gx_type),
              DType(request.y_type),
              DType(request.parameter_type),
              float(request.alpha)} {
    const int64_t parameters = call_.groups * call_.width, elements = parameters * call_.rows;
    for (DType type : {call_.x_type, call_.gx_type, call_.y_type}) Read(elements, type);
    for (int i = 0; i < 2; ++i) Read(parameters, call_.parameter_type);
    call_.rms = request.rms;
    Extras& extras = call_.extras;
    const int64_t* has_vector = request.has_vector;
    for (const float** vector : {&extras.alphas, &extras.bias, &extras.scale}) {
      if (*has_vector++) *vector = static_cast<float*>(Read(parameters, DType::kF32));
    }
    extras.threshold = request.threshold, extras.factor = request.factor;
    if (extras.threshold) {
      extras.row_keys = static_cast<uint32_t*>(Read(3 * call_.groups * call_.rows, DType::kF32));
    }
  }

  // Returns y, [mean], rstd, [h], and the gradients for each source of n. `operand` and `result`
  // give the address at which the backend should find an array.
  template <class Run, class Operand, class Result>
  std::deque<Array> Solve(int sources, Run run, Operand operand, Result result) const {
    std::deque<Array> results;
    const int64_t parameters = call_.groups * call_.width, elements = parameters * call_.rows;
    const auto fresh = [&](int64_t count, DType type = DType::kF32) {
      Array& array = results.emplace_back(count, type, request_.misaligned);
      return static_cast<float*>(result(array.data, array.bytes));
    };
    const auto input = [&](int i) { return operand(inputs_[i].data, inputs_[i].bytes); };
    const int64_t rows = call_.groups * call_.rows;
    Forward f{};
    static_cast<Call&>(f) = call_;
    f.epsilon = request_.epsilon;
    f.x = input(0), f.gamma = input(3), f.beta = input(4);
    f.kind = request_.has_branch ? CallKind::kBranch : CallKind::kNoBranch;
    if (request_.return_sum) f.kind = CallKind::kReturnedSum;
    if (request_.has_branch) f.gx = input(1);
    f.y = fresh(elements, call_.y_type);
    if (!call_.rms) f.mean = fresh(rows);
    f.rstd = fresh(rows);
    if (request_.return_sum) f.h = fresh(elements, call_.x_type), sources = 1;
    run(f);
    for (int from_output = 0; from_output < sources; ++from_output) {
      Backward b{};
      static_cast<Call&>(b) = call_;
      b.kind = from_output ? CallKind::kSavedOutput : f.kind;
      b.dy = input(2), b.gamma = f.gamma, b.rstd = f.rstd;
      if (from_output) b.y = f.y, b.beta = f.beta;
      if (!from_output) b.mean = f.mean;
      if (!from_output && !f.h) (f.gx ? b.x : b.h) = f.x, b.gx = f.gx;
      if (f.h) b.h = f.h, b.dh = f.x;                              // Any values will do.
      if (call_.alpha != 1) b.dx = fresh(elements, call_.x_type);  // Otherwise dx is dgx.
      b.dgx = fresh(elements, call_.gx_type);
      b.dbeta = fresh(parameters), b.dgamma = fresh(parameters);
      if (b.extras.alphas) b.dalphas = fresh(parameters), b.x = f.x;
      if (b.extras.bias) b.dbias = fresh(parameters);
      if (b.extras.scale) b.dscale = fresh(parameters), b.gx = f.gx;
      run(b);
    }
    return results;
  }

  template <class Run>
  std::deque<Array> Solve(int sources, Run run) const {
    const auto in_place = [](void* data, size_t) { return data; };
    return Solve(sources, run, in_place, in_place);
  }

 private:
  void* Read(int64_t count, DType type) {
    Array& array = inputs_.emplace_back(count, type, request_.misaligned);
    if (std::fread(array.data, array.bytes, 1, stdin) != 1) throw std::runtime_error("short input");
    return array.data;
  }

  Request request_;
  Call call_;
  std::deque<Array> inputs_;  // x, gx, dy, gamma, beta, and the extras
};

std::deque<Array> Enqueue(const Problem& problem, NpuMemory& npu) {
  return problem.Solve(
      1, [&](const auto& call) { ascend::Run(call, {0, npu.stream()}); },
      [&](void* data, size_t bytes) { return npu.Operand(data, bytes); },
      [&](void* data, size_t bytes) { return npu.Result(data, bytes); });
}

// The second stream is synchronised first, and must not overtake the other on what they share.
std::deque<Array> SolveResident(const Problem& problem) {
  NpuMemory first(0);
  Enqueue(problem, first);
  NpuMemory second(0);
  std::deque<Array> results = Enqueue(problem, second);
  second.Download();
  return results;
}

std::deque<Array> SolveOffloaded(const Problem& problem) {
  const auto run = [](const auto& call) {
    for (int attempt = 0;; ++attempt) {
      try {
        return ascend::Run(call, {0, std::nullopt});
      } catch (const std::runtime_error& error) {
        if (!std::strstr(error.what(), "injected fault") || attempt == 100) throw;
      }
    }
  };
  return problem.Solve(1, run);
}

// Both routes at once, from several threads, which must all agree.
std::deque<Array> SolveOnAscend(const Problem& problem, int64_t threads) {
  std::vector<std::deque<Array>> all(threads);
  InThreads(threads,
            [&](int64_t i) { all[i] = (i % 2 ? SolveResident : SolveOffloaded)(problem); });
  for (const std::deque<Array>& results : all) {
    for (size_t i = 0; i < results.size(); ++i) {
      if (std::memcmp(results[i].data, all[0][i].data, results[i].bytes))
        throw std::logic_error("the routes disagree");
    }
  }
  return std::move(all[0]);
}

std::deque<Array> Solve(const std::string& backend, const Request& request) {
  const Problem problem(request);
  if (backend == "ascend") return SolveOnAscend(problem, request.threads);
#ifdef WITH_FAKE_CUDA
  if (backend == "cuda") {  // Here `threads` is the room for slabs.
    return problem.Solve(2, [&](const auto& call) { RunOnCuda(call, request.threads); });
  }
#endif
  if (backend != "cpu") throw std::invalid_argument("unknown backend " + backend);
  return problem.Solve(2, [&](const auto& call) { RunOnCpu(call, request.threads); });
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  const std::string backend = argv[1];
  std::puts(backend == "cpu" ? cpu::SelectedKernels().instruction_set : argv[1]);
  for (Request request; !std::fflush(stdout) && std::fread(&request, sizeof(request), 1, stdin);) {
    for (const Array& array : Solve(backend, request))
      std::fwrite(array.data, array.bytes, 1, stdout);
    for (; !helpers.empty(); helpers.pop_back()) helpers.back().join();
  }
}
