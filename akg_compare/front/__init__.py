"""The public functions and the command line. TVM is imported on a cache miss only."""
