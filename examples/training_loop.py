"""Feeds numpy arrays to a training loop: a new shuffle each epoch, one shard for each process.

RANK and WORLD_SIZE come from the environment, as torchrun sets them.
"""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

import spill

DIMENSIONS, BATCH_ROWS = 64, 256
SHARD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def batches(
    samples: spill.Plan, epoch: int, steps_done: int = 0
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """To resume from a checkpoint, give its epoch and the steps that it had taken in that."""
    with samples.shuffle(seed=epoch).to_reader(
        memory="128MB", batch_rows=BATCH_ROWS, shard=SHARD, skip_rows=steps_done * BATCH_ROWS
    ) as reader:
        for batch in reader:
            features = batch["embedding"].flatten().to_numpy().reshape(-1, DIMENSIONS)
            yield features, batch["target"].to_numpy()


def make_samples(path: Path) -> None:
    rng = np.random.default_rng(0)
    features = rng.standard_normal((20_000, DIMENSIONS), np.float32)
    embeddings = pa.FixedSizeListArray.from_arrays(features.ravel(), DIMENSIONS)
    targets = features @ rng.standard_normal(DIMENSIONS, np.float32)
    spill.scan(pa.table({"embedding": embeddings, "target": targets})).write(path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        make_samples(path := Path(folder, "samples.spill"))
        samples, weights = spill.scan(path), np.zeros(DIMENSIONS)
        for epoch in range(3):
            losses = []
            for features, targets in batches(samples, epoch):
                errors = features @ weights - targets
                weights -= 0.05 * features.T @ errors / len(errors)
                losses.append(np.mean(errors**2))
            print(f"epoch {epoch}: loss {np.mean(losses):.6f}")
