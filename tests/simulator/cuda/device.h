// The simulated device: its memory, streams and graphs. Work runs at once, on the calling thread.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <string>
#include <vector>

#include "../ptx/ptx.h"

namespace sim {

struct Model {
  int arch, processors, shared_per_block;
};
struct Settings {
  std::vector<Model> devices;
  bool values;  // false: floating-point work is counted and not done
};
Settings& settings();

extern thread_local int current_device;
extern thread_local cudaError_t last_error;
extern thread_local cudaStreamCaptureMode capture_mode;

cudaError_t fail(cudaError_t error, const std::string& why);
const char* describe(cudaError_t error);

// One line of the trace. control.py lists the kinds.
void trace(const char* kind, const std::string& name, uint64_t bytes = 0, uint64_t flops = 0,
           uint64_t instructions = 0);
// Time that a GPU would have spent, not the host.
struct DeviceTime {
  DeviceTime();
  ~DeviceTime();
  int64_t start;
};

// Gives torch's ops their values. The first allocation on the device does it.
void attach_to_torch();

constexpr int PINNED = -1, PAGEABLE = -2;
cudaError_t allocate(void** address, size_t bytes, int owner);
cudaError_t release(void* address);
// Expandable segments map memory into addresses that they have reserved. Unmapping does not wait.
cudaError_t map(void* address, size_t bytes);
cudaError_t unmap(void* address, size_t bytes);
int owner_of(const void* address);  // a device, PINNED or PAGEABLE
size_t bytes_in_use(int device);

// One of torch's ops, while its CUDA implementation runs.
struct Op {
  const std::string* name;
  Op* outer;
  bool muted;  // it feeds on results that were never computed
  int opaque_launches = 0;
};
extern thread_local Op* current_op;

// Run `work` now, or add it to the graph that the stream is capturing.
cudaError_t submit(cudaStream_t stream, std::function<void()> work);
// A kernel that comes without PTX. Its op computes the values on the CPU instead.
cudaError_t launch_opaque(cudaStream_t stream);
cudaError_t launch(const ptx::Kernel* kernel, const std::string& name, ptx::Dim grid,
                   ptx::Dim block, size_t shared, cudaStream_t stream, void** parameters,
                   const bool* unloaded = nullptr);  // set once the kernel's module is gone
cudaError_t copy(void* to, const void* from, size_t bytes, cudaStream_t stream);
cudaError_t wait(const char* call, cudaStream_t stream);
cudaError_t wait_for_device();
cudaError_t forbid_during_capture(const char* call);

cudaStream_t new_stream();
cudaEvent_t new_event();
cudaError_t record(cudaEvent_t event, cudaStream_t stream);
cudaError_t wait_for(cudaStream_t stream, cudaEvent_t event);
float milliseconds(cudaEvent_t from, cudaEvent_t to);

cudaError_t begin_capture(cudaStream_t stream, cudaStreamCaptureMode mode);
cudaError_t end_capture(cudaStream_t stream, cudaGraph_t* graph);
cudaStreamCaptureStatus capture_status(cudaStream_t stream, unsigned long long* id = nullptr,
                                       cudaGraph_t* graph = nullptr);
size_t captured(cudaStream_t stream);
void uncapture(cudaStream_t stream, size_t from);
size_t graph_size(cudaGraph_t graph);
cudaError_t replay(cudaGraph_t graph, cudaStream_t stream);
cudaError_t destroy(cudaGraph_t graph);

}  // namespace sim
