"""From a kernel's TE to machine code. This folder imports TVM, and runs in the worker."""
