"""A step with a frozen second network, which runs forward first, and whose outputs a loss term reads."""

from dataclasses import replace

from maskwork.steps import LossTerm, Step

IMITATION = LossTerm("imitation", per="targets", weight=0.2)


class Imitating(Step):
    def declare_networks(self):
        return super().declare_networks() | {"twin": self.network("twin", self.model.config, trained=False)}

    def declare_terms(self):
        return [*super().declare_terms(), IMITATION]

    def run(self, engine, micro_batches, learn):
        if wanted := self.read_ahead(engine, micro_batches, self.last_states, network="twin"):
            pairs = zip(micro_batches, wanted, strict=True)
            micro_batches = [replace(ctx, given={"wanted": each}, readout=self.with_imitation) for ctx, each in pairs]
        return super().run(engine, micro_batches, learn)

    def last_states(self, head, states, ctx):
        hidden, _ = head.read(states, ctx)
        return hidden.float()

    def with_imitation(self, head, states, ctx):
        distances = (self.last_states(head, states, ctx) - ctx.given["wanted"]).square().mean(2)
        return head.losses(states, ctx).plus(ctx.loss(IMITATION, distances * (ctx.batch.labels >= 0)))
