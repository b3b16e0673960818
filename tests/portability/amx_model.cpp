// A software model of the AMX instructions that anygemm uses. Preloaded on a processor without AMX, it
// decodes each one as it raises SIGILL, and carries it out. So it checks the real machine code.
#include <signal.h>
#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

struct Shapes {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

struct Tiles {
  Shapes shapes;
  uint8_t bytes[8][16][64];
};

thread_local Tiles tiles __attribute__((tls_model("initial-exec")));

void require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "AMX model: %s\n", what);
  std::abort();
}

// The fields of an instruction that has a three-byte VEX prefix.
struct Instruction {
  int prefix, opcode;   // the prefix is 0 for none, then 1 for 66, 2 for F3 and 3 for F2
  int reg, rm, second;  // tile numbers
  bool has_memory;
  uint8_t* base = nullptr;
  int64_t stride = 0;
  int length = 5;

  Instruction(const uint8_t* code, const greg_t* registers) {
    require(code[0] == 0xc4 && (code[1] & 0x1f) == 2, "not an AMX instruction");
    const auto value = [&](int number) {
      static const int kOrder[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI};
      return registers[number < 8 ? kOrder[number] : REG_R8 + number - 8];
    };
    const int high_index = code[1] & 0x40 ? 0 : 8, high_base = code[1] & 0x20 ? 0 : 8, mode = code[4] >> 6;
    prefix = code[2] & 3, second = ~code[2] >> 3 & 15, opcode = code[3];
    reg = code[4] >> 3 & 7, rm = code[4] & 7, has_memory = mode != 3;
    if (!has_memory) return;
    int base_number = rm;
    if (rm == 4) {
      const int scale_index_base = code[length++], index = (scale_index_base >> 3 & 7) + high_index;
      base_number = scale_index_base & 7;
      if (index != 4) stride = value(index) << (scale_index_base >> 6);
    }
    require(mode == 1 || (mode == 0 && base_number != 5), "an addressing mode that is not modelled");
    base = reinterpret_cast<uint8_t*>(value(base_number + high_base));
    if (mode == 1) base += int8_t(code[length++]);
  }
};

void configure(const uint8_t* from) {
  tiles = {};
  std::memcpy(&tiles.shapes, from, sizeof tiles.shapes);
  const Shapes& shapes = tiles.shapes;
  require(shapes.palette == 1 && shapes.start_row == 0, "a bad palette");
  for (uint8_t byte : shapes.reserved) require(byte == 0, "a reserved byte is set");
  for (int tile = 0; tile < 16; ++tile) {
    const bool exists = tile < 8;
    require(shapes.rows[tile] == 16 * exists && shapes.row_bytes[tile] == 64 * exists,
            "a shape that is not modelled");
  }
}

float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? 0 : x; }

float bf16_at(const uint8_t* bytes) {
  const uint32_t bits = (bytes[0] | bytes[1] << 8) << 16;
  float value;
  std::memcpy(&value, &bits, 4);
  return flushed(value);
}

void multiply(const Instruction& in) {
  const bool a_is_signed = in.prefix >= 2, b_is_signed = in.prefix % 2;
  for (int row = 0; row < 16; ++row) {
    for (int col = 0; col < 16; ++col) {
      uint8_t* const sum = tiles.bytes[in.reg][row] + 4 * col;
      uint32_t whole;
      float real, halves[2] = {};
      std::memcpy(&whole, sum, 4), std::memcpy(&real, sum, 4);
      for (int k = 0; k < 16; ++k) {
        const uint8_t *a = tiles.bytes[in.rm][row] + 4 * k, *b = tiles.bytes[in.second][k] + 4 * col;
        for (int i = 0; i < 4 && in.opcode == 0x5e; ++i)
          whole += (a_is_signed ? int8_t(a[i]) : a[i]) * (b_is_signed ? int8_t(b[i]) : b[i]);
        for (int i = 0; i < 2 && in.opcode == 0x5c; ++i)
          halves[i] = flushed(halves[i] + bf16_at(a + 2 * i) * bf16_at(b + 2 * i));
      }
      real = flushed(flushed(real) + flushed(halves[0] + halves[1]));
      in.opcode == 0x5e ? std::memcpy(sum, &whole, 4) : std::memcpy(sum, &real, 4);
    }
  }
}

void carry_out(const Instruction& in) {
  if (in.opcode == 0x49 && in.prefix == 0) {
    if (in.has_memory) return configure(in.base);  // ldtilecfg
    tiles = {};                                    // tilerelease
    return;
  }
  require(tiles.shapes.palette == 1, "the tiles are used before they are configured");
  if (in.opcode == 0x49 && in.prefix == 3) {  // tilezero
    std::memset(tiles.bytes[in.reg], 0, sizeof tiles.bytes[0]);
  } else if (in.opcode == 0x4b && in.prefix == 3) {  // tileloadd
    for (int row = 0; row < 16; ++row) std::memcpy(tiles.bytes[in.reg][row], in.base + row * in.stride, 64);
  } else if (in.opcode == 0x4b && in.prefix == 2) {  // tilestored
    for (int row = 0; row < 16; ++row) std::memcpy(in.base + row * in.stride, tiles.bytes[in.reg][row], 64);
  } else {
    require(in.opcode == 0x5e || (in.opcode == 0x5c && in.prefix == 2),
            "an instruction that is not modelled");
    require(in.reg != in.rm && in.reg != in.second && in.rm != in.second, "one tile is two operands");
    multiply(in);
  }
}

__attribute__((constructor)) void install() {
  struct sigaction action = {};
  action.sa_flags = SA_SIGINFO;
  action.sa_sigaction = [](int, siginfo_t*, void* context) {
    greg_t* const registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
    const Instruction instruction(reinterpret_cast<const uint8_t*>(registers[REG_RIP]), registers);
    carry_out(instruction);
    registers[REG_RIP] += instruction.length;
  };
  sigaction(SIGILL, &action, nullptr);
}

}  // namespace
