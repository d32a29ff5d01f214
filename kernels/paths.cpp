// Which paths this CPU can run. This file is built for the architecture's baseline.
#include <atomic>

#include "path.h"

#if defined(STOW_X86)
#include <cpuid.h>
#elif defined(STOW_ARM) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(STOW_ARM) && defined(_WIN32)
#include <windows.h>
#elif defined(STOW_ARM)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace stow {
namespace {

std::vector<const Path*> detect() {
  std::vector<const Path*> paths;
#if defined(STOW_X86)
  const auto has = [](unsigned flags, unsigned wanted) { return (flags & wanted) == wanted; };
  unsigned unused, basic = 0, wide = 0, wider = 0, saved = 0;
  __get_cpuid(1, &unused, &unused, &basic, &unused);
  __get_cpuid_count(7, 0, &unused, &wide, &wider, &unused);
  // Which registers the operating system saves: 0x06 for AVX's, and 0xe0 for AVX-512's.
  if (basic & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
  const bool avx2 = has(saved, 0x06) && has(basic, bit_AVX | bit_FMA | bit_F16C) && has(wide, bit_AVX2);
#if defined(STOW_EMULATE_AVX512)
  if (avx2) paths.push_back(&kAvx512Vnni);
#else
  const bool avx512 = avx2 && has(saved, 0xe0) && has(wide, bit_AVX512F | bit_AVX512BW | bit_AVX512VL);
  if (avx512 && has(wider, bit_AVX512VNNI)) paths.push_back(&kAvx512Vnni);
  if (avx512) paths.push_back(&kAvx512);
#endif
  if (avx2) paths.push_back(&kAvx2);
#elif defined(STOW_ARM) && defined(__APPLE__)
  int dot = 0;
  size_t size = sizeof dot;
  if (!sysctlbyname("hw.optional.arm.FEAT_DotProd", &dot, &size, nullptr, 0) && dot)
    paths.push_back(&kNeonDot);
#elif defined(STOW_ARM) && defined(_WIN32)
  if (IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE)) paths.push_back(&kNeonDot);
#elif defined(STOW_ARM)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) paths.push_back(&kNeonDot);
#endif
  paths.push_back(&kScalar);
  return paths;
}

std::atomic<const Path*>& chosen() {
  static std::atomic<const Path*> path{detect().front()};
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
  for (const Path* path : detect()) names.push_back(path->name);
  return names;
}

bool use_path(const std::string& name) {
  for (const Path* path : detect()) {
    if (name == path->name) {
      chosen() = path;
      return true;
    }
  }
  return false;
}

}  // namespace stow
