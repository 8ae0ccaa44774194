// The dry GPU: a CUDA runtime, a driver, NCCL and NVML that report a card and run no kernel.
// Preloaded, they let all of torch's host code run. A function that no file here defines just
// succeeds: see ../stubs.py.
#pragma once
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define INTERNAL __attribute__((visibility("hidden")))
#define MOST_CARDS 64
// The body of a function that gives one value through a pointer, and succeeds.
#define GIVES(out, value) { *out = value; return 0; }

// card.c
typedef struct {
  char name[256];
  int major, minor, processors, clock_khz, memory_clock_khz;
  size_t bytes;
} Card;
INTERNAL const Card *card(void);
INTERNAL int installed_cards(void);
INTERNAL int current_card(void);
INTERNAL void open_context(void);
INTERNAL cudaError_t fail(cudaError_t error);

// memory.c
INTERNAL size_t used_bytes(int index);
INTERNAL bool on_device(const void *address);

// values.c
INTERNAL bool is_known(const void *address, size_t bytes);
INTERNAL void forget(const void *address, size_t bytes);
INTERNAL void copy_on_device(void *to, const void *from, size_t bytes);

// streams.c
INTERNAL void mark(const char *format, ...);
INTERNAL int enqueue(void *stream, const char *work);
INTERNAL int drain(void);

// ranges.c: sets of address ranges that do not overlap.
typedef struct {
  const char *start, *end;
  int owner;
} Range;
typedef struct {
  void *root;
  pthread_mutex_t lock;
} Ranges;
INTERNAL void add_range(Ranges *ranges, Range range);
INTERNAL bool find_range(Ranges *ranges, const void *start, size_t bytes, Range *found);
INTERNAL bool take_range(Ranges *ranges, const void *start, size_t bytes, Range *found);
