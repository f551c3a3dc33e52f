"""The report of `tune`, and the rules that turn its measurements into advice."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from lightning_lazydata.errors import byte_size, counted
from lightning_lazydata.tools.text import table
from lightning_lazydata.tools.tune import timing
from lightning_lazydata.tools.tune.timing import StepTime

#: A smaller gain is within the noise of a short measurement.
WORTH_CHANGING = 1.15
TOO_LARGE_FOR_RAM, TOO_LARGE_FOR_DISK = "larger than RAM", "larger than the free disk"

_CHEAPER = "use more workers or a cheaper step, or move it to fixed if it is not random"
_REMEDIES = {
    timing.READ: "a storage would read the source only once",
    timing.DECODE: "a storage would decode only once",
    "fixed": "a storage would run it only once",
    "offline": "a storage would run it only once for each copy",
    "train": f"{_CHEAPER}, or to offline, which caches several of its results",
    "eval": _CHEAPER,
    timing.READ_CACHE: "memmap with the codec raw reads fastest",
    timing.READ_PARTNERS: "memmap with the codec raw reads fastest",
    timing.COLLATE: "under a Trainer on an accelerator, images are normalized there instead",
    timing.HAND_OVER: "larger batches would lower it",
}


@dataclass(frozen=True)
class Trial:
    """One measured combination of workers, storage and codec."""

    workers: int
    storage: str
    codec: str
    samples_per_second: float
    #: The cache's estimated size for all the data. With no storage, it is the size of the source.
    bytes: int
    #: Why the full data would not load as fast as the subset did.
    obstacle: str | None
    changes_pixels: bool


@dataclass(frozen=True)
class Advice:
    """Hydra overrides to recommend, and why."""

    overrides: list[str]
    changes_pixels: bool
    reason: str


@dataclass(frozen=True)
class TuneReport:
    """The report of `lazydata tune`."""

    samples: int
    sampled: int
    batch_size: int
    steps: list[StepTime]
    bottleneck: str
    #: The first has the settings that were given.
    trials: list[Trial]
    #: Settings that were not measured, each with the reason.
    left_out: dict[str, str]
    advice: list[Advice]

    def __str__(self) -> str:
        steps = [(step.step, step.when, f"{step.microseconds:,.1f}") for step in self.steps]
        parts = [
            f"Measured on {self.sampled:,} of {counted(self.samples, 'sample')}, in batches of {self.batch_size:,}.",
            table([("step", "runs", "µs a sample"), *steps], "<<>"),
            self.bottleneck,
        ]
        if self.trials:
            rows = [
                (t.workers, t.storage, t.codec, round(t.samples_per_second), byte_size(t.bytes), self._remark(t))
                for t in self.trials
            ]
            parts.append(table([("workers", "storage", "codec", "samples/s", "size", ""), *rows], "><<>>"))
            if self.trials[0].obstacle == TOO_LARGE_FOR_RAM:
                parts.append(
                    "The sample was read from RAM. What is larger than RAM loads no faster than the disk gives it: "
                    "store smaller images, or on a slow disk set data.shuffle=shards."
                )
        for reason in dict.fromkeys(self.left_out.values()):
            names = [name for name, why in self.left_out.items() if why == reason]
            parts.append(f"Not measured, {reason}: {', '.join(names)}.")
        for advice in self.advice:
            mark = "CHANGES PIXELS" if advice.changes_pixels else "same pixels"
            parts.append(f"Overrides to paste ({mark}; {advice.reason}):\n{' '.join(advice.overrides)}")
        if self.trials and not self.advice:
            parts.append("No overrides to paste: nothing that was measured is clearly better than what you have.")
        return "\n\n".join(parts)

    def _remark(self, trial: Trial) -> str:
        remarks = trial is self.trials[0] and "yours", trial.changes_pixels and "changes pixels", trial.obstacle
        return ", ".join(remark for remark in remarks if remark)


def bottleneck(steps: Sequence[StepTime], can_be_cached: bool) -> str:
    counting = [step for step in steps if step.when == timing.EACH_EPOCH] or steps
    worst = max(counting, key=lambda step: step.microseconds)
    share = worst.microseconds / sum(step.microseconds for step in counting)
    if worst.when != timing.EACH_EPOCH:
        return f"The bottleneck of building the cache is {worst.step}, with {share:.0%} of a sample's time."
    remedy = _REMEDIES[worst.step.partition(".")[0]]
    if not can_be_cached and worst.step != timing.HAND_OVER:
        remedy = "more workers would share it"
    return f"The bottleneck is {worst.step}, with {share:.0%} of a sample's time in each epoch: {remedy}."


def better(trials: Sequence[Trial], than: Trial) -> Trial:
    """The fastest usable trial if it is clearly faster than `than`, and otherwise `than`."""
    allowed = [trial for trial in trials if trial.obstacle is None]
    if than.obstacle == TOO_LARGE_FOR_DISK:
        allowed = allowed or [trial for trial in trials if trial.obstacle != TOO_LARGE_FOR_DISK]
    best = max(allowed, key=lambda trial: trial.samples_per_second, default=than)
    return best if than.obstacle or best.samples_per_second > WORTH_CHANGING * than.samples_per_second else than


def with_best_workers(trials: Sequence[Trial], hand_over_seconds: float) -> Trial:
    """Of trials that differ only in workers, the one with the fewest that is about as fast as any.

    Workers load while the model computes, so having none wins only if making a sample is faster than receiving one.
    """
    yours = trials[0]
    for trial in trials:
        if not trial.workers and trial.samples_per_second * hand_over_seconds > WORTH_CHANGING:
            return trial
    candidates = sorted((trial for trial in trials if trial.workers), key=lambda trial: trial.workers)
    fastest = max((trial.samples_per_second for trial in candidates), default=0)
    if fastest <= WORTH_CHANGING * yours.samples_per_second:
        return yours
    return next(trial for trial in candidates if trial.samples_per_second >= 0.95 * fastest)


def choices(base: Trial, formats: Sequence[Trial]) -> list[Trial]:
    """The best trial with a lossless codec and, if another is better still, that one too."""
    exact = better([trial for trial in formats if not trial.changes_pixels], base)
    return list(dict.fromkeys([exact, better([trial for trial in formats if trial.changes_pixels], exact)]))


def advise(yours: Trial, chosen: Trial, samples: int, listed: Collection[str]) -> Advice:
    """The overrides that turn `yours` into `chosen`. Arguments not `listed` in the user's config need Hydra's `++`."""
    changes = {"num_workers": "workers", "storage": "storage", "codec": "codec"}
    # `data.storage`, not the group `data/storage`, which would lose to a value in the user's own YAML.
    overrides = [
        f"{'' if argument in listed else '++'}data.{argument}={getattr(chosen, field)}"
        for argument, field in changes.items()
        if getattr(chosen, field) != getattr(yours, field)
    ]
    if yours.obstacle and yours.obstacle != chosen.obstacle:
        reason = f"{byte_size(chosen.bytes)}, where your {byte_size(yours.bytes)} is {yours.obstacle}"
        if yours.obstacle == TOO_LARGE_FOR_RAM and chosen.samples_per_second < yours.samples_per_second:
            break_even = chosen.samples_per_second * yours.bytes / samples
            reason += f"; a gain if the disk gives under {byte_size(break_even)}/s"
    else:
        reason = f"{chosen.samples_per_second / yours.samples_per_second:.1f} times as fast"
    return Advice(overrides, chosen.changes_pixels, reason)
