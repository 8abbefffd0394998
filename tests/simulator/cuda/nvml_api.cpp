// A library of its own. With expandable segments, torch asks it whether the GPU is on a fabric.
extern "C" {

constexpr int kSuccess = 0, kNotSupported = 3;

int nvmlInit_v2() { return kSuccess; }
int nvmlDeviceGetHandleByPciBusId_v2(const char*, void** device) {
  static int only;
  *device = &only;
  return kSuccess;
}
int nvmlDeviceGetGpuFabricInfoV() { return kSuccess; }  // the caller's "no fabric" stays as it is
int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNotSupported; }
int nvmlDeviceGetComputeRunningProcesses() { return kNotSupported; }
int nvmlSystemGetCudaDriverVersion_v2() { return kNotSupported; }

}  // extern "C"
