"""Batches that are kept as a named tuple of tensors, each with the batch last."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

Batch = TypeVar("Batch", bound=NamedTuple)


def take(batch: Batch, rows: Tensor) -> Batch:
    """The members with these indices."""
    return batch._make(field.index_select(-1, rows) for field in batch)


def where(keep: Tensor, batch: Batch, others: Batch) -> Batch:
    """The members of `batch` where `keep` is true, and those of `others` elsewhere."""
    return batch._make(mine.where(keep, theirs) for mine, theirs in zip(batch, others, strict=True))


def join(parts: Sequence[Batch]) -> Batch:
    """One batch from many."""
    return parts[0]._make(torch.cat(fields, -1) for fields in zip(*parts, strict=True))
