"""The model that the files in data/stored-v1 were written from. Their pickles name it as `__main__.Net`."""

import torch
from torch import nn

TOKENS = torch.arange(12).view(2, 6)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.attention = nn.Embedding(12, 8), nn.MultiheadAttention(8, 4, batch_first=True)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)) for _ in range(3)))
        self.conv, self.norm, self.head = nn.Conv1d(8, 8, 1), nn.BatchNorm1d(8), nn.Linear(8, 3)

    def forward(self, tokens):
        x = self.embed(tokens)
        x = self.blocks(x + self.attention(x, x, x)[0])
        return self.head(self.norm(self.conv(x.transpose(1, 2))).mean(2))


def build():
    torch.manual_seed(0)
    return Net().eval()
