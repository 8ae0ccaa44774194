// Each card's memory. It is address space on the host, whose pages cost nothing until written.
#include "dry.h"
#include <stdatomic.h>
#include <sys/mman.h>

// The CUDA context, which torch's statistics leave out. Assumed; docs/dry-run.md states it.
#define CONTEXT_BYTES ((size_t)600 << 20)
#define PAGE_BYTES ((size_t)2 << 20)

static _Atomic size_t used[MOST_CARDS];
static Ranges allocations = {.lock = PTHREAD_MUTEX_INITIALIZER};  // owned by a card
static Ranges pinned = {.lock = PTHREAD_MUTEX_INITIALIZER};

size_t used_bytes(int index) { return CONTEXT_BYTES + used[index]; }

bool on_device(const void *address) {
  Range found;
  return find_range(&allocations, address, 1, &found);
}

static bool claim(int index, size_t bytes) {
  if (bytes > card()->bytes) return false;
  if (CONTEXT_BYTES + (used[index] += bytes) <= card()->bytes) return true;
  used[index] -= bytes;
  return false;
}

static void *map(Ranges *ranges, size_t bytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (start == MAP_FAILED) {
    perror("The dry GPU cannot reserve address space; check ulimit -v and vm.overcommit_memory");
    abort();  // an error would read as the card's being full
  }
  madvise(start, bytes, MADV_NOHUGEPAGE);  // or one value written would cost 2 MiB
  madvise(start, bytes, MADV_DONTDUMP);
  add_range(ranges, (Range){start, start + bytes, current_card()});
  return start;
}

// Gives the range, which is empty if there was none.
static Range unmap(Ranges *ranges, void *start) {
  Range found = {0};
  if (start && take_range(ranges, start, 1, &found)) {
    forget(start, found.end - found.start);
    munmap(start, found.end - found.start);
  }
  return found;
}

cudaError_t cudaMalloc(void **address, size_t bytes) {
  open_context();
  if (!claim(current_card(), bytes)) return fail(cudaErrorMemoryAllocation);
  *address = bytes ? map(&allocations, bytes) : NULL;
  return cudaSuccess;
}

cudaError_t cudaFreeAsync(void *address, cudaStream_t stream) {
  open_context();
  Range freed = unmap(&allocations, address);
  used[freed.owner] -= freed.end - freed.start;
  return cudaSuccess;
}

cudaError_t cudaFree(void *address) { return cudaFreeAsync(address, 0) ?: drain(); }

cudaError_t cudaMallocAsync(void **address, size_t bytes, cudaStream_t stream) {
  return cudaMalloc(address, bytes);
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  *total = card()->bytes;
  *free = *total - used_bytes(current_card());
  return cudaSuccess;
}

// Expandable segments reserve addresses once, and take the card's memory in pieces. A piece's
// handle is its size with the card's index in the low bits.

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t bytes, size_t alignment,
                             CUdeviceptr wanted, unsigned long long flags) {
  *address = (CUdeviceptr)map(&allocations, bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
  unmap(&allocations, (void *)address);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
  if (!claim(properties->location.id, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = bytes + properties->location.id;
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  used[handle % PAGE_BYTES] -= handle - handle % PAGE_BYTES;
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
  *bytes = PAGE_BYTES;
  return CUDA_SUCCESS;
}

// Pinned memory on the host.

cudaError_t cudaHostAlloc(void **address, size_t bytes, unsigned flags) {
  *address = bytes ? map(&pinned, bytes) : NULL;
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void **address, size_t bytes) {
  return cudaHostAlloc(address, bytes, 0);
}

cudaError_t cudaFreeHost(void *address) {
  unmap(&pinned, address);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void *address, size_t bytes, unsigned flags) {
  add_range(&pinned, (Range){address, (char *)address + bytes, current_card()});
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *address) {
  Range found;
  take_range(&pinned, address, 1, &found);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *out, const void *address) {
  Range found = {0};
  enum cudaMemoryType type = cudaMemoryTypeUnregistered;
  if (find_range(&allocations, address, 1, &found)) type = cudaMemoryTypeDevice;
  if (find_range(&pinned, address, 1, &found)) type = cudaMemoryTypeHost;
  *out = (struct cudaPointerAttributes){.type = type, .device = found.owner};
  return cudaSuccess;
}

// Triton asks this of each argument, to refuse a tensor that is on the host.
CUresult cuPointerGetAttribute(void *out, CUpointer_attribute which, CUdeviceptr address) {
  Range found;
  if (!on_device((void *)address) && !find_range(&pinned, (void *)address, 1, &found))
    return CUDA_ERROR_INVALID_VALUE;
  if (which == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *(CUdeviceptr *)out = address;
  return CUDA_SUCCESS;
}
