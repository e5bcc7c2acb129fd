"""A step with a frozen second network, which runs forward first, and whose outputs a loss term reads."""

from dataclasses import replace
from functools import partial

from maskwork.steps import LossTerm, Step

IMITATION = LossTerm("imitation", per="targets", weight=0.2)


def last_states(head, states, ctx):
    hidden, _ = head.read(states, ctx)
    return hidden.float()


def with_imitation(wanted, head, states, ctx):
    distances = (last_states(head, states, ctx) - wanted["readout"]).square().mean(2)
    return head.losses(states, ctx).plus(ctx.loss(IMITATION, distances * (ctx.batch.labels >= 0)))


class Imitating(Step):
    def declare_networks(self):
        return super().declare_networks() | {"twin": self.network("twin", self.model.config, trained=False)}

    def declare_terms(self):
        return [*super().declare_terms(), IMITATION]

    def run(self, engine, micro_batches, learn):
        twins = engine.forward([replace(ctx, network="twin", dropout=0, readout=last_states) for ctx in micro_batches])
        pairs = zip(micro_batches, twins, strict=True)
        imitating = [replace(ctx, readout=partial(with_imitation, twin.tensors)) for ctx, twin in pairs]
        return super().run(engine, imitating, learn)
