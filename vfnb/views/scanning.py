"""The live display of a scan: a run's, with the mean of each answer so far."""

from vfnb.analysis.overview import metric_outcomes
from vfnb.analysis.rows import scores_row
from vfnb.engine.launch import Launch
from vfnb.engine.scheduler import EpisodeEnded, Event, RunStarted
from vfnb.records.episode import slot_of
from vfnb.store.saved_run import SavedRun
from vfnb.support.text import figure, one_line, printable
from vfnb.views.live.progress import Renderer, RunProgress, show_progress


class ScanProgress(RunProgress):
    """The progress of a scan."""

    def __init__(self, run: SavedRun, renderer: Renderer) -> None:
        super().__init__(run, renderer)
        self._scanned = run

    def __call__(self, event: Event) -> None:
        if isinstance(event, EpisodeEnded):
            self.overview.add_metrics(slot_of(event.episode), metric_outcomes(scores_row(event.episode)))
        super().__call__(event)
        if isinstance(event, RunStarted) and event.reused:
            earlier = self._scanned.restricted_to(entry.slot for entry in event.reused)
            for slot, outcomes in earlier.collect(lambda row, entry: (entry.slot, metric_outcomes(row))):
                self.overview.add_metrics(slot, outcomes)

    def line(self) -> str:
        means = (f"{one_line(name, 30)} {figure(tally.running_mean)}" for name, tally in self.overview.metrics.items())
        return super().line() + printable(("\n  " if self.ending else " · ") + ", ".join(means))


def show_scan(launch: Launch) -> None:
    show_progress(launch, in_background=False, kind=ScanProgress, hint="Run the scan again to go on.")
