#include "device.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>
#include <cstring>
#include <ctime>
#include <map>
#include <mutex>
#include <set>
#include <sstream>
#include <thread>
#include <utility>

namespace sim {
namespace {

struct Allocation {
  size_t bytes;
  int owner;
};
struct Graph {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  cudaStream_t origin;
  bool open = true, broken = false, destroyed = false;
  std::vector<std::function<void()>> work;
  std::vector<std::string> launches;
  std::set<cudaStream_t> unjoined;
};
struct Stream {
  int device;
  Graph* capture = nullptr;
};
struct Event {
  Graph* capture = nullptr;
  cudaStream_t stream = nullptr;
  bool recorded = false;
  int64_t time = 0;
};

// Never destroyed: libraries call in until the process ends.
auto& lock = *new std::recursive_mutex;
auto& allocations = *new std::map<uintptr_t, Allocation>;
auto& captures = *new std::set<Graph*>;
auto& streams = *new std::set<Stream*>;
// Graphs whose last replay a GPU might still be running, with the streams that come after it.
auto& running = *new std::map<Graph*, std::set<cudaStream_t>>;
auto& log = *new std::string;
std::atomic<bool> tracing;
std::atomic<int64_t> device_ns;
thread_local int device_time_depth;
thread_local std::string last_reason;
thread_local cudaError_t last_failure;
constexpr size_t LARGE = 1 << 20;
constexpr size_t GAP = 1 << 20;  // so that an overrun does not land in the next allocation

int64_t now(clockid_t clock = CLOCK_MONOTONIC) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}
std::string text(const char* name, const char* otherwise) {
  return getenv(name) ? getenv(name) : otherwise;
}
std::vector<Model> models() {
  std::vector<Model> all;
  if (text("CUDA_VISIBLE_DEVICES", "all").empty()) return all;
  std::istringstream archs(text("SIMULATED_GPUS", "90 90"));
  for (int arch; archs >> arch;) {
    int shared_kib = arch == 90 || arch == 100 ? 227 : arch == 80 ? 163 : arch < 80 ? 64 : 99;
    all.push_back({arch, arch == 90 ? 132 : 108, shared_kib * 1024});
  }
  return all;
}
Stream* stream_of(cudaStream_t s) {
  return uintptr_t(s) > 2 ? reinterpret_cast<Stream*>(s) : nullptr;
}
Graph* capture_of(cudaStream_t s) { return stream_of(s) ? stream_of(s)->capture : nullptr; }
bool muted() { return current_op && (current_op->muted || current_op->opaque_launches); }

bool find(uintptr_t address, uintptr_t* begin, uintptr_t* end, int* owner) {
  std::lock_guard guard(lock);
  auto next = allocations.upper_bound(address);
  if (next == allocations.begin()) return false;
  auto& [start, allocation] = *--next;
  *begin = start;
  *end = start + allocation.bytes;
  *owner = allocation.owner;
  return address < *end;
}

bool reachable(uintptr_t address, uintptr_t* begin, uintptr_t* end) {
  int owner;
  return find(address, begin, end, &owner) && (owner == current_device || owner == PINNED);
}

cudaError_t run(const std::function<void()>& work) {
  try {
    DeviceTime timer;
    work();
    return cudaSuccess;
  } catch (const ptx::Unsupported& error) {
    return fail(cudaErrorNotSupported, std::string("beyond the simulator: ") + error.what());
  } catch (const std::exception& error) {
    return fail(cudaErrorLaunchFailure, error.what());
  }
}

cudaError_t announce(cudaStream_t stream, const std::string& name, bool traced) {
  if (stream_of(stream) && stream_of(stream)->device != current_device)
    return fail(cudaErrorInvalidResourceHandle, name + " is launched on another device's stream");
  if (Graph* graph = capture_of(stream)) {
    if (graph->broken) return fail(cudaErrorStreamCaptureInvalidated, "the capture has failed");
    graph->launches.push_back(name);
    trace("capture", name);
    if (stream != graph->origin) graph->unjoined.insert(stream);
  } else if (traced) {
    trace("launch", name);
  }
  return cudaSuccess;
}

}  // namespace

thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
thread_local Op* current_op = nullptr;

Settings& settings() {
  static auto& all = *new Settings{models(), text("SIMULATED_GPU_VALUES", "1") != "0"};
  return all;
}

cudaError_t fail(cudaError_t error, const std::string& why) {
  last_reason = "simulated GPU: " + why;
  return last_error = last_failure = error;
}

const char* describe(cudaError_t error) {
  return !error ? "no error" : error == last_failure ? last_reason.c_str() : "simulated GPU: error";
}

void trace(const char* kind, const std::string& name, uint64_t bytes, uint64_t flops,
           uint64_t instructions) {
  if (!tracing) return;
  std::lock_guard guard(lock);
  log += kind + ("\t" + name);
  for (uint64_t count : {bytes, flops, instructions}) log += "\t" + std::to_string(count);
  log += "\n";
}

DeviceTime::DeviceTime() : start(device_time_depth++ ? 0 : now(CLOCK_THREAD_CPUTIME_ID)) {}
DeviceTime::~DeviceTime() {
  if (!--device_time_depth) device_ns += now(CLOCK_THREAD_CPUTIME_ID) - start;
}

void attach_to_torch() {
  static bool tried = false;
  const char* library = getenv("SIMULATED_GPU_TORCH");
  if (std::exchange(tried, true) || !library) return;
  if (!dlopen(library, RTLD_NOW)) {
    fprintf(stderr, "simulated GPU: %s\n", dlerror());
    abort();
  }
}

cudaError_t allocate(void** address, size_t bytes, int owner) {
  if (auto error = forbid_during_capture("an allocation")) return error;
  *address = nullptr;
  if (!bytes) return cudaSuccess;
  // Computed values take real memory, and the host has less of it than a GPU.
  size_t most = size_t(settings().values ? 8 : 80) << 30;
  void* memory = MAP_FAILED;
  if (bytes_in_use(owner) + bytes <= most)
    memory = mmap(nullptr, bytes + GAP, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return fail(cudaErrorMemoryAllocation, "out of memory");
  if (settings().values && bytes <= 32 * LARGE) memset(memory, 0xFF, bytes);  // NaN in every dtype
  std::lock_guard guard(lock);
  allocations[uintptr_t(*address = memory)] = {bytes, owner};
  return cudaSuccess;
}

cudaError_t release(void* address) {
  if (auto error = forbid_during_capture("freeing memory")) return error;
  std::lock_guard guard(lock);
  auto found = allocations.find(uintptr_t(address));
  if (found == allocations.end())
    return address ? fail(cudaErrorInvalidValue, "bad free") : cudaSuccess;
  munmap(address, found->second.bytes + GAP);
  allocations.erase(found);
  running.clear();  // cudaFree waits for the device
  return cudaSuccess;
}

cudaError_t map(void* address, size_t bytes) {
  mprotect(address, bytes, PROT_READ | PROT_WRITE);
  std::lock_guard guard(lock);
  // Neighbouring pieces become one allocation, since a tensor may span them.
  uintptr_t begin = uintptr_t(address), end = begin + bytes, first, last;
  int owner;
  if (find(end, &first, &last, &owner) && allocations.erase(first)) end = last;
  if (find(begin - 1, &first, &last, &owner)) begin = first;
  allocations[begin] = {end - begin, current_device};
  return cudaSuccess;
}

cudaError_t unmap(void* address, size_t bytes) {
  std::lock_guard guard(lock);
  for (auto& [graph, _] : running)
    if (graph->destroyed)
      return fail(cudaErrorIllegalAddress, "memory is unmapped while a dead graph may still run");
  uintptr_t begin = uintptr_t(address), end = begin + bytes, first, last;
  int owner;
  if (!find(begin, &first, &last, &owner)) return fail(cudaErrorInvalidValue, "bad unmap");
  allocations.erase(first);
  if (first < begin) allocations[first] = {begin - first, owner};
  if (end < last) allocations[end] = {last - end, owner};
  madvise(address, bytes, MADV_DONTNEED);
  return cudaSuccess;
}

int owner_of(const void* address) {
  uintptr_t begin, end;
  int owner;
  return find(uintptr_t(address), &begin, &end, &owner) ? owner : PAGEABLE;
}

size_t bytes_in_use(int device) {
  std::lock_guard guard(lock);
  size_t total = 0;
  for (auto& [_, allocation] : allocations)
    total += allocation.owner == device ? allocation.bytes : 0;
  return total;
}

cudaError_t submit(cudaStream_t stream, std::function<void()> work) {
  if (muted()) return cudaSuccess;
  Graph* graph = capture_of(stream);
  if (!graph) return run(work);
  graph->work.push_back(std::move(work));
  return cudaSuccess;
}

cudaError_t launch_opaque(cudaStream_t stream) {
  static const std::string unknown = "a kernel outside any op";
  Op* outermost = current_op;
  while (outermost && outermost->outer) outermost = outermost->outer;
  if (current_op) ++current_op->opaque_launches;
  return announce(stream, outermost ? *outermost->name : unknown, true);
}

cudaError_t launch(const ptx::Kernel* kernel, const std::string& name, ptx::Dim grid,
                   ptx::Dim block, size_t shared, cudaStream_t stream, void** parameters,
                   const bool* unloaded) {
  if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535 ||
      !(block.x * block.y * block.z) || block.x * block.y * block.z > 1024)
    return fail(cudaErrorInvalidConfiguration, name + " has an impossible grid or block");
  if (shared + kernel->static_shared_bytes() >
      size_t(settings().devices[current_device].shared_per_block))
    return fail(cudaErrorInvalidValue, name + " needs more shared memory than this GPU has");
  if (auto error = announce(stream, name, !settings().values)) return error;
  if (!settings().values) return cudaSuccess;
  std::vector<std::string> values;
  for (size_t size : kernel->parameter_sizes())
    values.emplace_back(static_cast<char*>(parameters[values.size()]), size);
  return submit(stream, [=, captured = capture_of(stream) != nullptr] {
    if (unloaded && *unloaded) throw ptx::Fault(name + " is launched after its module's unloading");
    std::vector<const void*> pointers;
    for (auto& value : values) pointers.push_back(value.data());
    auto counts = kernel->launch(grid, block, shared, pointers.data(), reachable);
    uint64_t bytes = 32 * (counts.sectors_loaded + counts.sectors_stored);
    if (!captured) trace("launch", name, bytes, counts.tensor_flops, counts.instructions);
  });
}

cudaError_t copy(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  int source = owner_of(from), target = owner_of(to);
  const char* name = source < 0 ? "to the device" : target < 0 ? "to the host" : "on the device";
  if (Graph* graph = capture_of(stream))
    graph->launches.push_back(std::string("copy ") + name);
  else
    trace("copy", name, bytes);
  if (!bytes || (!settings().values && bytes > LARGE)) return cudaSuccess;
  if (muted() && target < 0) memset(to, 0, bytes);  // a count that only sizes further skipped work
  return submit(stream, [=] {
    if (owner_of(from) != source || owner_of(to) != target)
      throw ptx::Fault("a graph copies memory that has been freed");
    memmove(to, from, bytes);
  });
}

cudaError_t forbid_during_capture(const char* call) {
  if (capture_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  std::lock_guard guard(lock);
  for (Graph* graph : captures) {
    bool own = graph->thread == std::this_thread::get_id();
    if (own ? graph->mode != cudaStreamCaptureModeRelaxed
            : graph->mode == cudaStreamCaptureModeGlobal && capture_mode == graph->mode) {
      graph->broken = true;
      return fail(cudaErrorStreamCaptureUnsupported, call + std::string(" during a capture"));
    }
  }
  return cudaSuccess;
}

cudaError_t wait(const char* call, cudaStream_t stream) {
  if (Graph* graph = capture_of(stream)) {
    graph->broken = true;
    return fail(cudaErrorStreamCaptureUnsupported, call + std::string(" on a capturing stream"));
  }
  trace("wait", call);
  std::lock_guard guard(lock);
  std::erase_if(running, [=](auto& replay) { return replay.second.contains(stream); });
  return forbid_during_capture(call);
}

// This waits for every stream, so no capture's mode permits it, and no other thread's either.
cudaError_t wait_for_device() {
  std::lock_guard guard(lock);
  for (Graph* graph : captures) {
    if (stream_of(graph->origin)->device != current_device) continue;
    graph->broken = true;
    return fail(cudaErrorStreamCaptureUnsupported, "cudaDeviceSynchronize during a capture");
  }
  running.clear();
  return wait("cudaDeviceSynchronize", nullptr);
}

cudaStream_t new_stream() {
  std::lock_guard guard(lock);
  return reinterpret_cast<cudaStream_t>(*streams.insert(new Stream{current_device}).first);
}

cudaEvent_t new_event() { return reinterpret_cast<cudaEvent_t>(new Event); }

cudaError_t record(cudaEvent_t event, cudaStream_t stream) {
  *reinterpret_cast<Event*>(event) = {capture_of(stream), stream, true, now()};
  return cudaSuccess;
}

cudaError_t wait_for(cudaStream_t stream, cudaEvent_t handle) {
  auto* event = reinterpret_cast<Event*>(handle);
  Graph *own = capture_of(stream),
        *other = event->capture && event->capture->open ? event->capture : nullptr;
  if (!event->recorded) return cudaSuccess;
  std::lock_guard guard(lock);
  for (auto& [_, later] : running)
    if (later.contains(event->stream)) later.insert(stream);
  if (!own && !other) return cudaSuccess;
  if (own && own != other) {
    own->broken = true;
    return fail(cudaErrorStreamCaptureIsolation, "a capturing stream waits for uncaptured work");
  }
  if (!stream_of(stream)) {
    other->broken = true;
    return fail(cudaErrorStreamCaptureImplicit, "the default stream waits for a capturing stream");
  }
  stream_of(stream)->capture = other;
  if (other->unjoined.erase(event->stream) && stream != other->origin)
    other->unjoined.insert(stream);
  return cudaSuccess;
}

float milliseconds(cudaEvent_t from, cudaEvent_t to) {
  return (reinterpret_cast<Event*>(to)->time - reinterpret_cast<Event*>(from)->time) / 1e6;
}

cudaError_t begin_capture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  static std::atomic<unsigned long long> ids;
  if (!stream_of(stream) || capture_of(stream))
    return fail(cudaErrorIllegalState, "this stream cannot begin a capture");
  std::lock_guard guard(lock);
  captures.insert(stream_of(stream)->capture =
                      new Graph{++ids, mode, std::this_thread::get_id(), stream});
  return cudaSuccess;
}

cudaError_t end_capture(cudaStream_t stream, cudaGraph_t* result) {
  Graph* graph = capture_of(stream);
  if (!graph || graph->origin != stream)
    return fail(cudaErrorIllegalState, "no capture began here");
  std::lock_guard guard(lock);
  captures.erase(graph);
  graph->open = false;
  for (Stream* member : streams)
    if (member->capture == graph) member->capture = nullptr;
  *result = nullptr;
  if (graph->broken) return fail(cudaErrorStreamCaptureInvalidated, "the capture has failed");
  if (!graph->unjoined.empty())
    return fail(cudaErrorStreamCaptureUnjoined, "a stream never rejoined");
  *result = reinterpret_cast<cudaGraph_t>(graph);
  return cudaSuccess;
}

cudaStreamCaptureStatus capture_status(cudaStream_t stream, unsigned long long* id,
                                       cudaGraph_t* handle) {
  Graph* graph = capture_of(stream);
  if (!graph) return cudaStreamCaptureStatusNone;
  if (id) *id = graph->id;
  if (handle) *handle = reinterpret_cast<cudaGraph_t>(graph);
  return graph->broken ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
}

size_t captured(cudaStream_t stream) {
  return capture_of(stream) ? capture_of(stream)->work.size() : 0;
}

void uncapture(cudaStream_t stream, size_t from) {
  if (Graph* graph = capture_of(stream)) graph->work.resize(from);
}

size_t graph_size(cudaGraph_t graph) { return reinterpret_cast<Graph*>(graph)->launches.size(); }

cudaError_t replay(cudaGraph_t handle, cudaStream_t stream) {
  if (capture_of(stream))
    return fail(cudaErrorStreamCaptureUnsupported, "a replay during a capture");
  auto* graph = reinterpret_cast<Graph*>(handle);
  trace("replay", "graph");
  {
    std::lock_guard guard(lock);
    running[graph] = {stream};
  }
  return run([=] {
    for (auto& name : graph->launches) trace("node", name);
    for (auto& work : graph->work) work();
  });
}

cudaError_t destroy(cudaGraph_t handle) {
  reinterpret_cast<Graph*>(handle)->destroyed = true;
  return forbid_during_capture("destroying a graph");
}

}  // namespace sim

extern "C" {
double simulated_gpu_device_seconds() { return sim::device_ns / 1e9; }
int simulated_gpu_set_values(int on) { return std::exchange(sim::settings().values, on); }
void simulated_gpu_begin_trace() {
  std::lock_guard guard(sim::lock);
  sim::log.clear();
  sim::tracing = true;
}
const char* simulated_gpu_end_trace() {
  sim::tracing = false;
  return sim::log.c_str();
}
}
