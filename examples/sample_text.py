"""Write text to try things on: the language reference that comes with Python.

python examples/sample_text.py

It makes texts/reference.txt to train on, and held-out.txt to score on. No paragraph is in both.
"""

from pathlib import Path
from pydoc_data.topics import topics

HELD_OUT_PARAGRAPHS = 100


def main():
    files = Path("texts/reference.txt"), Path("held-out.txt")
    for path in Path("texts"), files[1]:
        if path.exists():
            raise SystemExit(f"{path} exists already. Use it as it is, or move it away.")
    # Some topics repeat others, and a paragraph that was trained on would flatter the score.
    paragraphs = [" ".join(part.split()) for _, topic in sorted(topics.items()) for part in topic.split("\n\n")]
    prose = [paragraph for paragraph in dict.fromkeys(paragraphs) if paragraph.endswith(".")]
    Path("texts").mkdir()
    for file, part in zip(files, (prose[:-HELD_OUT_PARAGRAPHS], prose[-HELD_OUT_PARAGRAPHS:]), strict=True):
        file.write_text("\n".join(part) + "\n", "utf-8")
        print(f"{file}: {len(part):,} paragraphs, {file.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
