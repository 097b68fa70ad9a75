// kernels/hopper.cuh, from PTX's manual. Work that is only started is done as late as it may be.
#define __launch_bounds__(...)
#define __grid_constant__

// As `EmulatedGpu.encoded` writes it. The corners and strides are those of windows.
struct alignas(64) TensorMap { long long address, sizes[4], pitches[3], lines; int first[2], last[2], stride[2]; char rest[32]; };
struct Barrier { int bytes; unsigned char phase, arrivals, missing; };
static_assert(sizeof(TensorMap) == 128 && sizeof(Barrier) == 8);

static thread_local std::vector<char> block_memory(228 * 1024);
inline char* shared_memory() { return block_memory.data() + (-(size_t)block_memory.data() & 1023); }
inline int in_all_lanes(int value) { return value; }
inline void join_lanes() {}
inline void publish_writes() {}
template <int Count> void pin(float (&)[Count]) {}

inline void start_barrier(Barrier& barrier, int arrivals) { barrier = {0, 0, (unsigned char)arrivals, (unsigned char)arrivals}; }
inline void count_in(Barrier& barrier, int arrivals, int bytes) {
  if (arrivals > barrier.missing) abort();
  barrier.missing -= arrivals, barrier.bytes += bytes;
  if (!barrier.missing && !barrier.bytes) barrier.phase ^= 1, barrier.missing = barrier.arrivals;
}
inline void arrive_announcing(Barrier& barrier, int bytes) { count_in(barrier, 1, bytes); }
// A lane that arrives for its warp first lets the others catch up, as they have on a GPU.
inline void arrive(Barrier& barrier) { __syncthreads(), count_in(barrier, 1, 0); }
inline void await_phase(Barrier& barrier, int phase) {
  for (int turns = 0; barrier.phase == (phase & 1); __syncthreads()) if (++turns > 100000) abort();
}

inline unsigned short* swizzled_value(const void* tile, int line, int column) {
  const size_t at = (size_t)tile + line * 128 + column * 2;
  if (at < (size_t)shared_memory() || at >= (size_t)shared_memory() + 226 * 1024) abort();
  return (unsigned short*)(at ^ (at >> 7 & 7) << 4);
}
// Null outside the tensor.
inline unsigned short* value_at(const TensorMap& map, std::initializer_list<long long> place) {
  long long at = map.address, axis = 0;
  for (long long index : place) {
    if (index < 0 || index >= map.sizes[axis]) return nullptr;
    at += index * (axis ? map.pitches[axis - 1] : 2), ++axis;
  }
  return (unsigned short*)at;
}
inline void fill(void* tile, int line, int column, const unsigned short* value) {
  if ((size_t)tile % 1024) abort();
  *swizzled_value(tile, line, column) = value ? *value : 0;
}

inline void load_tile(void* tile, const TensorMap& map, Barrier& barrier, int column, int line) {
  for (int i = 0; i < map.lines * 64; ++i) fill(tile, i / 64, i % 64, value_at(map, {column + i % 64, line + i / 64}));
  count_in(barrier, 0, -map.lines * 128);
}

inline void load_windows(void* tile, const TensorMap& map, Barrier& barrier, int channel, int x, int y, int row, int across, int down) {
  for (int line = 0; line < map.lines; ++line) {
    for (int i = 0; i < 64; ++i) fill(tile, line, i, value_at(map, {channel + i, x + across, y + down, row}));
    if ((x += map.stride[0]) < map.sizes[1] + map.last[0]) continue;
    x = map.first[0];
    if ((y += map.stride[1]) >= map.sizes[2] + map.last[1]) y = map.first[1], ++row;
  }
  count_in(barrier, 0, -map.lines * 128);
}

typedef std::vector<std::function<void()>> Work;
static thread_local Work stores[1024], open_products[1024];
static thread_local std::deque<Work> products[1024];

inline void store_tile(const void* tile, const TensorMap& map, int column, int line) {
  stores[threadIdx.x].push_back([=] {
    for (int i = 0; i < map.lines * 64; ++i)
      if (auto* target = value_at(map, {column + i % 64, line + i / 64})) *target = *swizzled_value(tile, i / 64, i % 64);
  });
}
inline void await_stores() { for (auto& store : std::exchange(stores[threadIdx.x], {})) store(); }

struct Operand {
  const char* place;
  static Operand of(const void* tile) { return {(const char*)tile}; }
  Operand operator+(int bytes) const { return {place + bytes}; }
};
template <int Count> void multiply_tiles(float (&sums)[Count], Operand a, Operand b) {
  static const std::vector<float> floats = [] {
    std::vector<float> all;
    for (unsigned bits = 0; bits < 65536; ++bits) all.push_back(*(_Float16*)&bits);
    return all;
  }();
  open_products[threadIdx.x].push_back([&sums, a, b, t = threadIdx.x % 128] {
    for (int i = 0; i < 2 * Count; ++i) {
      const int sum = i / 2, first = i % 2 * 8;
      const auto* left = swizzled_value(a.place, t / 32 * 16 + t % 32 / 4 + sum / 2 % 2 * 8, first);
      const auto* right = swizzled_value(b.place, sum / 4 * 8 + t % 4 * 2 + sum % 2, first);
      for (int k = 0; k < 8; ++k) sums[sum] += floats[left[k]] * floats[right[k]];
    }
  });
}
inline void begin_products() {}
inline void commit_products() { products[threadIdx.x].push_back(std::exchange(open_products[threadIdx.x], {})); }
template <int Pending> void await_products() {
  for (auto& queue = products[threadIdx.x]; queue.size() > Pending; queue.pop_front())
    for (auto& product : queue.front()) product();
  // A warp's lanes finish together.
  __syncthreads();
}
