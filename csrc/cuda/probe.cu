// A driver older than the runtime, or a GPU that this build has no code for, should be found out
// before the first real launch, when falling back is still possible.
#include "launch.cuh"

namespace fastformer {
namespace {

__global__ void nothing() {}

}  // namespace

std::string probe(int device) {
  try {
    require_loadable(device, nothing);
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

}  // namespace fastformer
