#include "ascend/statistics.h"

#include <vector>

#include "ascend/device.h"
#include "cpu/launch.h"

namespace deepnorm::ascend {
namespace {

size_t ActivationBytes(const Call& call) {
  return call.groups * call.rows * call.width * SizeOf(call.x_type);
}

void FillOnHost(Forward call) {
  std::vector<char> unused_y(ActivationBytes(call));
  const std::vector<float> zeros(call.width);
  call.rows *= call.groups;
  call.groups = 1;
  call.parameter_type = DType::kF32;
  call.gamma = call.beta = zeros.data();
  call.y = unused_y.data();
  cpu::Job(call, 1).Work(0);
}

}  // namespace

void FillStatistics(const Forward& call, const Route& route) {
  if (!route.stream) return FillOnHost(call);
  const size_t bytes = ActivationBytes(call), rows = call.groups * call.rows;
  std::vector<char> x(bytes), gx(bytes);
  std::vector<float> mean(rows), rstd(rows);
  Forward on_host = call;
  on_host.x = x.data(), on_host.gx = gx.data();
  on_host.mean = mean.data(), on_host.rstd = rstd.data();

  Lease lease(Device::Get(route.device), route.stream);
  lease.Copy(x.data(), call.x, bytes, acl::MemcpyKind::kDeviceToHost);
  lease.Copy(gx.data(), call.gx, bytes, acl::MemcpyKind::kDeviceToHost);
  FillOnHost(on_host);
  lease.Copy(call.mean, mean.data(), rows * sizeof(float), acl::MemcpyKind::kHostToDevice);
  lease.Copy(call.rstd, rstd.data(), rows * sizeof(float), acl::MemcpyKind::kHostToDevice);
  lease.Finish();
}

}  // namespace deepnorm::ascend
