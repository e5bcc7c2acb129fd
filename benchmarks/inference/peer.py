"""What a user of transformers would write: batches of 32, each padded to its longest text.

`python peer.py JOB` reads a job of `cases.py` as JSON, and prints its result as JSON. It imports nothing of ours.
"""

import json
import math
import random
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

ROWS = 32
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Script:
    """A job's `work` names one of its methods."""

    def __init__(self, job):
        self.job, self.tokenizer = job, transformers.AutoTokenizer.from_pretrained(job["model"])

    def load(self, kind, **options):
        return getattr(transformers, kind).from_pretrained(self.job["model"], dtype=torch.float32, **options).to(DEVICE)

    def lines(self, key="input"):
        return Path(self.job[key]).read_text().splitlines()

    def encoded(self, *texts, **options):
        return self.tokenizer(*texts, padding=True, return_tensors="pt", **options).to(DEVICE)

    def in_batches(self, work, items, length=len):
        """If the job is `sorted`, a more careful script's: items of like length go together."""
        order = sorted(range(len(items)), key=lambda number: length(items[number]) * self.job["sorted"])
        results = {}
        with torch.inference_mode():
            for start in range(0, len(order), ROWS):
                numbers = order[start : start + ROWS]
                results |= zip(numbers, work([items[number] for number in numbers]), strict=True)
        return [results[number] for number in range(len(items))]

    def classes(self, model, texts):
        return self.in_batches(
            lambda batch: model(**self.encoded(batch, truncation=True)).logits.argmax(1).tolist(), texts
        )

    def embed(self):
        model = self.load("AutoModel")

        def means(texts):
            inputs = self.encoded(texts)
            mask = inputs.attention_mask[:, :, None]
            return ((model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)).cpu().numpy()

        np.save(self.job["out"], np.stack(self.in_batches(means, self.lines())))

    def predict(self):
        model = self.load("AutoModelForSequenceClassification")
        return [model.config.id2label[index] for index in self.classes(model, self.lines())]

    def generate(self):
        continues = not transformers.AutoConfig.from_pretrained(self.job["model"]).is_encoder_decoder
        model = self.load("AutoModelForCausalLM" if continues else "AutoModelForSeq2SeqLM")
        if continues:
            self.tokenizer.pad_token, self.tokenizer.padding_side = self.tokenizer.eos_token, "left"

        def write(texts):
            inputs = self.encoded(texts)
            ids = model.generate(
                **inputs, num_beams=self.job["beams"], max_new_tokens=self.job["new_tokens"], do_sample=False
            )
            return self.tokenizer.batch_decode(
                ids[:, inputs.input_ids.shape[1] * continues :], skip_special_tokens=True
            )

        return self.in_batches(write, self.lines())

    def answer(self):
        model = self.load("AutoModelForQuestionAnswering")

        def spans(records):
            contexts = [record["context"] for record in records]
            windows = {"truncation": "only_second", "max_length": 384, "stride": 128, "return_overflowing_tokens": True}
            inputs = self.encoded(
                [each["question"].strip() for each in records], contexts, return_offsets_mapping=True, **windows
            )
            offsets, owners = inputs.pop("offset_mapping").tolist(), inputs.pop("overflow_to_sample_mapping").tolist()
            outputs, best = model(**inputs), [(-math.inf, "")] * len(records)
            for row, owner in enumerate(owners):
                inside = torch.tensor([side == 1 for side in inputs.sequence_ids(row)], device=DEVICE)
                allowed = (inside[:, None] & inside).triu().tril(29)
                table = (outputs.start_logits[row, :, None] + outputs.end_logits[row]).masked_fill(~allowed, -math.inf)
                start, end = divmod(int(table.argmax()), len(inside))
                text = contexts[owner][offsets[row][start][0] : offsets[row][end][1]]
                best[owner] = max(best[owner], (float(table[start, end]), text))
            return [text for _, text in best]

        return self.in_batches(spans, list(map(json.loads, self.lines())), lambda record: len(record["context"]))

    def likelihood(self):
        model, length = self.load("AutoModelForCausalLM"), self.job["seq_len"]
        ids = torch.tensor(
            [self.tokenizer.eos_token_id, *self.tokenizer(Path(self.job["input"]).read_text().strip()).input_ids]
        )
        total = 0.0
        with torch.inference_mode():
            for start in range(0, len(ids) - 1, length):
                row = ids[start : start + length + 1].to(DEVICE)
                logits = model(row[None, :-1]).logits[0]
                total += float(torch.nn.functional.cross_entropy(logits, row[1:], reduction="sum"))
        return total / (len(ids) - 1)

    def finetune(self):
        train, valid = (list(map(json.loads, self.lines(key))) for key in ("input", "valid"))
        torch.manual_seed(0)
        model, steps = (
            self.load("AutoModelForSequenceClassification", num_labels=2).train(),
            math.ceil(len(train) / ROWS),
        )
        optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
        random.Random(0).shuffle(train)
        for start in range(0, len(train), ROWS):
            batch = train[start : start + ROWS]
            labels = torch.tensor([int(each["label"]) for each in batch], device=DEVICE)
            model(**self.encoded([each["text"] for each in batch], truncation=True), labels=labels).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        said = self.classes(model.eval(), [each["text"] for each in valid])
        model.save_pretrained(self.job["out"])
        return 100 * float(np.mean([label == int(each["label"]) for label, each in zip(said, valid, strict=True)]))


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    print(json.dumps(getattr(Script(job), job["work"])()))
