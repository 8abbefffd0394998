// The part of CUDA's driver API that Triton and torch call. The two APIs share their error codes.
#include <cuda.h>
#include <elf.h>
#include <sys/mman.h>

#include <cstring>
#include <fstream>
#include <sstream>

#include "device.h"

using namespace sim;

namespace {

struct Module {
  std::unique_ptr<ptx::Module> code;  // null for a binary that our `ptxas` did not make
  int device;
  bool unloaded = false;
};
struct Function {
  const ptx::Kernel* kernel;
  std::string name;
  Module* module;
  size_t shared_allowed = 49152;
};

CUresult result(cudaError_t error) {
  last_error = cudaSuccess;  // the runtime never hears of the driver's errors
  return CUresult(error);
}

CUcontext context(int device) { return reinterpret_cast<CUcontext>(uintptr_t(device + 1) << 8); }

// Our `ptxas` writes the PTX after the machine code, or in its place.
const char* appended_ptx(const char* image) {
  auto* elf = reinterpret_cast<const Elf64_Ehdr*>(image);
  const char* end = image;
  if (!memcmp(image, ELFMAG, SELFMAG))
    end += std::max(elf->e_shoff + elf->e_shnum * elf->e_shentsize,
                    elf->e_phoff + elf->e_phnum * elf->e_phentsize);
  return strncmp(end, "PTX\n", 4) ? nullptr : end + 4;
}

template <typename Body>
CUresult guarded(Body body) {
  try {
    body();
    return CUDA_SUCCESS;
  } catch (const std::exception& error) {
    return result(
        fail(cudaErrorNotSupported, std::string("beyond the simulator: ") + error.what()));
  }
}

}  // namespace

extern "C" {

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) {
  *version = 13000;
  return CUDA_SUCCESS;
}
CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = describe(cudaError_t(error));
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetCount(int* count) {
  *count = settings().devices.size();
  return CUDA_SUCCESS;
}
CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return CUresult(cudaDeviceGetAttribute(value, cudaDeviceAttr(attribute), device));
}
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* c, CUdevice device) {
  *c = context(device);
  return CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* c) {
  *c = context(current_device);
  return CUDA_SUCCESS;
}
CUresult cuCtxSetCurrent(CUcontext c) {
  current_device = c ? (uintptr_t(c) >> 8) - 1 : 0;
  return CUDA_SUCCESS;
}
CUresult cuCtxGetDevice(CUdevice* device) {
  *device = current_device;
  return CUDA_SUCCESS;
}
CUresult cuCtxGetLimit(size_t* value, CUlimit) {
  *value = 0;
  return CUDA_SUCCESS;
}
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_SUCCESS; }

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
  if (owner_of(reinterpret_cast<void*>(address)) == PAGEABLE) return CUDA_ERROR_INVALID_VALUE;
  *static_cast<CUdeviceptr*>(value) = address;
  return CUDA_SUCCESS;
}

// The allocator's expandable segments. A piece of memory is nothing until it is mapped.
CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
  attach_to_torch();
  void* memory = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  *address = reinterpret_cast<CUdeviceptr>(memory);
  return memory == MAP_FAILED ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}
CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
  munmap(reinterpret_cast<void*>(address), bytes);
  return CUDA_SUCCESS;
}
CUresult cuMemCreate(CUmemGenericAllocationHandle* piece, size_t, const CUmemAllocationProp*,
                     unsigned long long) {
  *piece = 1;
  return CUDA_SUCCESS;
}
CUresult cuMemRelease(CUmemGenericAllocationHandle) { return CUDA_SUCCESS; }
CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t, CUmemGenericAllocationHandle,
                  unsigned long long) {
  return result(map(reinterpret_cast<void*>(address), bytes));
}
CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  return result(unmap(reinterpret_cast<void*>(address), bytes));
}
CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) {
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return guarded([&] {
    const char* text = appended_ptx(static_cast<const char*>(image));
    *module =
        reinterpret_cast<CUmodule>(new Module{text ? ptx::load(text) : nullptr, current_device});
  });
}
CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned, CUjit_option*, void**) {
  return cuModuleLoadData(module, image);
}
CUresult cuModuleLoad(CUmodule* module, const char* path) {
  std::stringstream image;
  image << std::ifstream(path, std::ios::binary).rdbuf();
  return cuModuleLoadData(module, image.str().c_str());
}
CUresult cuModuleUnload(CUmodule module) {
  reinterpret_cast<Module*>(module)->unloaded = true;
  return CUDA_SUCCESS;
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
  return guarded([&] {
    auto* module = reinterpret_cast<Module*>(handle);
    const ptx::Kernel* kernel = module->code ? module->code->kernel(name) : nullptr;
    *function = reinterpret_cast<CUfunction>(new Function{kernel, name, module});
  });
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
           : attribute == CU_FUNC_ATTRIBUTE_NUM_REGS            ? 32
                                                                : 0;
  return CUDA_SUCCESS;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute >= CU_FUNC_ATTRIBUTE_MAX) return CUDA_ERROR_INVALID_VALUE;
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
    reinterpret_cast<Function*>(function)->shared_allowed = value;
  return CUDA_SUCCESS;
}
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* n, CUfunction, int, size_t) {
  *n = 1;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction handle, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                        unsigned by, unsigned bz, unsigned shared, CUstream stream,
                        void** parameters, void**) {
  auto& f = *reinterpret_cast<Function*>(handle);
  if (!f.kernel) return result(launch_opaque(stream));
  if (f.module->device != current_device)
    return result(fail(cudaErrorInvalidResourceHandle, f.name + " was loaded on another device"));
  if (shared > f.shared_allowed)
    return result(
        fail(cudaErrorInvalidValue, f.name + " has not opted in to so much shared memory"));
  return result(launch(f.kernel, f.name, {gx, gy, gz}, {bx, by, bz}, shared, stream, parameters,
                       &f.module->unloaded));
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction f, void** parameters, void**) {
  return cuLaunchKernel(f, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY,
                        c->blockDimZ, c->sharedMemBytes, c->hStream, parameters, nullptr);
}

}  // extern "C"

// Torch and Triton link these and never call them here.
#define ABSENT(name)                             \
  extern "C" int absent_##name() __asm__(#name); \
  int absent_##name() { return CUDA_ERROR_NOT_SUPPORTED; }
ABSENT(cuLaunchCooperativeKernel)
ABSENT(cuLinkAddData_v2)
ABSENT(cuLinkComplete)
ABSENT(cuLinkCreate_v2)
ABSENT(cuPointerGetAttributes)
ABSENT(cuTensorMapEncodeTiled)
