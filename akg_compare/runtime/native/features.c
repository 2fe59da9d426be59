/* Tests the CPU for the instructions that a kernel may have been compiled with. */
#include <string.h>

#include "runner.h"

#if defined(__x86_64__)
#include <cpuid.h>

/* The register state that the operating system must save for a feature to be usable. */
enum { PLAIN = 0, AVX = 0x6, AVX512 = 0xE6 };
enum { EAX, EBX, ECX, EDX };

static const struct {
  const char *name;
  unsigned leaf, subleaf, word, bit, state;
} FEATURES[] = {
    {"sse3", 1, 0, ECX, 0, PLAIN},
    {"ssse3", 1, 0, ECX, 9, PLAIN},
    {"sse4.1", 1, 0, ECX, 19, PLAIN},
    {"sse4.2", 1, 0, ECX, 20, PLAIN},
    {"movbe", 1, 0, ECX, 22, PLAIN},
    {"popcnt", 1, 0, ECX, 23, PLAIN},
    {"fma", 1, 0, ECX, 12, AVX},
    {"avx", 1, 0, ECX, 28, AVX},
    {"f16c", 1, 0, ECX, 29, AVX},
    {"bmi", 7, 0, EBX, 3, PLAIN},
    {"bmi2", 7, 0, EBX, 8, PLAIN},
    {"avx2", 7, 0, EBX, 5, AVX},
    {"avx512f", 7, 0, EBX, 16, AVX512},
    {"avx512dq", 7, 0, EBX, 17, AVX512},
    {"avx512ifma", 7, 0, EBX, 21, AVX512},
    {"avx512cd", 7, 0, EBX, 28, AVX512},
    {"avx512bw", 7, 0, EBX, 30, AVX512},
    {"avx512vl", 7, 0, EBX, 31, AVX512},
    {"avx512vbmi", 7, 0, ECX, 1, AVX512},
    {"avx512vbmi2", 7, 0, ECX, 6, AVX512},
    {"gfni", 7, 0, ECX, 8, PLAIN},
    {"avx512vnni", 7, 0, ECX, 11, AVX512},
    {"avx512bitalg", 7, 0, ECX, 12, AVX512},
    {"avx512vpopcntdq", 7, 0, ECX, 14, AVX512},
    {"avx512fp16", 7, 0, EDX, 23, AVX512},
    {"avxvnni", 7, 1, EAX, 4, AVX},
    {"avx512bf16", 7, 1, EAX, 5, AVX512},
    {"lzcnt", 0x80000001, 0, ECX, 5, PLAIN},
    {"sse4a", 0x80000001, 0, ECX, 6, PLAIN},
    {"xop", 0x80000001, 0, ECX, 11, AVX},
    {"fma4", 0x80000001, 0, ECX, 16, AVX},
};

static int cpuid_bit(unsigned leaf, unsigned subleaf, unsigned word, unsigned bit) {
  unsigned words[4];
  return __get_cpuid_count(leaf, subleaf, words, words + 1, words + 2, words + 3) &&
         (words[word] >> bit & 1);
}

static unsigned saved_state(void) {
  unsigned low = 0, high;
  if (cpuid_bit(1, 0, ECX, 27)) __asm__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

int akg_cpu_has(const char *feature) {
  for (size_t row = 0; row < sizeof FEATURES / sizeof *FEATURES; row++) {
    if (strcmp(feature, FEATURES[row].name)) continue;
    return (saved_state() & FEATURES[row].state) == FEATURES[row].state &&
           cpuid_bit(FEATURES[row].leaf, FEATURES[row].subleaf, FEATURES[row].word,
                     FEATURES[row].bit);
  }
  return -1;
}

#elif defined(__aarch64__)
#include <sys/auxv.h>

static const struct {
  const char *name;
  unsigned long entry, bit;
} FEATURES[] = {
    {"neon", AT_HWCAP, 1},     {"lse", AT_HWCAP, 8},  {"fullfp16", AT_HWCAP, 10},
    {"dotprod", AT_HWCAP, 20}, {"sve", AT_HWCAP, 22}, {"sve2", AT_HWCAP2, 1},
    {"i8mm", AT_HWCAP2, 13},   {"bf16", AT_HWCAP2, 14}, {"sha3", AT_HWCAP, 17},
};

int akg_cpu_has(const char *feature) {
  for (size_t row = 0; row < sizeof FEATURES / sizeof *FEATURES; row++)
    if (!strcmp(feature, FEATURES[row].name))
      return getauxval(FEATURES[row].entry) >> FEATURES[row].bit & 1;
  return -1;
}

#else
#error "akg-compare supports x86-64 and AArch64"
#endif
