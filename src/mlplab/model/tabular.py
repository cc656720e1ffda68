"""The input layer for tables, which embeds numeric, categorical and text columns."""

import math
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from mlplab.model.encoders import Decorrelate
from mlplab.model.options import ModelOptions
from mlplab.schema import RANK_LIMIT

MAX_EMBEDDED_COLUMNS = 256  # a table with more numeric columns gets no numeric embedding and no decorrelation
FREQUENCY_COUNT = 16
CATEGORY_WIDTH = 16
TEXT_WIDTH = 32


class TabularEncoder(nn.Module):
    """Maps encoded rows to [batch, width]: the dense columns, followed by the output of each embedding.

    `layout` describes a row. Its dense columns come first: `numbers`, their `ranks`, and binary `flags`. Then come the
    codes of low-cardinality categories (`shares`), of high-cardinality categories (`levels`), and of words (`texts`).
    """

    packable = True

    def __init__(self, layout: Mapping[str, Any], options: ModelOptions, is_classification: bool = True) -> None:
        super().__init__()
        numeric_count, rank_count = layout["numbers"], layout.get("ranks", 0)
        is_embeddable = 0 < numeric_count <= MAX_EMBEDDED_COLUMNS
        self.dense_width = numeric_count + rank_count + layout["flags"]
        self.decorrelate = None
        if options.decorrelate and is_embeddable:
            self.decorrelate = Decorrelate(numeric_count, rank_count, is_classification)

        parts: list[Any] = []
        column_counts = []
        if layout["shares"]:
            parts.append(OneHotEncoding(layout["shares"]))
            column_counts.append(len(layout["shares"]))
        if layout["levels"]:
            parts.append(CategoryEmbedding(layout["levels"], options.code_rate))
            column_counts.append(len(layout["levels"]))
        for word_count, bucket_count in layout["texts"]:
            parts.append(HashedTextEmbedding(bucket_count))
            column_counts.append(word_count)
        self.column_ranges = list(pairwise(accumulate(column_counts, initial=self.dense_width)))

        if options.embedding and options.bins and 0 < rank_count <= MAX_EMBEDDED_COLUMNS:
            parts.append(PiecewiseLinearEmbedding(rank_count, options.embedding, options.bins))
            self.column_ranges.append((numeric_count, numeric_count + rank_count))
        elif options.embedding and is_embeddable:
            parts.append(PeriodicEmbedding(numeric_count, options.embedding))
            self.column_ranges.append((0, numeric_count))

        self.parts = nn.ModuleList(parts)
        self.width = self.dense_width + sum(part.width for part in parts)
        self.scale = FeatureScale(self.width) if options.input_scale else nn.Identity()

    def forward(self, rows: Tensor) -> Tensor:
        embedded = [part(rows[:, start:end]) for part, (start, end) in zip(self.parts, self.column_ranges)]
        if self.decorrelate:
            flags_start = self.decorrelate.width
            dense = [self.decorrelate(rows[:, :flags_start]), rows[:, flags_start : self.dense_width]]
        else:
            dense = [rows[:, : self.dense_width]] if self.dense_width else []
        return self.scale(torch.cat([features.contiguous() for features in dense + embedded], 1))

    def fit(self, data: Any) -> None:
        """Fit the decorrelation to a DataModule or a loader. Only a custom training loop needs to call this."""
        if self.decorrelate:
            self.decorrelate.fit(data)


class PiecewiseLinearEmbedding(nn.Module):
    """Learned piecewise-linear functions of each column's rank, over quantile bins (Gorishniy et al. 2022)."""

    packable = True
    lower_edges: Tensor
    ramp_means: Tensor

    def __init__(self, column_count: int, embedding_width: int, bin_count: int) -> None:
        super().__init__()
        self.width = column_count * embedding_width
        self.slope = bin_count / (2 * RANK_LIMIT)
        bin_indices = torch.arange(bin_count)[:, None]
        self.register_buffer("lower_edges", bin_indices - bin_count / 2, persistent=False)
        self.register_buffer("ramp_means", 1 - (bin_indices + 0.5) / bin_count, persistent=False)
        self.mix = nn.Parameter(torch.zeros(column_count, embedding_width, bin_count))  # starts as a plain MLP

    def forward(self, ranks: Tensor) -> Tensor:
        ramps = (ranks.T.contiguous()[:, None] * self.slope - self.lower_edges).clamp_(0, 1)  # [columns, bins, batch]
        return (self.mix @ ramps.sub_(self.ramp_means)).flatten(0, 1).T


class PeriodicEmbedding(nn.Module):
    """Learned combinations of cosines of each numeric column (Gorishniy et al. 2022)."""

    packable = True

    def __init__(self, column_count: int, embedding_width: int) -> None:
        super().__init__()
        self.width = column_count * embedding_width
        self.frequency = nn.Parameter(2 * torch.logspace(0, 1.5, FREQUENCY_COUNT).repeat(column_count, 1)[..., None])
        self.phase = nn.Parameter(2 * math.pi * torch.rand(column_count, FREQUENCY_COUNT, 1))
        self.mix = nn.Parameter(torch.zeros(column_count, embedding_width, FREQUENCY_COUNT))  # starts as a plain MLP

    def forward(self, values: Tensor) -> Tensor:
        angles = torch.addcmul(self.phase, self.frequency, values.T.contiguous()[:, None])  # [columns, cosines, batch]
        return (self.mix @ angles.cos()).flatten(0, 1).T


class OneHotEncoding(nn.Module):
    """One indicator per level, minus the level's training frequency. Code 0, an unseen level, maps to all zeros."""

    packable = True
    column_indices: Tensor
    level_codes: Tensor
    frequencies: Tensor

    def __init__(self, frequencies_by_column: list[list[float]]) -> None:
        super().__init__()
        indicators = [
            (column_index, code, frequency)
            for column_index, frequencies in enumerate(frequencies_by_column)
            for code, frequency in enumerate(frequencies, 1)
        ]
        self.width = len(indicators)
        for name, values in zip(("column_indices", "level_codes", "frequencies"), zip(*indicators)):
            self.register_buffer(name, torch.tensor(values), persistent=False)

    def forward(self, codes: Tensor) -> Tensor:
        codes = codes.index_select(1, self.column_indices)
        return ((codes == self.level_codes).float() - self.frequencies) * (codes > 0)


class CategoryEmbedding(nn.Module):
    """A learned vector for each level of each column, including code 0, which stands for rare and unseen levels.

    An `lr_multiplier` below 1 reduces overfitting to the few rows of each level.
    """

    packable = True
    offsets: Tensor

    def __init__(self, level_counts: list[int], lr_multiplier: float | None = None) -> None:
        super().__init__()
        *offsets, vector_count = accumulate((count + 1 for count in level_counts), initial=0)
        self.width = len(level_counts) * CATEGORY_WIDTH
        self.register_buffer("offsets", torch.tensor(offsets), persistent=False)
        self.vectors = nn.Embedding(vector_count, CATEGORY_WIDTH)
        self.vectors.rate_factors = {"weight": lr_multiplier or 1}  # type: ignore[assignment]
        nn.init.zeros_(self.vectors.weight)  # an untrained level adds no noise

    def forward(self, codes: Tensor) -> Tensor:
        return self.vectors(codes.long() + self.offsets).flatten(1)


class HashedTextEmbedding(nn.Module):
    """The sum of the learned vectors of a text's hashed words, divided by √word_count. Code 0 is padding."""

    packable = True

    def __init__(self, bucket_count: int) -> None:
        super().__init__()
        self.width = TEXT_WIDTH
        self.vectors = nn.Embedding(bucket_count + 1, TEXT_WIDTH, padding_idx=0)
        nn.init.zeros_(self.vectors.weight)

    def forward(self, codes: Tensor) -> Tensor:
        word_count = (codes > 0).float().sum(1, keepdim=True)
        return self.vectors(codes.long()).sum(1) * word_count.clamp(min=1).rsqrt()


class FeatureScale(nn.Module):
    """A learned scale for each feature, which acts as soft feature selection (Holzmüller et al. 2024)."""

    packable = True
    rate_factors: Mapping[str, float] = {"factor": 10}

    def __init__(self, width: int) -> None:
        super().__init__()
        self.factor = nn.Parameter(torch.ones(width))

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs * self.factor
