#pragma once

// What the calling thread's last test kernel was given, as text.
extern "C" __attribute__((visibility("default"))) const char* ReceivedByTestKernel();
