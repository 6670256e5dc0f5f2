// A back end for deferred programs. It hands each region's payload and tensors to a function.
#include <executorch/runtime/backend/interface.h>

#include <vector>

using namespace executorch::runtime;
using Callback = int (*)(const void *payload, size_t size, void **tensors);

namespace {
struct CallingBack final : BackendInterface {
  Callback callback;

  bool is_available() const override { return true; }

  Result<DelegateHandle *> init(BackendInitContext &, FreeableBuffer *payload,
                                ArrayRef<CompileSpec>) const override {
    return payload;
  }

  Error execute(BackendExecutionContext &, DelegateHandle *handle,
                Span<EValue *> arguments) const override {
    std::vector<void *> tensors;
    for (EValue *argument : arguments) tensors.push_back(argument->toTensor().mutable_data_ptr());
    const auto *payload = static_cast<FreeableBuffer *>(handle);
    return callback(payload->data(), payload->size(), tensors.data()) == 1 ? Error::Ok
                                                                           : Error::Internal;
  }
} backend;
}  // namespace

extern "C" int register_delegate(Callback callback) {
  backend.callback = callback;
  return register_backend({"TfliteBackend", &backend}) == Error::Ok;
}
