"""Weights at rest: checkpoints that any layout reads, and import and export.

Every source of weights has one method, `read(name, box)`: the values of one rectangle of one named tensor. A rank asks
for just the rectangles that it holds, so initialising, resuming, resharding and importing are the same loop:
`Trainer.load` in `training/trainer.py`.

- `format.py`: a checkpoint's files. `Checkpoint.read` is where loading and resharding happen.
- `index.py`: which of those files holds which part of a tensor.
- `directory.py`: a run's checkpoints: committing one, finding the newest whole one, deleting old ones.
- `remote.py`, `remote_model.py`: the same in an object store, and a MODEL that is a URL.
- `weights.py`, `init.py`: what a new run starts from: a seed, a saved model or word vectors.
- `saved_model.py`: opens any MODEL argument.
- `importing.py`, `exporting.py`, `hf/`: other programs' files, through a state-dict adapter per architecture.
- `model_card.py`: an export's README.md.
"""
