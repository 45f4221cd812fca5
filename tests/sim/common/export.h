// Marks the functions that a simulated library exports; everything else is built hidden.
#pragma once

#define PUBLIC __attribute__((visibility("default")))
