"""A statement in words that a privacy officer can use."""

import math

from medpriv.privacy.statement import Statement

BY_GRADIENTS = "At every training step, each patient's influence was capped and noise was added."
POOLED = "All its training scans and masks, to the machine on which they were pooled."
WITHDRAWAL = (
    "A patient who withdraws is kept out of every later round and study at their hospital, which "
    "deletes the features and teachers that it made from them. That does not take them out of "
    "what was already sent or released, nor out of models that are later built on it. The "
    "guarantee of each private release still covers them."
)
_FORMS = {
    "site": "All the noise was added before any sum or model was passed on.",
    "secure_sum": "Secure sums left masked, with the site's share of the noise.",
    "aggregator": "Sums for the aggregator left WITHOUT NOISE.",
}
_MOST_DECIMALS = 4


def is_from_callback(statement: Statement) -> bool:
    """A study may have a site named local too, but it always says where it ran."""
    return list(statement.sites) == ["local"] and statement.one_machine is None


def who_was_trusted(statement: Statement) -> str:
    if not statement.private:
        return "Everyone who receives this release must be trusted with the patients' data."
    if is_from_callback(statement):
        return (
            "Whoever ran the training, and the code that they ran, because the patients' scans "
            "were on their machine."
        )
    trusted = []
    if statement.one_machine is not False:
        trusted.append("Whoever ran the study, because every site's scans were on their machine.")
    if statement.trust == "aggregator":
        trusted.append("One aggregator, who saw each site's votes before the noise was added.")
    if collusion := statement.collusion:
        trusted.append(
            f"The other sites, of which at most {collusion['colluders']} may collude with the "
            "coordinator. Each added a share of the noise and masked its answer, so the "
            "coordinator could open only their sum."
        )
    if statement.outside_teachers:
        trusted.append("Whoever trained the teachers at each site, as the limits below set out.")
    return " ".join(trusted) or (
        "Nobody outside a patient's own site. Each site added its own noise before anything left "
        "it. The figures here are those that the sites reported."
    )


def what_left(statement: Statement) -> list[str]:
    """Say what each site passed on. There is nothing to say of a callback, which has no sites."""
    if is_from_callback(statement):
        return []
    parts = list(statement.sent)
    if statement.one_machine and statement.private:
        parts.append(
            "The study ran on one machine, which held every site's scans. Any message named here "
            "passed only between the parts of the program."
        )
    elif statement.one_machine is False:
        parts.append(
            "Also its name, its number of patients and its list of runs so far. No scan, mask, "
            "patient ID, file name or DICOM tag was sent."
        )
    return [*parts, *([_FORMS[statement.trust]] if statement.private else [])]


def percent(chance: float) -> str:
    """Round up, with as many decimals as it takes to stay under 100%."""
    for decimals in range(1, _MOST_DECIMALS + 1):
        rounded = math.ceil(chance * 10 ** (decimals + 2)) / 10**decimals
        if rounded < 100:
            return f"{rounded:.{decimals}f}%"
    return f"over 99.{'9' * _MOST_DECIMALS}%"
