// A second device in host memory. Like CUDA it refuses to mix devices, and like Apple's MPS it has no float64.
// Its arithmetic is the CPU's, so it says nothing about real kernels.
#include <ATen/EmptyTensor.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

namespace {
using namespace at;
using std::optional;

const DispatchKeySet kKeys(DispatchKey::PrivateUse1);

struct HostAllocator : c10::Allocator {
  DataPtr allocate(size_t bytes) override {
    void* data = bytes ? aligned_alloc(64, (bytes + 63) / 64 * 64) : nullptr;
    return {data, data, &free, Device(DeviceType::PrivateUse1, 0)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} allocator;
const int registered = (c10::SetAllocator(DeviceType::PrivateUse1, &allocator), 0);

ScalarType supported(optional<ScalarType> asked) {
  auto dtype = c10::dtype_or_default(asked);
  TORCH_CHECK_TYPE(dtype != kDouble, "The stand-in device has no float64.");
  return dtype;
}

// The same memory, as a CPU tensor.
Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  auto view = from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(kCPU));
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

Tensor make_empty(IntArrayRef sizes, optional<ScalarType> dtype, optional<Layout>, optional<Device>, optional<bool>,
                  optional<MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator, kKeys, supported(dtype), format);
}

Tensor make_strided(IntArrayRef sizes, IntArrayRef strides, optional<ScalarType> dtype, optional<Layout>,
                    optional<Device>, optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys, supported(dtype));
}

const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, optional<MemoryFormat>) {
  if (tensor.sizes() == sizes) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  const Storage& storage = tensor.storage();
  size_t needed = (tensor.numel() + tensor.storage_offset()) * tensor.itemsize();
  if (needed > storage.nbytes()) {
    DataPtr larger = allocator.allocate(needed);
    if (storage.nbytes()) memcpy(larger.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(larger));
    storage.set_nbytes(needed);
  }
  return tensor;
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool) {
  if (target.numel()) on_host(target).copy_(on_host(source));
  return target;
}

Tensor copy_and_resize(const Tensor& source, const Tensor& target) {
  return copy_from(source, target.resize_(source.sizes()), false);
}

Scalar item(const Tensor& tensor) { return on_host(tensor).item(); }

Tensor& set_storage(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  TensorImpl* inner = tensor.unsafeGetTensorImpl();
  inner->set_storage_keep_dtype(storage);
  inner->set_storage_offset(offset);
  strides.empty() ? inner->set_sizes_contiguous(sizes) : inner->set_sizes_and_strides(sizes, strides);
  return tensor;
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string& name = op.schema().name();
  const bool indexes = name == "aten::index" || name.find("index_put") != std::string::npos;
  bool on_cpu = false, on_device = false, is_first = true;
  auto note = [&](const Tensor& tensor) {
    on_cpu |= tensor.defined() && tensor.is_cpu() && tensor.dim();  // a CPU scalar may join any operator
    on_device |= tensor.defined() && !tensor.is_cpu();
  };
  for (const IValue& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (argument.isTensor()) note(argument.toTensor());
    if (argument.isTensorList()) for (const Tensor& tensor : argument.toTensorVector()) note(tensor);
    TORCH_CHECK(!argument.isGenerator(), "A CPU generator cannot draw on the stand-in device, in ", name);
    TORCH_CHECK(!(indexes && is_first && on_cpu), "Indices on the stand-in device cannot index a CPU tensor.");
    is_first = false;
  }
  TORCH_CHECK(indexes || !(on_cpu && on_device), "Expected all tensors to be on the same device, in ", name);
  native::cpu_fallback(op, stack);
}
}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", make_empty);
  m.impl("empty_strided", make_strided);
  m.impl("resize_", resize);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_and_resize);
  m.impl("_local_scalar_dense", item);
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("as_strided", native::as_strided_tensorimpl);
  m.impl("view", native::view);
  m.impl("unfold", native::unfold);
  m.impl("_reshape_alias", native::_reshape_alias);
  // These have a default kernel, which would be chosen before the fallback.
  for (auto name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm", "_linalg_svd", "abs"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>()); }
