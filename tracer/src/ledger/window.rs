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
        let has_passed_unseen = asked.phase.is_none() && !self.window.has_opened;
        if !self.totals.span.is_open()
            && is_in_phase
            && at_ns >= from_ns
            && (at_ns <= to_ns || has_passed_unseen)
        {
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
