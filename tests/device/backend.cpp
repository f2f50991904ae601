// A torch device for tests. Its memory is the host's, and its kernels are the CPU's. Like a GPU, it refuses to mix
// with CPU tensors and has a random generator of its own. It counts each time that a host would have to wait for it.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <cstring>
#include <set>

namespace {

using at::IntArrayRef;
using at::Tensor;
using std::optional;

constexpr auto kType = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kType, 0);

at::Generator generator;
void (*on_wait)() = nullptr;
thread_local int depth = 0;  // Above 0 inside a kernel, whose own copies are no waits.

struct InKernel {
  InKernel() { ++depth; }
  ~InKernel() { --depth; }
};

void wait() {
  if (!depth && on_wait) on_wait();
}

// Memory

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* memory = c10::alloc_cpu(bytes);
    return {memory, memory, &c10::free_cpu, kDevice};
  }
  void copy_data(void* target, const void* source, size_t bytes) const override { std::memcpy(target, source, bytes); }
} allocator;

const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

Tensor empty(IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>, optional<at::Device>,
             optional<bool>, optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<at::ScalarType> dtype, optional<at::Layout>,
                     optional<at::Device>, optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys, c10::dtype_or_default(dtype));
}

const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, optional<at::MemoryFormat>) {
  if (tensor.sizes() != sizes) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  const auto& storage = tensor.storage();
  const size_t needed = at::detail::computeStorageNbytes(sizes, tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (needed > storage.nbytes()) {
    auto larger = allocator.allocate(needed);
    if (storage.nbytes()) std::memcpy(larger.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(larger));
    storage.set_nbytes(needed);
  }
  return tensor;
}

Tensor& set_view(Tensor& tensor, at::Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  auto* inner = tensor.unsafeGetTensorImpl();
  inner->set_storage_keep_dtype(std::move(storage));
  inner->set_storage_offset(offset);
  strides.data() ? inner->set_sizes_and_strides(sizes, strides) : inner->set_sizes_contiguous(sizes);
  return tensor;
}

Tensor& set_storage(Tensor& tensor, at::Storage storage) {
  const int64_t length = storage.nbytes() / tensor.itemsize();
  return set_view(tensor, std::move(storage), 0, {length}, {1});
}

bool always(const Tensor&, const Tensor&) { return true; }

// Between the host and the device

// The same memory, as a CPU tensor.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.defined() || tensor.is_cpu()) return tensor;
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(at::kCPU));
}

Tensor copy(const Tensor& source, const Tensor& target, bool non_blocking) {
  if (!target.numel()) return target;
  if (source.is_cpu() != target.is_cpu() && !non_blocking) wait();
  on_host(target).copy_(on_host(source));
  return target;
}

Tensor copy_resizing(const Tensor& source, const Tensor& target) {
  return copy(source, resize(target, source.sizes(), std::nullopt), true);
}

at::Scalar item(const Tensor& tensor) {
  wait();
  return on_host(tensor).item();
}

// Kernels

void refuse_cpu(const Tensor& tensor, const std::string& name, bool takes_scalars) {
  const bool is_mixed = tensor.defined() && tensor.is_cpu() && (tensor.dim() || !takes_scalars);
  TORCH_CHECK(!is_mixed, "Expected all tensors to be on the same device, but ", name, " got one on the CPU");
}

// Meanwhile the CPU's kernels draw from the device's generator.
struct OwnDraws {
  static void swap() {
    auto host = at::detail::getDefaultCPUGenerator();
    const Tensor state = host.get_state();
    host.set_state(generator.get_state());
    generator.set_state(state);
  }
  OwnDraws() { swap(); }
  ~OwnDraws() { swap(); }
};

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  // Their result's size or value is needed on the host.
  static const std::set<std::string> waiting = {"aten::nonzero", "aten::masked_select", "aten::equal",
                                                "aten::_unique2", "aten::bincount"};
  const auto& name = op.schema().name();
  const bool is_indexing = name == "aten::index" || name == "aten::_index_put_impl_";  // CUDA takes CPU indices.
  for (const auto& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (argument.isTensor() && !is_indexing) refuse_cpu(argument.toTensor(), name, true);
    if (argument.isTensorList() && !is_indexing)
      for (const Tensor& member : argument.toTensorVector()) refuse_cpu(member, name, false);
  }
  if (waiting.count(name)) wait();
  optional<OwnDraws> draws;
  if (!depth && op.hasTag(at::Tag::nondeterministic_seeded)) draws.emplace();
  InKernel inside;
  at::native::cpu_fallback(op, stack, true);
}

// Its schema does not say that it writes to the statistics, so the fallback would not copy them back.
std::tuple<Tensor, Tensor, Tensor> batch_norm(const Tensor& input, const optional<Tensor>& weight,
                                              const optional<Tensor>& bias, const optional<Tensor>& mean,
                                              const optional<Tensor>& variance, bool training, double momentum,
                                              double eps) {
  auto view = [](const optional<Tensor>& tensor) {
    if (tensor) refuse_cpu(*tensor, "aten::native_batch_norm", false);
    return tensor ? optional(on_host(*tensor)) : tensor;
  };
  InKernel inside;
  auto [output, first, second] = at::native_batch_norm(*view(input), view(weight), view(bias), view(mean),
                                                       view(variance), training, momentum, eps);
  return {output.to(kDevice), first.to(kDevice), second.to(kDevice)};
}

// One device with one stream, which is always idle

struct Guard final : c10::impl::NoOpDeviceGuardImpl<kType> {
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Device getDevice() const override { return kDevice; }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, kDevice); }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return getStream(kDevice); }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(c10::DeviceIndex) const override { wait(); }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void*) const override { return false; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage", set_storage);
  library.impl("set_.source_Storage_storage_offset", set_view);
  library.impl("_copy_from", copy);
  library.impl("_copy_from_and_resize", copy_resizing);
  library.impl("_local_scalar_dense", item);
  library.impl("native_batch_norm", batch_norm);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("_has_compatible_shallow_copy_type", always);
  library.impl("is_set_to", at::native::is_set_to);
}

// So that `.to` keeps each Parameter and changes its data, as it does for CUDA.
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) { library.impl("_has_compatible_shallow_copy_type", always); }

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) { library.fallback(torch::CppFunction::makeFallthrough()); }

// `own_generator` is a CPU generator that Python keeps. `callback` hears of every wait.
extern "C" void start(c10::GeneratorImpl* own_generator, void (*callback)()) {
  generator = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(own_generator));
  on_wait = callback;
  c10::SetAllocator(kType, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}
