import numpy as np
from onnx import helper, numpy_helper


def onnx_model(nodes, inputs, constants=None):
    """`inputs` maps names to a type and a shape. The output is `y`."""
    element = {
        name: helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        for name, (dtype, _) in inputs.items()
    }
    graph = helper.make_graph(
        nodes,
        "model",
        [
            helper.make_tensor_value_info(name, element[name], shape)
            for name, (_, shape) in inputs.items()
        ],
        [helper.make_empty_tensor_value_info("y")],
        [numpy_helper.from_array(array, name) for name, array in (constants or {}).items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
