// Runs AMX binaries on a CPU without AMX: each tile instruction raises SIGILL, and is decoded and done here.
// It shares nothing with the kernels' portable twins, so it checks the real encodings and the configuration.
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

static __thread struct {
  int configured;
  uint16_t bytes[8];
  uint8_t rows[8], data[8][16][64];
} tiles;
static struct sigaction before;
long faults, products, threads_holding_tiles;

static void count(long *counter, long step) { __atomic_add_fetch(counter, step, __ATOMIC_RELAXED); }

// What the hardware would refuse is counted, so that a test fails and the process lives.
static int require(int holds) {
  if (!holds) count(&faults, 1);
  return holds;
}

static int usable(int tile) { return require(tiles.configured && tile < 8 && tiles.rows[tile]); }

static void release(void) {
  count(&threads_holding_tiles, -tiles.configured);
  memset(&tiles, 0, sizeof tiles);
}

static void configure(const uint8_t *record) {
  release();
  require(record[0] == 1);
  for (int i = 1; i < 64; i++)  // the start row, what is reserved, and tiles 8 to 15
    if (i < 16 || (i >= 32 && i < 48) || i >= 56) require(record[i] == 0);
  memcpy(tiles.bytes, record + 16, sizeof tiles.bytes);
  memcpy(tiles.rows, record + 48, sizeof tiles.rows);
  for (int t = 0; t < 8; t++)
    if (!require(tiles.bytes[t] <= 64 && tiles.rows[t] <= 16 && !tiles.bytes[t] == !tiles.rows[t])) return;
  count(&threads_holding_tiles, tiles.configured = 1);
}

static float element(int tile, int row, int index) {
  float value = 0;
  memcpy((char *)&value + 2, tiles.data[tile][row] + 2 * index, 2);
  return value;
}

static void multiply(int c, int a, int b) {
  if (!(usable(c) && usable(a) && usable(b) && require(c != a && c != b && a != b))) return;
  require(tiles.rows[c] == tiles.rows[a] && tiles.bytes[c] == tiles.bytes[b]);
  require(tiles.bytes[a] == 4 * tiles.rows[b]);
  for (int m = 0; m < tiles.rows[c]; m++)
    for (int n = 0; n < tiles.bytes[c] / 4; n++) {
      float halves[2] = {0, 0};
      for (int k = 0; k < tiles.bytes[a] / 4; k++)
        for (int h = 0; h < 2; h++) halves[h] += element(a, m, 2 * k + h) * element(b, k, 2 * n + h);
      ((float *)tiles.data[c][m])[n] += halves[0] + halves[1];
    }
  count(&products, 1);
}

static void on_illegal(int number, siginfo_t *info, void *context) {
  static const int order[16] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  const uint8_t *code = (const uint8_t *)registers[REG_RIP], *next = code + 5;
  // A three-byte VEX prefix in map 0F38, with W and L clear. Anything else traps again, as it would have.
  if (code[0] != 0xC4 || (code[1] & 31) != 2 || code[2] & 0x84) {
    sigaction(SIGILL, &before, 0);
    return;
  }
  int high = ~code[1] >> 5, third = ~code[2] >> 3 & 15, mod = code[4] >> 6, low = code[4] & 7;
  int tile = (code[4] >> 3 & 7) | (high & 4) << 1;
  int64_t address = 0, stride = 0;
  if (mod != 3) {
    int indexed = low == 4;
    if (indexed) {
      int index = (*next >> 3 & 7) | (high & 2) << 2;
      stride = index == 4 ? 0 : registers[order[index]] << (*next >> 6);
      low = *next++ & 7;
    }
    int baseless = mod == 0 && low == 5;
    if (mod == 1) address = *(const int8_t *)next++;
    if (mod == 2 || baseless) address = *(const int32_t *)next, next += 4;
    address += !baseless ? registers[order[low | (high & 1) << 3]] : indexed ? 0 : (int64_t)next;
  }
  int opcode = code[3] << 4 | (code[2] & 3);  // with the implied prefix: 0 for none, 2 for F3, 3 for F2
  if (opcode == 0x490 && mod == 3) release();
  else if (opcode == 0x490) configure((const uint8_t *)(address + stride));
  else if (opcode == 0x5C2) multiply(tile, low | (high & 1) << 3, third);
  else if (require(opcode == 0x493 || opcode == 0x4B3 || opcode == 0x4B2) && usable(tile)) {
    if (opcode != 0x4B2) memset(tiles.data[tile], 0, sizeof tiles.data[tile]);
    for (int row = 0; opcode != 0x493 && row < tiles.rows[tile]; row++) {
      uint8_t *inside = tiles.data[tile][row], *outside = (uint8_t *)(address + row * stride);
      memcpy(opcode == 0x4B3 ? inside : outside, opcode == 0x4B3 ? outside : inside, tiles.bytes[tile]);
    }
  }
  registers[REG_RIP] = (greg_t)next;
}

void install(void) {
  struct sigaction action = {.sa_sigaction = on_illegal, .sa_flags = SA_SIGINFO};
  sigaction(SIGILL, &action, &before);
}

void uninstall(void) { sigaction(SIGILL, &before, 0); }
