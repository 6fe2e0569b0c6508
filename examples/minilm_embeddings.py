"""The embedding stage of sentence-transformers/all-MiniLM-L6-v2, built from graph operators.

Three takes and two additions become one kernel, for any number of tokens.
"""

import numpy as np
import tvm
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tvm import relax, tirx

import relay_ops

NAME = "sentence-transformers/all-MiniLM-L6-v2"


def embedding_stage(tables: list[np.ndarray]) -> tvm.IRModule:
    tokens = tirx.Var("tokens", "int64")
    ids = [
        relax.Var(name, relax.TensorType([tokens], "int64"))
        for name in ("words", "positions", "types")
    ]
    builder = relax.BlockBuilder()
    with builder.function("main", ids):
        word, position, kind = (
            relay_ops.take(relax.const(table), index, axis=0, mode="raise")
            for table, index in zip(tables, ids, strict=True)
        )
        builder.emit_func_output(relax.op.add(relax.op.add(word, position), kind))
    return builder.get()


def main() -> None:
    weights = load_file(hf_hub_download(NAME, "model.safetensors"))
    tables = [
        weights[f"embeddings.{name}_embeddings.weight"]
        for name in ("word", "position", "token_type")
    ]
    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    tokenizer.no_padding()
    embed = relax.VirtualMachine(relay_ops.build(embedding_stage(tables)), tvm.cpu())["main"]

    for texts in (["A short sentence."], ["Where is the station?", "It is behind the old market."]):
        encoded = tokenizer.encode(*texts)
        ids = [np.array(encoded.ids), np.arange(len(encoded.ids)), np.array(encoded.type_ids)]
        expected = tables[0][ids[0]] + tables[1][ids[1]] + tables[2][ids[2]]
        np.testing.assert_array_equal(embed(*ids).numpy(), expected)
        print(f"{len(encoded.ids)} tokens: equal to NumPy's result")

    ids[0][3] = len(tables[0])
    try:
        embed(*ids)
    except IndexError as error:
        print(f"IndexError: {error}")


if __name__ == "__main__":
    main()
