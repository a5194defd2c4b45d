"""The probe: one noisy vector from each site says which direction of a backbone means lesion."""

from medpriv.rounds.method import Method

METHOD = Method(
    name="probe",
    parts={
        "request": "request:ProbeRequest",
        "site": "site:ProbeSite",
        "coordinator": "coordinator:Probe",
        "forecast": "forecast:ProbeForecast",
    },
    purpose="Probe",
    how="A public, pretrained model described each scan. Each patient gave one short summary of "
    "how their lesions look to it. The summaries were capped and added up, noise was added, and "
    "everything here was made from the noisy sum and the public scans.",
    sent="One sum of its patients' summaries.",
    needs_backbone=True,
    is_allowed_by_default=True,
    gives_styles=True,
    first_kind="probe request",
)
