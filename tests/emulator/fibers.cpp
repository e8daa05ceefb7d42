#include "fibers.h"

#include <setjmp.h>
#include <ucontext.h>

#include <deque>
#include <vector>

Index threadIdx, blockIdx, gridDim;

namespace emulator {
namespace {

constexpr int kMaxThreads = 1024, kStackBytes = 128 * 1024;

struct Copy {
  unsigned to;
  const void* from;
  int group;
};

struct Fiber {
  jmp_buf place;  // swapcontext makes a system call at each switch, so it only starts a fiber
  bool started, finished;
  std::deque<Copy> copies;
  int committed;
};

struct Warp {
  void* lanes[32];
  int arrived, round, running;
};

struct Barrier {
  int arrived, round;
};

Fiber fibers[kMaxThreads];
Warp warps[kMaxThreads / 32];
Barrier barriers[16];
alignas(64) char stacks[kMaxThreads][kStackBytes];
jmp_buf host;
const char* failure;
int threads, unfinished, idle_switches;
unsigned shared_bytes;
void (*body)(const void*);
const void* argument;

void run_fiber();

[[noreturn]] void resume(int thread) {
  threadIdx.x = thread;
  warps[thread / 32].running = thread % 32;
  if (fibers[thread].started) _longjmp(fibers[thread].place, 1);
  fibers[thread].started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, kStackBytes};
  makecontext(&context, run_fiber, 0);
  setcontext(&context);
  __builtin_unreachable();
}

void switch_to(int thread) {
  if (++idle_switches > 100 * 32 * threads) fail("deadlock");
  if (!_setjmp(fibers[threadIdx.x].place)) resume(thread);
}

// A fiber serves the same thread of every block.
void run_fiber() {
  for (Fiber& self = fibers[threadIdx.x];;) {
    body(argument);
    self.finished = true;
    made_progress();
    if (--unfinished == 0 && !_setjmp(self.place)) _longjmp(host, 1);
    while (self.finished) let_others_run();
  }
}

}  // namespace

alignas(1024) unsigned char shared[228 * 1024];

void fail(const char* reason) {
  failure = reason;
  for (Fiber& fiber : fibers) fiber.started = false;
  _longjmp(host, 1);
}

unsigned char* shared_range(unsigned address, unsigned bytes) {
  if (address < kSharedBase || address + bytes > kSharedBase + shared_bytes) fail("outside shared memory");
  if (address % min(bytes & -bytes, 16)) fail("misaligned in shared memory");
  return shared + address;
}

void made_progress() { idle_switches = 0; }

void let_others_run() {
  const int warp = threadIdx.x / 32, next = (warp + 1) % (threads / 32);
  warps[warp].running = (threadIdx.x + 1) % 32;
  switch_to(32 * next + warps[next].running);
}

void across_warp(void* own, void (*act)(void* const*)) {
  Warp& warp = warps[threadIdx.x / 32];
  warp.lanes[threadIdx.x % 32] = own;
  made_progress();
  if (++warp.arrived == 32) {
    act(warp.lanes);
    warp.arrived = 0, ++warp.round;
    return;
  }
  for (const int round = warp.round; round == warp.round;) switch_to(threadIdx.x / 32 * 32 + (threadIdx.x + 1) % 32);
}

void pass_barrier(int index, int count, bool wait) {
  Barrier& barrier = barriers[index];
  made_progress();
  if (++barrier.arrived == (count ? count : threads)) {
    barrier.arrived = 0, ++barrier.round;
    return;
  }
  for (const int round = barrier.round; wait && round == barrier.round;) let_others_run();
}

void defer_copy(unsigned to, const void* from) {
  if (reinterpret_cast<uintptr_t>(from) % 16) fail("misaligned copy");
  memset(shared_range(to, 16), 0xff, 16);
  fibers[threadIdx.x].copies.push_back({to, from, fibers[threadIdx.x].committed});
}

void commit_copies() { ++fibers[threadIdx.x].committed; }

void land_copies(int pending_groups) {
  Fiber& self = fibers[threadIdx.x];
  for (; !self.copies.empty() && self.copies[0].group < self.committed - pending_groups; self.copies.pop_front())
    self.copies[0].from ? memcpy(shared + self.copies[0].to, self.copies[0].from, 16)
                        : memset(shared + self.copies[0].to, 0, 16);
}

const char* launch(Index grid, int block, unsigned bytes, void (*kernel)(const void*), const void* data) {
  gridDim = grid, threads = block, shared_bytes = bytes, body = kernel, argument = data, failure = nullptr;
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x && !failure; ++blockIdx.x) {
        memset(shared + kSharedBase, 0xff, shared_bytes);  // NaN in every format
        memset(warps, 0, sizeof warps);
        memset(barriers, 0, sizeof barriers);
        for (int i = 0; i < threads; ++i) fibers[i].finished = false, fibers[i].copies.clear();
        unfinished = threads, idle_switches = 0;
        if (!_setjmp(host)) resume(0);
      }
  return failure;
}

}  // namespace emulator
