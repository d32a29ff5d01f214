// Which paths this CPU can run. This file is built for the architecture's baseline.
#include <algorithm>
#include <atomic>
#include <chrono>

#include "product.h"

#if defined(STOW_X86)
#include <cpuid.h>
#if defined(STOW_AMX)
#include <sys/syscall.h>
#include <unistd.h>
#endif
#elif defined(STOW_ARM) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(STOW_ARM) && defined(_WIN32)
#define NOMINMAX
#include <windows.h>
#elif defined(STOW_ARM)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace stow {
namespace {

// Adds a path that is `base` with a matrix instruction for many tokens, if the two agree on a sample. As they
// agree to the last bit, a short race can decide which comes first: not every CPU gains by the instruction.
[[maybe_unused]] void add_matrix_path(std::vector<const Path*>& paths, const char* name, Multiply* multiply) {
  const Path& base = *paths.front();
  static const Path path = {name, base.quantize, base.multiply, base.rows, base.steps, multiply};
  constexpr int64_t kTokens = 3 * kMatrixTokens + 1, kRows = 4 * kBlockRows, kColumns = 15 * kChunkColumns;
  const int64_t shape[] = {kTokens, kColumns};
  std::vector<uint8_t> codes(kRows * kColumns);
  std::vector<float> x(kTokens * kColumns), outputs[2];
  for (size_t i = 0; i < codes.size(); ++i) codes[i] = uint8_t(i * i % 251);
  for (size_t i = 0; i < x.size(); ++i) x[i] = float(i * i % 257) - 128;
  const Packed weight = {{codes.data()}, {x.data(), Type::kFloat32}, {}, 8, kChunkColumns, kRows, kColumns};

  using Clock = std::chrono::steady_clock;
  Clock::duration best[] = {Clock::duration::max(), Clock::duration::max()};
  for (int turn = 0; turn < 8; ++turn) {
    const int which = turn % 2;
    outputs[which].resize(kTokens * kRows);
    const Clock::time_point start = Clock::now();
    linear({x.data(), Type::kFloat32, shape, 2}, weight, {}, outputs[which].data(), which ? path : base,
           Pool{1, nullptr});
    best[which] = std::min(best[which], Clock::now() - start);
  }
  if (outputs[0] == outputs[1]) paths.insert(paths.begin() + (best[0] < best[1]), &path);
}

#if defined(STOW_ARM)
// Whether the CPU has the dot product, and whether it has the matrix instruction.
std::pair<bool, bool> arm_features() {
#if defined(__APPLE__)
  const auto has = [](const char* name) {
    int value = 0;
    size_t size = sizeof value;
    return !sysctlbyname(name, &value, &size, nullptr, 0) && value;
  };
  return {has("hw.optional.arm.FEAT_DotProd"), has("hw.optional.arm.FEAT_I8MM")};
#elif defined(_WIN32)
  return {IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE), false};
#else
  constexpr unsigned long kI8mm = 1 << 13;  // HWCAP2_I8MM, which older headers lack
  return {getauxval(AT_HWCAP) & HWCAP_ASIMDDP, getauxval(AT_HWCAP2) & kI8mm};
#endif
}
#endif

std::vector<const Path*> detect() {
  std::vector<const Path*> paths;
#if defined(STOW_X86)
  const auto has = [](unsigned flags, unsigned wanted) { return (flags & wanted) == wanted; };
  unsigned unused, basic = 0, wide = 0, wider = 0, tiles = 0, saved = 0;
  __get_cpuid(1, &unused, &unused, &basic, &unused);
  __get_cpuid_count(7, 0, &unused, &wide, &wider, &tiles);
  // Which registers the operating system saves: 0x06 for AVX's, and 0xe0 for AVX-512's.
  if (basic & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
  const bool avx2 = has(saved, 0x06) && has(basic, bit_AVX | bit_FMA | bit_F16C) && has(wide, bit_AVX2);
#if defined(STOW_EMULATE_AVX512)
  if (avx2) paths.push_back(&kAvx512Vnni);
  if (avx2) add_matrix_path(paths, "amx", multiply_with_amx);
#else
  const bool avx512 = avx2 && has(saved, 0xe0) && has(wide, bit_AVX512F | bit_AVX512BW | bit_AVX512VL);
  const bool vnni = avx512 && has(wider, bit_AVX512VNNI);
  if (vnni) paths.push_back(&kAvx512Vnni);
#if defined(STOW_AMX)
  // Linux lets a process use the tile registers only once it has asked.
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  constexpr unsigned kTilesAndInt8 = 3 << 24;
  if (vnni && has(tiles, kTilesAndInt8) && !syscall(SYS_arch_prctl, kRequestPermission, kTileData)) {
    add_matrix_path(paths, "amx", multiply_with_amx);
  }
#endif
  if (avx512) paths.push_back(&kAvx512);
#endif
  if (avx2) paths.push_back(&kAvx2);
#elif defined(STOW_ARM)
  [[maybe_unused]] const auto [dot, matrices] = arm_features();
  if (dot) paths.push_back(&kNeonDot);
#if defined(STOW_I8MM)
  if (dot && matrices) add_matrix_path(paths, "neon_i8mm", multiply_with_i8mm);
#endif
#endif
  paths.push_back(&kScalar);
  return paths;
}

const std::vector<const Path*>& available() {
  static const std::vector<const Path*> paths = detect();
  return paths;
}

std::atomic<const Path*>& chosen() {
  static std::atomic<const Path*> path{available().front()};
  return path;
}

}  // namespace

const LowBits kLowBits = [] {
  LowBits table = {};
  for (int n = 0; n <= 8; ++n) {
    for (uint8_t& byte : table.mask[n]) byte = uint8_t((1 << n) - 1);
  }
  return table;
}();

const Path& current_path() { return *chosen().load(); }
const char* path_name() { return current_path().name; }

std::vector<const char*> path_names() {
  std::vector<const char*> names;
  for (const Path* path : available()) names.push_back(path->name);
  return names;
}

bool use_path(const std::string& name) {
  for (const Path* path : available()) {
    if (name == path->name) {
      chosen() = path;
      return true;
    }
  }
  return false;
}

}  // namespace stow
