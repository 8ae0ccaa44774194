// NVML, through which torch counts cards and trainers log their memory. It hides any real card.
// No wheel has its header. A handle is a card's index plus one, and sensors are not supported.
#include "dry.h"

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3 };

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlInitWithFlags(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(void) { return "not supported on the dry GPU"; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) GIVES(version, CUDA_VERSION)
int nvmlDeviceGetCount_v2(unsigned *count) GIVES(count, installed_cards())

int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t *handle) {
  *handle = index + 1;
  return index < (unsigned)installed_cards() ? SUCCESS : INVALID_ARGUMENT;
}

// card.c puts the handle in the last byte of a UUID, and in the bus of a PCI address.
int nvmlDeviceGetHandleByUUID(const char *uuid, intptr_t *handle)
    GIVES(handle, strtol(strrchr(uuid, '-') ? strrchr(uuid, '-') + 1 : uuid, NULL, 16))
int nvmlDeviceGetHandleByPciBusId_v2(const char *address, intptr_t *handle)
    GIVES(handle, strtol(strchr(address, ':') ? strchr(address, ':') + 1 : address, NULL, 16))

int nvmlDeviceGetName(intptr_t handle, char *name, unsigned length) {
  snprintf(name, length, "%s", card()->name);
  return SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(intptr_t handle, int *major, int *minor) {
  *major = card()->major;
  *minor = card()->minor;
  return SUCCESS;
}

typedef struct {
  uint64_t total, free, used;
} Memory;

int nvmlDeviceGetMemoryInfo(intptr_t handle, Memory *memory) {
  if (handle < 1 || handle > installed_cards()) return INVALID_ARGUMENT;
  size_t used = used_bytes(handle - 1);
  *memory = (Memory){card()->bytes, card()->bytes - used, used};
  return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses(intptr_t handle, unsigned *count) GIVES(count, 0)
int nvmlDeviceGetComputeRunningProcesses_v3(intptr_t handle, unsigned *count) GIVES(count, 0)
int nvmlDeviceGetGpuFabricInfoV(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }
