// The instructions of NVIDIA's tensor cores, from compute capability 8.0. PTX's manual gives the
// layouts of their fragments. tests/fakes/cuda_on_cpu.h has a version of each for the CPU.
#ifdef __CUDA_ARCH__

__device__ inline unsigned shared_address(const void* pointer) {
  return (unsigned)__cvta_generic_to_shared(pointer);
}

// Starts to fill 16 bytes of shared memory: `size` bytes from `source`, and zeros for the rest.
__device__ inline void copy_async(void* target, const void* source, int size) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)),
               "l"(source), "r"(size)
               : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's commits but the newest `Pending`.
template <int Pending>
__device__ inline void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Four 8x8 matrices. Each lane names one line of eight values, and gets two values of each matrix.
__device__ inline void load_matrices(unsigned (&parts)[4], const void* line) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(parts[0]), "=r"(parts[1]), "=r"(parts[2]), "=r"(parts[3])
               : "r"(shared_address(line))
               : "memory");
}

// Adds the product of a 16x16 and a 16x8 matrix of fp16 to 16x8 sums of fp32.
__device__ inline void multiply_add(float (&sums)[4], const unsigned (&a)[4], unsigned b0,
                                    unsigned b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Rounds two numbers to fp16, with the first in the lower half.
__device__ inline unsigned to_pair(float first, float second) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

#endif
