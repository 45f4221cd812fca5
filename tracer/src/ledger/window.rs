//! Narrows the peaks to a stretch of time, or to the ranges of one name.
//!
//! Every event is still applied, since levels inside the window depend on what came before it.
//! Only the noting of peaks stops while the window is closed.

use super::{Ledger, gauge::Span};

/// What was asked for. Times are from the start of tracing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Window {
    pub from_ns: Option<u64>,
    pub to_ns: Option<u64>,
    pub phase: Option<String>,
}

impl Window {
    pub fn is_whole(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Debug, Default)]
pub struct WindowState {
    pub asked: Window,
    pub has_opened: bool,
    /// How many ranges of the phase are open.
    pub open_ranges: usize,
}

impl Ledger {
    pub fn within(window: Window) -> Self {
        let mut ledger = Self::default();
        if !window.is_whole() {
            ledger.totals.set_span(Span::NEVER);
            ledger.tree.span = Span::NEVER;
        }
        ledger.window.asked = window;
        ledger
    }

    /// Opens or closes the window, if it should be otherwise at `at_ns`.
    pub(super) fn move_window(&mut self, at_ns: u64) {
        let asked = &self.window.asked;
        if asked.is_whole() || self.run.is_none() {
            return;
        }
        let from_ns = self.began_ns.saturating_add(asked.from_ns.unwrap_or(0));
        let to_ns = self.began_ns.saturating_add(asked.to_ns.unwrap_or(u64::MAX));
        let is_in_phase = asked.phase.is_none() || self.window.open_ranges > 0;
        // With no event inside it, a window still has the levels that held throughout.
        if !self.totals.span.is_open() && is_in_phase && at_ns >= from_ns && self.now_ns <= to_ns {
            let opened_ns = self.now_ns.clamp(from_ns, to_ns.max(from_ns));
            self.set_span(Span { from_ns: opened_ns, to_ns: u64::MAX });
            self.window.has_opened = true;
            self.totals.note_levels(opened_ns);
            self.tree.live.values_mut().for_each(|live| live.process.gauges.note_levels(opened_ns));
        }
        if self.totals.span.is_open() && !(is_in_phase && at_ns <= to_ns) {
            self.set_span(Span { to_ns: at_ns.min(to_ns), ..self.totals.span });
        }
    }

    fn set_span(&mut self, span: Span) {
        self.totals.set_span(span);
        self.tree.span = span;
        self.tree.live.values_mut().for_each(|live| live.process.gauges.set_span(span));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::model::{event::Event, figure::Metric};

    fn allocate(address: u64, bytes: u64) -> Value {
        json!({"call": {"pid": 1, "thread": 1, "vendor": "nvidia", "entered_ns": 0, "origin": {"caller": "native"},
            "call": {"allocate": {"kind": "device", "address": address, "bytes": bytes, "via": {"ordinal": 0}}}}})
    }

    /// The peak of allocations from 100 to 200 ns.
    fn peak_bytes(phase: Option<&str>, events: &[(u64, Value)]) -> u64 {
        let window = Window { from_ns: Some(100), to_ns: Some(200), phase: phase.map(Into::into) };
        let began = json!({"began": {"host": {"name": "", "kernel": "", "architecture": "", "cpus": 1},
            "devices": [], "began_unix_ns": 0, "is_attached": false, "resident_error_bytes": 0,
            "detail": {"stacks": false, "phases": true}}});
        let started = json!({"process": {"pid": 1, "change": {"started": {"parent": 0, "name": ""}}}});
        let mut ledger = Ledger::within(window);
        for (at_ns, what) in [(0, began), (0, started)].iter().chain(events) {
            ledger.apply(Event { at_ns: *at_ns, what: from_value(what.clone()).unwrap() });
        }
        ledger.totals.tree.gauges[Metric::GpuAllocations].peak_bytes()
    }

    #[test]
    fn a_level_counts_though_no_event_falls_inside() {
        let range = json!({"range": {"pid": 1, "thread": 1, "kind": "nvtx", "name": "step"}});
        let events = [(10, range), (50, allocate(1 << 20, 7)), (300, allocate(2 << 20, 1000))];
        assert_eq!([None, Some("step")].map(|phase| peak_bytes(phase, &events)), [7, 7]);
    }

    #[test]
    fn a_late_event_does_not_reopen_the_window() {
        let events = [
            (150, allocate(1 << 20, 7)),
            (210, allocate(2 << 20, 1000)),
            (190, json!({"lost": {"total": 0}})),
        ];
        assert_eq!(peak_bytes(None, &events), 7);
    }
}
