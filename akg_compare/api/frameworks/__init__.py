"""Calls inside the tracers of torch and JAX. Each file that imports one waits for the user to."""
