// Rust's wheels import ProcessPrng from bcryptprimitives.dll, which Wine 8 lacks. It is linked
// without the C library, which Zig would take a minute to compile.

unsigned char SystemFunction036(void* buffer, unsigned size);  // RtlGenRandom

__declspec(dllexport) int ProcessPrng(void* buffer, unsigned long long size) {
    return SystemFunction036(buffer, (unsigned)size);
}

int DllMainCRTStartup(void* library, unsigned reason, void* reserved) { return 1; }
