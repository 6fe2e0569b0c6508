"""Xenova/all-MiniLM-L6-v2 from its ONNX file, with a dynamic batch and length."""

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import takeput

TEXT = (
    "A lookup table turns each token into a vector, and the layers above it mix the vectors until "
    "a single one can stand for the whole passage. Search engines compare such vectors to find "
    "documents that mean the same thing as a question, even when the two have hardly any words in "
    "common at all."
)


def prepare(options: onnxruntime.SessionOptions | None = None) -> tuple:
    """The compiled model, ONNX Runtime's, and inputs for both."""
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(
        hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "tokenizer.json")
    )
    tokenizer.no_padding()
    ids = np.array([tokenizer.encode(TEXT).ids])
    session = onnxruntime.InferenceSession(path, options)
    names = [entry.name for entry in session.get_inputs()]

    def reference(*arrays: np.ndarray) -> np.ndarray:
        return session.run(None, dict(zip(names, arrays, strict=True)))[0]

    return takeput.compile(path), reference, (ids, np.ones_like(ids), np.zeros_like(ids))


if __name__ == "__main__":
    compiled, reference, inputs = prepare()
    for length in (inputs[0].shape[1], 7):
        shorter = [array[:, :length] for array in inputs]
        np.testing.assert_allclose(compiled(*shorter), reference(*shorter), atol=1e-4)
        print(f"MiniLM matches ONNX Runtime on {length} tokens")
