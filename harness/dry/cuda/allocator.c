// Torch's allocator hands out and reuses memory without calling CUDA. It does tell
// c10::reportMemoryUsageToProfiler each time, so this stands in for that function.
#include "dry.h"
#include <dlfcn.h>

#define REPORT "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"
#define TYPE_CUDA 1

// `harness dry-run` reads these. Torch keeps them too, but trainers reset its statistics.
struct Peak {
  size_t allocated, reserved;
} dry_peaks[MOST_CARDS];

// A negative size is a free. The device is a c10::Device: a byte for its type, one for its index.
void report(void *address, int64_t bytes, size_t allocated, size_t reserved, uint16_t device)
    __asm__(REPORT);

void report(void *address, int64_t bytes, size_t allocated, size_t reserved, uint16_t device) {
  static __typeof__(report) *torchs_own;
  if (!torchs_own) torchs_own = dlsym(dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD), REPORT);
  if ((device & 0xff) == TYPE_CUDA) {
    // A kernel's result must not read as the tensor that lay there before.
    if (bytes < 0) forget(address, -bytes);
    struct Peak *peak = &dry_peaks[(device >> 8) % MOST_CARDS];
    if (peak->allocated < allocated) peak->allocated = allocated;
    if (peak->reserved < reserved) peak->reserved = reserved;
  }
  torchs_own(address, bytes, allocated, reserved, device);
}
