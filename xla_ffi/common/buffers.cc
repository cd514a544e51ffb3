#include "common/buffers.h"

#include <algorithm>
#include <cmath>
#include <sstream>

namespace deepnorm {
namespace {

using Dims = std::vector<int64_t>;

template <class... Parts>
[[noreturn]] void Reject(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

const char* Name(DType type) {
  return type == DType::kF32 ? "float32" : type == DType::kBF16 ? "bfloat16" : "float16";
}

std::string Text(const Dims& dims) {
  std::string text;
  for (int64_t size : dims) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

struct Array {
  const char* name;
  ffi::AnyBuffer buffer;

  Dims dims() const { return {buffer.dimensions().begin(), buffer.dimensions().end()}; }

  DType type() const {
    switch (buffer.element_type()) {
      case ffi::F32:
        return DType::kF32;
      case ffi::BF16:
        return DType::kBF16;
      case ffi::F16:
        return DType::kF16;
      default:
        Reject(name, " must be float32, bfloat16 or float16, got ", buffer.element_type());
    }
  }

  void* Data(const Dims& expected, DType expected_type) const {
    if (!(buffer.dimensions() == ffi::Span<const int64_t>(expected))) {
      Reject(name, " must have shape ", Text(expected), ", got ", Text(dims()));
    }
    if (type() != expected_type) {
      Reject(name, " must be ", Name(expected_type), ", got ", Name(type()));
    }
    return buffer.untyped_data();
  }

  float* Floats(const Dims& expected) const {
    return static_cast<float*>(Data(expected, DType::kF32));
  }
};

Array Operand(const Buffers& buffers, size_t index, const char* name) {
  const auto buffer = buffers.operands.get<ffi::AnyBuffer>(index);
  if (!buffer.has_value()) Reject(name, " must be an array");
  return {name, *buffer};
}

Array Result(const Buffers& buffers, size_t index, const char* name) {
  auto buffer = buffers.results.get<ffi::AnyBuffer>(index);
  if (!buffer.has_value()) Reject(name, " must be an array");
  return {name, **buffer};
}

void CheckCounts(const Buffers& buffers, size_t operands, size_t results) {
  results += buffers.extra_results;
  if (buffers.operands.size() != operands || buffers.results.size() != results) {
    Reject("expected ", operands, " operands and ", results, " results, got ",
           buffers.operands.size(), " and ", buffers.results.size());
  }
}

struct Shapes {
  Dims activation, parameter, statistic;
};

// Sizes come from the buffers, never from attributes: the partitioner shrinks shapes after
// lowering. x is [leading axes..., rows, width] and gamma [leading axes..., width]. Each of gamma's
// leading axes divides x's; the rows are dealt to the groups in equal runs, in memory order.
Shapes Describe(Call& call, const Array& x, const Array& gx, const Array& gamma, float alpha) {
  Shapes shapes{x.dims(), gamma.dims(), x.dims()};
  const Dims &a = shapes.activation, &p = shapes.parameter;
  const auto fits = [](int64_t parameter, int64_t size) {
    return parameter > 0 && size % parameter == 0;
  };
  if (p.empty() || a.size() != p.size() + 1 || a.back() != p.back() ||
      !std::equal(p.begin(), p.end() - 1, a.begin(), fits)) {
    Reject(x.name, " must be [groups..., rows, width] and gamma [groups..., width], got ", Text(a),
           " and ", Text(p));
  }
  const int64_t elements = x.buffer.element_count(), parameters = gamma.buffer.element_count();
  if (elements == 0) Reject(x.name, " must not be empty, got shape ", Text(a));
  if (!std::isfinite(alpha)) Reject("alpha must be finite, got ", alpha);
  shapes.statistic.back() = 1;
  call = {parameters / p.back(),
          elements / parameters,
          p.back(),
          x.type(),
          gx.type(),
          gamma.type(),
          alpha};
  return shapes;
}

Shapes DecodeGradients(Backward& call, const Buffers& buffers, const Array& gamma, float alpha) {
  const Array dy = Operand(buffers, 0, "dy"), dgx = Result(buffers, 1, "dgx");
  Shapes shapes = Describe(call, dy, dgx, gamma, alpha);
  call.dy = dy.buffer.untyped_data();
  call.gamma = gamma.buffer.untyped_data();
  call.dx = Result(buffers, 0, "dx").Data(shapes.activation, call.x_type);
  call.dgx = dgx.Data(shapes.activation, call.gx_type);
  call.dbeta = Result(buffers, 2, "dbeta").Floats(shapes.parameter);
  call.dgamma = Result(buffers, 3, "dgamma").Floats(shapes.parameter);
  return shapes;
}

[[noreturn]] void RejectTypes(const char* rule, const Call& call) {
  Reject(rule, "; got x ", Name(call.x_type), ", gx ", Name(call.gx_type), " and gamma ",
         Name(call.parameter_type));
}

}  // namespace

Forward DecodeForward(const Buffers& buffers, float alpha, float epsilon) {
  CheckCounts(buffers, 4, 3);
  if (!(std::isfinite(epsilon) && epsilon >= 0)) {
    Reject("epsilon must be finite and not negative, got ", epsilon);
  }
  const Array x = Operand(buffers, 0, "x"), gx = Operand(buffers, 1, "gx");
  const Array gamma = Operand(buffers, 2, "gamma");
  Forward call{};
  const Shapes shapes = Describe(call, x, gx, gamma, alpha);
  call.epsilon = epsilon;
  call.x = x.buffer.untyped_data();
  call.gx = gx.Data(shapes.activation, call.gx_type);
  call.gamma = gamma.buffer.untyped_data();
  call.beta = Operand(buffers, 3, "beta").Data(shapes.parameter, call.parameter_type);
  call.y = Result(buffers, 0, "y").Data(shapes.activation, call.x_type);
  call.mean = Result(buffers, 1, "mean").Floats(shapes.statistic);
  call.rstd = Result(buffers, 2, "rstd").Floats(shapes.statistic);
  return call;
}

Backward DecodeBackward(const Buffers& buffers, float alpha) {
  CheckCounts(buffers, 6, 4);
  Backward call{};
  const Shapes shapes = DecodeGradients(call, buffers, Operand(buffers, 3, "gamma"), alpha);
  call.x = Operand(buffers, 1, "x").Data(shapes.activation, call.x_type);
  call.gx = Operand(buffers, 2, "gx").Data(shapes.activation, call.gx_type);
  call.mean = Operand(buffers, 4, "mean").Floats(shapes.statistic);
  call.rstd = Operand(buffers, 5, "rstd").Floats(shapes.statistic);
  return call;
}

Backward DecodeBackwardFromOutput(const Buffers& buffers, float alpha) {
  CheckCounts(buffers, 5, 4);
  Backward call{};
  const Shapes shapes = DecodeGradients(call, buffers, Operand(buffers, 2, "gamma"), alpha);
  call.y = Operand(buffers, 1, "y").Data(shapes.activation, call.x_type);
  call.beta = Operand(buffers, 3, "beta").Data(shapes.parameter, call.parameter_type);
  call.rstd = Operand(buffers, 4, "rstd").Floats(shapes.statistic);
  return call;
}

DType ParseDType(const std::string& name) {
  for (DType type : {DType::kF32, DType::kBF16, DType::kF16}) {
    if (name == Name(type)) return type;
  }
  Reject("dtype must be float32, bfloat16 or float16, got ", name);
}

void CheckOwnKernelTypes(const Call& call) {
  if (call.parameter_type != DType::kF32 ||
      (call.x_type != call.gx_type && call.x_type != DType::kF32)) {
    RejectTypes("gamma must be float32, and x float32 or of gx's dtype", call);
  }
}

void CheckUniformTypes(const Call& call) {
  if (call.x_type != call.gx_type || call.x_type != call.parameter_type) {
    RejectTypes("x, gx and gamma must have one dtype", call);
  }
}

}  // namespace deepnorm
