/* Which instructions this CPU has, by LLVM's names for them.
 *
 * The tables hold the features that LLVM generates code for. A CPU model has many others, which
 * are hints or are for systems code, and those count as present.
 */
#include "internal.h"

#include <string.h>

#ifdef __x86_64__
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
/* The registers that the operating system has to save, as bits of XCR0. */
enum { PLAIN = 0, YMM = 0x6, ZMM = 0xe6, APX = 1 << 19 };

static const struct {
    char name[20];
    unsigned leaf, subleaf, word, bit, state;
} FEATURES[] = {
    {"sse3", 1, 0, ECX, 0, PLAIN},          {"ssse3", 1, 0, ECX, 9, PLAIN},
    {"fma", 1, 0, ECX, 12, YMM},            {"sse4.1", 1, 0, ECX, 19, PLAIN},
    {"sse4.2", 1, 0, ECX, 20, PLAIN},       {"movbe", 1, 0, ECX, 22, PLAIN},
    {"popcnt", 1, 0, ECX, 23, PLAIN},       {"avx", 1, 0, ECX, 28, YMM},
    {"f16c", 1, 0, ECX, 29, YMM},           {"bmi", 7, 0, EBX, 3, PLAIN},
    {"avx2", 7, 0, EBX, 5, YMM},            {"bmi2", 7, 0, EBX, 8, PLAIN},
    {"avx512f", 7, 0, EBX, 16, ZMM},        {"avx512dq", 7, 0, EBX, 17, ZMM},
    {"avx512ifma", 7, 0, EBX, 21, ZMM},     {"avx512cd", 7, 0, EBX, 28, ZMM},
    {"avx512bw", 7, 0, EBX, 30, ZMM},       {"avx512vl", 7, 0, EBX, 31, ZMM},
    {"avx512vbmi", 7, 0, ECX, 1, ZMM},      {"avx512vbmi2", 7, 0, ECX, 6, ZMM},
    {"gfni", 7, 0, ECX, 8, PLAIN},          {"avx512vnni", 7, 0, ECX, 11, ZMM},
    {"avx512bitalg", 7, 0, ECX, 12, ZMM},   {"avx512vpopcntdq", 7, 0, ECX, 14, ZMM},
    {"avx512fp16", 7, 0, EDX, 23, ZMM},     {"avxvnni", 7, 1, EAX, 4, YMM},
    {"avx512bf16", 7, 1, EAX, 5, ZMM},      {"avxifma", 7, 1, EAX, 23, YMM},
    {"avxvnniint8", 7, 1, EDX, 4, YMM},     {"avxneconvert", 7, 1, EDX, 5, YMM},
    {"avxvnniint16", 7, 1, EDX, 10, YMM},   {"avx10.1", 7, 1, EDX, 19, ZMM},
    {"avx10.2", 0x24, 0, EBX, 1, ZMM},      {"egpr", 7, 1, EDX, 21, APX},
    {"lzcnt", 0x80000001, 0, ECX, 5, PLAIN}, {"sse4a", 0x80000001, 0, ECX, 6, PLAIN},
    {"xop", 0x80000001, 0, ECX, 11, YMM},   {"fma4", 0x80000001, 0, ECX, 16, YMM},
    {"tbm", 0x80000001, 0, ECX, 21, PLAIN},
};

static unsigned saved_state(void) {
    unsigned words[4], low = 0, high;
    __cpuid(1, words[EAX], words[EBX], words[ECX], words[EDX]);
    if (words[ECX] & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

static bool has(size_t row) {
    unsigned words[4] = {0}, state = FEATURES[row].state;
    __get_cpuid_count(FEATURES[row].leaf, FEATURES[row].subleaf, &words[EAX], &words[EBX],
                      &words[ECX], &words[EDX]);
    return (words[FEATURES[row].word] >> FEATURES[row].bit & 1) && (saved_state() & state) == state;
}

#else
#include <sys/auxv.h>

static const struct {
    char name[20];
    unsigned word, bit;
} FEATURES[] = {
    {"neon", AT_HWCAP, 1},     {"fullfp16", AT_HWCAP, 10}, {"rdm", AT_HWCAP, 12},
    {"complxnum", AT_HWCAP, 14}, {"sha3", AT_HWCAP, 17},   {"dotprod", AT_HWCAP, 20},
    {"sve", AT_HWCAP, 22},     {"fp16fml", AT_HWCAP, 23},  {"sve2", AT_HWCAP2, 1},
    {"fptoint", AT_HWCAP2, 8}, {"i8mm", AT_HWCAP2, 13},    {"bf16", AT_HWCAP2, 14},
    {"cssc", AT_HWCAP2, 34},   {"sve2p1", AT_HWCAP2, 36},  {"mops", AT_HWCAP2, 43},
};

static bool has(size_t row) { return getauxval(FEATURES[row].word) >> FEATURES[row].bit & 1; }

#endif

bool cpu_has(const char *feature) {
    for (size_t row = 0; row < sizeof FEATURES / sizeof *FEATURES; row++)
        if (!strcmp(feature, FEATURES[row].name)) return has(row);
    return true;
}
