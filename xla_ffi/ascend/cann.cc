#include "ascend/cann.h"

#include <dlfcn.h>

#include <cstdlib>
#include <memory>
#include <optional>
#include <stdexcept>
#include <vector>

namespace deepnorm::ascend {
namespace {

struct Close {
  void operator()(void* handle) const { dlclose(handle); }
};
using Library = std::unique_ptr<void, Close>;

template <class Signature>
bool Resolve(const Library& library, Function<Signature>& function) {
  function.unchecked = reinterpret_cast<Signature*>(dlsym(library.get(), function.name));
  return function.unchecked != nullptr;
}

// Takes every library from one directory, so that two installations never mix.
class Search {
 public:
  Search(std::string directory, std::string& log) : directory_(std::move(directory)), log_(log) {}

  std::optional<Cann> Load() {
    Cann cann;
    Library runtime = Open({"libacl_rt.so", "libascendcl.so"}, cann.init, cann.set_device,
                           cann.get_device, cann.get_context, cann.set_context, cann.create_stream,
                           cann.synchronize, cann.allocate, cann.free, cann.copy, cann.copy_async,
                           cann.soc_name, cann.recent_error);
    if (!runtime) return std::nullopt;
    Library base = Open({"libnnopbase.so"}, cann.create_tensor, cann.destroy_tensor);
    if (!base) return std::nullopt;
    Resolve(base, cann.keep_executor);
    Resolve(base, cann.destroy_executor);

    const auto open_operators = [&](const char* name) {
      cann.operator_library = directory_ + name;
      return Open({name}, cann.plan_forward, cann.launch_forward, cann.plan_backward,
                  cann.launch_backward);
    };
    // The vendor links libopapi_nn.so together with libopapi_math.so, and forbids using these
    // split libraries beside the older all-in-one.
    Library math(dlopen((directory_ + "libopapi_math.so").c_str(), RTLD_LAZY | RTLD_GLOBAL));
    Library operators = open_operators("libopapi_nn.so");
    if (!operators) {
      math.reset();
      operators = open_operators("libopapi.so");
    }
    if (!operators) return std::nullopt;

    // They stay for the life of the process: others may share the runtime.
    for (Library* library : {&runtime, &base, &math, &operators}) (void)library->release();
    return cann;
  }

 private:
  // The first of `names` that has all of `functions`.
  template <class... Functions>
  Library Open(std::initializer_list<const char*> names, Functions&... functions) {
    for (const char* name : names) {
      const std::string path = directory_ + name;
      Library library(dlopen(path.c_str(), RTLD_LAZY));
      if (library && (Resolve(library, functions) && ...)) return library;
      const char* error = dlerror();
      const std::string cause = error ? error : "a symbol is null";
      log_ += "\n  " + (cause.rfind(path, 0) == 0 ? cause : path + ": " + cause);
    }
    return nullptr;
  }

  std::string directory_;
  std::string& log_;
};

Cann Load() {
  const char* home = std::getenv("ASCEND_HOME_PATH");
  std::vector<std::string> directories{"/usr/local/Ascend/cann/lib64/",
                                       "/usr/local/Ascend/ascend-toolkit/latest/lib64/",
                                       ""};  // The loader's own path.
  if (home && *home) directories.insert(directories.begin(), std::string(home) + "/lib64/");
  std::string log;
  for (const std::string& directory : directories) {
    if (std::optional<Cann> cann = Search(directory, log).Load()) return *cann;
  }
  throw std::runtime_error(
      "CANN was not found. Install it and source its set_env.sh, which sets ASCEND_HOME_PATH "
      "(now " +
      std::string(home && *home ? home : "unset") + "). Tried:" + log);
}

}  // namespace

const Cann& Cann::Get() {
  // Never destroyed: XLA's threads may still be inside a call when the process exits.
  static const Cann* cann = new Cann(Load());
  return *cann;
}

void Fail(const char* call, const std::string& outcome) {
  const char* message = Cann::Get().recent_error.unchecked();
  throw std::runtime_error(std::string(call) + " " + outcome + ": " +
                           (message && *message ? message : "CANN gave no message"));
}

}  // namespace deepnorm::ascend
