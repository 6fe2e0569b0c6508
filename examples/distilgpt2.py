"""distilbert/distilgpt2 through torch.export, returning the last token's logits."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import takeput

NAME = "distilbert/distilgpt2"
PROMPT = "The quickest way to find a word in a dictionary is to open it in the middle and then"


class LastLogits(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(NAME)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids, use_cache=False).logits[:, -1]


def prepare() -> tuple:
    """The compiled model, the PyTorch one, and inputs for both."""
    model = LastLogits().eval().requires_grad_(False)
    inputs = (AutoTokenizer.from_pretrained(NAME)(PROMPT, return_tensors="pt").input_ids,)
    dynamic = ({1: torch.export.Dim("tokens", max=1024)},)
    return (
        takeput.compile(torch.export.export(model, inputs, dynamic_shapes=dynamic)),
        model,
        inputs,
    )


if __name__ == "__main__":
    compiled, reference, (ids,) = prepare()
    for length in (ids.shape[1], 5):
        torch.testing.assert_close(
            compiled(ids[:, :length]), reference(ids[:, :length]), rtol=1e-4, atol=1e-3
        )
    word = AutoTokenizer.from_pretrained(NAME).decode(compiled(ids).argmax())
    print(f"distilgpt2 matches PyTorch: {PROMPT}[{word}]")
