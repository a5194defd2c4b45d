"""The settings that say what the IDs in a manifest mean."""

from medpriv.support.spec import Spec


class Identities(Spec):
    """What a manifest's IDs mean."""

    #: IDs count only within a cohort, so two that both number their patients from 1 stay apart.
    cohort: str = ""
    #: Turn it off where anonymisers have given different people one PatientID.
    dicom_ids_are_unique: bool = True
