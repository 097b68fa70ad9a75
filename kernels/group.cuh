// Eight channels of a pixel, which a thread moves in a single access.
struct alignas(16) Group {
  Value values[8];
};
