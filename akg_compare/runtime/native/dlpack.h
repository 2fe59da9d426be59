/* DLPack's DLTensor. */
#ifndef AKG_DLPACK_H
#define AKG_DLPACK_H

#include <stdint.h>

typedef struct {
  char *data;
  int32_t device_type, device, rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} dl_tensor;

#endif
