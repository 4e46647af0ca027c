"""What the other processes of a fit need in order to train with the first."""

import os
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from .._util.processes import launch
from ..data.hugging_face import is_iterable_dataset
from ..recipe import Recipe, Run
from .feeds import Feed
from .plan import device_of
from .ranks import offer, wait_for_others


class TrainingJob(NamedTuple):
    """`recipe` is filled in, and `asked_for` has only what the user gave."""

    feed: Feed
    recipe: Recipe
    asked_for: Recipe

    def lead(self, run: Run) -> None:
        from ..training.running import count_processes  # Lightning is slow to import

        if count_processes(self.recipe, run, device_of(run)) > 1 and not run.forks:
            offer(self._replace(feed=self.feed.for_others()))
            run = replace(run, on_trainer=partial(_start_others, run.on_trainer))
        self.feed.train(self.recipe, self.asked_for, run)

    def join(self, train: Any, val: Any, run: Run) -> None:
        """With this process's own loaders, device, callbacks and optimizer."""
        on_trainer = run.on_trainer or (lambda *_: None)
        self.feed.arrive(train, val, device_of(run))
        self.feed.train(self.recipe, self.asked_for, replace(run, on_trainer=lambda own, _: on_trainer(own, {})))


def _start_others(on_trainer: Any, trainer: Any, used: Recipe) -> None:
    """They run the user's script from the top, which may take longer than a process group waits."""
    if on_trainer:
        on_trainer(trainer, used)

    launcher = trainer.strategy.launcher
    if hasattr(launcher, "cluster_environment"):  # and so it does not spawn
        launcher.launch(lambda: wait_for_others(launcher.procs), trainer=trainer)


def digest_of_call(train: Any, options: dict[str, Any], labels: Any) -> str | None:
    """None for a stream on several machines, whose rows wait in a file that only one of them has."""
    import joblib  # which a fit in one process does not need

    started = launch()
    if (options.get("stream") or is_iterable_dataset(train)) and started and started.nodes > 1:
        return None

    def content(value: Any) -> Any:
        """Each process builds its own modules and loaders, which may differ by chance or by rank."""
        is_own = callable(value) or isinstance(value, DataLoader) or hasattr(value, "train_dataloader")
        if is_own or is_iterable_dataset(value):
            return type(value).__name__
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    return joblib.hash([content(train), content(labels), {name: content(own) for name, own in options.items()}])
