"""From programs to a library: one kernel's, or a whole network's.

compiler   builds and checks a model; `kernels` has `compile`, for one task
pytorch    the same for a traced module, which `eager_check` compares with PyTorch
precision  the number format of each layer, within a tolerance
targets    the CPUs that a library is for
programs   the schedule that each layer gets: its best record, or the search's first pick
network    a lowered graph as a plan: its steps, and where every tensor lives
weights    the constants, packed and stored once
plan       a plan as plain data; `tables` writes that as C
linking    kernels, tables, weights and the runtime, as one shared library
apply      `ApplyDatabase`, for a Relax pipeline of one's own
"""
