/* Calls an exported kernel. It needs neither TVM nor Python. */
#include <math.h>
#include <stdio.h>

#include "ac_in_range.h"

enum { SIZE = 5 };

int main(void) {
  const float x[SIZE] = {0.07f, -1, NAN, 0.5f, 1};
  uint8_t mask[SIZE];
  int64_t count;
  int status = ac_in_range(x, 0.07, 1.0, mask, &count, SIZE);
  if (status != AKG_OK) {
    fprintf(stderr, "ac_in_range failed with status %d\n", status);
    return 1;
  }
  printf("%d in range:", (int)count);
  for (int i = 0; i < SIZE; i++)
    if (mask[i]) printf(" %g", x[i]);
  printf("\n");
  return 0;
}
