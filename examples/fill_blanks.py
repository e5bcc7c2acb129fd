"""Fill in blanks with an exported masked language model, in stock transformers.

python examples/fill_blanks.py EXPORT "The ___ statement ends a loop."
"""

import argparse

import torch
import transformers

BLANK = "___"
SENTENCES = (
    "If the name is not found, an exception is ___.",
    "The function ___ a new list of strings.",
    "A class ___ is an executable statement.",
    "It can be ___ to create a new object.",
    "The left operand and the ___ operand are evaluated.",
    "This method is called ___ the instance is created.",
)
"""In the style of Python's language reference, which is all that the model of `make demo` has read."""


@torch.no_grad()
def guesses(model, tokenizer, sentence):
    """The three likeliest tokens for the blank, with their probabilities."""
    # A word's token includes the space before it, and so must the mask.
    masked = sentence.replace(f" {BLANK}", BLANK).replace(BLANK, tokenizer.mask_token)
    inputs = tokenizer(masked, return_tensors="pt")
    place = inputs.input_ids[0].tolist().index(tokenizer.mask_token_id)
    chances, tokens = model(**inputs).logits[0, place].softmax(0).topk(3)
    return [(tokenizer.decode(token).strip(), float(chance)) for chance, token in zip(chances, tokens, strict=True)]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("export", help="a folder from `maskwork export`")
    parser.add_argument("sentences", nargs="*", default=SENTENCES, help=f"each with one {BLANK}")
    options = parser.parse_args(arguments)
    if any(sentence.count(BLANK) != 1 for sentence in options.sentences):
        parser.error(f"each sentence needs exactly one {BLANK}")
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.export)
    model = transformers.AutoModelForMaskedLM.from_pretrained(options.export)
    for sentence in options.sentences:
        best = guesses(model, tokenizer, sentence)
        filled = sentence.replace(BLANK, f"[{best[0][0]}]")
        print(f"{filled:<60}  {', '.join(f'{token} {chance:.0%}' for token, chance in best)}")


if __name__ == "__main__":
    main()
