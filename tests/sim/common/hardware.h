// The simulated machine's devices, as the GPUSIM_* variables describe them.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MAX_DEVICES = 16, UUID_BYTES = 16, UUID_TEXT_BYTES = 41, CUDA_VERSION = 13020 };

// Devices are named by `index`, their place in PCI order, which is also NVML's index.
// The partitions of the first card, if it has any, follow the cards.
int hardware_device_count(void);
int hardware_card_count(void);
bool hardware_is_partitioned(int index);
bool hardware_is_partition(int index);
int hardware_gpu_instance(int index);
uint64_t hardware_capacity_bytes(void);
uint64_t hardware_reserved_bytes(void);
int hardware_pci_bus(int index);
void hardware_name(int index, char *name, size_t length);
void hardware_uuid(int index, uint8_t uuid[UUID_BYTES]);
void hardware_uuid_text(int index, char text[UUID_TEXT_BYTES]);

long setting_number(const char *variable, long fallback);
int setting_is(const char *variable, const char *value);
