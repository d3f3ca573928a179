"""Trains a classifier of token sequences. Stop it at any time: run again, it goes on exactly.

python examples/training_loop.py run/ --stop-after 40
python examples/training_loop.py run/
torchrun --nproc-per-node 2 examples/training_loop.py other-run/

It needs torch and torchdata.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import spill
import spill.torch

WORDS, CLASSES, EPOCHS, STEPS_BETWEEN_CHECKPOINTS = 2000, 8, 2, 20


class Classifier(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = torch.nn.EmbeddingBag(WORDS, 32, include_last_offset=True)
        self.head = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(32, CLASSES))

    def forward(self, tokens: spill.Ragged) -> torch.Tensor:
        return self.head(self.words(tokens.values, tokens.offsets))


def write_samples(path: Path) -> None:
    """Each class favours some words. The file is sorted by class, so it must be well shuffled."""
    rng = np.random.default_rng(0)
    labels, lengths = np.sort(rng.integers(CLASSES, size=8000)), rng.integers(10, 60, 8000)
    words = rng.integers(WORDS, size=lengths.sum())
    favoured = words - words % CLASSES + labels.repeat(lengths)
    words = np.where(rng.random(len(words)) < 0.5, favoured, words)
    tokens = pa.ListArray.from_arrays([0, *lengths.cumsum()], words)
    spill.scan(pa.table({"tokens": tokens, "label": labels})).write(path, overwrite=True)


def train(folder: Path, stop_after: int | None) -> None:
    is_distributed, rank = "WORLD_SIZE" in os.environ, int(os.environ.get("RANK", 0))
    samples, checkpoint = folder / "samples.parquet", folder / "checkpoint.pt"
    if rank == 0 and not samples.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_samples(samples)
    torch.manual_seed(0)
    model: torch.nn.Module = Classifier()
    if is_distributed:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)

    dataset = spill.torch.Dataset(
        spill.scan(samples), batch_rows=64, shuffle_seed=7, memory="256MB"
    )
    loader = StatefulDataLoader(dataset, batch_size=None, num_workers=2, persistent_workers=True)
    parts, first_epoch, step = {"model": model, "optimizer": optimizer, "loader": loader}, 0, 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        first_epoch, step = saved["epoch"], saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    for epoch in range(first_epoch, EPOCHS):
        dataset.set_epoch(epoch)
        for batch in loader:
            loss = torch.nn.functional.cross_entropy(model(batch["tokens"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if rank == 0 and step % STEPS_BETWEEN_CHECKPOINTS == 0:
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save({"epoch": epoch, "step": step, **states}, folder / "next.pt")
                os.replace(folder / "next.pt", checkpoint)
                print(f"epoch {epoch}, step {step}: loss {loss.item():.6f}")
            if step == stop_after:
                return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the samples and the checkpoint")
    parser.add_argument("--stop-after", type=int, metavar="STEPS")
    train(**vars(parser.parse_args()))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
