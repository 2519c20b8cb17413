"""Loading and running a compiled library. This package imports only NumPy and `tuner.errors`.

c/         the runtime that every library carries: threads, memory, the C interface
library    opens a library, and calls its plans
kernel     `Kernel`, and `model` has `Model`: what a user calls
loading    `load`, which gives one of those two
format_1   libraries of release 0.1, which alone need TVM
host       the CPUs and the memory that this process may use
"""
