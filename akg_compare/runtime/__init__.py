"""Array intake, layouts, the kernel cache and launching. Nothing here imports TVM."""
