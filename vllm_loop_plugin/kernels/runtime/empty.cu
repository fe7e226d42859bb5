// Compiled and loaded at startup, to see whether NVRTC works.
extern "C" __global__ void empty() {}
