"""From a call to a program that runs: tracing, the spellings of each library, and dispatch."""
