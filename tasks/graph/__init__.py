"""From a whole network to its tasks.

    pytorch                  a traced module is spelled as ONNX nodes
    onnx_file, onnx_import   an ONNX file becomes a Graph of Relax operators
    converters               the table of ONNX operators, and how each is spelled in Relax
    indexing                 gathers and scatters stay in bounds, and their indices are checked
    pieces                   which nodes are left to ONNX Runtime, and the pieces between them
    simplify                 one spelling for each computation; scales folded into weights
    rounding                 where those rewrites must not change the last bit
    layout                   channels last, with transposes sunk until they cancel
    fusion                   which operators share a kernel
    lowering                 runs the passes above and makes a PrimFunc of each kernel
    legalization             the few kernels that are ours and not TVM's
    extraction               a Task for each call of a PrimFunc

Tuning and compiling both start from `reading`, so they see the same workloads.
"""

from tasks.graph.extraction import relax_tasks
from tasks.graph.onnx_source import onnx_tasks

__all__ = ["onnx_tasks", "relax_tasks"]
