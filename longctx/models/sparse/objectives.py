"""What routers are trained toward. Each loss is a mean over tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor

from longctx.kernels.reference import as_mask
from longctx.models.sparse.activity import Activity
from longctx.models.sparse.config import share_of
from longctx.models.sparse.routers import HeadRouter

_LEAST_WEIGHT_OF_A_SILENT_NEURON = 0.005


def neuron_loss(scores: Tensor, firing: Tensor) -> Tensor:
    return _balanced_loss(scores, firing, _LEAST_WEIGHT_OF_A_SILENT_NEURON)


def head_loss(router: HeadRouter, activity: Activity) -> Tensor:
    scores, importance = router.linear1(activity.inputs), head_importance(router, activity)
    if router.config.attn_recipe == "published":
        return _balanced_loss(scores, top_heads(importance, router.density), 0)
    # Each head's expected share of the error ranks the heads for every density at once, and weighs a miss by its cost.
    return F.cross_entropy(scores.float(), F.normalize(importance, p=1, dim=-1))


def head_importance(router: HeadRouter, activity: Activity) -> Tensor:
    published = router.config.attn_recipe == "published"
    return activity.norms if published else activity.squared_distances(router.mean_output.detach().float())


def top_heads(values: Tensor, density: float) -> Tensor:
    return as_mask(values.topk(share_of(values.shape[-1], density)).indices, values.shape[-1])


def precision_recall_f1(hits: Tensor, predicted: Tensor, true: Tensor) -> Tensor:
    """From counts of any one shape to [3, ...], where 0 / 0 is 0."""
    return torch.stack([hits / predicted, hits / true, 2 * hits / (predicted + true)]).nan_to_num(0)


def _balanced_loss(scores: Tensor, labels: Tensor, least_weight: float) -> Tensor:
    """Negatives weigh as little as positives are rare, which trades precision for recall."""
    targets = labels.float()
    weights = torch.where(labels, 1, targets.mean() + least_weight)
    return F.binary_cross_entropy_with_logits(scores.float(), targets, weights)
