"""One attempt's stream, from the provider's bytes to the caller's. No I/O."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from resilience.dialects.framing import write_ending, write_event
from resilience.dialects.overlap import CannotSplice
from resilience.dialects.payloads import Json, dig
from resilience.dialects.translation.errors import MalformedReply
from resilience.dialects.watcher import Fault, Watcher
from resilience.dialects.wire import Progress, Wire
from resilience.failures.answers import is_deliverable
from resilience.failures.reasons import FailoverReason, Failure
from resilience.transport.responses import error_in

if TYPE_CHECKING:
    from resilience.dialects.seam import Seam
    from resilience.dialects.translation.translate import StreamTranslator

R = FailoverReason
_SURELY_UNKNOWN = 3  # A gateway may open a known stream with one or two events of its own.


class EventFilter:
    def __init__(
        self,
        wire: Wire,
        caller: Wire,
        translator: "StreamTranslator | None",
        seam: "Seam | None",
        *,
        continues: bool,
        classify: Callable[[object], Failure],
        count_choices: Callable[[], int],
        expects_finish: bool,
        limit: int,
    ) -> None:
        """`continues` says that this stream is the rest of the answer that `seam` has followed."""
        self.failure: Failure | None = None
        self.error_event = b""  # The provider's own, in the caller's format.
        self.is_refusal = False  # It is the format's regular way to decline, and no broken stream.
        self.whole = False
        self.watcher = Watcher(wire)
        self.progress = self.watcher.progress
        self.seam = seam
        self._caller = caller
        self._translator = translator
        self._continues = continues
        self._classify = classify
        self._count_choices = count_choices
        self._expects_finish = expects_finish
        self._limit = limit
        self._rewrites = translator is not None or continues
        self._shown = Progress() if self._rewrites else self.progress
        if seam and continues:
            seam.begin()

    @property
    def has_output(self) -> bool:
        """Whether the bytes made so far hold anything that can't be taken back."""
        return self._shown.output or self.passes_through

    @property
    def passes_through(self) -> bool:
        watcher = self.watcher
        return (
            watcher.unknown_format
            and watcher.foreign_events >= _SURELY_UNKNOWN
            and not self._rewrites
        )

    @property
    def is_finished(self) -> bool:
        """Whether every choice that was asked for has its finish reason."""
        finishes = self.progress.finishes
        return bool(finishes) and len(finishes) >= self._count_choices()

    def go_live(self) -> None:
        self.watcher.allow_skimming(not self._rewrites and self.seam is None)

    def feed(self, chunk: bytes) -> bytes:
        watcher = self.watcher
        if watcher.can_skip(chunk) and not watcher.framer.unfinished:
            return chunk
        complete = watcher.framer.feed(chunk)
        if complete is not chunk and len(watcher.framer.unfinished) > self._limit:
            too_long = "one event is larger than streams.max_held_bytes"
            self.failure = Failure(R.STREAM_READ_ERROR, detail=too_long, permanent=True)
            return b""
        made = self._digest(complete)
        if self.progress.terminal and not (self.whole or self.failure):
            return made + self._conclude()
        return made

    def end(self, broke: Failure | None) -> bytes:
        """The bytes have stopped: cleanly, or because of `broke`."""
        watcher, progress = self.watcher, self.progress
        if self.whole:
            return b""
        if watcher.unknown_format and not self._rewrites:
            self.whole, self.failure = broke is None, broke
            return bytes(watcher.framer.unfinished)
        watcher.allow_skimming(False)
        made = self._digest(watcher.framer.flush(), last=True)
        cut_inside_event = watcher.fault is not None and watcher.fault.payload is None
        if self.failure and not cut_inside_event:
            return made
        self.failure = None
        # More tool calls might have followed, and the caller is about to act on these.
        stalled = broke and broke.reason is R.TIMEOUT and progress.tool_call_complete
        unsignalled = not (self._expects_finish or broke or cut_inside_event) and progress.output
        if progress.terminal or (self.is_finished and not stalled) or unsignalled:
            return made + self._conclude()
        self.failure = broke or self._ended_short(cut_inside_event)
        return made

    def _ended_short(self, inside_event: bool) -> Failure:
        if inside_event:
            return Failure(R.STREAM_READ_ERROR, detail="an event could not be read")
        if self.progress.output:
            return Failure(R.STREAM_READ_ERROR, detail="the stream ended with no finish signal")
        return Failure(R.EMPTY_RESPONSE, detail="the stream ended with no output")

    def _digest(self, complete: bytes, last: bool = False) -> bytes:
        made: list[bytes] = []
        try:
            for raw, payload in self.watcher.events(complete):
                if self._rewrites:
                    if payload is not None:
                        events = self._translator.feed(payload) if self._translator else [payload]
                        made += self._written(events)
                elif payload is not None:
                    made.append(raw)
                    self._keep(payload)
                elif not last or self.progress.terminal:  # Half an event would crash the SDK.
                    made.append(raw)
        except (MalformedReply, CannotSplice) as problem:
            self._fail_to_rewrite(problem)
        else:
            if self.watcher.fault:
                self._fail_at(self.watcher.fault)
        return b"".join(made)

    def _keep(self, event: Json) -> None:
        if self.seam:
            self.seam.saw(event)
            if self.seam.size > self._limit:
                self.seam = None

    def _written(self, events: list[Json]) -> list[bytes]:
        if self._continues and self.seam:
            # An empty continuation counts as complete only after a prefill, with a usual finish.
            is_empty = self.progress.finishes and not self.progress.output
            if is_empty and (self.seam.asked_in_words or self.watcher.declined):
                raise CannotSplice("the continuation ended with no output")
            events = [joined for event in events for joined in self.seam.splice(event)]
            self._shown.output |= bool(events)
        else:
            for event in events:
                self._caller.observe(event, self._shown)
                self._keep(event)
        return [write_event(self._caller, event) for event in events]

    def _conclude(self) -> bytes:
        made: list[bytes] = []
        if self._rewrites:
            try:
                made = self._written(self._translator.finish() if self._translator else [])
                if self._continues and self.seam:
                    made += [write_event(self._caller, event) for event in self.seam.flush()]
            except (MalformedReply, CannotSplice) as problem:
                self._fail_to_rewrite(problem)
                return b"".join(made)
            made.append(write_ending(self._caller))
        self.whole = True
        return b"".join(made)

    def _fail_to_rewrite(self, problem: Exception) -> None:
        """A finish reason with no translation may still say why the provider declined."""
        declined = self.watcher.declined
        unreadable = Failure(R.STREAM_READ_ERROR, detail=str(problem))
        self.failure = self._classify(declined) if declined else unreadable

    def _fail_at(self, fault: Fault) -> None:
        if fault.payload is None:
            self.failure = self._ended_short(inside_event=bool(fault.raw))
            return
        failure = self._classify(fault.payload)
        if failure.reason is R.EMPTY_ABORT and (self.progress.output or self._continues):
            failure = replace(failure, reason=R.STREAM_READ_ERROR, permanent=True)
        self.failure = failure
        if self._rewrites:
            message = dig(fault.payload, "error", "message") or failure.detail
            event = error_in(self._caller, failure, str(message))
            named = {"type": "error"} if self._caller.named_events else {}
            self.error_event = write_event(self._caller, named | event)
        else:
            self.error_event = fault.raw
            self.is_refusal = is_deliverable(fault.payload)
