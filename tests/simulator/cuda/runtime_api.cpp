// The part of CUDA's runtime API that torch and an extension call.
#include <cxxabi.h>
#include <dlfcn.h>

#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "device.h"

using namespace sim;

namespace {

struct Binary {
  const char* data;
  std::unique_ptr<ptx::Module> module;
  bool opened = false;
};
struct Function {
  Binary* binary;
  const char* symbol;
  const ptx::Kernel* kernel = nullptr;
  std::string name;  // empty until the first launch
};
struct Configuration {
  dim3 grid, block;
  size_t shared;
  cudaStream_t stream;
};
thread_local Configuration pending;

std::map<const void*, Function>& functions() {
  static auto* all = new std::map<const void*, Function>;
  return *all;
}

template <typename T>
T field(const char* address) {
  T value;
  memcpy(&value, address, sizeof value);
  return value;
}

// A fat binary is a list of (kind, header size, payload size) entries, and kind 1 is PTX.
ptx::Module* open(Binary& binary) {
  if (std::exchange(binary.opened, true)) return binary.module.get();
  const char* entry = binary.data + field<uint16_t>(binary.data + 6);
  for (const char* end = entry + field<uint64_t>(binary.data + 8); entry < end;) {
    const char* payload = entry + field<uint32_t>(entry + 4);
    size_t size = field<uint64_t>(entry + 8);
    std::string text =
        field<uint16_t>(entry) == 1 ? std::string(payload, strnlen(payload, size)) : "";
    if (text.find("\n.address_size") != text.npos) binary.module = ptx::load(text);
    entry = payload + size;
  }
  return binary.module.get();
}

// The symbol without its result, namespaces and parameters, such as scale<float, true>.
std::string short_name(const char* symbol) {
  char* readable = abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr);
  std::string name = readable ? readable : symbol;
  free(readable);
  if (size_t unnamed = name.find("namespace)::"); unnamed != name.npos) name.erase(0, unnamed + 12);
  size_t end = std::min(name.find_first_of("<("), name.size());
  size_t begin = name.find_last_of(": ", end) + 1;
  if (name[end] == '<') end = name.rfind(">(") + 1;
  return name.substr(begin, end - begin);
}

bool resolve(Function& function) {
  static std::mutex lock;
  std::lock_guard guard(lock);
  if (function.name.empty()) {
    ptx::Module* module = open(*function.binary);
    function.kernel = module ? module->kernel(function.symbol) : nullptr;
    function.name = function.kernel ? short_name(function.symbol) : "opaque";
  }
  return function.kernel;
}

cudaError_t launch_function(const void* handle, dim3 grid, dim3 block, void** parameters,
                            size_t shared, cudaStream_t stream) {
  auto found = functions().find(handle);
  try {
    if (found == functions().end() || !resolve(found->second)) return launch_opaque(stream);
    return launch(found->second.kernel, found->second.name, {grid.x, grid.y, grid.z},
                  {block.x, block.y, block.z}, shared, stream, parameters);
  } catch (const std::exception& error) {
    return fail(cudaErrorNotSupported, std::string("beyond the simulator: ") + error.what());
  }
}

}  // namespace

extern "C" {

void** __cudaRegisterFatBinary(void* wrapper) {
  return reinterpret_cast<void**>(new Binary{field<const char*>(static_cast<char*>(wrapper) + 8)});
}
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}
char __cudaInitModule(void**) { return 1; }
void __cudaRegisterFunction(void** binary, const char* handle, char*, const char* name) {
  functions()[handle] = {reinterpret_cast<Binary*>(binary), name};
}
cudaError_t __cudaGetKernel(const void** kernel, const void* handle) {
  *kernel = handle;
  return cudaSuccess;
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pending = {grid, block, shared, stream};
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared,
                                       cudaStream_t* stream) {
  *grid = pending.grid;
  *block = pending.block;
  *shared = pending.shared;
  *stream = pending.stream;
  return cudaSuccess;
}
cudaError_t __cudaLaunchKernel(const void* f, dim3 grid, dim3 block, void** p, size_t shared,
                               cudaStream_t s) {
  return launch_function(f, grid, block, p, shared, s);
}
cudaError_t cudaLaunchKernel(const void* f, dim3 grid, dim3 block, void** p, size_t shared,
                             cudaStream_t s) {
  return launch_function(f, grid, block, p, shared, s);
}
cudaError_t cudaLaunchCooperativeKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t s) {
  return launch_opaque(s);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* c, const void* f, void** p) {
  return launch_function(f, c->gridDim, c->blockDim, p, c->dynamicSmemBytes, c->stream);
}
cudaError_t cudaLaunchHostFunc(cudaStream_t s, cudaHostFn_t f, void* data) {
  return submit(s, [=] { f(data); });
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* a, const void*) {
  const Model& model = settings().devices[current_device];
  *a = {};
  a->maxThreadsPerBlock = 1024;
  a->numRegs = 32;
  a->ptxVersion = a->binaryVersion = model.arch;
  a->maxDynamicSharedSizeBytes = model.shared_per_block;
  return cudaSuccess;
}
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* n, const void*, int threads,
                                                          size_t) {
  *n = std::max(1, 1024 / threads);
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* n, const void*, int threads,
                                                                   size_t, unsigned) {
  *n = std::max(1, 1024 / threads);
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorString(cudaError_t error) { return describe(error); }
const char* cudaGetErrorName(cudaError_t) { return "cudaError"; }
cudaError_t cudaDriverGetVersion(int* version) {
  *version = 13000;
  return cudaSuccess;
}
cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = 13000;
  return cudaSuccess;
}
cudaError_t cudaProfilerStart() { return cudaSuccess; }
cudaError_t cudaProfilerStop() { return cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = settings().devices.size();
  return cudaSuccess;
}
cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}
cudaError_t cudaSetDevice(int device) {
  if (size_t(device) >= settings().devices.size())
    return fail(cudaErrorInvalidDevice, "no such device");
  current_device = device;
  return cudaSuccess;
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) {
  *least = 0;
  *most = -5;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int device) {
  if (size_t(device) >= settings().devices.size())
    return fail(cudaErrorInvalidDevice, "no such device");
  const Model& model = settings().devices[device];
  *p = {};
  snprintf(p->name, sizeof p->name, "Simulated sm_%d (no timing)", model.arch);
  p->major = model.arch / 10;
  p->minor = model.arch % 10;
  p->pciBusID = device;
  p->totalGlobalMem = size_t(80) << 30;
  p->totalConstMem = 65536;
  p->l2CacheSize = 1 << 20;
  p->multiProcessorCount = model.processors;
  p->warpSize = 32;
  p->memoryBusWidth = 5120;
  p->sharedMemPerBlock = 49152;
  p->sharedMemPerBlockOptin = model.shared_per_block;
  p->sharedMemPerMultiprocessor = model.shared_per_block + 1024;
  p->regsPerBlock = p->regsPerMultiprocessor = 65536;
  p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024;
  p->maxThreadsDim[2] = 64;
  p->maxGridSize[0] = INT32_MAX;
  p->maxGridSize[1] = p->maxGridSize[2] = 65535;
  p->maxThreadsPerMultiProcessor = 2048;
  p->maxBlocksPerMultiProcessor = 32;
  p->unifiedAddressing = p->canMapHostMemory = p->concurrentKernels = p->cooperativeLaunch = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp p;
  if (auto error = cudaGetDeviceProperties(&p, device)) return error;
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      *value = p.major;
      break;
    case cudaDevAttrComputeCapabilityMinor:
      *value = p.minor;
      break;
    case cudaDevAttrMultiProcessorCount:
      *value = p.multiProcessorCount;
      break;
    case cudaDevAttrWarpSize:
      *value = p.warpSize;
      break;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      *value = p.sharedMemPerBlock;
      break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      *value = p.sharedMemPerBlockOptin;
      break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      *value = p.sharedMemPerMultiprocessor;
      break;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor:
      *value = p.regsPerBlock;
      break;
    case cudaDevAttrMaxThreadsPerBlock:
      *value = p.maxThreadsPerBlock;
      break;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      *value = p.maxThreadsPerMultiProcessor;
      break;
    case cudaDevAttrMaxGridDimX:
      *value = p.maxGridSize[0];
      break;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ:
      *value = p.maxGridSize[1];
      break;
    case cudaDevAttrL2CacheSize:
      *value = p.l2CacheSize;
      break;
    case cudaDevAttrGlobalMemoryBusWidth:
      *value = p.memoryBusWidth;
      break;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate:
      *value = 2000000;
      break;
    default:
      *value = 0;
  }
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  attach_to_torch();
  return allocate(address, bytes, current_device);
}
cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  return allocate(address, bytes, PINNED);
}
cudaError_t cudaFree(void* address) { return release(address); }
cudaError_t cudaFreeHost(void* address) { return release(address); }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = size_t(settings().values ? 8 : 80) << 30;
  *free = *total - std::min(*total, bytes_in_use(current_device));
  return cudaSuccess;
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* a, const void* address) {
  int owner = owner_of(address);
  *a = {};
  a->type = owner >= 0        ? cudaMemoryTypeDevice
            : owner == PINNED ? cudaMemoryTypeHost
                              : cudaMemoryTypeUnregistered;
  a->device = owner == PINNED ? 0 : owner;
  if (owner != PAGEABLE) a->devicePointer = const_cast<void*>(address);
  if (owner < 0) a->hostPointer = const_cast<void*>(address);
  return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t s) {
  return copy(to, from, bytes, s);
}
cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t s) {
  return copy(to, from, bytes, s);
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  auto error = wait("cudaMemcpy", nullptr);
  return error ? error : copy(to, from, bytes, nullptr);
}
cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                              size_t width, size_t height, cudaMemcpyKind, cudaStream_t s) {
  trace("copy", "on the device", width * height);
  if (!settings().values && width * height > 1 << 20) return cudaSuccess;
  return submit(s, [=] {
    for (size_t row = 0; row < height; ++row)
      memmove(static_cast<char*>(to) + row * to_pitch,
              static_cast<const char*>(from) + row * from_pitch, width);
  });
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t s) {
  if (!capture_status(s)) trace("copy", "memset", bytes);
  if (!settings().values && bytes > 1 << 20) return cudaSuccess;
  return submit(s, [=] { memset(to, value, bytes); });
}
cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  return cudaMemsetAsync(to, value, bytes, nullptr);
}

cudaError_t cudaStreamCreate(cudaStream_t* s) {
  *s = new_stream();
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* s, unsigned) { return cudaStreamCreate(s); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* s, unsigned, int) {
  return cudaStreamCreate(s);
}
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}
cudaError_t cudaStreamQuery(cudaStream_t s) {
  return capture_status(s) ? wait("cudaStreamQuery", s) : cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t s) { return wait("cudaStreamSynchronize", s); }
cudaError_t cudaDeviceSynchronize() { return wait_for_device(); }
cudaError_t cudaStreamWaitEvent(cudaStream_t s, cudaEvent_t event, unsigned flags) {
  return flags & cudaEventWaitExternal ? cudaSuccess : wait_for(s, event);
}
cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = new_event();
  return cudaSuccess;
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return cudaEventCreate(event);
}
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t s) { return record(event, s); }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t s, unsigned) {
  return record(event, s);
}
cudaError_t cudaEventQuery(cudaEvent_t) { return forbid_during_capture("cudaEventQuery"); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return wait("cudaEventSynchronize", nullptr); }
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t from, cudaEvent_t to) {
  *ms = milliseconds(from, to);
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t s, cudaStreamCaptureMode mode) {
  return begin_capture(s, mode);
}
cudaError_t cudaStreamEndCapture(cudaStream_t s, cudaGraph_t* graph) {
  return end_capture(s, graph);
}
cudaError_t cudaStreamIsCapturing(cudaStream_t s, cudaStreamCaptureStatus* status) {
  *status = capture_status(s);
  return cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t s, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** nodes, const cudaGraphEdgeData** edges,
                                     size_t* count) {
  if (nodes) *nodes = nullptr;
  if (edges) *edges = nullptr;
  if (count) *count = 0;
  *status = capture_status(s, id, graph);
  return cudaSuccess;
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = graph_size(graph);
  return cudaSuccess;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t s) {
  return replay(reinterpret_cast<cudaGraph_t>(executable), s);
}
cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return destroy(reinterpret_cast<cudaGraph_t>(executable));
}

static int unsupported() { return 801; }
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(unsupported);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

}  // extern "C"
