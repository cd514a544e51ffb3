#include "ascend/launch.h"

#include <memory>
#include <stdexcept>
#include <type_traits>
#include <vector>

#include "ascend/device.h"
#include "ascend/limits.h"
#include "ascend/statistics.h"

namespace deepnorm::ascend {
namespace {

constexpr size_t kTensorAlignment = 32;
// How far a product that overruns tensors may read or write past the RMS pair's rstd and dgamma.
constexpr size_t kRmsSlack = 60;

struct DestroyTensor {
  void operator()(acl::Tensor* tensor) const { Cann::Get().destroy_tensor.unchecked(tensor); }
};
using Descriptor = std::unique_ptr<acl::Tensor, DestroyTensor>;

// Only for an executor that is never launched: a launch releases it, even when it fails.
struct DestroyExecutor {
  void operator()(acl::Executor* executor) const {
    const Cann& cann = Cann::Get();
    if (!cann.keep_executor.unchecked || !cann.destroy_executor.unchecked) return;
    cann.keep_executor.unchecked(executor);
    cann.destroy_executor.unchecked(executor);
  }
};

// One of the operator's arguments. Its buffer holds one tensor of `dims` for each group.
struct Argument {
  char* data;
  DType type;
  std::vector<int64_t> dims;
  bool is_result;
  size_t slack = 0;
  void* staging = nullptr;              // Device memory, for groups that cannot be used in place.
  const acl::Tensor* tensor = nullptr;  // For the group that is being launched.

  size_t row_bytes() const { return SizeOf(type) * dims.back(); }
  size_t bytes() const { return row_bytes() * (dims.size() == 2 ? dims[0] : 1); }
  char* group(int64_t index) const { return data + index * bytes(); }
};

Argument Operand(const void* data, DType type, std::vector<int64_t> dims, size_t slack = 0) {
  return {static_cast<char*>(const_cast<void*>(data)), type, std::move(dims), false, slack};
}

Argument Result(void* data, DType type, std::vector<int64_t> dims, size_t slack = 0) {
  return {static_cast<char*>(data), type, std::move(dims), true, slack};
}

const acl::Tensor* Passed(const Argument& argument) { return argument.tensor; }
double Passed(float scalar) { return scalar; }

Descriptor Describe(const Argument& argument, void* memory) {
  const Cann& cann = Cann::Get();
  const std::vector<int64_t>& dims = argument.dims;
  const int64_t strides[] = {dims.size() == 2 ? dims[1] : 1, 1};
  const acl::DataType type = argument.type == DType::kF32    ? acl::DataType::kFloat
                             : argument.type == DType::kBF16 ? acl::DataType::kBFloat16
                                                             : acl::DataType::kFloat16;
  Descriptor tensor(cann.create_tensor.unchecked(dims.data(), dims.size(), type, strides, 0,
                                                 acl::Format::kND, dims.data(), dims.size(),
                                                 memory));
  if (!tensor) Fail(cann.create_tensor.name, "returned null");
  return tensor;
}

// The one launch path. `args` are the operator's tensors and scalars, in the vendor's order.
template <class Plan, class... Args>
void Launch(const Operator<Plan>& op, const Call& call, const Route& route, Args... args) {
  Cann::Get().RequirePair(call.rms);
  Device& device = Device::Get(route.device);
  const std::string refusal = Refusal(device.soc(), call);
  if (!refusal.empty()) throw std::invalid_argument(refusal);

  const auto for_each_argument = [&](auto f) {
    const auto visit = [&](auto& arg) {
      if constexpr (std::is_same_v<decltype(arg), Argument&>) f(arg);
    };
    (visit(args), ...);
  };
  Lease lease(device, route.stream);
  const bool resident = route.stream.has_value(), overruns = OverrunsTensors(device.soc());
  const auto usable_in_place = [&](const Argument& argument, int64_t group) {
    return resident && reinterpret_cast<uintptr_t>(argument.group(group)) % kTensorAlignment == 0 &&
           (!overruns || (argument.row_bytes() % kTensorAlignment == 0 && !argument.slack));
  };
  const auto copy = [&](void* to, const void* from, size_t bytes, acl::MemcpyKind offload_kind) {
    lease.Copy(to, from, bytes, resident ? acl::MemcpyKind::kDeviceToDevice : offload_kind);
  };

  void* workspace = nullptr;
  uint64_t workspace_capacity = 0;
  for (int64_t group = 0; group < call.groups; ++group) {
    std::vector<Descriptor> tensors;
    for_each_argument([&](Argument& argument) {
      void* memory = argument.group(group);
      if (!usable_in_place(argument, group)) {
        if (!argument.staging) {
          argument.staging = lease.Borrow(argument.bytes() + overruns * argument.slack);
        }
        if (!argument.is_result) {
          copy(argument.staging, memory, argument.bytes(), acl::MemcpyKind::kHostToDevice);
        }
        memory = argument.staging;
      }
      argument.tensor = tensors.emplace_back(Describe(argument, memory)).get();
    });

    uint64_t workspace_size = 0;
    acl::Executor* planned = nullptr;
    op.plan(Passed(args)..., &workspace_size, &planned);
    std::unique_ptr<acl::Executor, DestroyExecutor> executor(planned);
    if (workspace_size > workspace_capacity) {
      workspace = lease.Borrow(workspace_size);
      workspace_capacity = workspace_size;
    }
    op.launch(workspace_size ? workspace : nullptr, workspace_size, executor.release(),
              lease.Enqueue());

    for_each_argument([&](const Argument& argument) {
      if (argument.is_result && !usable_in_place(argument, group)) {
        copy(argument.group(group), argument.staging, argument.bytes(),
             acl::MemcpyKind::kDeviceToHost);
      }
    });
  }
  lease.Finish();
}

}  // namespace

void Run(const Forward& call, const Route& route) {
  const Cann& cann = Cann::Get();
  const DType type = call.x_type;
  const int64_t n = call.rows, d = call.width;
  const Argument x = Operand(call.x, type, {n, d}), y = Result(call.y, type, {n, d});
  const Argument gamma = Operand(call.gamma, call.parameter_type, {d});
  if (call.rms) {
    return Launch(cann.rms_norm.forward, call, route, x, gamma, call.epsilon, y,
                  Result(call.rstd, DType::kF32, {n, 1}, kRmsSlack));
  }
  Launch(cann.deep_norm.forward, call, route, x, Operand(call.gx, type, {n, d}),
         Operand(call.beta, type, {d}), gamma, call.alpha, call.epsilon,
         Result(call.mean, DType::kF32, {n, 1}), Result(call.rstd, DType::kF32, {n, 1}), y);
  if (OmitsStatistics(Device::Get(route.device).soc())) FillStatistics(call, route);
}

void Run(const Backward& call, const Route& route) {
  const Cann& cann = Cann::Get();
  const DType type = call.x_type;
  const int64_t n = call.rows, d = call.width;
  const Argument dy = Operand(call.dy, type, {n, d}), dgx = Result(call.dgx, type, {n, d});
  const Argument gamma = Operand(call.gamma, call.parameter_type, {d});
  const Argument rstd = Operand(call.rstd, DType::kF32, {n, 1}, call.rms ? kRmsSlack : 0);
  if (call.rms) {
    return Launch(cann.rms_norm.backward, call, route, dy, Operand(call.h, type, {n, d}), rstd,
                  gamma, dgx, Result(call.dgamma, DType::kF32, {d}, kRmsSlack));
  }
  Launch(cann.deep_norm.backward, call, route, dy, Operand(call.x, type, {n, d}),
         Operand(call.gx, type, {n, d}), gamma, Operand(call.mean, DType::kF32, {n, 1}), rstd,
         call.alpha, Result(call.dx, type, {n, d}), dgx, Result(call.dbeta, DType::kF32, {d}),
         Result(call.dgamma, DType::kF32, {d}));
}

}  // namespace deepnorm::ascend
