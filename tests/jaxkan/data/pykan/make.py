"""Writes the checkpoints in this folder, and pykan's outputs for each. Run it with pykan 0.2.8."""

import json
from pathlib import Path

import torch
from kan import KAN

HERE = Path(__file__).parent
torch.manual_seed(0)
Path("model").mkdir(exist_ok=True)  # prune() writes there
x = torch.rand(200, 3) * 2 - 1
y = torch.exp(torch.sin(3 * x[:, :1]) + x[:, 1:2] ** 2)
data = {"train_input": x, "train_label": y, "test_input": x, "test_label": y}
rows = torch.cat([x[:8], 1.5 * x[8:16], 6 * x[16:24]])
expected = {}


def trained(width, **options):
    model = KAN(width, auto_save=False, **options)
    model.fit(data, steps=5, lamb=0.002)
    model(x)
    return model


def keep(name, model, columns=slice(None)):
    model.auto_save = False
    model.saveckpt(HERE / name)
    (HERE / f"{name}_cache_data").unlink()
    expected[name] = {"x": rows[:, columns].tolist(), "y": model.double()(rows.double()).tolist()}
    model.float()(x)


model = trained([3, 3, 1])
keep("trained", model)
keep("refined", model.refine(7))
model.remove_edge(0, 0, 0, log_history=False)
keep("pruned", model.prune(node_th=0.05))
keep("fewer-inputs", model.prune_input(active_inputs=[0, 1], log_history=False), [0, 1])
keep("products", trained([3, [1, 1], 1], mult_arity=3, k=2, affine_trainable=True))
keep("mixed-products", trained([3, [0, 2], 1], mult_arity=[[], [2, 3], []], base_fun="identity"))
model = trained([3, 2, 1], affine_trainable=True)
for edge, name in {(0, 0, 0): "cos", (0, 1, 1): "x^2", (0, 2, 0): "0", (1, 1, 0): "tanh"}.items():
    model.fix_symbolic(*edge, name, log_history=False)
keep("symbolic", model)
(HERE / "expected.json").write_text(json.dumps(expected) + "\n")
