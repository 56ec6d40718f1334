"""Learn a second task without forgetting the first, by reconciling their gradients.

A net that knows the digits 0 to 4 is taught 5 to 9. The two tasks pull its weights in opposite
directions, so training on the new one alone erases the old. A few rows kept from the first task
show when the gradients conflict, and give a direction that lowers both losses.
"""

import copy
from typing import TypeVar

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import minidx as mx

G = TypeVar("G", bound=mx.Gradients)

STEPS, BATCH_SIZE, REMEMBERED = 400, 32, 100


def reconcile(new: G, old: G) -> bool:
    """If the gradients conflict, point `new` halfway between them and return True."""
    cosine = new.cosine_similarity(old)
    if cosine is None or cosine >= 0:
        return False
    old.scale(new.norm() / old.norm())
    new.merge(old, 0.5)
    return True


pixels, labels = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(pixels / 16, labels, random_state=0, stratify=labels)
old_rows, new_rows = np.flatnonzero(y < 5), np.flatnonzero(y >= 5)
remembered = old_rows[:REMEMBERED]


def report(title: str, model: mx.AnyModel) -> None:
    old, new = (mx.metrics.accuracy(model(x_test[k]), y_test[k]) for k in (y_test < 5, y_test >= 5))
    print(f"{title}: {old:.1%} on 0 to 4, {new:.1%} on 5 to 9")


loss, optimizer = mx.CrossEntropy(), mx.SGD(0.1, momentum=0.5)
model = (mx.Linear(64, 32) >> mx.Tanh() >> mx.Linear(32, 10)).build(seed=0)
mx.Trainer(model, loss, optimizer).fit(x[old_rows], y[old_rows], epochs=10)
report("first task alone", model)

forgetful, careful = (mx.Trainer(m, loss, optimizer) for m in (copy.deepcopy(model), model))
rng, conflicts = np.random.default_rng(0), 0
for batch in rng.choice(new_rows, (STEPS, BATCH_SIZE)):
    forgetful.step(x[batch], y[batch])

    _, new = model.loss_and_grads(x[batch], y[batch], loss)
    _, old = model.loss_and_grads(x[remembered], y[remembered], loss)
    conflicts += reconcile(new, old)
    careful.apply(new)

report("second task alone", forgetful.model)
report("reconciled", model)
print(f"the gradients conflicted in {conflicts} of {STEPS} steps")

# Gradients have the same structure as the net, so you can compare them layer by layer.
_, new = model.loss_and_grads(x[new_rows], y[new_rows], loss)
_, old = model.loss_and_grads(x[old_rows], y[old_rows], loss)
print(f"cosine in the first layer: {new[0].cosine_similarity(old[0]):.2f}")
print(f"cosine in the last layer: {new[2].cosine_similarity(old[2]):.2f}")
