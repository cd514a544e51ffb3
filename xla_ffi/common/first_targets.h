// The targets "fwd", "bwd" and "bwd_from_output", which only stored jax.export artifacts hold.
//
// Their buffers are fixed and they have no extras, so their only attributes are "alpha" and a
// forward's "epsilon". Each adds the attributes that say so, and calls the general handler.
#pragma once

#include "common/buffers.h"

namespace deepnorm {
namespace first_targets {

inline XLA_FFI_Error* Translate(XLA_FFI_Handler* handler, std::string_view buffers,
                                XLA_FFI_CallFrame* frame) {
  // XLA asks for a handler's version and traits with a frame that has no call in it.
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    return handler(frame);
  }
  const XLA_FFI_Attrs& given = frame->attrs;
  if (given.size < 1 || given.size > 2) return handler(frame);  // It reports the wrong count.

  float factor = 1;
  int32_t threshold = 0;
  XLA_FFI_ByteSpan text{buffers.data(), buffers.size()};
  XLA_FFI_Scalar scalars[] = {{XLA_FFI_DataType_F32, &factor}, {XLA_FFI_DataType_S32, &threshold}};
  XLA_FFI_ByteSpan added[] = {{"buffers", 7}, {"gain", 4}, {"threshold", 9}};

  XLA_FFI_AttrType types[5];
  XLA_FFI_ByteSpan* names[5];
  void* values[5];
  int64_t count = 0;
  const auto add = [&](XLA_FFI_AttrType type, XLA_FFI_ByteSpan* name, void* value) {
    types[count] = type, names[count] = name, values[count++] = value;
  };
  // A handler expects them in the order of their names.
  add(given.types[0], given.names[0], given.attrs[0]);
  add(XLA_FFI_AttrType_STRING, &added[0], &text);
  if (given.size == 2) add(given.types[1], given.names[1], given.attrs[1]);
  add(XLA_FFI_AttrType_SCALAR, &added[1], &scalars[0]);
  add(XLA_FFI_AttrType_SCALAR, &added[2], &scalars[1]);

  XLA_FFI_CallFrame translated = *frame;
  translated.attrs.size = count, translated.attrs.types = types;
  translated.attrs.names = names, translated.attrs.attrs = values;
  return handler(&translated);
}

}  // namespace first_targets

// A backend's two handlers, under every name that a program may call them by.
template <XLA_FFI_Handler* kForward, XLA_FFI_Handler* kBackward>
Handlers WithFirstTargets() {
  using first_targets::Translate;
  using Frame = XLA_FFI_CallFrame*;
  constexpr const char* kFwd = "x gx gamma beta -> y mean rstd";
  constexpr const char* kBwd = "dy x gx gamma mean rstd -> dx dgx dbeta dgamma";
  constexpr const char* kFromOutput = "dy y gamma beta rstd -> dx dgx dbeta dgamma";
  return {
      {"fwd_block", kForward},
      {"bwd_block", kBackward},
      {"fwd", [](Frame frame) { return Translate(kForward, kFwd, frame); }},
      {"bwd", [](Frame frame) { return Translate(kBackward, kBwd, frame); }},
      {"bwd_from_output", [](Frame frame) { return Translate(kBackward, kFromOutput, frame); }}};
}

}  // namespace deepnorm
