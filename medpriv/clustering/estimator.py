"""``LabelClustering``, the public interface to label clustering."""

import hashlib
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt
from scipy.optimize import linear_sum_assignment

from medpriv.clustering.ascent import Ascent, Clients, Fitted
from medpriv.clustering.cases import Array, CompactCases, Reports, Review
from medpriv.clustering.fusion import MaskStyles, measure
from medpriv.clustering.gaussian import GaussianErrors, compact_numbers
from medpriv.clustering.grouping import Grouper, Grouping
from medpriv.clustering.inputs import Feedback, read_cases
from medpriv.clustering.pairs import Pairs
from medpriv.clustering.search import best_supported, fit_styles
from medpriv.clustering.stored_masks import MaskErrors, compact_masks
from medpriv.support.errors import MedprivError
from medpriv.support.files import read_json, write_json
from medpriv.support.spec import Count, Positive, Spec

#: Format 1 has no label numbers. Formats 1 and 2 describe masks as ``stored_masks`` does.
FORMAT = 3
_MOST_STYLES = 1000
_MOST_AUTOMATIC_STYLES, MOST_CLASSES, _STARTS_PER_CASE = 5, 32, 10


class _Settings(Spec):
    """The checked arguments of ``LabelClustering``."""

    n_styles: Annotated[int, Field(ge=1, le=_MOST_STYLES)] | Literal["auto"]
    error_model: Literal["gaussian", "bernoulli"]
    optimiser: Literal["variational", "descent"]
    merge_styles: bool
    restarts: Count
    max_steps: Count = Field(ge=2)
    tolerance: Positive
    seed: NonNegativeInt


class LabelClustering:
    """Separate each client's style of labelling from its errors. See docs/clustering.md.

    It adds no noise, so its results are only as private as the reports that it is given.

        model = LabelClustering(n_styles=2).fit(reports)  # (cases, clients, ...)
        styles = model.predict(reports)

    Args:
        n_styles: How many styles to return, or ``auto`` for as many as the cases support.
        error_model: ``gaussian`` for numbers and codes, ``bernoulli`` for masks.
        optimiser: For numbers, ``descent`` keeps one best guess of every label and of every
            correction's style. A style's only follower then seems to make no errors.
            ``variational`` avoids that by carrying the guesses' uncertainty.
        merge_styles: For masks, repeat a style rather than return one that the cases do not
            support.
        restarts: Starts of the fit, of which the best is kept.
        max_steps: The most steps from each start.
        tolerance: Stop when a step gains less than this for each report.
        seed: Fixes the starts.

    Attributes:
        objective_: The objective as the fit went on.
        converged_: Whether the fit converged.
        client_names: Optional names, which ``save`` keeps.
    """

    def __init__(
        self,
        n_styles: int | Literal["auto"] = 2,
        error_model: Literal["gaussian", "bernoulli"] = "gaussian",
        *,
        optimiser: Literal["variational", "descent"] = "variational",
        merge_styles: bool = True,
        restarts: int = 4,
        max_steps: int = 500,
        tolerance: float = 1e-4,
        seed: int = 0,
    ) -> None:
        self._settings = _Settings.from_arguments(locals(), "LabelClustering")
        self._clients: Clients | MaskStyles | None = None
        #: The distinct style behind each returned one.
        self._columns = np.zeros(0, int)
        self._corrections: dict[bytes, Reports] = {}
        self.objective_: list[float] = []
        self.converged_ = False
        #: Optional names, which ``save`` keeps.
        self.client_names: list[str] = []
        #: The number that stands for each class in mask files, if they are not 0, 1, 2 and so on.
        self.label_numbers: list[int] = []

    @classmethod
    def from_parameters(cls, preferences: Any, noise: Any, spread: float | None = None) -> Self:
        """Build a Gaussian model. ``spread`` is how far styles lie from their mean, if known."""
        preferences, noise = np.array(preferences, float), np.array(noise, float)
        if preferences.ndim != 2 or noise.shape not in ((), preferences.shape[:1]):
            raise MedprivError("preferences must be (clients, styles), with one noise per client.")
        if not ((preferences >= 0).all() and np.allclose(preferences.sum(1), 1, atol=1e-3)):
            raise MedprivError("Each client's preferences must be probabilities that add up to 1.")
        deviations = np.append(noise, 1 if spread is None else spread)
        if not ((deviations > 0) & (deviations < np.inf)).all():
            raise MedprivError("noise and spread are standard deviations, and must be positive.")
        model = cls(preferences.shape[1], optimiser="variational" if spread else "descent")
        noise, least = noise * np.ones(len(preferences)), float(noise.min())
        errors = GaussianErrors(noise, spread, bool(spread), 0 * noise, least, least)
        model._clients = Clients(preferences, errors)
        model._columns = np.arange(preferences.shape[1])
        return model

    def fit(
        self,
        predictions: Any,
        feedback: Feedback | None = None,
        present: Any = None,
        *,
        known_noise: Any = 0.0,
    ) -> Self:
        """Learn each client's preferences and errors.

        Args:
            predictions: (cases, clients, ...) in NumPy or PyTorch, or a sequence of cases that
                differ in shape. Masks are label maps; probabilities of one class are cut at 0.5.
            feedback: Maps a case's index to ``(client, corrected label)``.
            present: (cases, clients), false where a client gave no report.
            known_noise: A floor for ``noise_``.
        """
        corrections: dict[bytes, Reports] = {}

        def cases() -> Iterator[Reports]:
            for case in read_cases(predictions, present, feedback, masks=self._masks):
                self._check_classes(case, MOST_CLASSES)
                if case.corrector >= 0:
                    corrections[_fingerprint(case)] = Reports(case.reports[-1:], case.corrector)
                yield case

        fitted = (
            self._fit_masks(cases()) if self._masks else self._fit_numbers(cases(), known_noise)
        )
        asked, found = self._settings.n_styles, self.distinct_styles_
        self._columns = np.arange(found if asked == "auto" else asked) % found
        self._corrections = corrections
        self.objective_, self.converged_ = fitted.objective, fitted.converged
        if not fitted.converged:
            warnings.warn("LabelClustering did not converge. Raise max_steps.", stacklevel=2)
        return self

    def refit(
        self, predictions: Any, feedback: Feedback | None = None, present: Any = None
    ) -> Self:
        """Fit again, on all cases and corrections so far, and keep the styles' numbers."""
        before = self.preferences_
        after = self.fit(predictions, feedback, present).preferences_
        shared = min(len(before), len(after))
        kept = linear_sum_assignment(before[:shared].T @ after[:shared], maximize=True)[1]
        self._columns = self._columns[[*kept, *np.setdiff1d(range(after.shape[1]), kept)]]
        return self

    def predict(
        self, predictions: Any, present: Any = None, *, feedback: Feedback | None = None
    ) -> Array:
        """Return (cases, styles, ...) labels.

        For masks they are probabilities. With several classes, they are (cases, styles, classes,
        ...) with the background first. Until the model is saved and loaded, a case that ``fit``
        saw corrected stays corrected.
        """
        labels = [case.labels for case in self.review(predictions, present, feedback=feedback)]
        if len({label.shape for label in labels}) > 1:
            raise MedprivError("These cases differ in shape. Predict them one at a time.")
        return np.stack(labels) if len(labels) > 1 else labels[0][None]

    def assign(self, predictions: Any, present: Any = None) -> Array:
        """Return each report's probability of each style, as (cases, clients, styles)."""
        return np.stack([case.shares for case in self.review(predictions, present)])

    def review(
        self, predictions: Any, present: Any = None, *, feedback: Feedback | None = None
    ) -> Iterator[Review]:
        """Yield each case's labels, with where they come from and which masks were left out."""
        fitted, cases = self._fitted, self._read(predictions, present, feedback)
        reviews = (
            map(fitted.review, cases)
            if isinstance(fitted, MaskStyles)
            else self._infer(fitted, list(cases))
        )
        for case in reviews:
            origins = [
                "copy" if style in self._columns[:column] else case.origins[style]
                for column, style in enumerate(self._columns)
            ]
            labels, shares = case.labels[self._columns], self._by_column(case.shares)
            yield case._replace(labels=labels, shares=shares, origins=origins)

    @property
    def preferences_(self) -> Array:
        """Each client's chance of following each style, as (clients, styles)."""
        return self._by_column(self._fitted.preferences)

    @property
    def distinct_styles_(self) -> int:
        """How many of the styles are not copies."""
        return int(self._fitted.preferences.shape[1])

    @property
    def noise_(self) -> Array:
        """Each client's standard deviation or, for masks, their mean error rate over classes."""
        if self._masks:
            return 1 - self.confusion_.diagonal(axis1=1, axis2=2).mean(1)
        return np.asarray(self._parameters["noise"])

    @property
    def outline_error_(self) -> Array:
        """For masks, how far each client's outline strays from their style, in voxels."""
        if not isinstance(fitted := self._fitted, MaskStyles):
            raise AttributeError("only a mask model of format 3 has outline_error_")
        return np.sqrt(fitted.model.variances)

    @property
    def confusion_(self) -> Array:
        """For masks, the chance of each report by client, true class and reported class."""
        if not self._masks:
            raise AttributeError("only error_model='bernoulli' has confusion_")
        return np.asarray(self._parameters["confusion"])

    def save(self, path: str | PathLike[str]) -> None:
        """Write the clients' parameters as JSON. No label or correction is stored."""
        earlier = self._masks and not isinstance(self._fitted, MaskStyles)
        content = {
            "format": 2 if earlier else FORMAT,
            "settings": self._settings.model_dump(),
            "clients": self.client_names,
            "styles": self._columns.tolist(),
            "preferences": self._fitted.preferences.tolist(),
            "errors": {
                name: np.asarray(value).tolist() for name, value in self._parameters.items()
            },
        }
        write_json(
            Path(path), content | ({"labels": self.label_numbers} if self.label_numbers else {})
        )

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        content = read_json(Path(path), version=range(1, FORMAT + 1))
        try:
            model = cls(**content["settings"])
            values: Any = {k: np.array(v)[()] for k, v in content["errors"].items()}
            preferences = np.array(content["preferences"], float)
            if "moves" in values:
                model._clients = MaskStyles.restored(preferences, **values)
            else:
                errors = (MaskErrors if model._masks else GaussianErrors)(**values)
                model._clients = Clients(preferences, errors)
            model._columns, model.client_names = np.array(content["styles"]), content["clients"]
            model.label_numbers = list(map(int, content.get("labels", ())))
        except (KeyError, TypeError, ValueError) as error:
            raise MedprivError(f"{path}: not a saved clustering model.") from error
        return model

    @property
    def _masks(self) -> bool:
        return self._settings.error_model == "bernoulli"

    @property
    def _fitted(self) -> Clients | MaskStyles:
        if self._clients is None:
            raise MedprivError("Call fit, from_parameters or load first.")
        return self._clients

    def _ascent(self) -> Ascent:
        settings = self._settings
        variational, rng = settings.optimiser == "variational", np.random.default_rng(settings.seed)
        return Ascent(variational, _STARTS_PER_CASE, settings.max_steps, settings.tolerance, rng)

    @property
    def _parameters(self) -> dict[str, Any]:
        fitted: Any = self._fitted
        return fitted.stored() if isinstance(fitted, MaskStyles) else asdict(fitted.errors)

    def _most_styles(self, clients: int) -> int:
        asked = self._settings.n_styles
        return min(_MOST_AUTOMATIC_STYLES if asked == "auto" else asked, clients)

    def _fit_masks(self, cases: Iterable[Reports]) -> Grouping:
        settings, measured = self._settings, []
        rng = np.random.default_rng(settings.seed)
        for case in cases:
            measured.append(measure(case, rng))
        raters = len(case.reports) - 1
        pairs = Pairs.join([each.raters for each in measured], [each.gaps for each in measured])
        grouper = Grouper(
            pairs, raters, settings.restarts, settings.max_steps, settings.tolerance, rng
        )
        merge = settings.merge_styles or settings.n_styles == "auto"
        fitted = grouper.fit(self._most_styles(raters), merge=merge)
        self._clients = MaskStyles.of(fitted, measured)
        return fitted

    def _fit_numbers(self, reports: Iterable[Reports], known_noise: Any) -> Fitted:
        cases = CompactCases.stack([compact_numbers(case) for case in reports])
        ascent, clients = self._ascent(), cases.present.shape[1] - 1
        floor = np.broadcast_to(np.asarray(known_noise, float), clients)
        errors = GaussianErrors.start(cases, floor, variational=ascent.variational)
        asked = self._settings.n_styles
        counts = range(1, self._most_styles(clients) + 1) if asked == "auto" else [asked]
        fits = [fit_styles(ascent, errors, cases, n, self._settings.restarts) for n in counts]
        fitted = best_supported(fits, cases) if asked == "auto" else fits[0]
        order = np.argsort(-fitted.preferences.sum(0), kind="stable")
        self._clients = Clients(fitted.preferences[:, order], fitted.errors)
        return fitted

    def _check_classes(self, case: Reports, most: int) -> None:
        reports = (report for report in case.reports if report is not None and self._masks)
        if (highest := max((int(report.max()) for report in reports), default=0)) >= most:
            raise MedprivError(
                f"A mask holds label {highest}, but only 0 to {most - 1} can be used."
            )

    def _read(self, predictions: Any, present: Any, feedback: Feedback | None) -> Iterator[Reports]:
        clients = len(self._fitted.preferences)
        classes = self.confusion_.shape[1] if self._masks else 1
        for case in read_cases(predictions, present, feedback, masks=self._masks):
            if len(case.reports) - 1 != clients:
                raise MedprivError(f"This model knows exactly {clients} clients.")
            self._check_classes(case, classes)
            known = self._corrections and case.corrector < 0
            if known and (earlier := self._corrections.get(_fingerprint(case))):
                case = Reports([*case.reports[:-1], *earlier.reports], earlier.corrector)
            yield case

    def _infer(self, clients: Clients, cases: list[Reports]) -> Iterator[Review]:
        errors = clients.errors
        compact = [
            compact_masks(case, errors.classes)
            if isinstance(errors, MaskErrors)
            else compact_numbers(case)
            for case in cases
        ]
        inferred = self._ascent().infer(clients, CompactCases.stack(compact))
        for case, shares in zip(cases, inferred, strict=True):
            labels = errors.labels(case, shares)
            origins = ["drawn" if total > 0.5 else "derived" for total in shares.sum(0)]
            if (correction := case.reports[-1]) is not None:
                alone = Reports([*[None] * (len(shares) - 1), correction], -1)
                labels[shares[-1].argmax()] = errors.labels(alone, shares)[0]
                origins[shares[-1].argmax()] = "corrected"
            yield Review(labels, shares[:-1], origins, {}, [])

    def _by_column(self, values: Array) -> Array:
        """Split a repeated style's probability evenly between its copies."""
        return values[..., self._columns] / np.bincount(self._columns)[self._columns]


def _fingerprint(case: Reports) -> bytes:
    hashed = hashlib.sha256(case.present[:-1].tobytes())
    for report in case.reports[:-1]:
        hashed.update(b"" if report is None else report.tobytes())
    return hashed.digest()
