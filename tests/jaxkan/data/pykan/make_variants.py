"""Writes checkpoints with other base functions and guarded edges, and pykan 0.2.8's outputs for each."""

import json
from pathlib import Path

import torch
from kan import KAN

HERE = Path(__file__).parent
x = torch.tensor([-7, -1.6, -0.9, -0.3, -0.02, -1e-5, 0.004, 0.07, 0.5, 0.99995, 1.5, 4.7])[:, None]
expected = {"x": x.tolist()}


def keep(name, model):
    model.saveckpt(HERE / name)
    (HERE / f"{name}_cache_data").unlink()
    return model.double()


for name, base in {"relu": torch.nn.ReLU(), "tanh": torch.tanh, "lambda": lambda x: torch.tanh(x)}.items():
    expected[name] = keep(name, KAN([1, 1], base_fun=base, auto_save=False))(x.double()).tolist()
names = "1/x 1/x^2 1/x^3 1/x^4 1/x^5 sqrt 1/sqrt(x) exp log arctanh arcsin arccos".split()  # noqa: SIM905
model = KAN([1, len(names)], auto_save=False)
for output, name in enumerate(names):
    model.fix_symbolic(0, 0, output, name, fit_params_bool=False, log_history=False)
keep("guarded", model)
for y_th in (10.0, 1000.0):
    expected[str(y_th)] = model(x.double(), singularity_avoiding=True, y_th=y_th).tolist()
(HERE / "variants.json").write_text(json.dumps(expected) + "\n")
