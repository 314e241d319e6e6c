"""The one decoder layer, and the parts that families make it of."""

from longctx.models.layers.attention import Attention
from longctx.models.layers.attention_spec import AttentionSpec
from longctx.models.layers.basic import Embedding, LayerNorm, Linear, LMHead, RMSNorm, split_heads
from longctx.models.layers.decoder_layer import Branch, DecoderLayer
from longctx.models.layers.delta_net import GatedDeltaNet
from longctx.models.layers.layer_input import LayerInput, PerLayerEmbedding
from longctx.models.layers.mamba2 import Mamba2
from longctx.models.layers.mixer import Mixer
from longctx.models.layers.mlp import GatedMlp
from longctx.models.layers.moe import ExpertLinear, ExpertsSpec, MixtureOfExperts, NormedMixtureOfExperts, Router
from longctx.models.layers.part import Part, PartCosts
from longctx.models.layers.recurrent import RecurrenceSpec
from longctx.models.layers.rope import Rotation, Rotations, rotation_at
