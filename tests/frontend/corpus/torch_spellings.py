"""The same kinds of work in torch's spellings, on torch tensors."""

import torch

from .inputs import bools, floats, idiom, ints

LOGITS = floats(41, 5)
CLASSES = ints(41, low=0, high=5)
IMAGE = floats(10, 12)
POINTS = floats(53, 3)


@idiom(IMAGE, 0.125, library="torch")
def leaky_relu(x, slope):
    return torch.where(x > 0, x, x * slope)


@idiom(LOGITS, CLASSES, sums=True, library="torch")
def accuracy(logits, target):
    _, predicted = logits.max(1)
    return predicted.eq(target).float().sum() / target.size(0)


@idiom(floats(41, 5, low=0, high=1, minus_zero=False), 0.9, library="torch")
def pseudo_labels(probabilities, threshold):
    best = torch.max(probabilities, dim=-1)
    return best.indices.masked_fill(best.values.lt(threshold), -100), best.values


@idiom(floats(4, 9, 9), ints(4, low=1, high=10), library="torch")
def mask_attention_scores(scores, lengths):
    steps = torch.arange(scores.size(-1), device=scores.device)
    padding = steps.unsqueeze(0) >= lengths.unsqueeze(1)
    future = torch.ones(9, 9, dtype=torch.bool, device=scores.device).triu(1)
    return scores.masked_fill(padding.unsqueeze(1) | future, float("-inf"))


@idiom(floats(4, 9, 6, special=False), bools(4, 9), sums=True, library="torch")
def masked_mean_pooling(hidden, attention):
    weights = attention.unsqueeze(-1).expand_as(hidden).float()
    return (hidden * weights).sum(dim=1) / weights.sum(dim=1).clamp(min=1e-9)


@idiom(ints(9, 4, low=0, high=5), 0, library="torch")
def position_ids(tokens, pad):
    real = tokens.transpose(0, 1).ne(pad).long()
    return torch.cumsum(real, dim=1) * real


@idiom(IMAGE, 2.5, library="torch")
def hot_pixels(heatmap, threshold):
    hot = heatmap > threshold
    return hot.nonzero(), torch.masked_select(heatmap, hot)


@idiom(IMAGE, library="torch")
def prune_small_weights(weight):
    limit = 0.25 * weight.abs().amax(dim=1, keepdim=True)
    keep = weight.abs().ge(limit)
    weight.mul_(keep.to(weight.dtype))
    return weight.numel() - keep.sum()


@idiom(floats(10, 12, special=False), library="torch")
def quantize_rows(weight):
    scale = weight.abs().max(dim=1, keepdim=True)[0] / 128
    return torch.clamp(torch.round(weight / scale), -128, 127).to(torch.int8), scale.squeeze(1)


@idiom(IMAGE, library="torch")
def sanitize_gradient(grad):
    overflowed = (torch.isnan(grad) | torch.isinf(grad)).any()
    return torch.nan_to_num(grad.detach(), nan=0.0).clamp_(-1.0, 1.0), overflowed


@idiom(floats(5, 10, 12), bools(5, 10, 12), sums=True, library="torch")
def batch_iou(logits, target):
    predicted, target = (logits > 0).flatten(1), target.flatten(start_dim=1)
    both = torch.logical_and(predicted, target).sum(1).float()
    either = (predicted | target).sum(1).float()
    return ((both + 1e-6) / (either + 1e-6)).mean()


@idiom(floats(41, 5, low=0, high=0.75, minus_zero=False), library="torch")
def label_anchors(iou):
    best, index = iou.max(dim=1)
    labels = torch.full_like(index, -1)
    labels[best < 0.55] = 0
    positive = best >= 0.7
    labels[positive] = index[positive] + 1
    return labels


@idiom(LOGITS, CLASSES, library="torch")
def margin_violations(logits, target):
    true_score = logits.gather(1, target.view(-1, 1))
    violates = logits + 1.0 > true_score
    return violates.scatter(1, target.unsqueeze(1), False).sum(dim=-1)


@idiom(POINTS, 4.1, sums=True, library="torch")
def directions_of_near_points(points, radius):
    x, y, z = points.unbind(-1)
    distance = points.norm(dim=-1, keepdim=True)
    keep = (distance.squeeze(-1) < radius) & (z > -2)
    return torch.cat([torch.stack((y, -x, z), dim=1) / distance, distance], dim=1)[keep]


@idiom(ints(10, 12, 3, dtype="uint8"), sums=True, library="torch")
def standardize_image(image):
    x = image.permute(2, 0, 1).contiguous().float().div(255)
    flat = x.view(x.size(0), -1)
    z = (x - flat.mean(dim=1)[:, None, None]) / flat.std(dim=1)[:, None, None]
    return z, (z.abs() > 1.5).any(dim=0)


@idiom(IMAGE, IMAGE, 1.0, library="torch")
def smooth_l1_on_valid_targets(predicted, target, beta):
    error = torch.abs(predicted - target)
    loss = torch.where(error < beta, 0.5 * error.pow(2) / beta, error - 0.5 * beta)
    return torch.where(torch.isfinite(target), loss, torch.zeros_like(loss))
