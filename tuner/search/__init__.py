"""The one loop, in `loop`, and its parts.

scheduler     which task gets the next trial
strategies    which Config that trial gets; `transfer` lends it other workloads' winners
memory        what earlier records teach the ranker; `machine_rates` fits its prior
finals        which records are re-timed at the end, and which of them wins
run_records   what a run reads from its database and writes to it
lookup        from a task to its stored program; `serving` checks that, or finds another
"""
