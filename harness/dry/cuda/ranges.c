// Sets of address ranges, in the C library's balanced trees.
#include "dry.h"
#include <search.h>

// Ranges that overlap compare equal, so a search finds one that overlaps its key.
static int compare(const void *left, const void *right) {
  const Range *a = left, *b = right;
  return a->end <= b->start ? -1 : b->end <= a->start;
}

void add_range(Ranges *ranges, Range range) {
  Range *kept = memcpy(malloc(sizeof range), &range, sizeof range);
  pthread_mutex_lock(&ranges->lock);
  if (*(Range **)tsearch(kept, &ranges->root, compare) != kept) free(kept);
  pthread_mutex_unlock(&ranges->lock);
}

static bool search(Ranges *ranges, const char *start, size_t bytes, Range *found, bool take) {
  Range key = {start, start + bytes, 0};
  pthread_mutex_lock(&ranges->lock);
  Range **node = tfind(&key, &ranges->root, compare);
  Range *kept = node ? *node : NULL;
  if (kept) *found = *kept;
  if (kept && take) {
    tdelete(kept, &ranges->root, compare);
    free(kept);
  }
  pthread_mutex_unlock(&ranges->lock);
  return node != NULL;
}

bool find_range(Ranges *ranges, const void *start, size_t bytes, Range *found) {
  return search(ranges, start, bytes, found, false);
}

bool take_range(Ranges *ranges, const void *start, size_t bytes, Range *found) {
  return search(ranges, start, bytes, found, true);
}
