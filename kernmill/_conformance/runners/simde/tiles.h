// AMX's tiles in memory, in place of `Tiles` in isa/cpu/amx.h.j2. Where the hardware faults, this traps.
class Tiles {
  struct State {
    void* thread;  // Null while it is free.
    TileShapes shapes;
    Lanes rows[8][16];
  };
  // IREE's loader has no thread-local storage. A thread holds one of these while it has tiles configured.
  static inline State states[64];

  static void require(bool condition) {
    if (!condition) __builtin_trap();
  }

  static State* own() {
    for (State& state : states)
      if (__atomic_load_n(&state.thread, __ATOMIC_RELAXED) == __builtin_thread_pointer()) return &state;
    return nullptr;
  }

  static State& claim() {
    for (u32 i = 0;; i = (i + 1) % 64)
      if (void* free = nullptr; __atomic_compare_exchange_n(&states[i].thread, &free, __builtin_thread_pointer(), false, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
        return states[i];
  }

  struct Tile {
    Lanes* row;
    int rows, bytes;

    Tile(int number) {
      State* state = own();
      require(state && number < 8 && state->shapes.rows[number]);
      row = state->rows[number], rows = state->shapes.rows[number], bytes = state->shapes.bytes[number];
    }
  };

  // Both copy the configured bytes of the configured rows, and touch no others.
  OUTLINED void load(Tile tile, const u8* from, i64 stride) {
    require(tile.bytes % 4 == 0);
    for (int r = 0; r < tile.rows; ++r)
      for (int i = 0; i < tile.bytes / 4; ++i) tile.row[r][i] = read<u32>(from + r * stride + 4 * i);
  }
  OUTLINED void store(Tile tile, u8* to, i64 stride) {
    require(tile.bytes % 4 == 0);
    for (int r = 0; r < tile.rows; ++r)
      for (int i = 0; i < tile.bytes / 4; ++i) write<u32>(to + r * stride + 4 * i, tile.row[r][i]);
  }

  template <class Add> OUTLINED void dot(Tile c, Tile a, Tile b, Add add) {
    require(c.row != a.row && c.row != b.row && a.row != b.row);
    require(c.rows == a.rows && c.bytes == b.bytes && a.bytes == 4 * b.rows && c.bytes % 4 == 0);
    for (int r = 0; r < c.rows; ++r)
      for (int i = 0; i < b.rows; ++i) c.row[r] = add(c.row[r], Lanes(a.row[r][i]), b.row[i]);
  }

 public:
  // It also makes every tile zero.
  OUTLINED void configure(const TileShapes& shapes) {
    if (shapes.palette == 0) return release();
    require(shapes.palette == 1 && shapes.start_row == 0);  // Only an interrupted load or store starts later.
    for (u8 reserved : shapes.reserved) require(reserved == 0);
    for (int t = 0; t < 16; ++t)
      require(shapes.bytes[t] <= (t < 8 ? 64 : 0) && shapes.rows[t] <= 16 && !shapes.bytes[t] == !shapes.rows[t]);
    State& state = own() ? *own() : claim();
    state.shapes = shapes;
    memset(state.rows, 0, sizeof(state.rows));
  }
  OUTLINED void describe(TileShapes& shapes) { shapes = own() ? own()->shapes : TileShapes{}; }
  OUTLINED void release() {
    if (State* state = own()) __atomic_store_n(&state->thread, nullptr, __ATOMIC_RELEASE);
  }

  template <int T> static void zero() { memset(Tile(T).row, 0, 16 * sizeof(Lanes)); }
  template <int T> static void load(const void* from, i64 stride) { load(T, (const u8*)from, stride); }
  template <int T> static void store(void* to, i64 stride) { store(T, (u8*)to, stride); }
  template <int C, int A, int B> static void dot_bf16() {
    dot(C, A, B, [](Lanes c, Lanes a, Lanes b) { return (Lanes)_mm512_dpbf16_ps((__m512)c, (__m512bh)a, (__m512bh)b); });
  }
  template <int C, int A, int B> static void dot_bytes() {
    dot(C, A, B, [](Lanes c, Lanes a, Lanes b) { return (Lanes)_mm512_dpbusd_epi32((__m512i)c, (__m512i)b, (__m512i)a); });
  }
};
