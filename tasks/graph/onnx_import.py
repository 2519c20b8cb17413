"""An ONNX model as a Graph, by way of TVM's operator converters.

The converters run one node at a time, so that an error can name its node and each layer keeps its
name. Because every shape is fixed, the shape arithmetic that exporters leave in a model is all
constant; ONNX's own reference operators evaluate it, and the converters never see it.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from tasks.graph import expressions as ex
from tasks.graph.graph import Graph, kernels_of
from tasks.graph.onnx_file import input_types, load_model
from tasks.graph.onnx_operators import PREFERRED, Operands
from tuner.errors import InputError

_STANDARD_DOMAINS = ("", "ai.onnx")
_RANDOM = ("Random", "Bernoulli", "Multinomial")


def import_onnx(
    path: str | os.PathLike[str], shapes: Mapping[str, Sequence[int]]
) -> tuple[Graph, list[str]]:
    model = load_model(path)
    types = input_types(model.graph, shapes, path)
    graph = Graph([relax.Var(name, relax.TensorType(*ty)) for name, ty in types.items()])
    opsets = [entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS]
    importer = _Importer(graph, max(opsets, default=1))
    try:
        with warnings.catch_warnings(action="ignore"):
            graph.result = relax.Tuple(importer.run(model.graph))
    except InputError as error:
        raise InputError(f"{path}, {error}") from error
    graph.kernels = kernels_of(importer.bb.get())
    return graph, [output.name for output in model.graph.output]


class _Importer(onnx_frontend.ONNXGraphImporter):
    def __init__(self, graph: Graph, opset: int) -> None:
        super().__init__({}, "float32")
        self.graph, self.opset = graph, opset
        self.values: dict[str, relax.Expr] = {param.name: param for param in graph.params}
        self.left_out: dict[str, str] = {}  # optional outputs that TVM lacks, and their nodes
        self.supported = {*onnx_frontend._get_convert_map(), "If"}

    def run(self, body: onnx.GraphProto) -> list[relax.Expr]:
        for tensor in body.initializer:
            try:
                self.values[tensor.name] = _constant(onnx.numpy_helper.to_array(tensor))
            except (TypeError, ValueError) as error:
                raise InputError(
                    f"weight {tensor.name!r}: cannot be read ({_reason(error)}); export it again."
                ) from error
        for node in body.node:
            name = node.name or next(iter(node.output), node.op_type)
            place = f"node {name!r} ({node.op_type})"
            operands = [self._value(source, place) if source else None for source in node.input]
            try:
                results = self._evaluate(node, operands) or self._convert(node, name, operands)
            except InputError:
                raise
            except Exception as error:  # the converters raise every kind, assertions included
                raise InputError(
                    f"{place}: this use of the operator is not supported ({_reason(error)}); "
                    "replace it, or cut the model before it."
                ) from error
            self.values.update(zip(node.output, results, strict=False))
            self.left_out.update(dict.fromkeys(node.output[len(results) :], place))
        return [self._value(output.name, "the outputs") for output in body.output]

    def _value(self, name: str, place: str) -> relax.Expr:
        if name in self.left_out:
            raise InputError(
                f"{self.left_out[name]}: its optional output {name!r} is not supported; "
                "export the model without it."
            )
        if name not in self.values:
            raise InputError(f"{place}: nothing before it computes {name!r}; check the export.")
        return self.values[name]

    def _evaluate(self, node: onnx.NodeProto, operands: Operands) -> list[relax.Expr] | None:
        """The node's results, if they are known before the model runs."""
        if node.domain not in _STANDARD_DOMAINS or node.op_type.startswith((*_RANDOM, "If")):
            return None
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            return [_constant(onnx.numpy_helper.to_array(node.attribute[0].t))]
        if node.op_type in ("Shape", "Size"):  # these need only a stand-in of the right shape
            feeds = {node.input[0]: np.broadcast_to(np.int8(0), ex.shape_of(operands[0]))}
        elif all(x is None or ex.is_constant(x) for x in operands):
            given = zip(node.input, operands, strict=True)
            feeds = {name: ex.array_of(x) for name, x in given if x is not None}
        else:
            return None
        from onnx.reference import ReferenceEvaluator

        try:
            results = ReferenceEvaluator(node, opsets={"": self.opset}).run(None, feeds)
            return [_constant(np.asarray(result)) for result in results]
        except Exception:  # the reference lacks some old versions; TVM may have them
            return None

    def _convert(self, node: onnx.NodeProto, name: str, operands: Operands) -> list[relax.Expr]:
        kind = node.op_type
        if kind not in self.supported or node.domain not in (*_STANDARD_DOMAINS, "com.microsoft"):
            raise InputError(
                f"node {name!r}: the operator {f'{node.domain}.{kind}'.lstrip('.')} is not "
                "supported; replace it, or cut the model before it."
            )
        attrs = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        attrs = {key: tuple(a) if isinstance(a, list) else a for key, a in attrs.items()}
        attrs["tvm_custom"] = {"name": name, "num_outputs": len(node.output)}
        if kind == "If":
            if not ex.is_constant(operands[0]):
                raise ValueError("its condition depends on the data")
            return self.run(attrs["then_branch" if ex.array_of(operands[0]) else "else_branch"])
        operands = onnx_frontend.onnx_input(operands)
        self.bb._begin_binding_block()
        try:
            result = PREFERRED[kind](operands, attrs) if kind in PREFERRED else None
            if result is None:
                result = self._convert_operator(kind, operands, attrs, self.opset)
        finally:
            block = self.bb._end_block()
        result = self.graph.splice(block.bindings, result, name=name)
        if isinstance(result, relax.Tuple):
            parts = len(result.fields)
        elif isinstance(result.ty, relax.TupleType):
            parts = len(result.ty.fields)
        else:
            return [result]
        if "Sequence" in kind:  # a sequence is one value
            return [result]
        if kind == "LayerNormalization":  # TVM gives zeros for its mean and deviation
            parts = 1
        return [self.graph.emit(relax.TupleGetItem(result, i), name) for i in range(parts)]


def _constant(array: np.ndarray) -> relax.Expr:
    return ex.constant(array, str(array.dtype))


def _reason(error: Exception) -> str:
    lines = str(error).strip().splitlines()
    return lines[0][:160].rstrip(".") if lines else type(error).__name__
