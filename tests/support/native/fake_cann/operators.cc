// libopapi_nn.so: the operators, in plain float64 loops, as the vendor's pages state them. Only
// where a card's float32 would leave its range do they do as the card does.
#include <algorithm>
#include <cfloat>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "../float16.h"
#include "state.h"

namespace fake {
namespace {

using Dims = std::vector<int64_t>;
using Values = std::vector<double>;

constexpr int kFloat = 0, kHalf = 1, kBrainFloat = 27;

bool Is310P() { return Global().soc.rfind("Ascend310P", 0) == 0; }
bool Is950() { return Global().soc.rfind("Ascend950", 0) == 0; }

size_t Count(const Tensor& tensor) {
  return std::accumulate(tensor.dims.begin(), tensor.dims.end(), size_t{1}, std::multiplies<>());
}

size_t Bytes(const Tensor& tensor) { return Count(tensor) * (tensor.dtype == kFloat ? 4 : 2); }

uint8_t* Memory(const Tensor& tensor) {
  uint8_t* bytes = Resolve(tensor.data, Bytes(tensor));
  if (!bytes) Violation("a kernel's tensor is not in live device memory");
  return bytes;
}

// A card that saturates has no inf, and takes NaN for 0. The 310P always does, and the 950 never.
double Saturated(double value, double largest = FLT_MAX) {
  if (!Is310P() && (Is950() || !Global().running_stream_saturates)) return value;
  return std::isnan(value) ? 0 : std::clamp(value, -largest, largest);
}

// What is left of a value in float32's range. Subnormal numbers are flushed.
[[maybe_unused]] double InRange(double value) {
  if (std::abs(value) < FLT_MIN) return 0;
  return Saturated(std::abs(value) > FLT_MAX ? value * INFINITY : value);
}

Values ReadExactly(const Tensor& tensor) {
  Values values(Count(tensor), NAN);
  const uint8_t* bytes = Memory(tensor);
  for (size_t i = 0; bytes && i < values.size(); ++i) {
    values[i] = tensor.dtype == kFloat  ? reinterpret_cast<const float*>(bytes)[i]
                : tensor.dtype == kHalf ? reinterpret_cast<const Half*>(bytes)[i].Value()
                                        : reinterpret_cast<const BrainFloat*>(bytes)[i].Value();
  }
  return values;
}

Values Read(const Tensor& tensor) {
  Values values = ReadExactly(tensor);
  for (double& value : values) value = Saturated(value);
  return values;
}

void Write(const Tensor& tensor, Values values) {
  uint8_t* bytes = Memory(tensor);
  if (!bytes) return;
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = Saturated(values[i], tensor.dtype == kHalf ? 65504 : FLT_MAX);
    if (tensor.dtype == kFloat) reinterpret_cast<float*>(bytes)[i] = values[i];
    if (tensor.dtype == kHalf) reinterpret_cast<Half*>(bytes)[i] = Half::Round(values[i]);
    if (tensor.dtype == kBrainFloat) {
      reinterpret_cast<BrainFloat*>(bytes)[i] = BrainFloat::Round(values[i]);
    }
  }
  // The 310P writes the last row, like every other, in whole 32-byte blocks.
  const size_t rows = tensor.dims.size() == 2 ? tensor.dims[0] : 1;
  if (Is310P()) std::memset(bytes + Bytes(tensor), 0xee, -(Bytes(tensor) / rows) % 32);
}

// The 310P silently writes no activation whose rows are under 32 bytes.
[[maybe_unused]] void WriteActivation(const Tensor& tensor, size_t rows, const Values& values) {
  if (!Is310P() || Bytes(tensor) / rows >= 32) Write(tensor, values);
}

// On the 310P, the RMS pair's short rows overwrite their neighbours.
[[maybe_unused]] void WriteRmsActivation(const Tensor& tensor, size_t rows, Values values) {
  if (Is310P() && rows && Bytes(tensor) / rows < 32) values.assign(values.size(), NAN);
  Write(tensor, values);
}

// And its rstd and dgamma are read and written in blocks, which may end this far past them.
constexpr size_t kSlack = 60;

[[maybe_unused]] uint8_t* RequireSlack(const Tensor& tensor) {
  if (!Is310P()) return nullptr;
  uint8_t* bytes = Resolve(tensor.data, Bytes(tensor) + kSlack);
  if (!bytes) Violation("rstd or dgamma has no room after it");
  return bytes;
}

[[maybe_unused]] void WriteWithSlack(const Tensor& tensor, const Values& values) {
  Write(tensor, values);
  if (uint8_t* bytes = RequireSlack(tensor)) std::memset(bytes + Bytes(tensor), 0xee, kSlack);
}

using Tensors = std::initializer_list<const Tensor*>;

std::vector<const void*> Addresses(Tensors tensors) {
  std::vector<const void*> addresses;
  for (const Tensor* tensor : tensors) addresses.push_back(tensor->data);
  return addresses;
}

// The RMS pair differs: gamma may be float32, and the forward takes no rows as a no-op.
int Validate(Tensors activations, Tensors parameters, Tensors statistics, Tensors sums,
             bool rms = false) {
  for (Tensors list : {activations, parameters, statistics, sums}) {
    for (const Tensor* tensor : list) {
      if (!Global().tensors.count(tensor)) return Error(161001, "a tensor is null or destroyed");
    }
  }
  if (!CurrentContext()) return Error(361001, "this thread has no context");
  const Tensor &x = **activations.begin(), &gamma = **parameters.begin();
  if (x.dtype != kFloat && x.dtype != kHalf && (x.dtype != kBrainFloat || Is310P())) {
    return Error(161002, "unsupported dtype");
  }
  const size_t rank = x.dims.size(), normalised = gamma.dims.size();
  if (rank > 8 || normalised < 1 || normalised >= rank || Count(gamma) == 0 ||
      (Count(x) == 0 && !(rms && (sums.size() == 0 || Is950())))) {
    return Error(561002, "bad ranks, or an empty tensor");
  }
  const Dims trailing(x.dims.end() - normalised, x.dims.end());
  Dims kept = x.dims;
  std::fill(kept.end() - normalised, kept.end(), 1);
  const int gamma_dtype = rms && !Is310P() && gamma.dtype == kFloat ? kFloat : x.dtype;
  const std::tuple<Tensors, Dims, int> rules[] = {{activations, x.dims, x.dtype},
                                                  {parameters, trailing, gamma_dtype},
                                                  {statistics, kept, kFloat},
                                                  {sums, trailing, kFloat}};
  for (const auto& [list, dims, dtype] : rules) {
    for (const Tensor* tensor : list) {
      if (tensor->dtype != dtype) return Error(161002, "a tensor has the wrong dtype");
      if (tensor->dims != dims) return Error(561002, "a tensor has the wrong shape");
    }
  }
  return 0;
}

// `name` is the first phase's.
int Plan(const char* name, Executor plan, uint64_t* workspace_size, Executor** executor) {
  plan.name = name;
  if (const char* bytes = std::getenv("FAKE_CANN_WORKSPACE"))
    plan.workspace_size = std::atoll(bytes);
  *workspace_size = plan.workspace_size;
  *executor = *Global().executors.insert(new Executor(std::move(plan))).first;
  return 0;
}

int Launch(const char* name, void* workspace, uint64_t size, Executor* executor, void* handle) {
  const Entry entry(name);
  if (!Global().executors.count(executor)) return Error(161001, "no such executor");
  if (executor->name != name + std::string("GetWorkspaceSize")) {
    Violation("another operator's executor");
  }
  // These two refusals leave the executor unreleased.
  if (executor->workspace_size && !workspace) return Error(161001, "null workspace");
  if (size < executor->workspace_size) return Error(161002, "the workspace is too small");
  Task kernel = std::move(executor->kernel);
  Global().executors.erase(executor);
  delete executor;
  if (entry.fault()) return kInjected;
  if (CheckStream(handle)) return 361001;

  if (size && !Resolve(workspace, size)) Violation("the workspace is not in live device memory");
  kernel.memory.push_back(workspace);
  Enqueue(handle, std::move(kernel));
  return 0;
}

}  // namespace
}  // namespace fake

using namespace fake;

extern "C" {

#ifndef NO_DEEP_NORM
int aclnnDeepNormGetWorkspaceSize(const Tensor* x, const Tensor* gx, const Tensor* beta,
                                  const Tensor* gamma, double alpha, double epsilon,
                                  const Tensor* mean, const Tensor* rstd, const Tensor* y,
                                  uint64_t* workspace_size, Executor** executor) {
  const Entry entry(__func__);
  if (entry.fault()) return kInjected;
  if (int status = Validate({x, gx, y}, {gamma, beta}, {mean, rstd}, {})) return status;
  const auto kernel = [alpha = float(alpha), epsilon = float(epsilon), x = *x, gx = *gx,
                       beta = *beta, gamma = *gamma, mean = *mean, rstd = *rstd, y = *y] {
    const Values xs = Read(x), scale = Read(gamma), shift = Read(beta);
    const size_t rows = Count(mean), d = scale.size();
    Values h = Read(gx), means(rows), rstds(rows);
    Global().received["aclnnDeepNorm"] = {{"x", xs}, {"gx", h}, {"alpha", {alpha}}};
    for (size_t r = 0; r < rows; ++r) {
      double* row = &h[r * d];
      double squares = 0;
      for (size_t i = 0; i < d; ++i) means[r] += (row[i] += alpha * xs[r * d + i]) / d;
      for (size_t i = 0; i < d; ++i) squares += (row[i] - means[r]) * (row[i] - means[r]);
      rstds[r] = 1 / std::sqrt(InRange(squares) / d + epsilon);
      for (size_t i = 0; i < d; ++i) row[i] = (row[i] - means[r]) * rstds[r] * scale[i] + shift[i];
    }
    if (!Is310P()) Write(mean, means), Write(rstd, rstds);
    WriteActivation(y, rows, h);
  };
  const uint64_t needed = Is950() ? 0 : 1;
  return Plan(__func__, {{kernel, Addresses({x, gx, beta, gamma, mean, rstd, y})}, needed},
              workspace_size, executor);
}

int aclnnDeepNorm(void* workspace, uint64_t size, Executor* executor, void* stream) {
  return Launch(__func__, workspace, size, executor, stream);
}

#ifndef FORWARD_ONLY
int aclnnDeepNormGradGetWorkspaceSize(const Tensor* dy, const Tensor* x, const Tensor* gx,
                                      const Tensor* gamma, const Tensor* mean, const Tensor* rstd,
                                      double alpha, const Tensor* dx, const Tensor* dgx,
                                      const Tensor* dbeta, const Tensor* dgamma,
                                      uint64_t* workspace_size, Executor** executor) {
  const Entry entry(__func__);
  if (entry.fault()) return kInjected;
  if (int status = Validate({x, gx, dy, dx, dgx}, {gamma}, {mean, rstd}, {dbeta, dgamma})) {
    return status;
  }
  const auto kernel = [alpha = float(alpha), dy = *dy, x = *x, gx = *gx, gamma = *gamma,
                       mean = *mean, rstd = *rstd, dx = *dx, dgx = *dgx, dbeta = *dbeta,
                       dgamma = *dgamma] {
    const Values dys = Read(dy), xs = Read(x), scale = Read(gamma);
    const Values means = Read(mean), rstds = Read(rstd);
    const size_t rows = means.size(), d = scale.size();
    Values c = Read(gx), dh(c.size()), dbetas(d), dgammas(d);
    Global().received["aclnnDeepNormGrad"] = {{"x", xs}, {"gx", c}, {"alpha", {alpha}}};
    for (size_t r = 0; r < rows; ++r) {
      const double s = rstds[r];
      double dvar = 0, dmean = 0;
      for (size_t i = 0, at = r * d; i < d; ++i, ++at) {
        c[at] += alpha * xs[at] - means[r];
        dvar += -0.5 * dys[at] * scale[i] * c[at] * InRange(s * s * s);
        dmean += -dys[at] * scale[i] * s;
        dbetas[i] += dys[at];
        dgammas[i] += dys[at] * c[at] * s;
      }
      for (size_t i = 0, at = r * d; i < d; ++i, ++at) {
        dh[at] = dys[at] * scale[i] * s + 2 * dvar * c[at] / d + dmean / d;
      }
    }
    WriteActivation(dgx, rows, dh);
    for (double& value : dh) value *= alpha;
    WriteActivation(dx, rows, dh);
    Write(dbeta, dbetas);
    if (Global().unwritten != "dgamma") Write(dgamma, dgammas);
  };
  const auto memory = Addresses({dy, x, gx, gamma, mean, rstd, dx, dgx, dbeta, dgamma});
  return Plan(__func__, {{kernel, memory, true}, 36 << 20}, workspace_size, executor);
}

int aclnnDeepNormGrad(void* workspace, uint64_t size, Executor* executor, void* stream) {
  return Launch(__func__, workspace, size, executor, stream);
}
#endif
#endif

#ifndef NO_RMS_NORM
int aclnnRmsNormGetWorkspaceSize(const Tensor* x, const Tensor* gamma, double epsilon,
                                 const Tensor* y, const Tensor* rstd, uint64_t* workspace_size,
                                 Executor** executor) {
  const Entry entry(__func__);
  if (entry.fault()) return kInjected;
  if (int status = Validate({x, y}, {gamma}, {rstd}, {}, true)) return status;
  if (epsilon < 0) return Error(561002, "epsilon is negative");
  const auto kernel = [epsilon = float(epsilon), x = *x, gamma = *gamma, y = *y, rstd = *rstd] {
    if (Count(x) == 0) return;
    const Values scale = Read(gamma);
    const size_t rows = Count(rstd), d = scale.size();
    Values h = ReadExactly(x), rstds(rows);
    if (Is310P() && !std::all_of(h.begin(), h.end(), [](double v) { return std::isfinite(v); })) {
      Violation("the 310P's RMS forward takes no inf or NaN");
    }
    for (size_t r = 0; r < rows; ++r) {
      double* row = &h[r * d];
      rstds[r] = 1 / std::sqrt(InRange(std::inner_product(row, row + d, row, 0.0)) / d + epsilon);
      for (size_t i = 0; i < d; ++i) row[i] *= rstds[r] * scale[i];
    }
    WriteRmsActivation(y, rows, h);
    // We suspect that on the 310P, a late core can clear what its neighbour has written.
    if (Is310P() && rows > 1) rstds[rows / 2] = 0;
    if (Global().unwritten != "rrms") WriteWithSlack(rstd, rstds);
  };
  return Plan(__func__, {{kernel, Addresses({x, gamma, y, rstd})}, (16 << 20) + 256},
              workspace_size, executor);
}

int aclnnRmsNorm(void* workspace, uint64_t size, Executor* executor, void* stream) {
  return Launch(__func__, workspace, size, executor, stream);
}

#ifndef FORWARD_ONLY
int aclnnRmsNormGradGetWorkspaceSize(const Tensor* dy, const Tensor* x, const Tensor* rstd,
                                     const Tensor* gamma, const Tensor* dx, const Tensor* dgamma,
                                     uint64_t* workspace_size, Executor** executor) {
  const Entry entry(__func__);
  if (entry.fault()) return kInjected;
  if (int status = Validate({x, dy, dx}, {gamma}, {rstd}, {dgamma}, true)) return status;
  const auto kernel = [dy = *dy, x = *x, rstd = *rstd, gamma = *gamma, dx = *dx, dgamma = *dgamma] {
    if (Count(x) == 0) return Write(dgamma, Values(Count(dgamma)));
    RequireSlack(rstd);
    const Values dys = Read(dy), xs = Read(x), rstds = Read(rstd), scale = Read(gamma);
    const size_t rows = rstds.size(), d = scale.size();
    Values dxs(xs.size()), dgammas(d);
    for (size_t r = 0; r < rows; ++r) {
      const double s = rstds[r];
      double mean_tn = 0;
      for (size_t i = 0, at = r * d; i < d; ++i, ++at) {
        mean_tn += dys[at] * scale[i] * xs[at] * s / d;
        dgammas[i] += dys[at] * xs[at] * s;
      }
      for (size_t i = 0, at = r * d; i < d; ++i, ++at) {
        dxs[at] = s * (dys[at] * scale[i] - xs[at] * s * mean_tn);
      }
    }
    WriteRmsActivation(dx, rows, dxs);
    if (Global().unwritten != "rms dgamma") WriteWithSlack(dgamma, dgammas);
  };
  constexpr uint64_t kCores = 48;  // Each has a row of float32 sums.
  const uint64_t needed = Is950() ? 0 : (16 << 20) + kCores * Bytes(*dgamma);
  return Plan(__func__, {{kernel, Addresses({dy, x, rstd, gamma, dx, dgamma})}, needed},
              workspace_size, executor);
}

int aclnnRmsNormGrad(void* workspace, uint64_t size, Executor* executor, void* stream) {
  return Launch(__func__, workspace, size, executor, stream);
}
#endif
#endif

}  // extern "C"
