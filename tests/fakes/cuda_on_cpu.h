// Enough of CUDA to run our kernels on the CPU. The threads of a block take turns, as coroutines
// if the kernel has barriers. This checks logic and indexing, but cannot show a race.
#include <math.h>
#include <string.h>
#include <ucontext.h>

#include <algorithm>
#include <deque>
#include <functional>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __shared__ static thread_local

struct Index { unsigned x, y, z; };
static thread_local Index threadIdx, blockIdx, blockDim, gridDim;
static thread_local std::function<void()> body;
static thread_local bool finished;

// Where a coroutine goes on. swapcontext would cost a system call for each thread at each barrier.
struct Place { void* words[5]; };
static thread_local Place scheduler, *running;
static thread_local std::vector<Place> starts;

[[gnu::noipa]] static void jump(Place& to) { __builtin_longjmp(to.words, 1); }
[[gnu::noipa]] static void hand_over(Place& from, Place& to) { if (!__builtin_setjmp(from.words)) jump(to); }

inline void __syncthreads() { hand_over(*running, scheduler); }
inline unsigned __float_as_uint(float value) { unsigned bits; memcpy(&bits, &value, 4); return bits; }
template <class T> T atomicAdd(T* at, T value) { return std::exchange(*at, *at + value); }
template <class T> T atomicMax(T* at, T value) { return std::exchange(*at, value > *at ? value : *at); }
template <class T> T atomicOr(T* at, T value) { return std::exchange(*at, *at | value); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
using std::max, std::min;
inline void sincospif(float halves, float* s, float* c) { *s = sin(halves * M_PI), *c = cos(halves * M_PI); }

// kernels/tensor_cores.cuh, from the layouts in PTX's manual. Lanes exchange values at barriers, so
// all the warps of a block must make the same calls.
struct Copy { void* target; const void* source; int size; };
struct Copies { std::vector<Copy> open; std::deque<std::vector<Copy>> committed; };
static thread_local Copies copies[1024];

// A copy may land at any time until it is awaited, so until then its target holds NaN.
inline void copy_async(void* target, const void* source, int size) {
  if ((size_t)target % 16 || (size_t)source % 16 || size < 0 || size > 16) abort();
  memset(target, 0xff, 16);
  copies[threadIdx.x].open.push_back({target, source, size});
}
inline void commit_copies() { copies[threadIdx.x].committed.push_back(std::exchange(copies[threadIdx.x].open, {})); }
template <int Pending> void await_copies() {
  for (auto& queue = copies[threadIdx.x].committed; queue.size() > Pending; queue.pop_front())
    for (const Copy& copy : queue.front()) memcpy(memset(copy.target, 0, 16), copy.source, copy.size);
}

inline void load_matrices(unsigned (&parts)[4], const void* line) {
  static thread_local unsigned lines[1024][4];
  memcpy(lines[threadIdx.x], line, 16);
  __syncthreads();
  const unsigned lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) parts[i] = lines[threadIdx.x - lane + 8 * i + lane / 4][lane % 4];
  __syncthreads();
}

inline void multiply_add(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  static thread_local float left[32][16][16], right[32][8][16];
  const unsigned warp = threadIdx.x / 32, line = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
  const auto unpack = [](float* target, unsigned bits) {
    _Float16 halves[2];
    memcpy(halves, &bits, 4);
    target[0] = halves[0], target[1] = halves[1];
  };
  for (int i = 0; i < 4; ++i) unpack(&left[warp][line + i % 2 * 8][pair + i / 2 * 8], a[i]);
  unpack(&right[warp][line][pair], b0), unpack(&right[warp][line][pair + 8], b1);
  __syncthreads();
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 16; ++k) sums[i] += left[warp][line + i / 2 * 8][k] * right[warp][pair + i % 2][k];
  __syncthreads();
}

inline unsigned to_pair(float first, float second) {
  const _Float16 halves[2] = {(_Float16)first, (_Float16)second};
  unsigned bits;
  memcpy(&bits, halves, 4);
  return bits;
}

// It never returns, so every block can begin again at the place that it leaves first.
static void run_thread() {
  if (!__builtin_setjmp(running->words)) jump(scheduler);
  body();
  finished = true;
  jump(scheduler);
}

[[gnu::noipa]] static void enter(ucontext_t& context) { if (!__builtin_setjmp(scheduler.words)) setcontext(&context); }

static void start_threads() {
  const size_t stack_size = 1 << 15;
  static thread_local std::vector<char> stacks;
  stacks.resize(blockDim.x * stack_size);
  starts.resize(blockDim.x);
  for (unsigned i = 0; i < blockDim.x; ++i) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {&stacks[i * stack_size], 0, stack_size};
    context.uc_link = nullptr;
    makecontext(&context, run_thread, 0);
    running = &starts[i];
    enter(context);
  }
}

static void run_block_with_barriers() {
  std::vector<Place> threads = starts;
  std::vector<bool> done(blockDim.x);
  for (unsigned left = blockDim.x; left;) {
    for (unsigned i = 0; i < blockDim.x; ++i) {
      if (done[i]) continue;
      threadIdx = {i, 0, 0}, finished = false;
      hand_over(scheduler, *(running = &threads[i]));
      left -= done[i] = finished;
    }
  }
}

// Returns false if the arguments do not have the sizes of the kernel's parameters.
template <class... Parameter, size_t... I>
bool run_grid(void (*kernel)(Parameter...), std::index_sequence<I...>, const unsigned* shape,
              void** arguments, const int* sizes, int count, bool barriers) {
  if (count != sizeof...(I) || ((sizes[I] != sizeof(Parameter)) || ...)) return false;
  body = [=] { kernel(*(Parameter*)arguments[I]...); };
  gridDim = {shape[0], shape[1], shape[2]}, blockDim = {shape[3], shape[4], shape[5]};
  if (barriers) start_threads();
  for (blockIdx.z = 0; blockIdx.z < shape[2]; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < shape[1]; ++blockIdx.y)
      // Backwards, so that nothing can rely on anchors arriving in order.
      for (blockIdx.x = shape[0]; blockIdx.x-- > 0;) {
        if (barriers) { run_block_with_barriers(); continue; }
        for (threadIdx.y = 0; threadIdx.y < blockDim.y; ++threadIdx.y)
          for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) body();
      }
  return true;
}

template <class... Parameter, class... Rest>
bool launch(void (*kernel)(Parameter...), Rest... rest) {
  return run_grid(kernel, std::index_sequence_for<Parameter...>(), rest...);
}

#define EXPORT(kernel)                                                                        \
  extern "C" bool launch_##kernel(const unsigned* shape, void** arguments, const int* sizes, \
                                  int count, bool barriers) {                                 \
    return launch(kernel, shape, arguments, sizes, count, barriers);                          \
  }
