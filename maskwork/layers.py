"""The parts from which a user's own family is built. These names are public; see docs/own_family.md."""

from maskwork.config.model import ModelConfig, OnStart
from maskwork.config.section import Key
from maskwork.model_parallel.linear import ColumnParallelLinear, RowParallelLinear, project_into_tp_region
from maskwork.model_parallel.vocab_parallel import VocabParallelOutput
from maskwork.models.families.t5 import BucketBias
from maskwork.models.layers.block import Block, BlockConfig
from maskwork.models.layers.cost import Cost
from maskwork.models.layers.embeddings import Embedding, PlainEmbedding
from maskwork.models.layers.encoder_decoder import EncoderDecoderEmbedding, EncoderOutput
from maskwork.models.layers.feed_forward import FeedForward
from maskwork.models.layers.heads import Head, LanguageHead
from maskwork.models.layers.norm import Norm
from maskwork.models.layers.stack import DECODER, ENCODER
from maskwork.models.layers.sublayer import Branch, Sublayer
from maskwork.models.settings import Causal, HeadSize, InitStd, KvHeads, Positions, RopeBase, derived

__all__ = [
    "DECODER",
    "ENCODER",
    "Block",
    "BlockConfig",
    "Branch",
    "BucketBias",
    "Causal",
    "ColumnParallelLinear",
    "Cost",
    "Embedding",
    "EncoderDecoderEmbedding",
    "EncoderOutput",
    "FeedForward",
    "Head",
    "HeadSize",
    "InitStd",
    "Key",
    "KvHeads",
    "LanguageHead",
    "ModelConfig",
    "Norm",
    "OnStart",
    "PlainEmbedding",
    "Positions",
    "RopeBase",
    "RowParallelLinear",
    "Sublayer",
    "VocabParallelOutput",
    "derived",
    "project_into_tp_region",
]
