// A driver library that prints what it is asked, to check the calls after cuda.bindings has marshalled them.
#include <cstdio>
#include <cstring>

#ifdef QUIET
#define printf(...) 0
#endif

long launches;

namespace {

thread_local long current, below[8];
thread_local int depth;

int init(unsigned) { return 0; }
int device_get(int* device, int index) { return *device = index, 0; }
int attribute(int* value, int which, int device) { return *value = 1000 * which + device, 0; }
int retain(long* context, int device) { return *context = 100 + device, 0; }
int get_current(long* context) { return *context = current, 0; }
int push(long context) { return below[depth++] = current, current = context, 0; }
int pop(long* context) { return *context = current, current = below[--depth], 0; }
int synchronize() { return 700; }
int is_capturing(long stream, int* status) { return *status = stream == 6, 0; }
int load(long* module, const char* image) {
  return printf("load %s in %ld\n", image, current), *module = 7, 0;
}
int function(long* found, long module, const char* name) {
  return printf("find %s in %ld\n", name, module), *found = 8, 0;
}
int get_attribute(int* value, int which, long) { return *value = 1000 * which, 0; }
int set_attribute(long function, int which, int value) {
  return printf("set %ld %d %d\n", function, which, value), 0;
}

int launch(
    long function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
    unsigned shared, long stream, long** words, long extra) {
  printf(
      "launch %ld in %ld: %u %u %u, %u %u %u, %u, stream %ld, extra %ld: %ld %ld %ld %ld %g\n", function,
      current, gx, gy, gz, bx, by, bz, shared, stream, extra, *words[0], *words[1], *words[2], *words[3],
      *(double*)words[4]);
  ++launches;
  return 0;
}

}  // namespace

extern "C" int cuGetProcAddress_v2(const char* name, void** found, int, unsigned long, int*) {
  const struct {
    const char* name;
    void* address;
  } table[] = {
      {"cuInit", (void*)init},
      {"cuDeviceGet", (void*)device_get},
      {"cuDeviceGetAttribute", (void*)attribute},
      {"cuDevicePrimaryCtxRetain", (void*)retain},
      {"cuCtxGetCurrent", (void*)get_current},
      {"cuCtxPushCurrent", (void*)push},
      {"cuCtxPopCurrent", (void*)pop},
      {"cuCtxSynchronize", (void*)synchronize},
      {"cuStreamIsCapturing", (void*)is_capturing},
      {"cuModuleLoadData", (void*)load},
      {"cuModuleGetFunction", (void*)function},
      {"cuFuncSetAttribute", (void*)set_attribute},
      {"cuFuncGetAttribute", (void*)get_attribute},
      {"cuLaunchKernel", (void*)launch}};
  *found = nullptr;
  for (const auto& entry : table) {
    if (!strcmp(entry.name, name)) *found = entry.address;
  }
  return 0;
}
