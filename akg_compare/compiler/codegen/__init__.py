"""The tools that turn generated code into a library or a cubin, and TVM's targets."""
