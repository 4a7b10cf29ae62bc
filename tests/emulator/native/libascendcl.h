// What tests, and the stand-in libhccl, can ask of the stand-in libascendcl.
#pragma once

#include <atomic>
#include <functional>

extern "C" {
int standInCalls(const char* call);
int standInTasks();                                           // What the copies so far have cost the device.
void standInFail(const char* call, int successes, int code);  // Once, after so many successes.
int standInQueued();                                          // Copies that have not landed.
int standInContexts();                                        // Those that were created and not yet destroyed.
void standInViolate(const char* rule);                        // For the rules that torch_npu enforces.
const char* standInViolations();                              // Rules broken since the last call, one a line.
}

// Work on the device, which returns an ACL code. It must end soon after its stream has been aborted.
using DeviceTask = std::function<int(const std::atomic<bool>& aborted)>;

int standInEnter(const char* call);                // Counts a call, and fails it as the runtime would one of its own.
int standInLaunch(void* stream, DeviceTask task);  // Unlike a copy, it runs whether or not anything waits for it.
bool standInIsSettled(void* stream);               // No task runs, and any failure was followed by an abort.
bool standInIsModelsContext();                     // Whether the thread is in a device's default context.
void standInCountCommunicator(void* context, int change);
