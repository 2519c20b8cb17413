"""Building, checking and timing candidates. Unchecked code runs in worker processes only.

`job` is the interface. `pool` runs jobs on this machine, and `cluster` on many. A worker is forked
by `fork_server`, and does each job in `trials`: `native` builds and runs the code, and `fixture`
holds the arrays and the right answers.
"""
