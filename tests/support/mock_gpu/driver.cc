// Stands in for libamdhip64 and libcuda. Device memory is host memory, each call completes at
// once, and kernels are logged instead of run. MOCK_CHIPS names the cards, with commas between.
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

namespace {

enum { INVALID_VALUE = 1, NO_DEVICE = 100, INVALID_DEVICE = 101, NOT_FOUND = 500 };
struct Kernel { std::string name; int device; };

std::mutex lock;
std::string lines;
std::map<std::string, std::string> argument_sizes;
int next_failure, sms = 132, cuda_version = 13000;
std::map<size_t, int> green_streams;  // Their counts of SMs.
thread_local std::vector<int> current{0};

std::vector<std::string> chips() {
  std::vector<std::string> found;
  std::istringstream names(getenv("MOCK_CHIPS"));
  for (std::string name; getline(names, name, ',');) found.push_back(name);
  return found;
}

template <class... Values> int note(Values... values) {
  std::ostringstream line;
  ((line << values << ' '), ...);
  std::lock_guard guard(lock);
  lines += line.str() + '\n';
  return 0;
}

int launch(Kernel* kernel, const unsigned* sizes, unsigned shared, size_t stream, int pdl, void** arguments) {
  if (int code = next_failure) return next_failure = 0, code;
  if (kernel->device != current.back()) return INVALID_DEVICE;
  std::string values;
  for (char size : argument_sizes.at(kernel->name)) {
    uint64_t value = 0;
    memcpy(&value, *arguments++, size - '0');
    values += std::to_string(value) + ' ';
  }
  return note("launch", kernel->name, stream, sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5], shared, pdl, values);
}

template <class T> int fill(T* to, T pattern, size_t count, size_t stream) {
  for (size_t i = 0; i < count; ++i) to[i] = pattern;
  return note("fill", size_t(to), +pattern, sizeof(T) * count, stream);
}

template <class T, class U> int give(T* result, U value) { return *result = T(value), 0; }

}  // namespace

#define IDLE(name) int name() { return 0; }

extern "C" {

const char* mock_take_log() {
  static std::string taken;
  std::lock_guard guard(lock);
  return (taken = std::move(lines)).c_str();
}
void mock_describe(const char* kernel, const char* sizes) { argument_sizes[kernel] = sizes; }
void mock_fail_next_launch(int code) { next_failure = code; }
void mock_set_sms(int count) { sms = count; }
void mock_make_green(size_t stream, int count) { green_streams[stream] = count; }
void mock_set_cuda_version(int version) { cuda_version = version; }

int hipInit(unsigned) { return chips().empty() ? NO_DEVICE : 0; }
const char* hipGetErrorName(int code) { return code == INVALID_VALUE ? "hipErrorInvalidValue" : "hipErrorUnknown"; }
int hipGetDeviceCount(int* count) { return give(count, chips().size()); }
int hipGetDevice(int* device) { return give(device, current.back()); }
int hipSetDevice(unsigned device) { return device < chips().size() ? give(&current.back(), device) : INVALID_DEVICE; }
int hipGetDevicePropertiesR0600(char* properties, int device) {
  memset(properties, 0, 1472);
  return strcpy(properties + 1160, chips().at(device).c_str()), 0;
}
int hipThreadExchangeStreamCaptureMode(int* mode) {
  static thread_local int own;
  return std::swap(own, *mode), note("capture_mode", own);
}
int hipMalloc(void** address, size_t size) { return give(address, memset(aligned_alloc(256, size / 256 * 256 + 256), 0xa5, size)); }
int hipStreamCreateWithFlags(size_t* stream, unsigned flags) { return give(stream, 1000 + flags); }
int hipStreamSynchronize(size_t stream) { return note("wait", stream); }
int hipDeviceSynchronize() { return note("wait", "device"); }
int hipMemcpy(void* to, void* from, size_t size, int kind) { return kind == 4 ? (memcpy(to, from, size), 0) : INVALID_VALUE; }
int hipMemcpyAsync(void* to, void* from, size_t size, unsigned kind, size_t stream) {
  return kind > 4 ? INVALID_VALUE : (memcpy(to, from, size), note("copy", size_t(to), size_t(from), size, stream));
}
int hipMemsetD8Async(uint8_t* to, uint8_t pattern, size_t count, size_t stream) { return fill(to, pattern, count, stream); }
int hipMemsetD16Async(uint16_t* to, uint16_t pattern, size_t count, size_t stream) { return fill(to, pattern, count, stream); }
int hipMemsetD32Async(uint32_t* to, uint32_t pattern, size_t count, size_t stream) { return fill(to, pattern, count, stream); }
int hipModuleLoadData(size_t* module, const char* image) {
  uint16_t machine;
  memcpy(&machine, image + 18, 2);
  return machine == 224 ? give(module, 1 + current.back()) : INVALID_VALUE;  // EM_AMDGPU
}
int hipModuleGetFunction(Kernel** kernel, size_t module, const char* name) {
  return argument_sizes.count(name) ? give(kernel, new Kernel{name, int(module - 1)}) : NOT_FOUND;
}
int hipModuleLaunchKernel(Kernel* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x, unsigned y, unsigned z,
                          unsigned shared, size_t stream, void** arguments, void** extra) {
  unsigned sizes[] = {grid_x, grid_y, grid_z, x, y, z};
  return extra ? INVALID_VALUE : launch(kernel, sizes, shared, stream, 0, arguments);
}

// The rest of HIP is for IREE's driver.
const char* hipGetErrorString(int code) { return hipGetErrorName(code); }
int hipDeviceGet(int* device, unsigned number) { return number < chips().size() ? give(device, number) : INVALID_DEVICE; }
int hipDeviceGetName(char* name, int, int) { return strcpy(name, "mock"), 0; }
int hipDeviceGetUuid(char* uuid, int device) { return memset(uuid, device, 16), 0; }
int hipDeviceGetAttribute(int* value, int which, int) {  // The limits of a block, and the SMs.
  return give(value, which >= 26 && which <= 28 ? 1024 : which == 74 ? 65536 : which == 63 ? sms : 0);
}
int hipDevicePrimaryCtxRetain(size_t* context, int device) { return give(context, 1 + device); }
int hipCtxGetCurrent(size_t* context) { return give(context, 1 + current.back()); }
int hipCtxSetCurrent(size_t context) { return give(&current.back(), context ? context - 1 : 0); }
int hipCtxPushCurrent(size_t context) { return current.push_back(context - 1), 0; }
int hipCtxPopCurrent(size_t*) { return current.pop_back(), 0; }
int hipHostMalloc(void** address, size_t size, unsigned) { return hipMalloc(address, size); }
int hipHostGetDevicePointer(void** address, void* host, unsigned) { return give(address, host); }
int hipEventCreateWithFlags(size_t* event, unsigned) { return give(event, 1); }
int hipFuncGetAttribute(int* value, int, Kernel*) { return give(value, 0); }
int hipModuleLoadDataEx(size_t* module, const char* image) { return hipModuleLoadData(module, image); }
int hipLaunchHostFunc(size_t, void (*function)(void*), void* data) { return function(data), 0; }
IDLE(hipDeviceCanAccessPeer) IDLE(hipDeviceEnablePeerAccess) IDLE(hipDevicePrimaryCtxRelease) IDLE(hipEventCreate)
IDLE(hipEventDestroy) IDLE(hipEventElapsedTime) IDLE(hipEventQuery) IDLE(hipEventRecord) IDLE(hipEventSynchronize)
IDLE(hipFree) IDLE(hipFreeAsync) IDLE(hipFuncSetAttribute) IDLE(hipGetLastError) IDLE(hipGraphAddEmptyNode)
IDLE(hipGraphAddEventRecordNode) IDLE(hipGraphAddKernelNode) IDLE(hipGraphAddMemsetNode) IDLE(hipGraphCreate)
IDLE(hipGraphDestroy) IDLE(hipGraphExecDestroy) IDLE(hipGraphInstantiate) IDLE(hipGraphLaunch) IDLE(hipHostFree)
IDLE(hipHostRegister) IDLE(hipHostUnregister) IDLE(hipLaunchKernel)
IDLE(hipMallocAsync) IDLE(hipMallocFromPoolAsync) IDLE(hipMallocManaged) IDLE(hipMemcpyHtoDAsync) IDLE(hipMemPoolCreate)
IDLE(hipMemPoolDestroy) IDLE(hipMemPoolGetAttribute) IDLE(hipMemPoolSetAttribute) IDLE(hipMemPoolTrimTo)
IDLE(hipMemPrefetchAsync) IDLE(hipMemset) IDLE(hipMemsetAsync) IDLE(hipModuleGetGlobal) IDLE(hipModuleUnload)
IDLE(hipStreamDestroy) IDLE(hipStreamWaitEvent)

// CUDA's driver, as far as the stream's replay uses it.
int cuInit(unsigned flags) { return hipInit(flags); }
int cuDriverGetVersion(int* version) { return give(version, cuda_version); }
int cuGetErrorName(int, const char** name) { return give(name, "CUDA_ERROR_UNKNOWN"); }
int cuDeviceGet(int* device, unsigned number) { return hipDeviceGet(device, number); }
int cuDeviceGetAttribute(int* value, int which, int device) {
  int chip = stoi(chips().at(device).substr(strlen("sm_")));
  return which == 75 ? give(value, chip / 10) : which == 76 ? give(value, chip % 10) : which == 16 ? give(value, sms) : INVALID_VALUE;
}
int cuDevicePrimaryCtxRetain(size_t* context, int device) { return hipDevicePrimaryCtxRetain(context, device); }
int cuCtxGetDevice(int* device) { return hipGetDevice(device); }
int cuCtxGetCurrent(size_t* context) { return hipCtxGetCurrent(context); }
int cuCtxPushCurrent_v2(size_t context) { return hipCtxPushCurrent(context); }
int cuCtxPopCurrent_v2(size_t* context) { return hipCtxPopCurrent(context); }
int cuCtxSynchronize() { return hipDeviceSynchronize(); }
int cuThreadExchangeStreamCaptureMode(int* mode) { return hipThreadExchangeStreamCaptureMode(mode); }
int cuMemAlloc_v2(void** address, size_t size) { return hipMalloc(address, size); }
int cuStreamCreate(size_t* stream, unsigned flags) { return hipStreamCreateWithFlags(stream, flags); }
int cuStreamGetGreenCtx(size_t stream, int** green) { return give(green, green_streams.count(stream) ? &green_streams[stream] : nullptr); }
int cuGreenCtxGetDevResource(int* green, unsigned* resource, int type) {
  memset(resource, 0, 144);
  return type == 1 ? give(resource + 24, *green) : INVALID_VALUE;
}
int cuStreamSynchronize(size_t stream) { return hipStreamSynchronize(stream); }
int cuMemcpy(void* to, void* from, size_t size) { return hipMemcpy(to, from, size, 4); }
int cuMemcpyAsync(void* to, void* from, size_t size, size_t stream) { return hipMemcpyAsync(to, from, size, 4, stream); }
int cuMemsetD8Async(uint8_t* to, uint8_t pattern, size_t count, size_t stream) { return fill(to, pattern, count, stream); }
int cuMemsetD16Async(uint16_t* to, uint16_t pattern, size_t count, size_t stream) { return fill(to, pattern, count, stream); }
int cuMemsetD32Async(uint32_t* to, uint32_t pattern, size_t count, size_t stream) { return fill(to, pattern, count, stream); }
int cuModuleLoadData(size_t* module, const char*) { return give(module, 1 + current.back()); }
int cuModuleGetFunction(Kernel** kernel, size_t module, const char* name) { return hipModuleGetFunction(kernel, module, name); }
int cuFuncSetAttribute(Kernel* kernel, int which, int value) { return note("attribute", kernel->name, which, value); }
IDLE(cuStreamDestroy_v2)

struct LaunchConfig { unsigned sizes[6], shared; size_t stream; unsigned* attributes; unsigned count; };
int cuLaunchKernelEx(LaunchConfig* config, Kernel* kernel, void** arguments, void** extra) {
  bool pdl = config->count == 1 && config->attributes[0] == 6 && config->attributes[2] == 1;
  if (extra || config->count != pdl) return INVALID_VALUE;
  return launch(kernel, config->sizes, config->shared, config->stream, pdl, arguments);
}

}  // extern "C"
