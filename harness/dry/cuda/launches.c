// Kernels and cuBLAS. A launch is refused if a card would refuse its grid, and otherwise queued.
#include "dry.h"

#define HANDLE ((void *)&handle)  // for whatever must only not be null
#define REGISTERS 32
#define MOST_THREADS 1024

static char handle;

static bool launchable(dim3 grid, dim3 block) {
  size_t threads = (size_t)block.x * block.y * block.z;
  return grid.x && grid.y && grid.z && grid.x <= INT32_MAX && grid.y <= 65535 && grid.z <= 65535 &&
         threads && threads <= MOST_THREADS && block.z <= 64;
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  return launchable(grid, block) ? enqueue(stream, "kernel") : fail(cudaErrorInvalidConfiguration);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *launch, const void *kernel,
                                void **arguments) {
  return cudaLaunchKernel(kernel, launch->gridDim, launch->blockDim, arguments, 0, launch->stream);
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned x, unsigned y, unsigned z, unsigned shared_bytes, CUstream stream,
                        void **arguments, void **extra) {
  bool valid = launchable((dim3){grid_x, grid_y, grid_z}, (dim3){x, y, z});
  return valid ? enqueue(stream, "kernel") : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction kernel, void **arguments,
                          void **extra) {
  return cuLaunchKernel(kernel, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY,
                        c->blockDimZ, c->sharedMemBytes, c->hStream, arguments, extra);
}

// What nvcc makes of `kernel<<<grid, block>>>(...)`, and of a library's list of kernels.

static __thread dim3 pushed_grid, pushed_block;
static __thread void *pushed_stream;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void *stream) {
  pushed_grid = grid;
  pushed_block = block;
  pushed_stream = stream;
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes,
                                       void **stream) {
  *stream = pushed_stream;
  *grid = pushed_grid;
  *block = pushed_block;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, void **arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

cudaError_t __cudaGetKernel(void **kernel, const void *function) GIVES(kernel, HANDLE)
void **__cudaRegisterFatBinary(void *binary) { return HANDLE; }
void __cudaRegisterFatBinaryEnd(void) {}
void __cudaUnregisterFatBinary(void) {}
void __cudaRegisterFunction(void) {}
void __cudaRegisterVar(void) {}
char __cudaInitModule(void) { return 1; }

// What launchers ask of a kernel before they choose its grid.

CUresult cuModuleLoad(CUmodule *module, const char *path) GIVES(module, HANDLE)
CUresult cuModuleLoadData(CUmodule *module, const void *image) GIVES(module, HANDLE)
CUresult cuModuleGetFunction(CUfunction *kernel, CUmodule module, const char *name)
    GIVES(kernel, HANDLE)
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction kernel)
    GIVES(value, which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MOST_THREADS
                 : which == CU_FUNC_ATTRIBUTE_NUM_REGS            ? REGISTERS
                                                                  : 0)
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction kernel, int threads,
                                                     size_t shared_bytes) GIVES(blocks, 2)
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *kernel,
                                                          int threads, size_t shared_bytes)
    GIVES(blocks, 2)
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel,
                                                                   int threads, size_t shared_bytes,
                                                                   unsigned flags) GIVES(blocks, 2)

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
  int version = 10 * card()->major + card()->minor;
  *attributes = (struct cudaFuncAttributes){.ptxVersion = version,
                                            .binaryVersion = version,
                                            .maxThreadsPerBlock = MOST_THREADS,
                                            .numRegs = REGISTERS};
  return cudaSuccess;
}

// cuBLAS, with only the arguments that matter here.

static __thread void *blas_stream;  // torch sets it whenever it takes a handle

int cublasCreate_v2(void **out) GIVES(out, HANDLE)
int cublasLtCreate(void **out) GIVES(out, HANDLE)
int cublasGemmEx(void) { return enqueue(blas_stream, "kernel"); }
int cublasGemmStridedBatchedEx(void) { return enqueue(blas_stream, "kernel"); }
int cublasSgemm_v2(void) { return enqueue(blas_stream, "kernel"); }
int cublasSgemmStridedBatched(void) { return enqueue(blas_stream, "kernel"); }

int cublasSetStream_v2(void *handle, void *stream) {
  blas_stream = stream;
  return 0;
}

int cublasLtMatmul(void *handle, void *operation, void *alpha, void *a, void *a_layout, void *b,
                   void *b_layout, void *beta, void *c, void *c_layout, void *d, void *d_layout,
                   void *algorithm, void *workspace, size_t workspace_bytes, void *stream) {
  return enqueue(stream, "kernel");
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c,
                                   void *d, void *preference, int wanted, void *results, int *found)
    GIVES(found, 1)
