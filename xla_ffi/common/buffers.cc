#include "common/buffers.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <sstream>
#include <utility>

namespace deepnorm {
namespace {

// Decoding allocates nothing: on a call with one row, that would cost more than the kernel.
using Dims = ffi::Span<const int64_t>;

// The axes of another buffer, with the last one's size replaced.
struct Shape {
  Dims like;
  int64_t last;

  bool Matches(Dims dims) const {
    return dims.size() == like.size() && dims.back() == last &&
           std::equal(dims.begin(), dims.end() - 1, like.begin());
  }
};

template <class... Parts>
[[noreturn]] void Reject(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

const char* Name(DType type) {
  return type == DType::kF32 ? "float32" : type == DType::kBF16 ? "bfloat16" : "float16";
}

std::string Text(Dims dims) {
  std::string text;
  for (int64_t size : dims) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

std::string Text(Shape shape) {
  std::vector<int64_t> dims(shape.like.begin(), shape.like.end());
  dims.back() = shape.last;
  return Text(Dims(dims));
}

struct Array {
  std::string_view name;
  ffi::AnyBuffer buffer;

  Dims dims() const { return buffer.dimensions(); }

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

  void* Shaped(Shape expected) const {
    if (!expected.Matches(dims())) {
      Reject(name, " must have shape ", Text(expected), ", got ", Text(dims()));
    }
    return buffer.untyped_data();
  }

  void* Data(Shape expected, DType expected_type) const {
    void* data = Shaped(expected);
    if (type() != expected_type) {
      Reject(name, " must be ", Name(expected_type), ", got ", Name(type()));
    }
    return data;
  }

  float* Floats(Shape expected) const { return static_cast<float*>(Data(expected, DType::kF32)); }
};

// Calls f(word, index) for each, and returns how many there are.
template <class F>
size_t ForEachWord(std::string_view text, F f) {
  size_t count = 0;
  for (size_t begin = 0, end = 0; begin < text.size(); begin = end + 1) {
    end = std::min(text.find(' ', begin), text.size());
    if (end > begin) f(text.substr(begin, end - begin), count++);
  }
  return count;
}

// A call's operands or its results. Each must be taken, so that no option is ever ignored.
class Named {
 public:
  void Add(std::string_view name, const ffi::AnyBuffer* buffer) {
    if (!buffer) Reject(name, " must be an array");
    if (count_ == kMostBuffers) RejectExtra(name);
    left_[count_++].emplace(Array{name, *buffer});
  }

  std::optional<Array> TakeAny(std::string_view name) {
    for (size_t i = 0; i < count_; ++i) {
      if (left_[i] && left_[i]->name == name) return std::exchange(left_[i], std::nullopt);
    }
    return std::nullopt;
  }

  Array Take(std::string_view name) {
    if (const auto array = TakeAny(name)) return *array;
    Reject(name, " must be among the buffers");
  }

  const Array* Find(std::string_view name) const {
    for (size_t i = 0; i < count_; ++i) {
      if (left_[i] && left_[i]->name == name) return &*left_[i];
    }
    return nullptr;
  }

  DType TypeOf(std::string_view name, DType if_absent) const {
    const Array* array = Find(name);
    return array ? array->type() : if_absent;
  }

  float* AnyFloats(std::string_view name, Shape expected) {
    return static_cast<float*>(AnyData(name, expected, DType::kF32));
  }

  void* AnyData(std::string_view name, Shape expected, DType type) {
    const auto array = TakeAny(name);
    return array ? array->Data(expected, type) : nullptr;
  }

  void CheckAllTaken() const {
    for (const auto& array : left_) {
      if (array) RejectExtra(array->name);
    }
  }

 private:
  static constexpr size_t kMostBuffers = 16;

  [[noreturn]] static void RejectExtra(std::string_view name) {
    Reject(name, " must not be among these buffers; is jax_deepnorm older than the program?");
  }

  std::optional<Array> left_[kMostBuffers];
  size_t count_ = 0;
};

std::pair<Named, Named> ByName(const Buffers& buffers, std::string_view names) {
  const size_t arrow = names.find("->");
  if (arrow == names.npos) Reject("the buffers' names must have an arrow, got '", names, "'");
  const auto in = names.substr(0, arrow), out = names.substr(arrow + 2);
  const auto count = [](std::string_view text) { return ForEachWord(text, [](auto, auto) {}); };
  const size_t operands = count(in), results = count(out) + buffers.extra_results;
  if (buffers.operands.size() != operands || buffers.results.size() != results) {
    Reject("expected ", operands, " operands and ", results, " results, got ",
           buffers.operands.size(), " and ", buffers.results.size());
  }
  std::pair<Named, Named> named;
  ForEachWord(in, [&](std::string_view name, size_t i) {
    const auto buffer = buffers.operands.get<ffi::AnyBuffer>(i);
    named.first.Add(name, buffer.has_value() ? &*buffer : nullptr);
  });
  ForEachWord(out, [&](std::string_view name, size_t i) {
    auto buffer = buffers.results.get<ffi::AnyBuffer>(i);
    named.second.Add(name, buffer.has_value() ? &**buffer : nullptr);
  });
  return named;
}

struct Shapes {
  Shape activation, parameter, statistic;
};

// Sizes come from the buffers, never from attributes: the partitioner shrinks shapes after
// lowering. x is [leading axes..., rows, width] and gamma [leading axes..., width]. Each of gamma's
// leading axes divides x's; the rows are dealt to the groups in equal runs, in memory order.
Shapes Describe(Call& call, const Array& x, const Array& gamma, float alpha) {
  const Dims a = x.dims(), p = gamma.dims();
  const auto fits = [](int64_t parameter, int64_t size) {
    return parameter > 0 && size % parameter == 0;
  };
  if (p.size() == 0 || a.size() != p.size() + 1 || a.back() != p.back() ||
      !std::equal(p.begin(), p.end() - 1, a.begin(), fits)) {
    Reject(x.name, " must be [groups..., rows, width] and gamma [groups..., width], got ", Text(a),
           " and ", Text(p));
  }
  const int64_t elements = x.buffer.element_count(), parameters = gamma.buffer.element_count();
  if (elements == 0) Reject(x.name, " must not be empty, got shape ", Text(a));
  if (!std::isfinite(alpha)) Reject("alpha must be finite, got ", alpha);
  call.groups = parameters / p.back(), call.rows = elements / parameters, call.width = p.back();
  call.parameter_type = gamma.type(), call.alpha = alpha;
  return {{a, a.back()}, {p, p.back()}, {a, 1}};
}

Extras DecodeExtras(Named& operands, const Shapes& shapes, Attributes attributes) {
  Extras extras;
  extras.alphas = operands.AnyFloats("alpha", shapes.parameter);
  extras.bias = operands.AnyFloats("branch_bias", shapes.parameter);
  extras.scale = operands.AnyFloats("branch_scale", shapes.parameter);
  extras.factor = attributes.factor, extras.threshold = attributes.threshold;
  if (!std::isfinite(extras.factor)) Reject("gain must be finite, got ", extras.factor);
  if (const auto keys = operands.TakeAny("row_key")) {
    if (keys->buffer.element_type() != ffi::U32) {
      Reject("row_key must be uint32, got ", keys->buffer.element_type());
    }
    extras.row_keys = static_cast<const uint32_t*>(keys->Shaped({shapes.statistic.like, 3}));
  }
  if (extras.row_keys ? extras.threshold < 1 || extras.threshold > 65536 : extras.threshold != 0) {
    Reject("threshold must be from 1 to 65536 with a row_key, and 0 without; got ",
           extras.threshold);
  }
  return extras;
}

float* DecodeRstd(Call& call, Named& buffers, const Shapes& shapes, bool or_zero = false) {
  float* rrms = buffers.AnyFloats(or_zero ? "rrms_or_0" : "rrms", shapes.statistic);
  call.rms = rrms != nullptr;
  return rrms ? rrms : buffers.Take(or_zero ? "rstd_or_0" : "rstd").Floats(shapes.statistic);
}

[[noreturn]] void RejectTypes(const char* rule, const Call& call) {
  Reject(rule, "; got x ", Name(call.x_type), ", gx ", Name(call.gx_type), ", y ",
         Name(call.y_type), " and gamma ", Name(call.parameter_type));
}

void RequireNormAlone(bool is_alone, const char* missing) {
  if (!is_alone) Reject(missing, " must be among the buffers, unless this is the norm of x alone");
}

CallKind KindOfForward(const Named& operands, const Named& results) {
  if (!operands.Find("gx")) return CallKind::kNoBranch;
  return results.Find("h") ? CallKind::kReturnedSum : CallKind::kBranch;
}

CallKind KindOfBackward(const Named& operands, bool has_branch) {
  if (operands.Find("y")) return CallKind::kSavedOutput;
  if (!has_branch) return CallKind::kNoBranch;
  return operands.Find("h") ? CallKind::kReturnedSum : CallKind::kBranch;
}

// Takes the operands from which this kind of backward rebuilds the normalised row.
void DecodeSource(Backward& call, Named& operands, const Shapes& shapes) {
  const auto take = [&](std::string_view name, DType type) {
    return operands.Take(name).Data(shapes.activation, type);
  };
  switch (call.kind) {
    case CallKind::kBranch:
      call.x = take("x", call.x_type), call.gx = take("gx", call.gx_type);
      break;
    case CallKind::kNoBranch:
      call.h = take("x", call.x_type);
      break;
    case CallKind::kReturnedSum:
      call.h = take("h", call.x_type);
      break;
    case CallKind::kSavedOutput:
      call.y = take("y", call.y_type);
      call.beta = operands.Take("beta").Data(shapes.parameter, call.parameter_type);
      return;
  }
  if (!call.rms) call.mean = operands.Take("mean").Floats(shapes.statistic);
}

}  // namespace

Forward DecodeForward(const Buffers& buffers, Attributes attributes, float epsilon,
                      bool beta_optional) {
  auto [operands, results] = ByName(buffers, attributes.buffers);
  if (!(std::isfinite(epsilon) && epsilon >= 0)) {
    Reject("epsilon must be finite and not negative, got ", epsilon);
  }
  const Array x = operands.Take("x"), gamma = operands.Take("gamma"), y = results.Take("y");
  Forward call{};
  call.kind = KindOfForward(operands, results);
  const auto gx = operands.TakeAny("gx");
  const Shapes shapes = Describe(call, x, gamma, attributes.alpha);
  call.x_type = x.type(), call.gx_type = gx.value_or(x).type(), call.y_type = y.type();
  call.extras = DecodeExtras(operands, shapes, attributes);
  call.epsilon = epsilon;
  call.x = x.buffer.untyped_data();
  if (gx) call.gx = gx->Shaped(shapes.activation);
  call.gamma = gamma.buffer.untyped_data();
  call.y = y.Shaped(shapes.activation);
  call.h = results.AnyData("h", shapes.activation, call.x_type);
  call.overflow_gives_zero = results.Find("rstd_or_0") || results.Find("rrms_or_0");
  call.rstd = DecodeRstd(call, results, shapes, call.overflow_gives_zero);
  if (!call.rms) call.mean = results.Take("mean").Floats(shapes.statistic);
  call.beta = operands.AnyData("beta", shapes.parameter, call.parameter_type);
  if (!call.beta && !(call.rms && beta_optional)) Reject("beta must be among the buffers");
  if (call.kind == CallKind::kNoBranch)
    RequireNormAlone(IsBare(call) && call.alpha == 1 && !call.h, "gx");
  operands.CheckAllTaken(), results.CheckAllTaken();
  return call;
}

Backward DecodeBackward(const Buffers& buffers, Attributes attributes) {
  auto [operands, results] = ByName(buffers, attributes.buffers);
  const Array dy = operands.Take("dy"), gamma = operands.Take("gamma");
  const bool has_branch = results.Find("dgx");
  const Array dgx = results.Take(has_branch ? "dgx" : "dx");
  Backward call{};
  call.kind = KindOfBackward(operands, has_branch);
  const Shapes shapes = Describe(call, dy, gamma, attributes.alpha);
  call.gx_type = dgx.type(), call.y_type = dy.type();
  // A backward from y may have no array of x's dtype.
  const DType wider = call.gx_type == call.y_type ? call.y_type : DType::kF32;
  call.x_type = operands.TypeOf("h", operands.TypeOf("x", results.TypeOf("dx", wider)));
  call.extras = DecodeExtras(operands, shapes, attributes);
  call.dy = dy.buffer.untyped_data();
  call.gamma = gamma.buffer.untyped_data();
  call.rstd = DecodeRstd(call, operands, shapes);
  call.dgx = dgx.Data(shapes.activation, call.gx_type);
  call.dbeta = results.AnyFloats("dbeta", shapes.parameter);
  call.dgamma = results.AnyFloats("dgamma", shapes.parameter);
  call.dalphas = results.AnyFloats("dalpha", shapes.parameter);
  call.dbias = results.AnyFloats("dbranch_bias", shapes.parameter);
  call.dscale = results.AnyFloats("dbranch_scale", shapes.parameter);
  call.dx = results.AnyData("dx", shapes.activation, call.x_type);
  DecodeSource(call, operands, shapes);
  if (call.h) call.dh = operands.AnyData("dh", shapes.activation, call.x_type);

  const bool is_norm_alone = IsBare(call) && !call.dh && !call.dx && call.gx_type == call.x_type;
  if (!has_branch) RequireNormAlone(is_norm_alone && call.alpha == 1, "dgx");
  // If only the norm read a plain returned sum, this is the backward of that norm alone.
  if (call.kind == CallKind::kReturnedSum && is_norm_alone) call.kind = CallKind::kNoBranch;

  if (call.dalphas && !call.x) call.x = operands.Take("x").Data(shapes.activation, call.x_type);
  if (call.dscale && !call.gx) call.gx = operands.Take("gx").Data(shapes.activation, call.gx_type);
  operands.CheckAllTaken(), results.CheckAllTaken();
  return call;
}

DType ParseDType(const std::string& name) {
  for (DType type : {DType::kF32, DType::kBF16, DType::kF16}) {
    if (name == Name(type)) return type;
  }
  Reject("dtype must be float32, bfloat16 or float16, got ", name);
}

void CheckOwnKernelTypes(const Call& call) {
  const DType x = call.x_type, gx = call.gx_type, y = call.y_type;
  const bool is_known = x == DType::kF32 ? gx == x || y == x || gx == y : gx == x && y == x;
  if (call.parameter_type != DType::kF32 || !is_known) {
    RejectTypes(
        "gamma must be float32, and x float32 or of gx's and y's dtype, with one 16-bit dtype at "
        "most",
        call);
  }
}

void CheckVendorTypes(const Call& call) {
  const DType x = call.x_type, gamma = call.parameter_type;
  if (call.gx_type != x || call.y_type != x ||
      !(gamma == x || (call.rms && gamma == DType::kF32))) {
    RejectTypes("x, gx, y and gamma must have one dtype, but for the RMS norm's float32 gamma",
                call);
  }
}

}  // namespace deepnorm
