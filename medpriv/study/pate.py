"""PATE on one machine: the same sites and coordinator, passing their messages in memory."""

import hashlib

import numpy as np

from medpriv._errors import MedprivError
from medpriv._spec import digest
from medpriv.ensemble.voting import noise_on_mean
from medpriv.ensemble.workers import Workers
from medpriv.federation.coordinator import Consensus, merge_answers
from medpriv.federation.messages import PublicScan, VoteRequest
from medpriv.federation.site import Site
from medpriv.privacy.accounting import check_target
from medpriv.privacy.ledger import MAX_ANSWER_BYTES
from medpriv.segmentation.inference import largest_component
from medpriv.study.context import Context
from medpriv.study.ledgers import AGGREGATOR, file_name
from medpriv.study.method import Preview, Product
from medpriv.volumes.geometry import Grid
from medpriv.volumes.manifest import mask_names
from medpriv.volumes.nifti import write_nifti
from medpriv.volumes.scans import prepare_mask, read_image, restore_mask, working_shape
from medpriv.volumes.store import StoredScan


class Pate:
    def __init__(self, context: Context) -> None:
        self.context, config = context, context.config
        self.cohorts = context.manifest.sites()
        patients = sum(map(len, self.cohorts.values()))
        check_target(config.privacy.epsilon, config.privacy.delta, patients)
        self.public = context.manifest.split("public")
        if not self.public:
            raise MedprivError(
                f"{context.manifest.path}: PATE needs scans for the teachers to label. Add rows "
                "with split 'public'; they need no masks."
            )
        self.names = mask_names([case.images[0] for case in self.public])
        self.grids: list[Grid] = []
        scans = []
        for case in self.public:
            values, grid = read_image(case.images)
            sha256 = hashlib.sha256(np.ascontiguousarray(grid.to_ras(values)).data).hexdigest()
            scans.append(PublicScan(sha256=sha256, shape=working_shape(grid, context.task)))
            self.grids.append(grid)
        self.request = VoteRequest(
            study=context.folder.study,
            task=context.task,
            teachers=config.teachers,
            codec=config.codec,
            scans=tuple(scans),
            epsilon=config.privacy.epsilon,
            delta=config.privacy.delta,
            trust=config.privacy.trust,
        )

    def preview(self) -> Preview:
        request = self.request
        plans = {site: request.plan(len(people)) for site, people in self.cohorts.items()}
        if 4 * request.code_size() * len(request.scans) > MAX_ANSWER_BYTES:
            raise MedprivError("The votes would be too large to store. Use a shorter code.")
        notes = [
            note
            for site, plan in plans.items()
            for note in self.context.ledgers.check_room(
                file_name(site), request.digest(), plan.budget
            )
        ]
        who = "Each site adds noise" if request.trust == "site" else "One aggregator adds noise"
        noise = noise_on_mean(list(plans.values()), request.trust)
        return Preview(
            stages=[
                f"Train {sum(p.teachers for p in plans.values())} teachers inside their sites",
                f"Vote on {len(request.scans)} public scans in the {request.codec.kind} code "
                f"({request.code_size():,} numbers a scan)",
                f"{who}; the votes are merged and decoded into labels",
                f"Train the student for {self.context.config.model.training.steps} steps",
            ],
            sites=[
                {
                    "Site": site,
                    "Patients": str(plan.patients),
                    "Teachers": str(plan.teachers),
                    "Sensitivity": f"{plan.bound.sensitivity:.3g}",
                    "Noise multiplier": f"{plan.event.noise_multiplier:.3g}",
                    "Epsilon": f"{request.epsilon:g}",
                    "Delta": f"{request.delta:g}",
                }
                for site, plan in plans.items()
            ],
            notes=[
                *notes,
                f"Noise on each number of the mean code: {noise:.3g} (a code's length is 1).",
            ],
        )

    def pins(self) -> dict[str, str]:
        return {
            "teachers": self.request.teachers.digest(),
            "codec": self.request.codec.digest(),
            "the public scans": digest([scan.digest() for scan in self.request.scans]),
        }

    def ledger_names(self) -> list[str]:
        return [*map(file_name, self.cohorts), *([AGGREGATOR] if self._aggregated else [])]

    @property
    def _aggregated(self) -> bool:
        return self.request.trust == "aggregator"

    def run(self) -> Product:
        scans = self.context.store(self.public)
        consensus = self.vote(scans)
        pairs = self._release_labels(consensus, scans)
        checkpoint = self.context.checkpoint(
            hashlib.sha256(consensus.codes.numpy().data).hexdigest()
        )
        return Product(self.context.train_model(pairs, "Student", checkpoint), consensus.statement)

    def vote(self, scans: list[StoredScan]) -> Consensus:
        with Workers(self.context.config.runtime.workers) as workers:
            answers = [
                self.site(name, workers).answer(self.request, scans) for name in self.cohorts
            ]
        ledger = self.context.ledgers.open(AGGREGATOR) if self._aggregated else None
        return merge_answers(self.request, answers, ledger)

    def site(self, name: str, workers: Workers) -> Site:
        context = self.context
        return Site(
            name,
            {p: [] if context.config.control else cases for p, cases in self.cohorts[name].items()},
            context.folder.private / "sites" / file_name(name),
            context.scratch,
            context.ledgers.open(file_name(name)),
            workers,
            context.config.runtime.accelerator,
            context.progress,
        )

    def _release_labels(self, consensus: Consensus, scans: list[StoredScan]) -> list[StoredScan]:
        """Write each public scan's label, and return the pairs for the student."""
        context, pairs = self.context, []
        for probabilities, scan, grid, name in zip(
            consensus.probabilities(), scans, self.grids, self.names, strict=True
        ):
            labels = restore_mask(probabilities, grid)
            if context.config.model.largest_component:
                labels = largest_component(labels)
            write_nifti(context.folder.draft / "labels" / name, labels, grid)
            mask = prepare_mask(labels, grid, context.task)
            pairs.append(StoredScan.create(context.scratch, scan.image(), mask))
        return pairs
