"""A run's storage: its folder, and its copy in an object store. No other package names a file of a run.

- `layout.py`: the names of all of a run's files.
- `run.py`: `Run` reads a folder or a URL. `models.py` opens any MODEL argument, a run's checkpoint among them.
- `writer.py`: `RunWriter` is a job's hold on its run: it locks, commits, prunes and uploads.
- `resume.py`: what a job resumes from, and the refusals of a command that is not this run's.
- `upgrade.py`: what earlier formats stored, as today's would.
- `status.py`, `history.py`, `directory.py`: status.json, metrics.jsonl, batches.jsonl and the folder of checkpoints.
- `remote.py`, `remote_store.py`, `remote_resume.py`, `uploader.py`: `checkpoint.remote`.
- `disks.py`: which ranks share a folder.

`maskwork status` answers at once, so this file, `run.py` and what that imports load no torch.
"""
