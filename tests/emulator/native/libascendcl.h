// What tests can ask of the stand-in libascendcl.
#pragma once

extern "C" {
int standInCalls(const char* call);
int standInTasks();                                           // What the copies so far have cost the device.
void standInFail(const char* call, int successes, int code);  // Once, after so many successes.
int standInQueued();                                          // Copies that have not landed.
void standInViolate(const char* rule);                        // For the rules that torch_npu enforces.
const char* standInViolations();                              // Rules broken since the last call, one a line.
}
