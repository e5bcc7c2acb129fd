"""The study's headline splits a gain in time into speed and recipe."""

from benchmarks.quality.report import headline


def test_the_gain_is_speed_times_recipe():
    theirs, same = {"seconds": [600], "losses": [4.0]}, {"seconds": [200], "losses": [4.1]}
    runs = {"bert": {"seconds": [40, 80, 600], "losses": [4.1, 3.7, 3]}, "modernbert": theirs | {"losses": [4.2]}}
    runs |= {f"{family}-{kind}": run for family in runs for kind, run in (("trainer", theirs), ("same", same))}
    bert, modernbert = headline(runs)
    keys = ("Our recipe, to the Trainer's loss", "From speed", "From the recipe", "In all")
    assert [bert[key] for key in keys] == ["50 s", "3.0x", "4.0x", "12.0x"]
    assert [modernbert.get(key) for key in keys] == ["not reached", "3.0x", None, None]
