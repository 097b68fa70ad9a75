// Enough of CUDA to run our kernels on the CPU. The threads of a block take turns, as coroutines
// if the kernel has barriers. This checks logic and indexing, but cannot show a race.
#include <math.h>
#include <string.h>
#include <ucontext.h>

#include <functional>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __shared__ static thread_local

struct Index { unsigned x, y, z; };
static thread_local Index threadIdx, blockIdx, blockDim;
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
  for (finished = false; !finished;) {
    for (unsigned i = 0; i < blockDim.x; ++i) {
      threadIdx = {i, 0, 0};
      hand_over(scheduler, *(running = &threads[i]));
    }
  }
}

// Returns false if the arguments do not have the sizes of the kernel's parameters.
template <class... Parameter, size_t... I>
bool run_grid(void (*kernel)(Parameter...), std::index_sequence<I...>, const unsigned* shape,
              void** arguments, const int* sizes, int count, bool barriers) {
  if (count != sizeof...(I) || ((sizes[I] != sizeof(Parameter)) || ...)) return false;
  body = [=] { kernel(*(Parameter*)arguments[I]...); };
  blockDim = {shape[3], shape[4], shape[5]};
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
