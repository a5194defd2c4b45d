"""What a setting means in a stored file that leaves it out.

The first two releases wrote no value that equalled its default, in messages or in digests. Those
defaults are frozen here, by class, so that the defaults in the classes are free to change. A new
setting is added here with the value that keeps the earlier behaviour. Nothing here ever changes.
"""

from typing import Any

# fmt: off
FIRST_DEFAULTS: dict[str, dict[str, Any]] = {
    "Task": {"spacing": [None, None, None], "labels": [], "regions": [], "ignore": None,
             "synonyms": []},
    "NetworkSpec": {"patch": [96, 96], "channels": [16, 32, 64, 128], "residual_units": 1,
                    "norm": "instance", "kind": "unet", "blocks": []},
    "AugmentSpec": {"rotate": 0.0, "scale": 0.0, "shift": 0.0, "gamma": 0.0, "noise": 0.0,
                    "blur": 0.0, "bias_field": 0.0, "chance": 0.5},
    "TrainingSpec": {"steps": 1000, "batch_size": 16, "learning_rate": 0.005, "mirror": True,
                     "jitter": 0.08, "smooth_kernels": False, "loss": "dice_ce", "augment": {},
                     "freeze": []},
    "BackboneSpec": {"name": "facebook/dinov2-small", "channels": [], "slice_mm": 5.0,
                     "components": 256},
    "FeatureSpec": {"skips_air": False},
    "OutlineSpec": {"level": 0.4, "least_score": 3.4, "rival_share": 0.7},
    "ModelSpec": {"largest_component": False, "snap": False, "features": None, "outline": None,
                  "cascade": None},
    "ModelConfig": {"network": {}, "training": {}, "largest_component": False, "snap": None,
                    "outline": {}, "pretraining": {}, "keep_better": False, "backbone": None,
                    "weights": None},
    "Identities": {"cohort": "", "dicom_ids_are_unique": True},
    "DataConfig": {"phantoms": None, "classes": ["lesion"], "channels": [], "regions": None,
                   "spacing": [None, None, None], "test_is_public": False, "ignore": None,
                   "public_masks_are_usable": False, "public_patients": []},
    "PhantomSpec": {"sites": 4, "patients_per_site": 12, "public": 8, "test": 8, "size": 48,
                    "classes": 1, "core_only_sites": 0, "seed": 0, "validation": 0},
    "PaintingConfig": {"pretraining_steps": 600, "contrast": {}, "radius_mm": [8.0, 38.0]},
    "PrivacyConfig": {"epsilon": 8.0, "delta": 1e-5, "trust": "site", "ledgers": None,
                      "lifetime_epsilon": None, "lifetime_delta": None, "colluders": 1,
                      "weights_are_public": False},
    "StudyConfig": {"method": "pate", "privacy": {}, "teachers": {}, "codec": {"kind": "lowpass"},
                    "votes": {}, "dpsgd": {}, "federated": {}, "model": {}, "control": False,
                    "seed": None, "styles": None, "painting": None},
    "Settings": {"schedule": "pur", "max_grad_norm": 1.0, "clipping": "flat", "sampling_rate": None,
                 "sampling": "uniform", "items_per_patient": None, "noise_decay": 0.5,
                 "smoothness": None},
    "DpsgdSpec": {"schedule": "pur", "sampling_rate": 0.25, "sampling": "uniform",
                  "clipping": "normalised", "max_grad_norm": 1.0, "noise_decay": 0.5,
                  "per_site": False},
    "RoundSettings": {"sampling_rate": 0.25, "clipping": "normalised", "max_grad_norm": 1.0,
                      "allocation": "dynamic", "contraction": 0.99, "max_noise_ratio": 2.0,
                      "compress": True},
    "StepSettings": {"optimiser": "adam", "l1": 0.0, "max_weight": None},
    "TeacherSpec": {"per_site": None, "network": {"channels": [4, 8, 16]},
                    "training": {"steps": 100, "batch_size": 8, "learning_rate": 0.03}},
    "TeacherConfig": {"weights": None, "outside": False},
    "VotesConfig": {"scans": None, "snap": True},
    "FittedSettings": {"masks": None, "file": None},
    "AutoencoderSettings": {"grid": [32, 32, 20], "steps": 600},
    "PcaSettings": {"grid": [24, 24, 16], "rank": None, "level": 0.5},
    "LowPassSettings": {"grid": [32, 32, 20], "blur": 1.2, "level": 0.35},
    "Inherited": {"studies": []},
    "Request": {"parties": None, "inherited": None},
    "TrainingRequest": {"features": None, "choice_share": 0.0},
    "VoteRequest": {"start_sha256": None, "originals": []},
}
# fmt: on

#: The keys that come last in a request's digest, which names its run in the sites' ledgers.
LAST_IN_DIGEST = ("epsilon", "delta", "trust", "start_sha256", "originals")
#: Keys that follow from the others, and that a digest leaves out.
IMPLIED = {"FederatedRequest": ("trust",), "Inherited": ("studies",)}
