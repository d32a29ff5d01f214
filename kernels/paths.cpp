// Which paths this CPU can run. This file is built for the architecture's baseline.
#include <atomic>

#include "path.h"

#if defined(STOW_X86)
#include <cpuid.h>
#elif defined(STOW_ARM) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(STOW_ARM)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace stow {
namespace {

std::vector<const Path*> detect() {
  std::vector<const Path*> paths;
#if defined(STOW_X86)
  // These also check that the operating system saves the wider registers.
  __builtin_cpu_init();
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
#if defined(STOW_EMULATE_AVX512)
  if (avx2) paths.push_back(&kAvx512Vnni);
#else
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512vl");
  if (avx512 && __builtin_cpu_supports("avx512vnni")) paths.push_back(&kAvx512Vnni);
  if (avx512) paths.push_back(&kAvx512);
#endif
  if (avx2) paths.push_back(&kAvx2);
#elif defined(STOW_ARM) && defined(__APPLE__)
  int dot = 0;
  size_t size = sizeof dot;
  if (!sysctlbyname("hw.optional.arm.FEAT_DotProd", &dot, &size, nullptr, 0) && dot)
    paths.push_back(&kNeonDot);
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
