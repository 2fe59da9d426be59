// Calls the export through TVM's FFI. It needs libtvm_ffi.so, and neither TVM nor Python.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>

#include <cmath>
#include <iostream>
#include <numeric>
#include <vector>

namespace ffi = tvm::ffi;

int main(int argc, char **argv) {
  if (argc != 2) return std::cerr << "usage: main FOLDER\n", 2;
  ffi::Module library = ffi::Module::LoadFromFile(std::string(argv[1]) + "/liboutliers.so");
  ffi::Function outliers = library->GetFunction("outliers").value();

  int64_t shape[] = {256, 1024};
  std::vector<float> x(shape[0] * shape[1]), centre(shape[1], 5), limit(shape[1], 4);
  std::vector<int64_t> counts(shape[0]);
  for (size_t i = 0; i < x.size(); i++) x[i] = i % 11;
  x[5] = NAN;

  const DLDevice cpu{kDLCPU, 0};
  const DLDataType float32{kDLFloat, 32, 1}, int64{kDLInt, 64, 1};
  DLTensor tensors[] = {{x.data(), cpu, 2, float32, shape},
                        {centre.data(), cpu, 1, float32, shape + 1},
                        {limit.data(), cpu, 1, float32, shape + 1},
                        {counts.data(), cpu, 1, int64, shape}};
  outliers(&tensors[0], &tensors[1], &tensors[2], &tensors[3]);
  std::cout << "C++: " << std::accumulate(counts.begin(), counts.end(), int64_t{0}) << " outliers, "
            << counts[0] << " in the first row\n";

  try {
    outliers(&tensors[0], &tensors[0], &tensors[2], &tensors[3]);
  } catch (const ffi::Error &error) {
    std::cout << "C++: " << error.message() << "\n";
  }
}
