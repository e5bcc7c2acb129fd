"""Weights at rest: checkpoints that any layout reads, and import and export.

Every source of weights has one method, `read(name, box)`: the values of one rectangle of one named tensor. A rank asks
for just the rectangles that it holds, so initialising, resuming, resharding and importing are the same loop:
`Trainer.load` in `training/trainer.py`.

- `format.py`: a checkpoint's files. `Checkpoint.read` is where loading and resharding happen.
- `index.py`: which of those files holds which part of a tensor.
- `weights.py`, `init.py`: what a new run starts from: a seed, a saved model or word vectors.
- `saved_model.py`, `training_record.py`: a trained model of any origin, and how it was trained.
- `importing.py`, `exporting.py`, `hf/`: other programs' files, through a state-dict adapter per architecture.
- `model_card.py`, `source_files.py`: an export's README.md, and the files that it keeps of a published model.

This package knows no run. `runs/` finds a run's checkpoints, and upgrades the manifests of earlier formats.
"""
