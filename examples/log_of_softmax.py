"""A hand-written cross-entropy, which holds until the model grows sure of itself.

whynan run examples/log_of_softmax.py
"""

import torch

torch.manual_seed(0)
labels = torch.arange(96) % 3
points = 8 * torch.eye(3)[labels] + torch.randn(96, 3)
model = torch.nn.Linear(3, 3)
optimizer = torch.optim.Adam(model.parameters(), lr=0.5)

for step in range(200):
    logits = model(points * (1 + step / 20))
    probs = logits.softmax(dim=1)
    loss = -(torch.eye(3)[labels] * probs.log()).sum(dim=1).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
