"""The layers from which a user's own family is built. These names are public; see docs/own_family.md."""

from maskwork.model_parallel.vocab_parallel import VocabParallelOutput
from maskwork.models.families.t5 import BucketBias
from maskwork.models.layers.block import Block
from maskwork.models.layers.embeddings import Embedding, PlainEmbedding
from maskwork.models.layers.encoder_decoder import EncoderDecoderEmbedding, EncoderOutput
from maskwork.models.layers.heads import Head, LanguageHead
from maskwork.models.layers.norm import Norm
from maskwork.models.layers.stack import DECODER, ENCODER
from maskwork.models.layers.sublayers import BlockConfig

__all__ = [
    "DECODER",
    "ENCODER",
    "Block",
    "BlockConfig",
    "BucketBias",
    "Embedding",
    "EncoderDecoderEmbedding",
    "EncoderOutput",
    "Head",
    "LanguageHead",
    "Norm",
    "PlainEmbedding",
    "VocabParallelOutput",
]
