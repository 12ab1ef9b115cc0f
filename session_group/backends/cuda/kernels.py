"""The CUDA kernels that move rows. They include no header, so NVRTC alone compiles them."""

WORDS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned int", 8: "unsigned long long"}
NAMES = tuple(f"{kernel}{size}" for kernel in ("gather", "scatter") for size in WORDS)

_KERNELS = """
extern "C" __global__ void gatherSIZE(WORD* target, const int* columns, long long count, long long width,
                                      const Address* addresses, long long pieces,
                                      const WORD* given, long long given_width) {
    long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    const int* column = columns + 3 * (i % width);
    int piece = column[0], place = column[1], format = column[2];
    const WORD* row = piece < 0 ? given + i / width * given_width : (const WORD*)addresses[i / width * pieces + piece];
    if (!row) {
        target[i] = 0;
    } else if (format == 0) {
        target[i] = row[place];
    } else if (format == 1) {
        target[i] = (WORD)__float_as_uint(widened(((const unsigned short*)row)[place]));
    } else {
        target[i] = (WORD)__float_as_uint(((const signed char*)row)[4 + place] * *(const float*)row);
    }
}

extern "C" __global__ void scatterSIZE(const Address* addresses, const WORD* source, long long count, long long width) {
    long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count && addresses[i / width]) ((WORD*)addresses[i / width])[i % width] = source[i];
}
"""
SOURCE = """
typedef unsigned long long Address;

__device__ float widened(unsigned short half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}
""" + "".join(_KERNELS.replace("SIZE", str(size)).replace("WORD", word) for size, word in WORDS.items())
