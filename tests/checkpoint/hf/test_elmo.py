"""ELMo's published files come in and go out."""

import json

import h5py
import numpy as np


def test_elmo_reproduces_the_published_fixture(corpora, tmp_path, cli):
    fixture = corpora / "elmo_fixture"
    for lane, sentences in enumerate(json.loads((fixture / "sentences.json").read_text())):
        (tmp_path / "lane.txt").write_text("\n".join(sentences))
        assert (
            cli(
                "embed", fixture, "--input", tmp_path / "lane.txt", "--out", tmp_path / f"{lane}.hdf5", "--carry-state"
            ).status
            == 0
        )
        with h5py.File(tmp_path / f"{lane}.hdf5") as ours, h5py.File(fixture / f"lm_embeddings_{lane}.hdf5") as theirs:
            for name in theirs:
                np.testing.assert_allclose(ours[name][2], np.concatenate(theirs[name][...], 1), atol=1e-5, rtol=0)
    cli("export", fixture, "--out", tmp_path / "again")
    assert json.loads((tmp_path / "again" / "options.json").read_text()) == json.loads(
        (fixture / "options.json").read_text()
    )
    with h5py.File(tmp_path / "again" / "weights.hdf5") as ours, h5py.File(fixture / "lm_weights.hdf5") as theirs:
        theirs.visititems(
            lambda name, item: (
                np.testing.assert_array_equal(ours[name], item) if isinstance(item, h5py.Dataset) else None
            )
        )


def test_an_elmo_export_loads_back_and_gives_the_same_vectors_in_any_company(trained, tmp_path, cli):
    sentences = ["The cat sat .", "长江 " + "pneumono" * 9, "A much longer sentence , with words that pad the others ."]
    cli("export", trained("elmo"), "--out", tmp_path / "export")
    for name, model, lines in (("run", trained("elmo"), sentences), ("export", tmp_path / "export", sentences[1::-1])):
        (tmp_path / "lines.txt").write_text("\n".join(lines))
        assert cli("embed", model, "--input", tmp_path / "lines.txt", "--out", tmp_path / f"{name}.hdf5").status == 0
    with h5py.File(tmp_path / "run.hdf5") as first, h5py.File(tmp_path / "export.hdf5") as second:
        assert first["0"].shape == (3, 4, 64)
        np.testing.assert_allclose(
            np.concatenate((first["0"], first["1"]), 1), np.concatenate((second["1"], second["0"]), 1), atol=1e-5
        )
