"""Decide from the ranks' reports whether a run has stalled, and on which rank."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from shardtune.parallel.restart import Note

# After a signal to stop. torchrun, Slurm and Kubernetes kill a process 30 seconds after SIGTERM.
SIGNAL_GRACE_SECONDS = 20
_MOST_PLACES = 3


@dataclass
class Report:
    """What a rank tells the others, about once a second."""

    # Reports so far, and those among them that followed some progress.
    beats: int = 0
    progress: int = 0
    # As in `activity.Look`.
    waits: bool = False
    transfers: bool = False
    where: str = "while starting"
    # The host's name, the process's id and its start time.
    process: tuple[str, int, float] = ("", 0, 0)
    has_left: bool = False
    # Each of these spreads to every rank: a signal to stop, a wish to restart, and the message to end with.
    signal: int = 0
    restart: Note | None = None
    verdict: str | None = None


class Stall(NamedTuple):
    """A stall, as it is told to the user."""

    message: str
    # The ranks that the others wait for, if that can be told, and those of them that no longer report.
    culprits: list[int]
    silent: list[int]


@dataclass
class StallClock:
    """One rank's count of how long each rank has been silent, and how long none has made progress."""

    rank: int
    world_size: int
    timeout: float
    _reports: dict[int, Report] = field(default_factory=dict)
    _silent_seconds: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    _idle_seconds: float = 0

    def advance(self, reports: dict[int, Report], seconds: float) -> Stall | None:
        """Take the latest reports, `seconds` after the last call, and return the stall if there is one."""
        self._idle_seconds += seconds
        for rank in range(self.world_size):
            before, now = self._reports.get(rank, Report()), reports.get(rank, Report())
            is_heard = now.beats != before.beats or now.has_left
            self._silent_seconds[rank] = 0 if is_heard else self._silent_seconds[rank] + seconds
            if now.progress != before.progress:
                self._idle_seconds = 0
            self._reports[rank] = now

        is_stopping = any(report.signal for report in self._reports.values())
        limit = min(self.timeout, SIGNAL_GRACE_SECONDS) if is_stopping else self.timeout
        if max(self._silent_seconds.values()) >= limit:
            return self._describe_silence(limit)
        # Flushing a checkpoint to disk shows no progress, and is what the grace is for.
        if any(report.transfers for report in self._reports.values()):
            limit = self.timeout
        # A rank that is falling silent is the cause, and is named in a moment.
        if self._idle_seconds >= limit and max(self._silent_seconds.values()) < limit / 2:
            return self._describe_idleness(limit)
        return None

    def _describe_silence(self, limit: float) -> Stall:
        silent = [rank for rank, seconds in self._silent_seconds.items() if seconds >= limit / 2]
        if self.rank in silent:
            # Not even this rank's own reports come back, and the first rank or its launcher keeps them.
            silent = [0]
        message = (
            f"no answer from {self._name(silent)} for {limit:g} s, so the run stops. "
            f"Last seen {self._reports[silent[0]].where}. A process may have been stopped, or its node lost."
        )
        return Stall(message, silent, silent)

    def _describe_idleness(self, limit: float) -> Stall:
        culprits = [rank for rank, report in self._reports.items() if not report.waits]
        if culprits:
            message = f"no progress on {self._name(culprits)} for {limit:g} s, so the run stops."
        else:
            message = f"every rank has waited {limit:g} s for its GPU or for the others, so the run stops."
        places = defaultdict(list)
        for rank in culprits or self._reports:
            places[self._reports[rank].where].append(rank)
        for where, ranks in list(places.items())[:_MOST_PLACES]:
            message += f" {self._name(ranks, with_hosts=False).capitalize()}: stuck {where}."
        return Stall(message, culprits, [])

    def _name(self, ranks: list[int], with_hosts: bool = True) -> str:
        hosts = sorted({self._reports[rank].process[0] for rank in ranks} - {""})
        return name_ranks(ranks) + (f" (on {', '.join(hosts[:_MOST_PLACES])})" if hosts and with_hosts else "")


def name_ranks(ranks: list[int]) -> str:
    """Return the ranks in words, as in `rank 3` or `ranks 0, 1, 2`."""
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"
