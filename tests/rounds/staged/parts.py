import torch
from safetensors.torch import save_file

from medpriv import plugin


class Asked(plugin.Request):
    rounds: int

    def stages(self):
        noise = tuple(2.0 if step < self.rounds // 2 else 1.0 for step in range(self.rounds))
        return [
            plugin.Stage("size", radius=1000),
            plugin.Stage("fit", (1, 2), noise, rate=0.5, compress=True),
            plugin.Stage("check", (2, 1), nonnegative=True),
        ]


class Site(plugin.SiteHalf):
    def prepare(self, stage, setup, cache):
        if not (file := cache / stage.name).exists():
            voxels = {
                n: int(self.read(own[0])[1].sum()) for n, own in self.data.patients.items() if own
            }
            torch.save({name: size / setup["unit"] for name, size in voxels.items()}, file)
        self._sizes = torch.load(file)

    def contribute(self, stage, sent, lot):
        for patient in lot:
            yield (self._sizes[patient.name] - sent["guess"]).expand(stage.shape)


class Coordinator(plugin.RoundsCoordinator):
    def settings(self):
        return {"rounds": self.recipe.own.steps}

    def begin(self, stage, state):
        unit = state["size"].abs()[0] if "size" in state else torch.ones(1)
        return {"guess": torch.zeros(1)} | state, {"unit": unit}

    def ask(self, stage, step, state):
        """No two calls give the same, as with arithmetic on another number of threads."""
        return {"guess": state["guess"], "nonce": torch.rand(4)}

    def update(self, stage, step, state, answer):
        counts = {f"count {stage.name} {step}": torch.tensor(answer.count)}
        if stage.name == "fit":
            return state | counts | {"guess": state["guess"] + answer.mean[0, :1] / 2}
        return state | counts | {stage.name: answer.mean}

    def finish(self, state):
        save_file(state, self.study.draft / "state.safetensors")
        return plugin.Product()
