// The cards: what they report of themselves, which one a thread uses, and its last error.
#include "dry.h"
#include <dlfcn.h>

static Card the_card;
static bool has_context[MOST_CARDS];
static __thread int current;
static __thread cudaError_t last_error;

// ../environment.py writes these variables from a device file.
__attribute__((constructor)) static void read_card(void) {
  Card *c = &the_card;
  snprintf(c->name, sizeof c->name, "%s", getenv("HARNESS_DRY_GPU") ?: "");
  sscanf(getenv("HARNESS_DRY_CARD") ?: "", "%d.%d %zu %d %d %d", &c->major, &c->minor, &c->bytes,
         &c->processors, &c->clock_khz, &c->memory_clock_khz);
}

const Card *card(void) { return &the_card; }

int installed_cards(void) {
  int count = atoi(getenv("HARNESS_DRY_COUNT") ?: "1");
  return count < MOST_CARDS ? count : MOST_CARDS;
}

// The cards are alike, so only the number of those named matters.
static int visible_cards(void) {
  const char *names = getenv("CUDA_VISIBLE_DEVICES");
  if (!names) return installed_cards();
  int count = *names && *names != '-';
  for (; count && *names; names++) count += names[0] == ',' && names[1];
  return count < installed_cards() ? count : installed_cards();
}

int current_card(void) { return current; }
void open_context(void) { has_context[current] = true; }
cudaError_t fail(cudaError_t error) { return last_error = error; }
cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

cudaError_t cudaGetDeviceCount(int *count) {
  return (*count = visible_cards()) ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaSetDevice(int index) {
  if (index < 0 || index >= visible_cards()) return fail(cudaErrorInvalidDevice);
  current = index;
  open_context();
  return cudaSuccess;
}

// The limits of a multiprocessor, from the CUDA programming guide's table of compute capabilities.
static bool is_large(void) { return the_card.major >= 9 && the_card.major <= 11; }

static int shared_bytes(void) {
  if (the_card.major < 8) return (the_card.minor ? 64 : 96) << 10;
  return (is_large() ? 228 : the_card.major == 8 && !the_card.minor ? 164 : 100) << 10;
}

static int resident_threads(void) {
  return is_large() || (the_card.major <= 8 && !the_card.minor) ? 2048
         : the_card.major < 8                                   ? 1024
                                                                : 1536;
}

// The runtime and the driver number their attributes alike.
static int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return the_card.major;
    case cudaDevAttrComputeCapabilityMinor: return the_card.minor;
    case cudaDevAttrMultiProcessorCount: return the_card.processors;
    case cudaDevAttrClockRate: return the_card.clock_khz;
    case cudaDevAttrMemoryClockRate: return the_card.memory_clock_khz;
    case cudaDevAttrGlobalMemoryBusWidth: return 4096;  // the memory's clock is given for this
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return resident_threads();
    case cudaDevAttrMaxBlocksPerMultiprocessor: return resident_threads() / 64;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return shared_bytes();
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return shared_bytes() - 1024 * (the_card.major > 7);
    case cudaDevAttrUnifiedAddressing:
    case cudaDevAttrCooperativeLaunch:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return 1;
    default: return 0;
  }
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int index) {
  *properties = (struct cudaDeviceProp){
      .uuid.bytes[15] = index + 1,
      .pciBusID = index + 1,
      .major = the_card.major,
      .minor = the_card.minor,
      .totalGlobalMem = the_card.bytes,
      .multiProcessorCount = the_card.processors,
      .memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth),
      .l2CacheSize = attribute(cudaDevAttrL2CacheSize),
      .warpSize = attribute(cudaDevAttrWarpSize),
      .maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock),
      .maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
      .maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor),
      .regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock),
      .regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor),
      .sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock),
      .sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
      .sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
      .unifiedAddressing = 1,
  };
  strcpy(properties->name, the_card.name);
  for (int axis = 0; axis < 3; axis++) {
    properties->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    properties->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int *index) GIVES(index, current)
cudaError_t cudaDriverGetVersion(int *version) GIVES(version, CUDA_VERSION)
cudaError_t cudaRuntimeGetVersion(int *version) GIVES(version, CUDART_VERSION)
cudaError_t cudaDeviceCanAccessPeer(int *can, int index, int peer) GIVES(can, 1)
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int index)
    GIVES(value, attribute(which))
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice index)
    GIVES(value, attribute(which))
CUresult cuDriverGetVersion(int *version) GIVES(version, CUDA_VERSION)
CUresult cuDeviceGetCount(int *count) GIVES(count, visible_cards())
CUresult cuDeviceGet(CUdevice *device, int index) GIVES(device, index)
CUresult cuCtxGetDevice(CUdevice *device) GIVES(device, current)
CUresult cuCtxGetCurrent(CUcontext *context) GIVES(context, (CUcontext)&has_context[current])
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice index)
    GIVES(context, (CUcontext)&has_context[index])
CUresult cuGetErrorString(CUresult error, const char **text) GIVES(text, "error on the dry GPU")
CUresult cuGetErrorName(CUresult error, const char **text) GIVES(text, "CUDA_ERROR")

CUresult cuDevicePrimaryCtxGetState(CUdevice index, unsigned *flags, int *active) {
  *flags = 0;
  *active = has_context[index];
  return CUDA_SUCCESS;
}

// A library with a CUDA runtime of its own, such as cuDNN, asks for the driver's private tables.
CUresult cuGetExportTable(const void **table, const CUuuid *id) { return CUDA_ERROR_NOT_FOUND; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *result) {
  char second_version[256];
  snprintf(second_version, sizeof second_version, "%s_v2", name);
  *function = dlsym(RTLD_DEFAULT, name) ?: dlsym(RTLD_DEFAULT, second_version);
  if (result)
    *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}
