// The driver's management library, for a machine whose GPUs are named after how they behave.
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { kSuccess = 0, kNotSupported = 3, kNotFound = 6 };
static int healthy;
static int reticent;

int nvmlInit_v2(void) { return kSuccess; }
int nvmlShutdown(void) { return kSuccess; }

int nvmlSystemGetDriverVersion(char* version, unsigned length) {
  snprintf(version, length, "580.65.06");
  return kSuccess;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char* bus_id, void** gpu) {
  while (strcmp(bus_id, "hung") == 0) sleep(1);
  *gpu = strcmp(bus_id, "healthy") == 0 ? &healthy : &reticent;
  return strcmp(bus_id, "absent") == 0 ? kNotFound : kSuccess;
}

int nvmlDeviceGetEnforcedPowerLimit(const void* gpu, unsigned* milliwatts) {
  *milliwatts = 700000;
  return gpu == &healthy ? kSuccess : kNotSupported;
}

int nvmlDeviceGetEccMode(const void* gpu, int* current, int* pending) {
  *current = 1;
  *pending = 0;
  return gpu == &healthy ? kSuccess : kNotSupported;
}
