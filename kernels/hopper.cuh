// The instructions that only compute capability 9.0 has: TMA's copies, their barriers, and products
// by warpgroups of four warps (wgmma). tests/fakes/hopper_on_cpu.h has each for the CPU.
//
// A tile in shared memory has lines of 64 values and begins at a multiple of 1024 bytes. Its groups
// of eight are swizzled: group g of line l lies at place g ^ (l % 8).
#ifdef __CUDA_ARCH__

// What the driver makes of a TensorMap of videoinfer/devices/gpu.py.
struct alignas(64) TensorMap {
  unsigned long long words[16];
};
typedef unsigned long long Barrier;

__device__ inline char* shared_memory() {
  extern __shared__ char memory[];
  return memory + (-shared_address(memory) & 1023);
}

// Tells the compiler that a warp has one value, which it can then keep in a uniform register.
__device__ inline int in_all_lanes(int value) { return __shfl_sync(~0u, value, 0); }

// Instructions of a whole warp need its lanes together again.
__device__ inline void join_lanes() { __syncwarp(); }

// A phase ends when it has had so many arrivals, and all the bytes that they announced.
__device__ inline void start_barrier(Barrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)),
               "r"(arrivals)
               : "memory");
}

__device__ inline void arrive(Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier))
               : "memory");
}

__device__ inline void arrive_announcing(Barrier& barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(
                   shared_address(&barrier)),
               "r"(bytes)
               : "memory");
}

// Waits while the phase that is open has this number's parity. The first is 0, so -1 never waits.
__device__ inline void await_phase(Barrier& barrier, int phase) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      "@!done bra again; }" ::"r"(shared_address(&barrier)),
      "r"(phase & 1)
      : "memory");
}

// Lets TMA see what this thread has written to shared memory.
__device__ inline void publish_writes() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// What lies outside a map's tensor is loaded as zeros, and is not stored.
__device__ inline void load_tile(void* tile, const TensorMap& map, Barrier& barrier, int column,
                                 int line) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%3, %4}], [%2];" ::"r"(shared_address(tile)),
      "l"(&map), "r"(shared_address(&barrier)), "r"(column), "r"(line)
      : "memory");
}

// A line for each of the convolution's windows, from the one whose corner is at x and y of a row:
// the channels of the pixel that lies so far across and down in it.
__device__ inline void load_windows(void* tile, const TensorMap& map, Barrier& barrier, int channel,
                                    int x, int y, int row, int across, int down) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(shared_address(tile)),
      "l"(&map), "r"(shared_address(&barrier)), "r"(channel), "r"(x), "r"(y), "r"(row),
      "h"((unsigned short)across), "h"((unsigned short)down)
      : "memory");
}

__device__ inline void store_tile(const void* tile, const TensorMap& map, int column, int line) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%1, {%2, %3}], [%0];"
      "cp.async.bulk.commit_group;" ::"r"(shared_address(tile)),
      "l"(&map), "r"(column), "r"(line)
      : "memory");
}

// Until this thread's stores have read their tiles.
__device__ inline void await_stores() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all of this warp's commits but the newest `Pending`.
template <int Pending>
__device__ inline void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving a use of the sums to where products may be changing them.
template <int Count>
__device__ inline void pin(float (&sums)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// A place in a tile, as a product takes it.
struct Operand {
  unsigned place;

  __device__ static Operand of(const void* tile) {
    return {(unsigned)in_all_lanes((shared_address(tile) >> 4 & 0x3FFF) | 1 << 16)};
  }
  __device__ Operand operator+(int bytes) const { return {place + bytes / 16}; }
  // With 1024 bytes from each eight lines to the next, and the swizzle of 128 bytes.
  __device__ unsigned long long descriptor() const { return place | 64ull << 32 | 1ull << 62; }
};

#define EIGHT(sums, i)                                                                       \
  "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), "+f"(sums[i + 4]), \
      "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define FIRST_32                                                                                  \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, " \
  "%21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"

// Starts to add the products of 64 lines of `a` with 64 or 128 lines of `b`, over 16 values of each.
// Thread t's sum i is of a's line t / 32 * 16 + t % 32 / 4 + i / 2 % 2 * 8, and b's line
// i / 4 * 8 + t % 4 * 2 + i % 2.
__device__ inline void multiply_tiles(float (&sums)[32], Operand a, Operand b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" FIRST_32
               "}, %32, %33, 1, 1, 1, 0, 0;"
               : EIGHT(sums, 0), EIGHT(sums, 8), EIGHT(sums, 16), EIGHT(sums, 24)
               : "l"(a.descriptor()), "l"(b.descriptor()));
}

__device__ inline void multiply_tiles(float (&sums)[64], Operand a, Operand b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" FIRST_32
               ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
               "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "
               "%64, %65, 1, 1, 1, 0, 0;"
               : EIGHT(sums, 0), EIGHT(sums, 8), EIGHT(sums, 16), EIGHT(sums, 24), EIGHT(sums, 32),
                 EIGHT(sums, 40), EIGHT(sums, 48), EIGHT(sums, 56)
               : "l"(a.descriptor()), "l"(b.descriptor()));
}

#endif
