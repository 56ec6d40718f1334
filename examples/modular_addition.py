"""Learn addition modulo 10, with the net and the recipe of the Rust crate minidx."""

import numpy as np

import minidx as mx

STEPS, BATCH_SIZE = 5000, 10
ONE_HOT = np.eye(10)

net = mx.Linear(20, 35) >> mx.Sigmoid() >> mx.Linear(35, 10) >> mx.Softmax()
model = net.build(seed=0)

# `TrainParams` optimizers scale each step by the loss, so the steps shrink as the net learns.
optimizer = mx.TrainParams(2e-2).rmsprop(0.8, momentum=0.85)
x, sums = mx.problems.modular_addition(STEPS * BATCH_SIZE, seed=0)
mx.Trainer(model, mx.BCE(), optimizer).fit(x, ONE_HOT[sums], batch_size=BATCH_SIZE)

a, b = np.divmod(np.arange(100), 10)
predicted = model(np.hstack([ONE_HOT[a], ONE_HOT[b]])).argmax(-1)
print(predicted.reshape(10, 10))
print(f"sums right: {np.sum(predicted == (a + b) % 10)} of 100")
