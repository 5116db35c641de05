import torch
import torch.nn.functional as F
from torch import nn


class Through(nn.Linear):
    """Hands `function` a deferred tensor."""

    def __init__(self, function):
        super().__init__(8, 8)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x).tanh() * 2)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def learn(model, *inputs):
    output = model(*inputs or [torch.randn(4, 8)])
    if output.requires_grad:
        output.square().sum().backward()
    return output, gradients(model)


class Language(nn.Module):
    """A padded batch through one block and a head. With `labels` it gives the loss too."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(30, 16), nn.LayerNorm(16)
        self.qkv, self.out, self.head = nn.Linear(16, 48), nn.Linear(16, 16), nn.Linear(16, 30)

    def forward(self, tokens, labels=None, embedded=None):
        x = self.embedding(tokens) if embedded is None else embedded
        q, k, v = (y.unflatten(2, (2, 8)).transpose(1, 2) for y in self.qkv(x).chunk(3, -1))
        y = F.scaled_dot_product_attention(q, k, v, (tokens > 0)[:, None, None], 0.1)
        hidden = self.norm(x + F.gelu(self.out(y.transpose(1, 2).flatten(2))))
        outputs = {"hidden": hidden, "logits": self.head(hidden)}
        if labels is not None:
            outputs["loss"] = F.cross_entropy(outputs["logits"].view(-1, 30), labels.view(-1))
        return outputs


def padded():
    tokens = torch.randint(1, 30, (3, 10)) * (torch.arange(10) < torch.tensor([[3], [10], [5]]))
    return tokens, tokens.masked_fill(tokens == 0, -100)
