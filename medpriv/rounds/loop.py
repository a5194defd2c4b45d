"""The coordinator's side of every plan: ask, open the sum, update the state, save it."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import Field

from medpriv.models.weights import tensors_sha256
from medpriv.privacy.account import LedgerBinding
from medpriv.privacy.mechanism import Gaussian, SiteSums, noisy_sum
from medpriv.privacy.randomness import Randomness
from medpriv.privacy.secure_sum import open_sum
from medpriv.privacy.statement import Statement
from medpriv.protocol.cover import REFUSAL, Cover, Refusal
from medpriv.protocol.links import Asking, Link
from medpriv.protocol.roster import Roster
from medpriv.protocol.wire import pack, require_size, unpack
from medpriv.rounds.attendance import Attendance, require_allowed, unopened
from medpriv.rounds.halves import CoordinatorHalf, NoisySum
from medpriv.rounds.messages import (
    Answer,
    Question,
    Stated,
    Tensors,
    answer_limit,
    below,
    prefixed,
)
from medpriv.rounds.method import Method
from medpriv.rounds.plan import Group, Plan, Round
from medpriv.support.errors import MedprivError
from medpriv.support.files import write_atomically
from medpriv.support.names import printable
from medpriv.support.progress import Progress, no_progress
from medpriv.support.spec import Spec

_LOG = logging.getLogger("medpriv")
_LOST = "Warning: after round %d, the study goes on without %s."


class _Saved(Spec):
    """What the coordinator keeps between rounds, beside the tensors."""

    done: int = 0
    #: Of every site that ever took part, with the bytes and rounds that it sent.
    statements: dict[str, Stated] = Field(default_factory=dict)
    #: The stage of the round that is being asked, and the sites that hold its setup.
    stage: str = ""
    holders: tuple[str, ...] = ()
    #: Whether what the next round sends is saved too.
    is_asked: bool = True
    attendance: Attendance = Attendance()


@dataclass
class Loop:
    """Drives one plan to its end, going on from its checkpoint.

    Each round is saved before it is asked, so a resumed run asks the very same again. A site
    that misses a round is not asked again.
    """

    method: Method
    half: CoordinatorHalf[Any]
    link: Link
    sites: Collection[str]
    #: Keeps the noisy sums under ``trust: aggregator``, so that raw ones are noised only once.
    aggregator: LedgerBinding
    checkpoint: Path
    progress: Progress = no_progress
    cover: Cover = field(default_factory=Cover)
    #: For a secure sum: the keys that the plan began with, and the sites that have others by now.
    roster: Roster = field(default_factory=lambda: Roster({}))
    rekeyed: Collection[str] = ()

    def run(self) -> tuple[Tensors, Statement]:
        """Return the last state, and the guarantee that covers it."""
        self._plan = plan = Plan(request := self.half.request)
        saved, state, setup, sent = self._resume()
        self._statements, begun, holders = dict(saved.statements), saved.stage, {*saved.holders}
        self._attendance = saved.attendance
        if len(plan.rounds) > max(1, saved.done):  # So that the first round counts for the pace.
            self.progress("Rounds", saved.done, len(plan.rounds))
        for round_ in plan.rounds[saved.done :]:
            number, stage, step = round_[:3]
            if begun != stage.name:
                state, setup = self.half.begin(stage, state)
                begun, holders = stage.name, set()
            if not (saved.stage and saved.is_asked) or number > saved.done + 1:
                sent = self.half.ask(stage, step, state)
                if not request.says_all:
                    self._save(number - 1, begun, holders, state=state, setup=setup, sent=sent)
            asked = [site for site in self.sites if site not in self._attendance.lost]
            question = Question(
                self.method,
                request,
                number,
                {} if holders >= {*asked} else setup,
                "" if request.says_all else tensors_sha256(setup),
                sent,
                number == len(plan.rounds) or not self._statements.keys() >= {*asked},
                self.cover,
                self._remaining(asked),
            )
            sums, missing = self._play(question, round_, asked)
            holders = {*sums} or holders
            if total := None if missing and request.parties else self._open(round_, sums):
                state = self.half.update(stage, step, state, replace(total, sent=sent))
            elif len(plan.rounds) == 1:
                raise MedprivError("A site has paid for its answer, but has lost it.")
            has_sums = {site: own is not None for site, own in sums.items()}
            self._attendance = self._attendance.after(round_, has_sums, missing, bool(total))
            if missing and len(plan.rounds) > 1:  # Preparing the next round may take long.
                self._save(number, begun, holders, state=state, setup=setup)
                _LOG.warning(_LOST, number, ", ".join(sorted(missing)))
            self.progress("Rounds", number, len(plan.rounds))
        is_seeded = request.digest() in self.aggregator.register.insecure
        statement = Statement(dict(sorted(self._statements.items())), insecure_noise=is_seeded)
        if len(plan.rounds) == 1:  # A single round is merged anew, so a late answer can be added.
            return state, statement
        self._save(len(plan.rounds), begun, holders, state=state)
        spans, lost = self._attendance.spans, self._attendance.lost
        return state, replace(statement, participation=spans, lost_sites=lost)

    def _remaining(self, asked: Collection[str]) -> Group | None:
        if not (self._plan.request.parties and self._attendance.lost):
            return None
        return Group(sites=sorted(asked), keys_sha256=self.roster.digest(asked))

    def _play(
        self, question: Question, round_: Round, asked: Collection[str]
    ) -> tuple[dict[str, torch.Tensor | None], set[str]]:
        """Return a round's sums by site and the sites to go on without, or stop at this round."""
        request, rounds = question.request, len(self._plan.rounds)
        # Those who have the new roster can no longer answer this round, so nobody is waited for.
        if rekeyed := {*self.rekeyed} & {*asked}:
            if rounds == 1 or rekeyed == {*asked}:
                raise unopened(request, rekeyed)
            return {}, rekeyed
        sums, fewest = self._gather(question, round_, asked)
        missing = self._attendance.missing(asked, {s: own is not None for s, own in sums.items()})
        if request.parties and missing and rounds == 1:
            raise unopened(request, missing)
        if not sums.keys() - missing:
            raise MedprivError(
                f"No site has answered round {round_.number} with its sums. Each site's own log "
                "says why. Run the study again to go on."
            )
        if request.parties and missing and round_.number < rounds:
            staying = {site: fewest[site] for site in sums if site not in missing}
            require_allowed(missing, staying, round_.number)
        return sums, missing

    def _gather(
        self, question: Question, round_: Round, asked: Collection[str]
    ) -> tuple[dict[str, torch.Tensor | None], dict[str, int | None]]:
        """Return the sound answers' sums and ``min_sites``, and count them in the statements."""
        rounds, limit = len(self._plan.rounds), answer_limit(round_.stage)
        run, read = question.request.digest(), partial(self._read, question, round_)
        asking = Asking(question.pack(), asked, limit, run, round_.number, rounds, read)
        sums, sources, faults = dict[str, torch.Tensor | None](), dict[str, str](), []
        fewest = dict[str, int | None]()
        for source, content, sender in self.link.exchange(asking):
            try:
                site, (answer, values) = read(content, sender)
                if isinstance(answer, Refusal):
                    if site in asked:
                        reason = answer.reason or "no reason was given"
                        _LOG.warning("%s has declined: %s", site, printable(reason))
                    continue
                if site in sums:
                    raise MedprivError(f"it is a duplicate: {sources[site]} is also from {site}")
            except MedprivError as error:
                faults.append(f"{source}: {str(error).rstrip('.')}.")
                continue
            sums[site], sources[site], fewest[site] = values, source, answer.min_sites
            size, count = len(content), int(values is not None)
            if earlier := self._statements.get(site):
                size, count = size + (earlier.bytes_sent or 0), count + (earlier.rounds or 0)
            self._statements[site] = replace(
                answer.statement or self._statements[site],
                bytes_sent=size,
                rounds=count if rounds > 1 else None,
            )
        if faults:
            self.link.reject(faults)
        return dict(sorted(sums.items())), fewest

    def _read(
        self, question: Question, round_: Round, content: bytes, sender: str | None
    ) -> tuple[str, tuple[Answer | Refusal, torch.Tensor | None]]:
        """Return a sound reply's site and its content."""
        require_size(content, answer_limit(round_.stage))
        reply: tuple[Answer | Refusal, torch.Tensor | None]
        if (message := unpack(content)).kind == REFUSAL:
            reply = message.read(REFUSAL, Refusal), None
            if reply[0].request != question.request.digest():
                raise MedprivError("it declines another study's request")
        else:
            reply = Answer.read(message, question, round_.stage)
        # A lost site may still decline. An answer needs a place in the round's secure sum, if any.
        allowed: Collection[str] = self.sites
        if isinstance(reply[0], Answer):
            allowed = group.sites if (group := question.group) else self.sites
            allowed = allowed if question.wants_statement else self._statements.keys() & allowed
        if (site := reply[0].site) not in allowed or sender not in (None, site):
            raise MedprivError(f"it is from {site[:80]!r}, which was not asked")
        return site, reply

    def _open(self, round_: Round, sums: Mapping[str, torch.Tensor | None]) -> NoisySum | None:
        plan, stage, trust = self._plan, round_.stage, self._plan.request.trust
        given = {site: values for site, values in sums.items() if values is not None}
        if not given or (trust == "secure_sum" and len(given) < len(sums)):
            return None
        sizes = {site: self._statements[site].patients for site in given}

        def of(total: torch.Tensor, *sites: str) -> NoisySum:
            count = stage.rate * sum(stage.contributors(sizes[site]) for site in sites)
            return NoisySum(total, plan.noise_on_sum(round_, [sizes[s] for s in sites]), count)

        if trust == "secure_sum":
            return of(open_sum(given.values(), stage.radius).float(), *given)
        if trust == "aggregator":
            return of(self._add_noise(round_, given, max(sizes.values())), *given)
        total = of(torch.stack([*given.values()]).sum(0), *given)
        return replace(total, by_site={site: of(own, site) for site, own in given.items()})

    def _add_noise(self, round_: Round, raw: Mapping[str, torch.Tensor], most: int) -> torch.Tensor:
        plan, names = self._plan, f"aggregation of {', '.join(raw)}"
        account = self.aggregator.account(plan.request.digest(), plan.budget, names)
        first = account.ledger.declared(account.run.id)
        if first and len(plan.rounds) == 1 and not first.purpose.endswith(names):
            raise MedprivError(f"The noise was already added, in the {first.purpose}. Give those.")
        plan.charge_missed(account, round_)
        bound = SiteSums(**vars(plan.bound(round_.stage, most)))
        sums, noise = (each[None] for each in raw.values()), Gaussian(Randomness())
        terms = round_.stage.shape, bound, noise, round_.event, account
        noisy: torch.Tensor | None = noisy_sum(sums, *terms, (round_.after, names))
        if noisy is None:
            raise MedprivError(f"The noisy sum of round {round_.number} is no longer kept.")
        return noisy

    def _resume(self) -> tuple[_Saved, Tensors, Tensors, Tensors]:
        if not self.checkpoint.exists():
            return _Saved(), {}, {}, {}
        try:
            message = unpack(self.checkpoint.read_bytes())
            saved, tensors = message.read("rounds", _Saved), message.tensors
        except MedprivError as error:
            raise MedprivError(f"{self.checkpoint}: {error}, or restore it.") from error
        # The first releases saved no stage, and nothing but the state.
        state = below("state", tensors) if saved.stage else tensors
        return saved, state, below("setup", tensors), below("sent", tensors)

    def _save(self, done: int, stage: str, holders: Collection[str], **groups: Tensors) -> None:
        saved = _Saved(
            done=done,
            statements=self._statements,
            stage=stage,
            holders=sorted(holders),
            is_asked="sent" in groups,
            attendance=self._attendance,
        )
        write_atomically(self.checkpoint, pack("rounds", saved, prefixed(**groups)))
