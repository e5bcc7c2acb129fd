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
from torch.nn.functional import cross_entropy, normalize

ROWS, PAIR = 32, ("query", "document")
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

    def records(self, key="input"):
        return list(map(json.loads, self.lines(key)))

    def means(self, model, texts):
        inputs = self.encoded(texts)
        mask = inputs.attention_mask[:, :, None]
        return (model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)

    def vectors(self, model, texts):
        return torch.stack(self.in_batches(lambda batch: self.means(model, batch), texts))

    def recall(self, model, pairs):
        queries, documents = (normalize(self.vectors(model, [pair[key] for pair in pairs])) for key in PAIR)
        found = (queries @ documents.T).argmax(1).tolist()
        return 100 * float(
            np.mean([pairs[n]["document"] == pair["document"] for n, pair in zip(found, pairs, strict=True)])
        )

    def one_epoch(self, model, loss):
        train = self.records()
        steps, optimizer = math.ceil(len(train) / ROWS), torch.optim.AdamW(model.train().parameters(), 5e-5)
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
        random.Random(0).shuffle(train)
        for start in range(0, len(train), ROWS):
            loss(train[start : start + ROWS]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        model.eval().save_pretrained(self.job["out"])

    def embed(self):
        np.save(self.job["out"], self.vectors(self.load("AutoModel"), self.lines()).cpu())

    def retrieve(self):
        return self.recall(self.load("AutoModel"), self.records())

    def predict(self):
        model = self.load("AutoModelForSequenceClassification")
        return [model.config.id2label[index] for index in self.classes(model, self.lines())]

    def generate(self):
        continues = not transformers.AutoConfig.from_pretrained(self.job["model"]).is_encoder_decoder
        model = self.load("AutoModelForCausalLM" if continues else "AutoModelForSeq2SeqLM")
        if continues:
            self.tokenizer.pad_token, self.tokenizer.padding_side = self.tokenizer.eos_token, "left"

        def write(texts):
            if self.job["chat"]:
                chats = [[{"role": "user", "content": text}] for text in texts]
                texts = self.tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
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

        return self.in_batches(spans, self.records(), lambda record: len(record["context"]))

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
                total += float(cross_entropy(logits, row[1:], reduction="sum"))
        return total / (len(ids) - 1)

    def finetune_classify(self):
        torch.manual_seed(0)
        model, valid = self.load("AutoModelForSequenceClassification", num_labels=2), self.records("valid")

        def loss(batch):
            labels = torch.tensor([int(each["label"]) for each in batch], device=DEVICE)
            return model(**self.encoded([each["text"] for each in batch], truncation=True), labels=labels).loss

        self.one_epoch(model, loss)
        said = self.classes(model, [each["text"] for each in valid])
        return 100 * float(np.mean([label == int(each["label"]) for label, each in zip(said, valid, strict=True)]))

    def finetune_embed(self):
        torch.manual_seed(0)
        model = self.load("AutoModel")

        def loss(batch):
            queries, documents = (normalize(self.means(model, [pair[key] for pair in batch])) for key in PAIR)
            return cross_entropy(20 * queries @ documents.T, torch.arange(len(batch), device=DEVICE))

        self.one_epoch(model, loss)
        return self.recall(model, self.records("valid"))

    def train_on_chats(self):
        model, tokens = self.load("AutoModelForCausalLM"), []

        def loss(batch):
            chats, written = [each["messages"] for each in batch], self.tokenizer.apply_chat_template
            inputs = self.encoded(written(chats, tokenize=False))
            labels = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)
            for row, chat in zip(labels, chats, strict=True):
                row[: len(written(chat[:-1], add_generation_prompt=True).input_ids)] = -100
            tokens.append(int(inputs.attention_mask.sum()))
            return model(**inputs, labels=labels).loss

        self.one_epoch(model, loss)
        return sum(tokens)

    def extend_tokenizer(self):
        """The usual advice: train a second tokenizer, and add the words that the first lacks."""
        learned = self.tokenizer.train_new_from_iterator(self.lines(), 2 * self.job["add"] + 300).get_vocab()
        known = self.tokenizer.get_vocab()
        new = [token for token in sorted(learned, key=learned.get) if token not in known]
        texts = [self.tokenizer.convert_tokens_to_string([token]) for token in new[: self.job["add"]]]
        self.tokenizer.add_tokens(texts)
        self.tokenizer.save_pretrained(self.job["out"])


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    print(json.dumps(getattr(Script(job), job["work"])()))
