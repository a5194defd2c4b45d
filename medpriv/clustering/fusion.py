"""A model of masks as a whole: fitting it, and turning one case's masks into a mask per style."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import softmax

from medpriv.clustering.cases import Array, Reports, Review
from medpriv.clustering.grouping import Grouping
from medpriv.clustering.outlines import Gaps, box_around, measure_gaps, moved
from medpriv.clustering.pairs import PairModel, Pairs

#: A blunder lies over three times as far from the other masks as the model expects.
_BLUNDER = 3.0**2
_STEPS, _SAMPLED_VOXELS = 12, 256


class Measured(NamedTuple):
    """What a fit keeps of a case. A correction counts as one more mask of its rater."""

    raters: Array
    gaps: Gaps
    #: The masks at some voxels, in and around the marked region.
    sample: Array


class _Case(NamedTuple):
    raters: Array
    #: Cropped to ``box``.
    masks: Array
    box: tuple[slice, ...]

    @classmethod
    def of(cls, case: Reports) -> "_Case":
        raters = np.append(np.arange(len(case.reports) - 1), case.corrector)[case.present]
        masks = [report for report in case.reports if report is not None]
        box = box_around(masks, 2)
        return cls(raters, np.stack([mask[box] for mask in masks]), box)


def measure(case: Reports, rng: np.random.Generator) -> Measured:
    raters, masks, _ = _Case.of(case)
    votes = masks[:, masks.any(0)]
    # With all the background counted, every specificity would be near 1.
    background = int(np.median(np.count_nonzero(votes, axis=1)))
    votes = np.pad(votes, ((0, 0), (0, background)))
    sample = votes[:, rng.permutation(votes.shape[1])[:_SAMPLED_VOXELS]]
    return Measured(raters, measure_gaps(masks, max(2, int(masks.max()) + 1), rng), sample)


@dataclass(frozen=True)
class MaskStyles:
    """The raters' preferences and errors, and what sets the styles apart."""

    preferences: Array
    model: PairModel
    #: By rater, their style's class and the class that they drew. It only describes them.
    confusion: Array

    @classmethod
    def of(cls, fit: Grouping, cases: Iterable[Measured]) -> Self:
        order = np.argsort(-fit.preferences.sum(0), kind="stable")
        model, classes = fit.model.only(order), fit.model.moves.shape[1] + 1
        counts = np.tile(np.eye(classes), (len(fit.preferences), 1, 1))
        styles = cls(fit.preferences[:, order], model, counts)
        for raters, gaps, sample in cases:
            shares, kept, _ = styles._judge(raters, gaps, sample.sum(1) > 0, corrected=False)
            for style in np.unique(chosen := shares.argmax(1)[kept]):
                own = np.flatnonzero(kept)[chosen == style]
                truth = styles._vote(raters[own], sample[own]).argmax(0)
                np.add.at(counts, (raters[own, None], truth, sample[own]), 1)
        return cls(styles.preferences, model, counts / counts.sum(2, keepdims=True))

    def stored(self) -> dict[str, Any]:
        return asdict(self.model) | {"confusion": self.confusion}

    @classmethod
    def restored(cls, preferences: Array, confusion: Array, **model: Any) -> Self:
        return cls(preferences, PairModel(**model), confusion)

    def review(self, case: Reports) -> Review:
        raters, masks, box = _Case.of(case)
        classes, count = self.confusion.shape[1], self.preferences.shape[1]
        gaps = measure_gaps(masks, classes, np.random.default_rng(0))
        drawn, corrected = np.array([mask.any() for mask in masks]), case.corrector >= 0
        shares, kept, disputed = self._judge(raters, gaps, drawn, corrected=corrected)
        chosen = np.where(kept, shares.argmax(1), -1)
        first = int(classes == 2)  # With two classes, only the second is returned.
        labels = np.zeros((count, classes - first, *case.shape), np.float32)
        origins, fused, doubts = [], {}, {}
        for style in np.unique(chosen[kept]):
            own = np.flatnonzero(chosen == style)
            own = own[-1:] if corrected and style == chosen[-1] else own
            chances = self._vote(raters[own], masks[own])
            if drawn[own].all() and not chances.argmax(0).any():  # They drew different things.
                own = own[[self.model.variances[raters[own]].argmin()]]
                chances = self._vote(raters[own], masks[own])
            labels[style, 0] = 1 - first
            labels[(style, slice(None), *box)] = chances[first:]
            fused[style] = chances.argmax(0)
            doubts[style] = 1 / (1 / self.model.variances[raters[own]]).sum()
        # An empty mask is passed on only if most are empty.
        sources = [s for s in fused if fused[s].any() == (drawn.mean() >= 0.5)] or list(fused)
        for style in range(count):
            if style in fused:
                origins.append("corrected" if corrected and style == chosen[-1] else "drawn")
                continue
            source = min(sources, key=lambda s: doubts[s] + self.model.apart[style, s])
            mask = np.zeros(case.shape, np.uint8)
            mask[box] = fused[source]
            derived = moved(mask, self.model.moves[style] - self.model.moves[source])
            derived = derived if derived.any() else mask
            origins.append("copy" if np.array_equal(derived, mask) else "derived")
            labels[style] = [derived == label for label in range(first, classes)]
        given = len(raters) - corrected
        by_rater = np.zeros_like(self.preferences)
        by_rater[raters[:given]] = shares[:given]
        blunders = {
            int(raters[n]): "far from the others" if drawn[n] else "empty"
            for n in np.flatnonzero(~kept)
        }
        labels = labels[:, 0] if first else labels
        return Review(labels, by_rater, origins, blunders, raters[disputed].tolist())

    def _vote(self, raters: Array, masks: Array) -> Array:
        """Weigh each mask by its rater's precision. The first of equals breaks a tie."""
        weights = (1 - 1e-4 * np.arange(len(raters)) ** 0.5) / self.model.variances[raters]
        votes = np.zeros((self.confusion.shape[1], *masks.shape[1:]), np.float32)
        for weight, mask in zip(weights, masks, strict=True):
            for label, total in enumerate(votes):
                total += np.float32(weight) * (mask == label)
        return votes / votes.sum(0)

    def _judge(
        self, raters: Array, gaps: Gaps, drawn: Array, *, corrected: bool
    ) -> tuple[Array, Array, Array]:
        """Return each mask's share in each style, and which masks are kept and disputed."""
        missing = (0, self.model.moves.shape[1] - len(gaps.gram))
        along = np.pad(gaps.along, ((0, 0), missing, (0, 0)))
        gaps = gaps._replace(along=along, gram=np.pad(gaps.gram, (missing, (0, 0), (0, 0))))
        pairs, certain = Pairs.join([raters], [gaps]), np.zeros(len(raters), bool)
        certain[-1] = corrected
        kept = drawn | certain | (2 * drawn.sum() < len(drawn))
        while True:
            live = kept[pairs.first] & kept[pairs.second]
            shares = self._shares(pairs._replace(weight=pairs.weight * live))
            styles = shares.argmax(1)
            at = np.arange(len(live)), styles[pairs.first], styles[pairs.second]
            rest, expected = (part[at] for part in self.model.rests(pairs))
            excess = np.log(np.maximum(rest / expected, ~gaps.overlap * _BLUNDER**2))
            both = np.stack([excess, np.ones(len(live))], 1) * (live / expected)[:, None]
            totals, weights = pairs.by_mask(both, both).T
            oddness = totals / weights.clip(min=1e-12) * ~certain
            odd = oddness > np.log(_BLUNDER)
            # Where no two masks agree, nothing says which of them is wrong.
            if not odd.any() or not (corrected or (excess[live] < np.log(_BLUNDER)).any()):
                return shares, kept, odd
            kept[oddness.argmax()] = False

    def _shares(self, pairs: Pairs) -> Array:
        shares = prior = self.preferences[pairs.rater]
        for _ in range(_STEPS if prior.shape[1] > 1 else 0):
            shares = (shares + softmax(self.model.evidence(pairs, shares) + np.log(prior), 1)) / 2
        return shares
