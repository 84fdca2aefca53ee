"""Training runs that the tests start in processes of their own: `python runs.py NAME [ARGUMENTS]`."""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxkan
import witness
from jaxkan._model.modules import to_network
from jaxkan._solvers import descent

X = np.random.default_rng(0).uniform(-1, 1, (203, 2))
Y = np.sin(3 * X[:, 0]) * X[:, 1]


def new(seed=0):
    return jaxkan.KAN([2, 8, 1], grid=3, rngs=nnx.Rngs(seed))


def mesh():
    return jax.sharding.Mesh(jax.devices(), ("data",))


def draw(key):
    x = jax.random.uniform(key, (50, 2), minval=-1)
    return x, jnp.sin(3 * x[:, 0]) * x[:, 1]


def close(first, second):
    np.testing.assert_allclose(first.history["loss"], second.history["loss"], rtol=1e-3)
    np.testing.assert_allclose(jaxkan.predict(first.model, X), jaxkan.predict(second.model, X), atol=1e-3)


def on_devices():
    """Eight devices against one, with row counts that do not divide."""
    options = {
        "optimizer": optax.sgd(0.05, 0.5),
        "validation": (X[:37], Y[:37]),
        "steps": 60,
        "sparsity": 1e-3,
    }
    alone = jaxkan.fit(new(), X, Y, batch_size=50, **options)
    close(jaxkan.fit(new(), X, Y, batch_size=50, mesh=mesh(), shard_parameters=True, **options), alone)
    close(jaxkan.fit(new(), draw, mesh=mesh(), **options), jaxkan.fit(new(), draw, **options))
    options.pop("validation")
    many = jaxkan.fit_many(
        [new(n) for n in range(3)], [X] * 3, [Y] * 3, batch_size=50, mesh=mesh(), **options
    )
    np.testing.assert_allclose(many[0].history["loss"], alone.history["loss"], rtol=1e-3)
    np.testing.assert_allclose(jaxkan.predict(alone.model, X, mesh=mesh()), alone.model(X), atol=1e-5)
    streams = [iter([(X[:50], Y[:50])] * count) for count in (30, 10, 25)]
    many = jaxkan.fit_many([new(n) for n in range(3)], streams, mesh=mesh(), steps=30)
    assert [result.status == "exhausted" for result in many] == [False, True, True]


def in_context():
    """Under `jax.set_mesh` with explicit axes, on a grid fine enough for gathers."""
    model, x = jaxkan.KAN([2, 2, 1], grid=50, rngs=nnx.Rngs(0)), np.resize(X, (8192, 2))
    gradient = jax.jit(jax.grad(lambda model, x: (model(x) ** 2).mean()))
    outputs, slopes = np.asarray(model(x)), np.asarray(gradient(model, x).layers[0].weight)
    alone, rho = jaxkan.fit(new(), X, Y, steps=20, batch_size=50), np.tile(np.eye(4) / 4, (8192, 1, 1))
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",))):
        model, rows = jaxkan.KAN([2, 2, 1], grid=50, rngs=nnx.Rngs(0)), jax.device_put(x, jax.P("data"))
        assert model(rows).sharding.spec[0] == "data"
        for found in (model(rows), model(x), jaxkan.predict(model, x), jaxkan.predict(model, x, mesh=mesh())):
            np.testing.assert_allclose(found, outputs, atol=1e-5)
        np.testing.assert_allclose(gradient(model, rows).layers[0].weight, slopes, atol=1e-5)
        close(jaxkan.fit(new(), X, Y, steps=20, batch_size=50, mesh=mesh()), alone)
        smallest = witness.min_pt_eigenvalue(jax.device_put(rho, jax.P("data")))
        assert smallest.sharding.spec[0] == "data" and np.allclose(smallest, 0.25)


def lowering():
    """Programs for CUDA and TPU, and what the sharded step exchanges."""
    from benchmarks.suites.scale import exchanged_bytes, first_call

    def states(key):
        batch = witness.sample(key, 4096)
        return batch.correlators, batch.entangled

    for platform in ("cuda", "tpu"):
        model = jaxkan.KAN([9, 24, 1], grid=100, rngs=nnx.Rngs(0))
        x, y = np.ones((4096, 9), np.float32), np.ones(4096)
        calls = [
            first_call(model, x, y, batch_size=4096, mesh=mesh()),
            first_call(model, states, loss="binary", mesh=mesh()),
            first_call(model, x, y, optimizer="adam", restarts=2),
        ]
        programs = [(jax.jit(descent.train, static_argnums=0), call) for call in calls]
        programs.append((jax.jit(jax.grad(lambda x, model=model: model(x).sum())), (x,)))
        for function, call in programs:
            text = jax.export.export(function, platforms=[platform])(*call).mlir_module()
            matmuls = re.findall(r"stablehlo.dot_general.*", text)
            assert matmuls and all("HIGHEST, HIGHEST" in line for line in matmuls)
            assert (
                "stablehlo.if" not in text
                and "callback" not in text
                and "all_gather" not in text
                and "f64" not in text
            )
    x, y = np.resize(X, (8192, 2)), np.resize(Y, 8192)
    calls = [
        first_call(new(), x, y, batch_size=rows, mesh=mesh(), shard_parameters=True) for rows in (64, 8192)
    ]
    small, large = map(exchanged_bytes, calls)
    assert 0 < small == large < 16 * to_network(new()).size
    assert calls[0][1].layers[0].weight.addressable_shards[0].data.shape == (1, 1, 2, 7)


def memory():
    """A device's memory in the compiled step, scratch included, with sharded weights and without."""
    from benchmarks.suites.scale import device_bytes, first_call

    model, x = jaxkan.KAN([128] * 9, grid=3, rngs=nnx.Rngs(0)), np.resize(X, (64, 128))
    calls = [
        first_call(model, x, x, steps=2, batch_size=64, mesh=mesh(), shard_parameters=on) for on in (0, 1)
    ]
    whole, sharded = map(device_bytes, calls)
    assert sharded < 0.5 * whole, (sharded, whole)
    print(sharded, whole)


def host(port, index):
    """One of two hosts with unequal shares, whose full batches must equal those of one device."""
    address = f"127.0.0.1:{port}"
    options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
    jax.distributed.initialize(address, 2, int(index), **options)
    share = slice(120) if index == "0" else slice(120, None)
    options = {"optimizer": optax.sgd(0.05, 0.5), "steps": 60, "batch_size": 203}
    alone = jaxkan.fit(new(), X, Y, validation=(X, -Y), **options)
    options |= {"mesh": mesh(), "shard_parameters": True, "validation": (X[share], -Y[share])}
    jaxkan.fit(new(), X, Y, checkpoint=f"own-{index}", restarts=1, steps=12)
    for _ in range(2):
        close(jaxkan.fit(new(), X[share], Y[share], checkpoint="run", **options), alone)
    batches = [(X[share], Y[share])] * (20 + 10 * int(index))
    assert jaxkan.fit(new(), iter(batches), mesh=mesh()).history["step"][-1] == -(-30 * 83 // 120)
    np.testing.assert_allclose(
        jaxkan.predict(alone.model, X[share], mesh=mesh()), alone.model(X[share]), atol=1e-5
    )


def resumable(folder=None):
    options = {"optimizer": optax.sgd(0.02, 0.5), "steps": 200, "grids": (3, 5), "validation": (X, Y)}
    options |= {
        "checkpoint": folder,
        "checkpoint_every": 0,
        "mesh": mesh() if jax.device_count() > 1 else None,
    }
    result = jaxkan.fit(new(), X, Y, batch_size=50, **options)
    np.save("result.npy", np.append(jaxkan.predict(result.model, X), result.history["loss"]))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    print("done")
