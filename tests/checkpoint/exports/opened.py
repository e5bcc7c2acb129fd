"""What transformers makes of a folder. As a script, it runs in another version: `opened.py RESULT FOLDER...`."""

import sys
import traceback

import torch
import transformers

TEXTS = ["a ship sails north, the crew sails south slowly. " * 3, "the Ship"]


def opened(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    config = transformers.AutoConfig.from_pretrained(folder)
    model, report = getattr(transformers, config.architectures[0]).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    ids = [tokenizer(text, truncation=True, max_length=20)["input_ids"] for text in TEXTS]
    row = torch.tensor(ids[:1])
    with torch.no_grad():
        outputs = model.eval()(input_ids=row, **({"decoder_input_ids": row} if config.is_encoder_decoder else {}))
    special = sorted(tokenizer.all_special_tokens), getattr(tokenizer, "image_token", None)
    return {"ids": ids, "special": special, "logits": outputs[0]}


if __name__ == "__main__":
    results = {"version": transformers.__version__}
    for name in sys.argv[2:]:
        try:
            results[name] = opened(name)
        except Exception:
            results[name] = traceback.format_exc()
    torch.save(results, sys.argv[1])
